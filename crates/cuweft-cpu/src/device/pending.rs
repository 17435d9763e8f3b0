//! Holds the interpreter's place until it lands.
#![allow(unused, unreachable_pub)]
pub struct Module;
pub struct Kernel;
impl Module {
    pub fn load(_: std::sync::Arc<cuweft_ptx::Module>) -> Result<Self, String> {
        Ok(Self)
    }
    pub fn kernel(&self, _: &str) -> Result<Kernel, String> {
        Ok(Kernel)
    }
    pub fn variable(&self, _: &str) -> Option<(u64, usize)> {
        None
    }
}
impl Kernel {
    pub fn static_shared_bytes(&self) -> usize {
        0
    }
    pub fn launch(&self, _: &Launch) -> Result<u64, String> {
        Err("there is no interpreter".into())
    }
}
pub struct Launch<'a> {
    pub cluster: Option<[u32; 3]>,
    pub cooperative: bool,
    pub shared_bytes: u32,
    pub x: u8,
    pub set_conditional: &'a (dyn Fn(u64, u32) -> bool + Sync),
}
impl Launch<'_> {
    pub fn new(_: [u32; 3], _: [u32; 3], _: &[u8]) -> Self {
        Self {
            cluster: None,
            cooperative: false,
            shared_bytes: 0,
            x: 0,
            set_conditional: &|_, _| false,
        }
    }
}

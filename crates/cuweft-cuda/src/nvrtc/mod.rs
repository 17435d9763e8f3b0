//! Compiles CUDA C++ to PTX with NVRTC, which needs no GPU.

mod locate;
/// The types and constants of `nvrtc.h`.
#[allow(missing_docs, nonstandard_style)]
pub mod sys;
#[allow(missing_docs, nonstandard_style)]
mod table;

use std::ffi::{CString, c_char, c_int};
use std::ptr;
use std::sync::LazyLock;

use sys::{nvrtcProgram, nvrtcResult};
pub use table::Table;

use crate::Version;
use crate::driver::output;

type Api = Nvrtc;

/// Why source code was not compiled.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The library did not load; holds the loader's reason.
    #[error(
        "compiling CUDA C++ needs NVRTC from the CUDA toolkit: install it, or set CUDA_HOME to where it is ({0})"
    )]
    NotFound(String),
    /// The library does not export a function.
    #[error("this NVRTC lacks {0}")]
    MissingFunction(&'static str),
    /// A call returned an error code.
    #[error("{call} failed with NVRTC error {}", code.0)]
    Call {
        /// The exported name.
        call: &'static str,
        /// What it returned.
        code: nvrtcResult,
    },
    /// The source, its name or an option cannot be a C string.
    #[error("{what} holds a NUL byte at offset {offset}")]
    Nul {
        /// Which text.
        what: &'static str,
        /// Where in it.
        offset: usize,
    },
    /// The compiler refused the source or an option.
    #[error("NVRTC could not compile {name}:\n{log}")]
    Compile {
        /// The name given to the source.
        name: String,
        /// The compiler's messages.
        log: String,
    },
}

/// The run-time compiler.
pub struct Nvrtc {
    table: Table,
}

impl Nvrtc {
    /// The installed compiler: from `CUDA_HOME`, else `CUDA_PATH`, else the toolkit whose `nvcc`
    /// is on `PATH`, else the system's library path.
    pub fn system() -> Result<&'static Self, Error> {
        static SYSTEM: LazyLock<Result<Nvrtc, Error>> = LazyLock::new(|| {
            let library = locate::load().map_err(Error::NotFound)?;
            // SAFETY: the library is NVRTC, so its entries keep their promises.
            Ok(unsafe { Nvrtc::new(Table::resolve(library)) })
        });
        SYSTEM.as_ref().map_err(Clone::clone)
    }

    /// The compiler behind `table`.
    ///
    /// # Safety
    /// Each entry that gets called must keep the promises of the function that it is named after.
    pub unsafe fn new(table: Table) -> Self {
        Self { table }
    }

    /// Compiles `source` to PTX. Messages refer to it as `name`. The target is `architecture`, as in
    /// `90`, unless the options name one.
    pub fn compile(
        &self,
        name: &str,
        source: &str,
        architecture: u32,
        options: &[&str],
    ) -> Result<String, Error> {
        let target = format!("--gpu-architecture=compute_{architecture}");
        let names_target =
            |option: &&str| option.starts_with("-arch") || option.starts_with("--gpu-architecture");
        let own = (!options.iter().any(names_target)).then_some(target.as_str());
        let options = (options.iter().copied().chain(own)).map(|it| c_string("an option", it));
        let options = options.collect::<Result<Vec<_>, _>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // NVRTC takes a byte-order mark for a token.
        let program = Program::new(self, name, source.trim_start_matches('\u{feff}'))?;
        // SAFETY: the program is live, and the array holds that many C strings.
        let compiled = unsafe {
            self.nvrtcCompileProgram(program.raw, options.len() as c_int, options.as_ptr())
        };
        if let Err(error) = compiled {
            let log = program.text(Self::nvrtcGetProgramLogSize, Self::nvrtcGetProgramLog)?;
            let (name, log) = (name.to_owned(), log.trim_end().to_owned());
            return Err(if log.is_empty() {
                error
            } else {
                Error::Compile { name, log }
            });
        }
        program.text(Self::nvrtcGetPTXSize, Self::nvrtcGetPTX)
    }

    fn perform(
        &self,
        call: &'static str,
        entry: Option<impl Fn() -> nvrtcResult>,
    ) -> Result<(), Error> {
        match entry.map(|entry| entry()) {
            Some(nvrtcResult::SUCCESS) => Ok(()),
            Some(code) => Err(Error::Call { call, code }),
            None => Err(Error::MissingFunction(call)),
        }
    }
}

impl nvrtcResult {
    const SUCCESS: Self = Self::NVRTC_SUCCESS;
}

type Getter<T> = unsafe fn(&Nvrtc, nvrtcProgram, *mut T) -> Result<(), Error>;

struct Program<'a> {
    nvrtc: &'a Nvrtc,
    raw: nvrtcProgram,
}

impl<'a> Program<'a> {
    fn new(nvrtc: &'a Nvrtc, name: &str, source: &str) -> Result<Self, Error> {
        let (name, source) = (c_string("the name", name)?, c_string("the source", source)?);
        // SAFETY: both strings are terminated, and there are no headers.
        let raw = output(|raw| unsafe {
            nvrtc.nvrtcCreateProgram(
                raw,
                source.as_ptr(),
                name.as_ptr(),
                0,
                ptr::null(),
                ptr::null(),
            )
        })?;
        Ok(Self { nvrtc, raw })
    }

    fn text(&self, size: Getter<usize>, contents: Getter<c_char>) -> Result<String, Error> {
        // SAFETY: the program is live.
        let mut bytes = vec![0u8; output(|bytes| unsafe { size(self.nvrtc, self.raw, bytes) })?];
        // SAFETY: the buffer has the size just reported, which counts the terminator.
        unsafe { contents(self.nvrtc, self.raw, bytes.as_mut_ptr().cast()) }?;
        Ok(String::from_utf8_lossy(&bytes)
            .trim_end_matches('\0')
            .to_owned())
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the program is live and not used again. Only an invalid one fails.
        let _ = unsafe { self.nvrtc.nvrtcDestroyProgram(&mut self.raw) };
    }
}

/// Lowers the `.version` that NVRTC stamped on `ptx` to the newest that a driver takes, given as in
/// `12040`. A driver refuses a newer stamp whatever the code uses; this way it refuses only
/// instructions that it lacks.
pub fn restamp(ptx: String, driver_version: Option<u32>) -> String {
    let Some(newest) = driver_version.map(|driver| Version::from_driver(driver).newest_ptx())
    else {
        return ptx;
    };
    let stamp = ptx
        .lines()
        .find_map(|line| line.strip_prefix(".version ")?.trim().split_once('.'));
    match stamp.and_then(|(major, minor)| Some((major.parse().ok()?, minor.parse().ok()?))) {
        Some((major, minor)) if (major, minor) > newest => ptx.replacen(
            &format!(".version {major}.{minor}"),
            &format!(".version {}.{}", newest.0, newest.1),
            1,
        ),
        _ => ptx,
    }
}

fn c_string(what: &'static str, text: &str) -> Result<CString, Error> {
    CString::new(text).map_err(|error| Error::Nul {
        what,
        offset: error.nul_position(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORE: &str = "extern \"C\" __global__ void store(int* out) {\n *out = VALUE;\n}";

    fn compile(source: &str, options: &[&str]) -> Result<String, Error> {
        Nvrtc::system()
            .unwrap()
            .compile("store.cu", source, 90, options)
    }

    #[test]
    #[ignore = "needs the CUDA toolkit"]
    fn toolkit_compiles_source_as_people_save_it() {
        let ptx = compile(STORE, &["-DVALUE=4711"]).unwrap();
        assert!(
            ptx.contains(".entry store") && ptx.contains("4711"),
            "{ptx}"
        );
        let windows = format!("\u{feff}{}", STORE.replace('\n', "\r\n"));
        assert_eq!(compile(&windows, &["-DVALUE=4711"]).unwrap(), ptx);
    }

    #[test]
    #[ignore = "needs the CUDA toolkit"]
    fn toolkit_errors_carry_the_compile_log() {
        let message = compile(STORE, &[]).unwrap_err().to_string();
        assert!(
            message.contains("store.cu(2)") && message.contains("VALUE"),
            "{message}"
        );
        let message = compile(STORE, &["--no-such-option"])
            .unwrap_err()
            .to_string();
        assert!(message.contains("--no-such-option"), "{message}");
    }

    #[test]
    fn the_stamp_is_lowered_to_what_the_driver_takes_and_never_raised() {
        let ptx = |version| format!("// NVRTC\n.version {version}\n.target sm_90\n");
        assert_eq!(restamp(ptx("9.0"), Some(12040)), ptx("8.4"));
        assert_eq!(restamp(ptx("9.0"), Some(12080)), ptx("8.7"));
        assert_eq!(restamp(ptx("8.4"), Some(13000)), ptx("8.4"));
        assert_eq!(restamp(ptx("9.0"), None), ptx("9.0"));
    }

    #[test]
    fn a_nul_byte_is_refused_rather_than_ending_the_source() {
        // SAFETY: no entry is reached.
        let nvrtc = unsafe { Nvrtc::new(Table::default()) };
        let error = nvrtc.compile("store.cu", "int\0 x;", 90, &[]).unwrap_err();
        assert_eq!(error.to_string(), "the source holds a NUL byte at offset 3");
    }
}

use cuweft::{Ops, Path, Result};

fn build(path: &Path) -> Result<()> {
    let scratch = path.alloc::<u32>(1)?;
    path.free(scratch)?;
    path.fill(&scratch, 1)?;
    Ok(())
}

fn main() {}

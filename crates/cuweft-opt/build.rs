//! Hashes the source of everything that makes a plan, so that no other optimizer's plans are read.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{fs, io};

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    // From a registry the other two lie elsewhere, and their versions identify them.
    for folder in ["src", "../cuweft-ir/src", "../cuweft-ptx/src"] {
        if Path::new(folder).is_dir() {
            println!("cargo::rerun-if-changed={folder}");
            hash_tree(folder.as_ref(), &mut hasher)?;
        }
    }
    println!("cargo::rustc-env=CUWEFT_SOURCE_HASH={:x}", hasher.finish());
    Ok(())
}

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if path.is_file() {
        (path, fs::read(path)?).hash(hasher);
    } else if path.is_dir() {
        let paths = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
        let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
        paths.sort_unstable();
        paths.iter().try_for_each(|path| hash_tree(path, hasher))?;
    }
    Ok(())
}

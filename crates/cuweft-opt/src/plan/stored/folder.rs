//! The files of stored plans. Any number of processes may use one folder at once.
//!
//! A file is a checksum of its key and its entry, and then the entry. It is written under another
//! name and renamed, and the checksum catches what a crash leaves of it.

use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use twox_hash::XxHash3_128;

/// Past either limit, the files that have been unused for longest are removed.
const MAX_FILES: usize = 512;
const MAX_BYTES: u64 = 256 << 20;

/// A larger plan would crowd out too many others.
const MAX_ENTRY_BYTES: u64 = MAX_BYTES / 4;

const EXTENSION: &str = "cuweft-plan";

type Checksum = [u8; 16];

pub(super) fn file_of(folder: &Path, key: u128) -> PathBuf {
    folder.join(format!("{key:032x}.{EXTENSION}"))
}

fn checksum(key: u128, entry: &[u8]) -> Checksum {
    (XxHash3_128::oneshot(entry) ^ key).to_le_bytes()
}

/// The entry in a file, if that is whole and was written for this key.
pub(super) fn read(path: &Path, key: u128) -> Option<Vec<u8>> {
    let (mut file, mut stated) = (File::open(path).ok()?, Checksum::default());
    let bytes = file.metadata().ok()?.len().min(MAX_ENTRY_BYTES);
    file.read_exact(&mut stated).ok()?;
    let mut entry = Vec::with_capacity(bytes as usize);
    (&file).take(bytes).read_to_end(&mut entry).ok()?;
    // Windows dates a file only through a handle that can write. A read-only folder still serves.
    let writable = File::options().write(true).open(path);
    drop(writable.and_then(|file| file.set_modified(SystemTime::now())));
    (checksum(key, &entry) == stated).then_some(entry)
}

pub(super) fn write(folder: &Path, key: u128, entry: &[u8]) -> io::Result<()> {
    if entry.len() as u64 > MAX_ENTRY_BYTES {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)?;
    let unique = RandomState::new().hash_one(key);
    let draft = folder.join(format!("{unique:016x}.{EXTENSION}"));
    let mut file = File::create_new(&draft)?;
    let written = (file.write_all(&checksum(key, entry))).and_then(|()| file.write_all(entry));
    drop(file);
    (written.and_then(|()| fs::rename(&draft, file_of(folder, key))))
        .inspect_err(|_| drop(fs::remove_file(&draft)))?;
    trim(folder, MAX_FILES, MAX_BYTES)
}

/// Other files are neither counted nor touched. Another process may be removing the same ones.
fn trim(folder: &Path, max_files: usize, max_bytes: u64) -> io::Result<()> {
    let describe = |found: io::Result<fs::DirEntry>| {
        let (path, facts) = found
            .and_then(|found| Ok((found.path(), found.metadata()?)))
            .ok()?;
        (path.extension()? == EXTENSION).then_some((facts.modified().ok()?, facts.len(), path))
    };
    let mut plans: Vec<_> = fs::read_dir(folder)?.filter_map(describe).collect();
    plans.sort_unstable();
    let mut bytes = 0;
    for (newer, (_, len, path)) in plans.into_iter().rev().enumerate() {
        bytes += len;
        if newer >= max_files || bytes > max_bytes {
            drop(fs::remove_file(path));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_plans_unused_for_longest_go_first_and_other_files_stay() -> io::Result<()> {
        let temporary = tempfile::tempdir()?;
        let (folder, notes) = (temporary.path(), temporary.path().join("notes.txt"));
        fs::write(&notes, [0; 1000])?;
        for key in 0..5 {
            write(folder, key, &[0; 84])?;
            let file = File::options().write(true).open(file_of(folder, key))?;
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(key as u64))?;
        }
        assert_eq!(read(&file_of(folder, 0), 0), Some(vec![0; 84]));
        let left = || Vec::from_iter((0..5).filter(|&key| file_of(folder, key).exists()));
        trim(folder, 4, 1000)?;
        assert_eq!(left(), [0, 2, 3, 4]);
        trim(folder, 4, 299)?;
        assert_eq!(left(), [0, 4]);
        assert!(notes.exists());
        Ok(())
    }
}

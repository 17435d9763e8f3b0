//! Finds and loads the NVRTC library.

use std::env;
use std::path::{Path, PathBuf};

use libloading::Library;

/// Newest first.
const NAMES: [&str; 2] = if cfg!(windows) {
    ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
} else {
    ["libnvrtc.so.13", "libnvrtc.so.12"]
};

/// The first NVRTC that loads, or the loader's reason for the first that did not.
pub(super) fn load() -> Result<Library, String> {
    let installed = toolkits()
        .flat_map(|toolkit| ["lib64", "lib", "bin/x64", "bin"].map(|folder| toolkit.join(folder)))
        .flat_map(|folder| NAMES.map(|name| folder.join(name)))
        .filter(|path| path.is_file());
    let mut reason = None;
    for path in installed.chain(NAMES.map(PathBuf::from)) {
        // SAFETY: NVRTC's initializers are sound on any thread.
        match unsafe { Library::new(&path) } {
            Ok(library) => {
                load_builtins_beside(&path);
                return Ok(library);
            }
            Err(error) => reason = reason.or(Some(error.to_string())),
        }
    }
    Err(reason.unwrap_or_default())
}

fn toolkits() -> impl Iterator<Item = PathBuf> {
    let nvcc = format!("nvcc{}", env::consts::EXE_SUFFIX);
    let on_path = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .find(|folder| folder.join(&nvcc).is_file())
        .map(|folder| folder.join(".."));
    let named = ["CUDA_HOME", "CUDA_PATH"]
        .into_iter()
        .filter_map(env::var_os);
    named.map(PathBuf::from).chain(on_path)
}

/// NVRTC asks for its builtins by bare name, which fails outside the system's library path unless
/// they are loaded already. If they are absent, the compile log says so.
fn load_builtins_beside(nvrtc: &Path) {
    let siblings = nvrtc.parent().and_then(|folder| folder.read_dir().ok());
    for file in siblings.into_iter().flatten().flatten() {
        let name = file.file_name().to_string_lossy().into_owned();
        if name.starts_with("libnvrtc-builtins.so.") || name.starts_with("nvrtc-builtins64_") {
            // SAFETY: the library holds only data, and stays loaded.
            std::mem::forget(unsafe { Library::new(file.path()) });
        }
    }
}

//! `cuweft doctor`

use cuweft::{Checking, Device};
use cuweft_cuda::Version;
use cuweft_cuda::driver::Driver;
use cuweft_cuda::nvrtc::Nvrtc;

/// What each driver release brought.
const FEATURES: [(&str, Version); 4] = [
    ("graphs on a GPU, with if and while nodes", Version::MINIMUM),
    (
        "cache preferences on kernel nodes",
        Version::CACHE_PREFERENCE,
    ),
    ("if-else and switch nodes", Version::BRANCHING_CONDITIONALS),
    (
        "captured library calls that allocate",
        Version::ALLOCATING_CHILDREN,
    ),
];

pub(crate) fn report() -> String {
    let driver = Driver::system().map(|driver| driver.version());
    let mut lines = vec![("cuweft".to_owned(), env!("CARGO_PKG_VERSION").to_owned())];
    let mut add = |subject: &str, state: String| lines.push((subject.to_owned(), state));
    add(
        "Driver",
        match &driver {
            Ok(version) => format!("supports CUDA {version}"),
            Err(error) => format!("not usable: {error}"),
        },
    );
    for ordinal in 0..cuweft_cuda::device_count().unwrap_or(0) {
        add(&format!("cuda:{ordinal}"), gpu(ordinal));
    }
    add("cpu:0", cpu());
    add(
        "Default",
        match Device::best().and_then(|device| device.stream()) {
            Ok(stream) => stream.device().to_string(),
            Err(error) => format!("none: {error}"),
        },
    );
    let compiler = nvrtc();
    add(
        "NVRTC",
        compiler.clone().unwrap_or_else(|_| "not usable".to_owned()),
    );

    let mut text: String = lines
        .iter()
        .map(|(subject, state)| format!("{subject:9}{state}\n"))
        .collect();
    text += "\n";
    text += &feature("graphs on the CPU, and the checker", Ok(()));
    for (name, needs) in FEATURES {
        let is_allowed = driver.as_ref().is_ok_and(|&version| version >= needs)
            && Device::why_no_gpu().is_none();
        let remedy =
            format!("on a machine with an NVIDIA GPU, install a driver for CUDA {needs} or later");
        text += &feature(name, is_allowed.then_some(()).ok_or(remedy));
    }
    text + &feature("kernels from CUDA C++", compiler.map(drop))
}

fn feature(name: &str, state: Result<(), String>) -> String {
    match state {
        Ok(()) => format!("yes  {name}\n"),
        Err(remedy) => format!("no   {name}: {remedy}\n"),
    }
}

fn gpu(ordinal: u16) -> String {
    match Device::cuda(ordinal).map(|device| device.info()) {
        Ok(info) => format!(
            "{}, sm_{}, {} multiprocessors",
            info.name, info.architecture, info.multiprocessors
        ),
        Err(error) => format!("not usable: {error}"),
    }
}

fn cpu() -> String {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let checking = match Device::cpu(0).checks().checking {
        Checking::Off => "off",
        Checking::GpuPlan => "off, with plans as for a GPU",
        Checking::AsWritten => "on graphs as written",
        Checking::AsPlanned => "on optimized plans",
    };
    format!("{threads} host threads, checking mode {checking}")
}

/// Compiles a kernel, since the library may load and still lack its other half.
fn nvrtc() -> Result<String, String> {
    let (source, architecture) = (
        "__global__ void empty() {}",
        Device::cpu(0).info().architecture,
    );
    let ptx =
        Nvrtc::system().and_then(|nvrtc| nvrtc.compile("empty.cu", source, architecture, &[]));
    let module = cuweft_ptx::parse(&ptx.map_err(|error| error.to_string())?);
    Ok(format!(
        "writes PTX {}",
        module.map_err(|error| error.to_string())?.version
    ))
}

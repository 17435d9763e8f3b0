//! `printf` and `assert`.

use std::sync::{Arc, Mutex};

use cuweft::{Device, Ops, Shape};
use cuweft_cpu::{Launch, Module};

#[test]
fn printf_formats_as_c_does() {
    let ptx = Arc::new(cuweft_ptx::parse(include_str!("syntax.ptx")).unwrap());
    let printed = Mutex::new(String::new());
    let launch = Launch {
        print: &|text| printed.lock().unwrap().push_str(text),
        checked: true,
        ..Launch::new([1; 3], [64, 1, 1], &[0; 24])
    };
    Module::load(ptx)
        .unwrap()
        .kernel("corners")
        .unwrap()
        .launch(&launch)
        .unwrap();
    assert_eq!(*printed.lock().unwrap(), "-6  |002.2|k| abcdef01234|!%\n");
}

#[test]
fn a_failed_assertion_gives_its_condition_and_thread() -> cuweft::Result<()> {
    let device = Device::cpu(0);
    let kernel = device
        .load_ptx(include_str!("planted.ptx"))?
        .kernel("asserts")?;
    let (words, stream) = (device.buffer_from(&[0, 0, -1, 0])?, device.stream()?);
    // SAFETY: each of the four threads reads one word.
    unsafe { stream.launch(&kernel, Shape::new(1, 4), (&words, &words, 0)) }?;
    let report = stream.synchronize().unwrap_err().to_string();
    let expected =
        "thread (2, 0, 0) of block (0, 0, 0): assertion failed: `in[me()] >= 0` at planted.cu:";
    assert!(report.contains(expected), "{report}");
    Ok(())
}

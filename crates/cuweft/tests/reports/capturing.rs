//! Recording goes wrong, or disturbs something else.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use cuweft::{CaptureMode, Result};

use crate::fixture::{Fixture, check, check_alone, refused};

#[test]
fn recording_neither_breaks_nor_is_broken_by_a_thread_that_allocates_and_synchronizes() -> Result<()>
{
    // Alone, since synchronizing the device takes the failures of every test.
    check_alone(|f| {
        let (x, is_done) = (f.ints(&[0])?, AtomicBool::new(false));
        let bystander = || {
            let stream = f.device.stream()?;
            loop {
                let y = f.ints(&[1])?;
                f.add(&stream, &y, 1)?;
                f.device.synchronize()?;
                assert_eq!(y.read()?, [2]);
                if is_done.load(Ordering::Relaxed) {
                    return Ok(());
                }
            }
        };
        let record_and_replay = |_| {
            let capture = f.stream.begin_capture(CaptureMode::Global)?;
            f.add(&f.stream, &x, 1)?;
            f.run(&capture.end()?).map(drop)
        };
        thread::scope(|scope| {
            let bystander = scope.spawn(bystander);
            let recorded = (0..200).try_for_each(record_and_replay);
            is_done.store(true, Ordering::Relaxed);
            recorded.and(bystander.join().unwrap())
        })?;
        assert_eq!(x.read()?, [200]);
        Ok(())
    })
}

#[test]
fn a_download_inside_a_recording_is_pointed_at_and_a_break_there_works() -> Result<()> {
    check(|f| {
        let x = f.ints(&[1])?;
        let line = line!();
        let download = || x.read();
        let spoiled = f.stream.capture(|stream| {
            f.add(stream, &x, 1)?;
            download()?;
            f.affine(stream, &x, 2, 0)
        });
        refused(
            spoiled,
            &["the host read", &format!("capturing.rs:{}", line + 1)],
        );
        assert_eq!((x.read()?, f.stream.is_capturing()), (vec![1], false));
        f.run(&f.stream.capture(|stream| f.add(stream, &x, 1))?)?;
        assert_eq!(download()?, [2]);
        f.run(&f.stream.capture(|stream| f.affine(stream, &x, 2, 0))?)?;
        assert_eq!(download()?, [4]);
        Ok(())
    })
}

#[test]
fn a_kernel_that_is_first_loaded_while_recording_needs_no_warm_up() -> Result<()> {
    check(|f| {
        let x = f.ints(&[0])?;
        let capture = f.stream.begin_capture(CaptureMode::Global)?;
        Fixture::on(&f.device, f.level)?.add(&f.stream, &x, 1)?;
        let mut exec = f.exec(&capture.end()?)?;
        assert_eq!(x.read()?, [0]);
        (0..3).try_for_each(|_| f.launch(&mut exec))?;
        assert_eq!(x.read()?, [3]);
        Ok(())
    })
}

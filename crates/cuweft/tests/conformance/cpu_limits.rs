//! The CPU device refuses by name what only a GPU can do.

use std::ptr;

use cuweft::{ArrayShape, Device, ExecOptions, Level, Ops, Result};

use crate::fixture::{Fixture, refused};

#[test]
fn the_cpu_names_what_it_cannot_do() -> Result<()> {
    let f = Fixture::on(&Device::cpu(0), Level::default())?;
    let (x, (graph, path)) = (f.ints(&[0])?, f.graph());
    f.add(&path, &x, 1)?;
    refused(
        f.device.array::<f32>(ArrayShape::Line(4)),
        &["an array needs a GPU"],
    );
    refused(x.texture(), &["a texture needs a GPU"]);
    refused(f.device.raw_context(), &["a raw context needs a GPU"]);
    refused(f.stream.raw(), &["a raw stream needs a GPU"]);
    refused(f.device.event()?.raw(), &["a raw event needs a GPU"]);
    refused(
        f.module.kernel("add")?.raw(),
        &["a raw function needs a GPU"],
    );
    refused(graph.export(&f.device), &["a raw graph needs a GPU"]);
    refused(f.exec(&graph)?.raw(), &["a raw executable needs a GPU"]);
    // SAFETY: no image, handle or call is reached.
    unsafe {
        refused(
            f.device.buffer_from_raw::<u8>(0, 0, ()),
            &["a raw pointer needs a GPU"],
        );
        refused(
            f.device.stream_from_raw(ptr::null_mut(), ()),
            &["a raw stream needs a GPU"],
        );
        refused(
            f.device.kernel_from_raw(ptr::null_mut(), ()),
            &["a raw function needs a GPU"],
        );
        refused(
            path.import_raw(ptr::null_mut(), &[]),
            &["a raw graph needs a GPU"],
        );
        refused(
            f.device.load_binary(&[]),
            &["a cubin or fatbin needs a GPU"],
        );
        refused(
            path.foreign(&[], |_| Ok(())),
            &["a call on a raw stream needs a GPU"],
        );
        refused(
            f.stream.foreign(&[], |_| Ok(())),
            &["a call on a raw stream needs a GPU"],
        );
    }
    let options = ExecOptions {
        device_launch: true,
        ..f.options()
    };
    let handed_over = graph
        .instantiate_with(&f.device, &options)
        .and_then(|exec| exec.into_device_graph(&f.stream));
    refused(handed_over, &["needs a GPU"]);
    #[cfg(unix)]
    refused(
        f.device.import_semaphore(
            std::io::pipe().unwrap().0.into(),
            cuweft::SemaphoreKind::Binary,
        ),
        &["an external semaphore needs a GPU"],
    );
    Ok(())
}

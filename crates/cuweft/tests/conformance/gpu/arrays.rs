//! Arrays, the copies that reach them, and textures.

use cuweft::{Addressing, ArrayShape, Filter, Ops, Result, Sampling, Side, Strided};

use super::gpu_only;
use crate::fixture::{check, refused};

#[test]
#[ignore = "needs a GPU"]
fn arrays_of_every_shape_start_as_zeros_and_copy_whole_in_graphs_and_streams() -> Result<()> {
    check(|f| {
        for shape in [
            ArrayShape::Line(60),
            ArrayShape::Plane(10, 6),
            ArrayShape::Volume(5, 4, 3),
        ] {
            let values: Vec<i32> = (1..=60).collect();
            let (first, second) = (f.device.array::<i32>(shape)?, f.device.array::<i32>(shape)?);
            assert_eq!(first.view().read()?, [0; 60], "{shape:?}");
            let (out, (graph, path)) = (f.device.pinned_buffer::<i32>(60)?, f.graph());
            path.copy_strided(first.view(), &f.ints(&values)?.view(), first.whole())?;
            path.copy_strided(second.view(), first.view(), first.whole())?;
            f.run(&graph)?;
            f.stream.copy_strided(&out, second.view(), second.whole())?;
            assert_eq!(out.read()?, values, "{shape:?}");
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_box_is_copied_out_of_an_array() -> Result<()> {
    check(|f| {
        let volume = f.device.array::<i32>(ArrayShape::Volume(4, 3, 2))?;
        volume.view().write(&(0..24).collect::<Vec<_>>())?;
        let (out, (graph, path)) = (f.ints(&[0; 4])?, f.graph());
        let to = Side {
            origin: [0; 3],
            pitch: 8,
            rows: 2,
        };
        path.copy_strided(
            &out,
            volume.view(),
            Strided {
                extent: [8, 2, 1],
                to,
                from: volume.side([1, 1, 1]),
            },
        )?;
        drop(volume);
        f.run(&graph)?;
        assert_eq!(out.read()?, [17, 18, 21, 22]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn an_array_is_used_whole_and_in_its_own_layout() -> Result<()> {
    check(|f| {
        let (plane, linear) = (
            f.device.array::<i32>(ArrayShape::Plane(4, 4))?,
            f.ints(&[0; 16])?,
        );
        refused(f.stream.copy(&linear, plane.view()), &["not an array"]);
        refused(f.add(&f.stream, plane.view(), 1), &["not an array"]);
        refused(plane.view().slice(4..)?.read(), &["part of an array"]);
        let reshaped = f.device.array::<i32>(ArrayShape::Plane(2, 8))?.whole();
        refused(
            f.stream.copy_strided(&linear, plane.view(), reshaped),
            &["4 rows of 16 bytes", "8 rows of 8"],
        );
        refused(
            f.device.array::<f32>(ArrayShape::Plane(4, 0)),
            &["Plane(4, 0)", "no texels"],
        );
        refused(
            f.device.array::<f32>(ArrayShape::Line(u32::MAX)),
            &["Line(4294967295)"],
        );
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_texture_sees_the_copy_before_it_and_outlives_its_handles() -> Result<()> {
    check(|f| {
        let plane = f.device.array::<f32>(ArrayShape::Plane(2, 2))?;
        let texture = plane.texture(&Sampling {
            filter: Filter::Linear,
            ..Sampling::default()
        })?;
        let (texels, out) = (
            f.device.buffer_from(&[1.0f32, 2.0, 3.0, 6.0])?,
            f.device.buffer::<f32>(1)?,
        );
        let (graph, path) = f.graph();
        path.copy_strided(plane.view(), &texels, plane.whole())?;
        path.push(gpu_only(
            f,
            "sample_plane",
            1,
            (&out, &texture, 1.0f32, 1.0f32),
        )?)?;
        drop((plane, texture));
        f.device.trim_graph_memory()?;
        let mut exec = f.run(&graph)?;
        assert_eq!(out.read()?, [3.0]);
        texels.write(&[8.0; 4])?;
        f.launch(&mut exec)?;
        assert_eq!(out.read()?, [8.0]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn each_addressing_mode_reads_its_own_value_outside() -> Result<()> {
    check(|f| {
        let line = f.device.array::<u8>(ArrayShape::Line(4))?;
        line.view().write(&[51, 102, 204, 255])?;
        let (at, out) = (
            f.device.buffer_from(&[1.375f32])?,
            f.device.buffer::<f32>(1)?,
        );
        let modes = [
            (Addressing::Clamp, 1.0),
            (Addressing::Border, 0.0),
            (Addressing::Wrap, 0.4),
            (Addressing::Mirror, 0.8),
        ];
        for (mode, expected) in modes {
            let sampling = Sampling {
                addressing: [mode; 3],
                filter: Filter::Nearest,
                normalized_coordinates: true,
                normalized_values: true,
            };
            f.stream.push(gpu_only(
                f,
                "sample_line",
                1,
                (&out, &line.texture(&sampling)?, &at),
            )?)?;
            let found = out.read()?[0];
            assert!((found - expected).abs() < 1e-4, "{mode:?} read {found}");
        }
        refused(
            line.texture(&Sampling {
                filter: Filter::Linear,
                ..Sampling::default()
            }),
            &["linear filtering"],
        );
        refused(
            line.texture(&Sampling {
                addressing: [Addressing::Wrap; 3],
                ..Sampling::default()
            }),
            &["normalized coordinates"],
        );
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn textures_read_vectors_and_linear_memory_and_are_swapped_in_an_executable() -> Result<()> {
    check(|f| {
        let volume = f.device.array::<[i32; 4]>(ArrayShape::Volume(2, 2, 2))?;
        volume
            .view()
            .write(&(0..8).map(|i| [i, -i, 10 * i, 7]).collect::<Vec<_>>())?;
        let (texel, texture) = (f.ints(&[0; 4])?, volume.texture(&Sampling::default())?);
        f.stream.push(gpu_only(
            f,
            "sample_volume",
            1,
            (&texel, &texture, 1.5f32, 0.5f32, 1.5f32),
        )?)?;
        assert_eq!(texel.read()?, [5, -5, 50, 7]);

        let out = f.device.buffer::<u32>(3)?;
        let fetch = |values: &[u32]| {
            gpu_only(
                f,
                "fetch",
                3,
                (&out, &f.device.buffer_from(values)?.texture()?),
            )
        };
        let (graph, path) = f.graph();
        let node = path.push(fetch(&[4, 5, 6])?)?;
        let mut exec = f.run(&graph)?;
        assert_eq!(out.read()?, [4, 5, 6]);
        exec.set_node(&node, fetch(&[7, 8, 9])?)?;
        f.launch(&mut exec)?;
        assert_eq!(out.read()?, [7, 8, 9]);
        refused(out.slice(1..)?.texture(), &["must start at a multiple"]);
        refused(path.alloc::<u32>(3)?.texture(), &["fixed address"]);
        Ok(())
    })
}

/// Texture reads bypass a kernel's own writes, so the two kernels must not be fused.
#[test]
#[ignore = "needs a GPU"]
fn a_texture_sees_the_kernel_before_it_and_not_the_one_after() -> Result<()> {
    check(|f| {
        let (x, out, (graph, path)) = (f.ints(&[0; 64])?, f.ints(&[0; 64])?, f.graph());
        let texture = x.cast::<u32>()?.texture()?;
        for _ in 0..8 {
            f.add(&path, &x, 1)?;
            path.push(gpu_only(f, "fetch", 64, (&out, &texture))?)?;
        }
        f.add(&path, &x, 100)?;
        f.run(&graph)?;
        assert_eq!((out.read()?, x.read()?), (vec![8; 64], vec![108; 64]));
        Ok(())
    })
}

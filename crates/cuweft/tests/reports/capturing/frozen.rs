//! Values that the host computes anew for each step, in cuweft's own captures.

use cuweft::{Ops, Result, Stream, Updated};

use crate::fixture::check;

#[test]
fn a_step_that_is_recorded_again_carries_its_scalars_offsets_and_uploads_in_place() -> Result<()> {
    check(|f| {
        let (table, total) = (f.ints(&[0, 10, 20, 30, 40, 50])?, f.ints(&[0])?);
        let step = |stream: &Stream, number: usize| {
            let uploaded = stream.alloc_from(&[1000 * number as i32])?;
            stream.push(f.single("accumulate", (&total, &uploaded))?)?;
            stream.push(f.single("accumulate", (&total, &table.slice(number..=number)?))?)?;
            f.add(stream, &total, number as i32)
        };
        let mut exec = f.run(&f.stream.capture(|stream| step(stream, 0))?)?;
        for number in 1..=5 {
            let updated = exec.update(&f.stream.capture(|stream| step(stream, number))?)?;
            assert!(matches!(updated, Updated::InPlace { .. }), "{updated:?}");
            exec.launch(&f.stream)?;
        }
        assert_eq!(total.read()?, [15_165]);
        Ok(())
    })
}

#[test]
fn the_check_names_each_node_and_argument_that_differs_and_no_other() -> Result<()> {
    check(|f| {
        let (x, y) = (f.ints(&[0; 4])?.named("x"), f.device.buffer::<f32>(4)?);
        let mut number = 0;
        let differences = f.stream.check_capture(|stream| {
            number += 1;
            let (steady, changing) = (
                stream.alloc_from(&[7])?,
                stream.alloc_from(&[number as i32])?,
            );
            stream.push(f.single("accumulate", (&changing, &steady))?)?;
            stream
                .push(f.single("saxpy", (&y, 1.0 / number as f32, &y, 1u32))?)?
                .label("decay");
            f.affine(stream, &x.slice(number..=number)?, 3, -(number as i32))?;
            f.add(stream, &x.slice(..number)?, 0)
        })?;
        let found: Vec<_> = differences
            .iter()
            .map(|one| (one.argument, one.what.as_str()))
            .collect();
        assert_eq!(
            found[..4],
            [
                (
                    None,
                    "its source is an upload of 0x00000001, then an upload of 0x00000002"
                ),
                (Some(1), "argument 2 is 1.0, then 0.5"),
                (
                    Some(0),
                    r#"argument 1 is buffer "x"[4..8], then buffer "x"[8..12]"#
                ),
                (Some(2), "argument 3 is -1, then -2"),
            ]
        );
        assert!(
            found.len() == 6 && found[4].1.starts_with("its shape is"),
            "{found:?}"
        );
        let decay = differences[1].to_string();
        assert!(
            ["\"decay\"", "saxpy", "frozen.rs"]
                .iter()
                .all(|word| decay.contains(word)),
            "{decay}"
        );
        assert_eq!(x.read()?, [0; 4]);
        Ok(())
    })
}

#[test]
fn the_check_finds_nothing_in_a_steady_step_and_tells_of_one_that_grows() -> Result<()> {
    check(|f| {
        let (x, mut count) = (f.ints(&[0])?, 0);
        let steady = f.stream.check_capture(|stream| {
            stream.upload(&x, &[3])?;
            stream.host(|| ())?;
            stream.while_nonzero(&x, |body| f.add(body, &x, -1))
        })?;
        assert_eq!(steady, []);
        let growing = f.stream.check_capture(|stream| {
            count += 1;
            (0..count).try_for_each(|_| f.add(stream, &x, 1).map(drop))
        })?;
        assert_eq!(
            growing[0].to_string(),
            "the nodes or edges changed (1 nodes, then 2)"
        );
        Ok(())
    })
}

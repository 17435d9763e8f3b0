//! The written graph beside its plan.

use std::io::Write;
use std::process::{Command, Stdio};

use cuweft::diagnose::Mode;
use cuweft::{Graph, Level, Ops, Result};

use crate::fixture::{Fixture, HOSTILE, LEVELS};

/// The text and the fill of each box on one side.
fn boxes(picture: &str, side: char) -> Vec<(&str, &str)> {
    let lines = picture.lines().filter(|line| line.starts_with(side));
    lines
        .filter_map(|line| {
            let (text, rest) = line
                .split_once(" [label=\"")?
                .1
                .split_once("\", fillcolor=\"")?;
            Some((text, rest.split_once('"')?.0))
        })
        .collect()
}

/// Thirty layers, each of two nodes that fuse and one that does not.
fn layers(f: &Fixture) -> Result<Graph> {
    let (x, (graph, path)) = (f.ints("x", &[0; 32])?, f.graph("layers")?);
    path.fill(&f.ints("apart", &[0])?.view(), 1)?.label("start");
    path.host(|| {})?;
    for layer in 0..30 {
        let between = path.alloc::<i32>(32)?;
        f.affine(&path, [&between, &x], 1, 1)?
            .label(&format!("up {layer}"));
        f.affine(&path, [&x, &between], 1, 1)?
            .label(&format!("down {layer}"));
        f.run(&path, "spin", 1, (1u32,))?;
    }
    Ok(graph)
}

fn one_of_each(f: &Fixture) -> Result<Graph> {
    let (x, (graph, path)) = (f.ints("x", &[0])?, f.graph(HOSTILE)?);
    f.add(&path, &x, 1)?.label(HOSTILE);
    f.add(&path, &x, 1)?.label(&"long ".repeat(5000));
    f.repeat(&path, 3, &x)?.label(HOSTILE);
    path.if_else(&x, |_| Ok(()), |body| f.run(body, "spin", 1, (1u32,)))?;
    path.switch(&x, 3, |_, body| f.repeat(body, 2, &x))?;
    path.embed(&layers(f)?)?;
    f.affine(&path, [&path.alloc(1)?.view(), &x], 1, 1)?
        .label("unread");
    Ok(graph)
}

#[test]
fn repeats_are_folded_and_a_fused_group_shares_its_shade() -> Result<()> {
    let f = Fixture::new()?;
    let picture = layers(&f)?.instantiate(&f.device)?.picture(&[]);
    let (written, planned) = (boxes(&picture, 'w'), boxes(&picture, 'p'));
    let shade = written[2].1;
    let common = [("start", "white"), ("host", "white"), ("spin", "white")];
    let group = ("A · 2 nodes as one kernel\\nup 0\\ndown 0", shade);
    assert_eq!(
        written,
        [
            common[0],
            common[1],
            ("A · up 0", shade),
            ("A · down 0", shade),
            common[2]
        ]
    );
    assert_eq!(planned, [common[0], common[1], group, common[2]]);
    assert_ne!(shade, "white");
    assert_eq!(picture.matches("×30, in turn").count(), 2);
    Ok(())
}

#[test]
fn each_profile_times_its_own_side() -> Result<()> {
    let f = Fixture::new()?;
    let (x, (graph, path)) = (f.ints("x", &[0; 32])?, f.graph("loop")?);
    f.repeat(&path, 6, &x)?;
    let (written, planned) = (
        f.profile(&graph, Level::None)?,
        f.profile(&graph, Level::Balanced)?,
    );
    let exec = f.exec(&graph, Level::Balanced, Mode::Off)?;
    let are_timed = |picture: &str| {
        ['w', 'p'].map(|side| {
            let is_timed = |(text, _): &(&str, &str)| text.contains(" µs") || text.contains(" ms");
            boxes(picture, side).iter().all(is_timed)
        })
    };
    assert_eq!(are_timed(&exec.picture(&[])), [false, false]);
    assert_eq!(are_timed(&exec.picture(&[&written])), [true, false]);
    let both = exec.picture(&[&planned, &written]);
    assert_eq!(are_timed(&both), [true, true], "{both}");
    assert_eq!(both.matches("6 passes").count(), 2);
    Ok(())
}

#[test]
#[ignore = "needs Graphviz, which CI installs with the CUDA toolkit"]
fn with_the_toolkit_graphviz_draws_every_kind_of_body_and_shows_labels_as_text() -> Result<()> {
    let f = Fixture::new()?;
    let graph = one_of_each(&f)?;
    let profiles = [
        f.profile(&graph, Level::None)?,
        f.profile(&graph, Level::Balanced)?,
    ];
    let picture = graph.instantiate(&f.device)?.picture(&profiles.each_ref());
    println!("{picture}");
    let mut command = Command::new("dot");
    command
        .arg("-Tsvg")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut graphviz = command.stderr(Stdio::piped()).spawn().expect("dot");
    (graphviz
        .stdin
        .take()
        .expect("piped")
        .write_all(picture.as_bytes()))
    .expect("dot reads");
    let rendered = graphviz.wait_with_output().expect("dot ends");
    assert_eq!(String::from_utf8_lossy(&rendered.stderr), "");
    let svg = String::from_utf8_lossy(&rendered.stdout);
    assert!(svg.contains("a &quot;b&quot; \\N &lt;i&gt;&amp;amp;&lt;/i&gt;<"));
    assert!(svg.contains(">else<") && svg.contains(">case 2<"));
    assert!(svg.contains("dropped") && !svg.contains("<title>injected"));
    Ok(())
}

#[test]
fn the_report_counts_written_nodes_as_the_picture_does() -> Result<()> {
    let f = Fixture::new()?;
    let (x, (graph, path)) = (f.ints("x", &[0])?, f.graph("counted")?);
    // Testing a value and freeing a temporary take nodes that nobody wrote.
    f.repeat(&path, 3, &x)?;
    for level in LEVELS {
        let exec = f.exec(&graph, level, Mode::Off)?;
        let (picture, report) = (exec.picture(&[]), exec.explain());
        assert!(picture.contains("as written: 5 nodes"), "{picture}");
        assert!(report.starts_with("5 nodes written, "), "{report}");
    }
    Ok(())
}

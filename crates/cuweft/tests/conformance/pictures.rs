//! DOT and the text form.

use std::collections::HashSet;
use std::io::Write;
use std::process::{Command, Stdio};

use cuweft::{Detail, Graph, MemoryOp, Ops, Result, Shape};

use crate::fixture::{Fixture, check};

const HOSTILE: &str = "a \"quoted\" \\N <b>&amp;</b>\n\"]; injected [label=\"x";

fn one_of_each(f: &Fixture) -> Result<Graph> {
    let graph = Graph::named(HOSTILE)?;
    let (path, x) = (
        graph.path(&f.device),
        f.device.pinned_buffer::<i32>(1)?.named(HOSTILE),
    );
    let scratch = path.alloc_filled(1, 1)?;
    let call = f.call("add", Shape::new(1, 1).priority(-1), (&x, 1))?;
    path.push(cuweft::NodeParams::Kernel(call))?.label(HOSTILE);
    path.if_nonzero(&graph.condition(Some(1))?, |body| body.copy(&x, &scratch))?;
    path.host_with(x.reads(), |_| {})?
        .label(&"long ".repeat(5000));
    path.record_event(&f.device.event()?)?;
    path.memory_ops([MemoryOp::Write {
        word: x.as_bytes(),
        value: 3,
    }])?;
    path.free(scratch)?;
    Ok(graph)
}

#[test]
fn each_detail_adds_its_own_lines_and_verbose_adds_them_all() -> Result<()> {
    check(|f| {
        let graph = one_of_each(f)?;
        let (plain, verbose) = (graph.to_dot()?, graph.to_dot_with(Detail::VERBOSE)?);
        let expected = [
            (Detail::KERNELS, "grid [1, 1, 1]"),
            (Detail::KERNEL_ATTRIBUTES, "priority -1"),
            (Detail::COPIES, "\\n4 bytes\\n"),
            (Detail::FILLS, "1 x 1 of [01, 00, 00, 00]"),
            (Detail::HOSTS, "[0..4]"),
            (Detail::EVENTS, "event #"),
            (Detail::HANDLES, "n2, kernel #"),
            (Detail::ALLOCS, "4 bytes, Device"),
            (Detail::FREES, "\\nbuffer #"),
            (Detail::MEMORY_OPS, "write 3"),
            (Detail::TOPOLOGY, "headlabel=0"),
            (Detail::CONDITIONALS, "default Some(1)"),
        ];
        let mut pictures = HashSet::new();
        for (detail, text) in expected {
            let picture = graph.to_dot_with(detail)?;
            assert!(
                picture.contains(text) && !plain.contains(text),
                "{detail:?}: {picture}"
            );
            assert!(verbose.contains(text), "{detail:?}");
            assert!(pictures.insert(picture));
        }
        assert!(
            graph
                .to_dot_with(Detail::RUNTIME_TYPES)?
                .contains("cudaGraphNodeTypeMemset")
        );
        assert_eq!(Detail::all().iter().count(), 16);
        Ok(())
    })
}

#[test]
#[ignore = "needs Graphviz, which CI installs with the CUDA toolkit"]
fn with_the_toolkit_graphviz_shows_labels_as_text() -> Result<()> {
    check(|f| {
        let graph = one_of_each(f)?;
        for dot in [
            graph.to_dot_with(Detail::all())?,
            f.exec(&graph)?.plan_to_dot(Detail::empty()),
        ] {
            let mut graphviz = Command::new("dot")
                .arg("-Tsvg")
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .expect("dot");
            graphviz
                .stdin
                .take()
                .expect("piped")
                .write_all(dot.as_bytes())
                .expect("dot reads");
            let rendered = graphviz.wait_with_output().expect("dot ends");
            let svg = String::from_utf8_lossy(&rendered.stdout);
            assert!(rendered.status.success());
            assert!(
                svg.contains(">a &quot;quoted&quot; \\N &lt;b&gt;&amp;amp;&lt;/b&gt;<"),
                "{svg}"
            );
            assert!(!svg.contains("<title>injected"));
        }
        Ok(())
    })
}

#[test]
fn the_text_form_has_a_line_for_each_node() -> Result<()> {
    check(|f| {
        let (x, (graph, path)) = (f.ints(&[0])?, f.graph());
        f.add(&path, &x, 1)?.label("two\nlines");
        path.while_nonzero(&x, |body| body.fill(&x, 0))?;
        assert_eq!(
            graph.to_string(),
            "n0 kernel add \"two\\nlines\"\nn1 while after n0 {\n  n2 fill\n}\n"
        );
        Ok(())
    })
}

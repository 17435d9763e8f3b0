//! What the analysis makes of addresses, loops and barriers.

use std::collections::HashMap;
use std::sync::Arc;

use cuweft_ptx::analysis::{Analysis, Obstacle};
use cuweft_ptx::footprint::{Footprint, Inputs, Span, Sweep};

/// `body` starts with the pointer in `%p`, the number in `%n` and the global thread in `%i`.
fn analyse(body: &str) -> Result<Analysis, Obstacle> {
    let text = format!(
        ".version 8.0\n.target sm_80\n.address_size 64
        .visible .entry k(.param .u64 pointer, .param .u32 number) {{
            .reg .pred %c; .reg .b32 %i, %n, %t, %b, %s, %x; .reg .b64 %p, %a;
            ld.param.u64 %p, [pointer]; ld.param.u32 %n, [number];
            mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; mov.u32 %s, %ntid.x;
            mad.lo.s32 %i, %b, %s, %t;
            {body}
            ret;
        }}"
    );
    let module = Arc::new(cuweft_ptx::parse(&text).expect("valid PTX"));
    Analysis::of(&module, module.kernel("k").expect("the kernel"))
}

/// The footprint of four blocks of 64 threads.
fn footprint(body: &str, number: u32) -> Footprint {
    let arguments = [&[0; 8][..], &number.to_le_bytes()].concat();
    let inputs = Inputs {
        grid: [4, 1, 1],
        block: [64, 1, 1],
        arguments: &arguments,
        pointers: &[0],
        low_bits: &[Some(4)],
        changing: &[],
    };
    analyse(body).expect("a readable kernel").footprint(&inputs)
}

const STORE: &str = "mad.wide.s32 %a, %i, 4, %p; st.global.u32 [%a], %n;";

/// The last access's pattern, and whether it is certain.
fn last_access(body: &str, number: u32) -> (String, bool) {
    let pattern = footprint(body, number)
        .accesses
        .pop()
        .and_then(|access| access.pattern)
        .expect("a pattern");
    (pattern.to_string(), pattern.is_certain)
}

#[test]
fn a_bounds_check_by_branch_or_predicate_gives_an_exact_range() {
    let by_branch = format!("setp.ge.s32 %c, %i, %n; @%c ret; {STORE}");
    let by_predicate =
        "setp.lt.u32 %c, %i, %n; mad.wide.s32 %a, %i, 4, %p; @%c st.global.u32 [%a], %n;";
    for body in [&by_branch, by_predicate] {
        assert_eq!(
            last_access(body, 200),
            ("4 bytes at 0 + 4·global.x[0..=199]".into(), true)
        );
        assert_eq!(footprint(body, 200).busy_threads, Some(200));
    }
    assert!(footprint(&by_branch, 0).accesses.is_empty());
}

#[test]
fn a_store_that_depends_on_data_is_not_certain() {
    let body = format!("ld.global.u32 %x, [%p]; setp.eq.u32 %c, %x, 7; @%c ret; {STORE}");
    assert_eq!(
        last_access(&body, 0),
        ("4 bytes at 0 + 4·global.x[0..=255]".into(), false)
    );
}

#[test]
fn a_grid_stride_loop_goes_round_as_often_as_its_length_needs() {
    let body =
        format!("again: {STORE} add.s32 %i, %i, 256; setp.lt.s32 %c, %i, %n; @%c bra again;");
    assert_eq!(
        last_access(&body, 256),
        ("4 bytes at 0 + 4·global.x[0..=255]".into(), true)
    );
    assert_eq!(
        last_access(&body, 1000).0,
        "4 bytes at 0 + 4·global.x[0..=255] + 1024·any[0..=3]"
    );
}

#[test]
fn an_index_that_may_wrap_is_no_longer_tied_to_its_thread() {
    let body = format!("add.s32 %i, %i, %n; {STORE}");
    assert!(last_access(&body, 5).0.contains("global.x"));
    assert!(
        !last_access(&body, i32::MAX as u32 - 5)
            .0
            .contains("global.x")
    );
}

#[test]
fn a_quotient_and_a_remainder_add_up_to_their_dividend_again() {
    let body =
        format!("div.u32 %x, %i, %n; rem.u32 %i, %i, %n; mad.lo.s32 %i, %x, %n, %i; {STORE}");
    assert_eq!(
        last_access(&body, 10),
        ("4 bytes at 0 + 4·global.x[0..=255]".into(), true)
    );
}

#[test]
fn a_loaded_pointer_reaches_anywhere_and_a_stored_one_leaks() {
    let loaded = "ld.global.u64 %a, [%p]; st.global.u32 [%a], %n;";
    assert!(footprint(loaded, 0).touches_elsewhere);
    let summary = |body| analyse(body).expect("a readable kernel").summary(&[0]);
    assert!(summary(loaded).touches_elsewhere);
    assert!(summary("st.global.u64 [%p], %p;").leaks.contains(0));
    assert!(
        summary("and.b64 %a, %p, -16; st.global.u32 [%a], %n;")
            .leaks
            .contains(0)
    );
    assert!(
        summary("rem.u64 %a, %p, 16; setp.eq.u64 %c, %a, 0; @%c ret;")
            .leaks
            .contains(0)
    );
    assert!(!summary("setp.eq.u64 %c, %p, 0; @%c ret;").leaks.contains(0));
    let reader = summary("ld.global.u32 %x, [%p];");
    assert!(reader.reads.contains(0) && !reader.writes.contains(0) && !reader.leaks.contains(0));
}

#[test]
fn an_alignment_test_is_decided_by_the_low_bits_and_leaks_nothing() {
    for (mask, accesses) in [(3, 1), (15, 0)] {
        let body = format!(
            "or.b64 %a, %p, %p; and.b64 %a, %a, {mask}; setp.ne.u64 %c, %a, 0; @%c ret; {STORE}"
        );
        let footprint = footprint(&body, 0);
        assert_eq!(
            (footprint.accesses.len(), footprint.leaks.contains(0)),
            (accesses, false)
        );
    }
}

#[test]
fn a_meeting_diverges_only_if_some_of_its_threads_may_skip_it() {
    let shuffle = "shfl.sync.bfly.b32 %x, %n, 1, 31, -1;";
    let cases = [
        ("%b", 2, "bar.sync 0;", false),
        ("%t", 32, "bar.sync 0;", true),
        ("%t", 64, "bar.sync 0;", false),
        ("%t", 32, shuffle, false),
        ("%t", 33, shuffle, true),
    ];
    for (register, limit, meeting, diverges) in cases {
        let body = format!("setp.ge.u32 %c, {register}, %n; @%c ret; {meeting}");
        assert_eq!(
            footprint(&body, limit).diverges,
            diverges,
            "{body} with {limit}"
        );
    }
}

#[test]
fn effects_and_unknown_instructions_are_named() {
    for (body, word) in [
        ("membar.gl;", "membar"),
        ("mov.u32 %x, %smid;", "%smid"),
        ("trap;", "trap"),
        ("griddepcontrol.wait;", "griddepcontrol"),
    ] {
        let analysis = analyse(body).expect("a readable kernel");
        assert!(
            analysis
                .obstacle()
                .is_some_and(|obstacle| obstacle.to_string().contains(word))
        );
    }
    assert!(matches!(
        analyse("cp.async.wait_all;"),
        Err(Obstacle::Instruction(_))
    ));
    assert!(matches!(
        analyse("forever: bra forever;"),
        Err(Obstacle::ControlFlow)
    ));
}

/// Each byte that the sweep touches, with each owner that touches it.
fn enumerate(sweep: &Sweep) -> Vec<(i64, [i64; 2])> {
    let steps = |span: Span| (span.first..=span.last).map(move |step| (step, step * span.stride));
    let mut touched = Vec::new();
    for (x, along_x) in steps(sweep.owners[0]) {
        for (y, along_y) in steps(sweep.owners[1]) {
            for (_, other) in steps(sweep.others[0]) {
                touched.extend(
                    (0..i64::from(sweep.bytes))
                        .map(|byte| (sweep.offset + along_x + along_y + other + byte, [x, y])),
                );
            }
        }
    }
    touched
}

#[test]
fn owners_are_said_to_be_kept_only_where_counting_every_byte_agrees() {
    let mut state = 1u64;
    let mut pick = |choices: &[i64]| {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        choices[(state >> 33) as usize % choices.len()]
    };
    let mut proved = 0;
    for _ in 0..20_000 {
        let strides = [pick(&[0, 2, 4, -4, 8]), pick(&[0, 4, 12, 16, 32])];
        let [a, b] = [(); 2].map(|()| {
            let (offset, bytes, other) = (
                pick(&[0, 0, 0, 2, 4, 96]),
                pick(&[1, 2, 4]) as u32,
                pick(&[0, 1, 16, 96, -96]),
            );
            let mut span = |stride| {
                let first = pick(&[0, 0, 1]);
                Span {
                    stride: pick(&[stride, stride, stride, 4]),
                    first,
                    last: first + pick(&[0, 1, 2]),
                }
            };
            Sweep {
                offset,
                bytes,
                owners: strides.map(&mut span).into_iter().collect(),
                others: [span(other)].into_iter().collect(),
            }
        });
        if a.keeps_owners(&b) {
            let mut owners = HashMap::<_, Vec<_>>::new();
            enumerate(&a)
                .into_iter()
                .for_each(|(byte, owner)| owners.entry(byte).or_default().push(owner));
            let shared: Vec<_> = enumerate(&b)
                .into_iter()
                .filter(|(byte, _)| owners.contains_key(byte))
                .collect();
            assert!(
                shared
                    .iter()
                    .all(|(byte, owner)| owners[byte].iter().all(|first| first == owner)),
                "{a:?}\n{b:?}"
            );
            proved += usize::from(!shared.is_empty());
        }
    }
    assert!(proved > 200, "only {proved} overlapping pairs were proved");
}

//! The checks that are always on.

use cuweft_cpu::Launch;

use crate::{kernel, module, run, shape};

fn fault(declarations: &str, body: &str) -> String {
    let launch = Launch {
        step_limit: Some(100_000),
        ..shape(1, 64)
    };
    let message = run(&kernel(declarations, body), launch)
        .unwrap_err()
        .to_string();
    let healthy = kernel("", "bar.sync 0; st.u32 [%mine], 1;");
    assert_eq!(run(&healthy, shape(1, 64)).unwrap(), [1; 64]);
    message
}

#[test]
fn a_report_names_kernel_line_thread_buffer_and_offset() {
    assert_eq!(
        fault(".file 1 \"a.cu\"", ".loc 1 42 0\nst.u32 [%mine+8], 1;"),
        "kernel `k`, PTX line 11 (a.cu:42), thread (62, 0, 0) of block (0, 0, 0): \
         out-of-bounds access: 4 bytes at offset 256 of `out` (256 bytes)"
    );
}

#[test]
fn each_mistake_is_named() {
    for (body, expected) in [
        (
            "ld.u32 %r1, [%mine+2];",
            "misaligned access: 4 bytes at offset 2 of `out`",
        ),
        (
            "ld.v2.u32 {%r1, %r2}, [%mine];",
            "misaligned access: 8 bytes at offset 4 of `out`",
        ),
        ("ld.u32 %r1, [0];", "address 0x0, which is in no buffer"),
        (
            "st.shared.u32 [b], 1; st.shared.u32 [a+8], 1;",
            "offset 8 of `a` (8 bytes)",
        ),
        (
            "st.shared.u32 [a], 1; st.shared.u32 [b+-4], 1;",
            "offset -4 of `b` (8 bytes)",
        ),
        (
            "st.shared.u32 [dynamic], 1;",
            "of dynamic shared memory (0 bytes)",
        ),
        (
            ".local .u32 l[16]; st.local.u32 [l+64], 1;",
            "offset 64 of local memory",
        ),
        ("ld.param.u32 %r1, [out+8];", "offset 8 of the parameters"),
        ("bar.sync 16;", "a barrier's number must be below 16"),
        ("bar.sync 1, 96;", "a barrier can never complete"),
        (
            "shr.u32 %r1, %t, 5; bar.sync %r1;",
            "a barrier can never complete",
        ),
        (
            "setp.eq.u32 %p0, %t, 0; @%p0 bar.warp.sync -1; bar.sync 0;",
            "can never complete",
        ),
        (
            "barrier.cluster.wait;",
            "a cluster barrier can never complete",
        ),
        (
            "forever: bra forever;",
            "the step limit of 100000 instructions was reached",
        ),
        ("call endless;", "stack overflow"),
        ("call %out;", "which is no device function"),
        ("trap;", "trap"),
    ] {
        let declarations = ".shared .u32 a[2], b[2]; .extern .shared .u32 dynamic[];
                            .func endless() { call endless; }";
        let message = fault(declarations, body);
        assert!(message.contains(expected), "{body}: {message}");
    }
}

#[test]
fn a_fault_ends_the_blocks_that_wait_for_it() {
    let body = "setp.eq.u32 %p0, %b, 90; @%p0 trap;
                spin: ld.volatile.u32 %r1, [%out]; setp.eq.u32 %p0, %r1, 0; @%p0 bra spin;";
    let fault = run(&kernel("", body), shape(100, 1024)).unwrap_err();
    assert_eq!(fault.site.unwrap().block, [90, 0, 0]);
}

#[test]
fn limits_are_refused_before_anything_runs() {
    for (body, expected) in [
        (
            ".local .b8 l[600000]; st.local.b8 [l], 1;",
            "local memory exceeds 524288 bytes",
        ),
        (
            ".shared .b8 s[1 << 30]; st.shared.b8 [s], 1;",
            "shared memory exceeds",
        ),
        (
            "call elsewhere;",
            "the function `elsewhere` is not defined in this module",
        ),
    ] {
        let refusal = module("", body).kernel("k").unwrap_err().to_string();
        assert!(refusal.contains(expected), "{refusal}");
    }
    let taking = |bytes: u32| {
        module(
            &format!(".entry wide(.param .b8 p[{bytes}]) {{ ret; }}"),
            "",
        )
        .kernel("wide")
    };
    assert!(taking(32_764).is_ok());
    let refusal = taking(32_765).unwrap_err().to_string();
    assert!(
        refusal.contains("32765 bytes; the limit is 32764"),
        "{refusal}"
    );
    let declares_many = kernel(
        "",
        ".reg .b32 %x<4000000000>; mov.b32 %x3999999999, 7; st.u32 [%mine], %x3999999999;",
    );
    assert_eq!(run(&declares_many, shape(1, 1)).unwrap(), [7]);
}

#[test]
fn the_addresses_of_threads_that_skip_an_access_do_not_matter() {
    let shifted = kernel("", "setp.gt.u32 %p0, %t, 0; @%p0 st.u32 [%mine+-4], %t;");
    for checked in [false, true] {
        assert_eq!(
            run(
                &shifted,
                Launch {
                    checked,
                    ..shape(1, 4)
                }
            )
            .unwrap(),
            [1, 2, 3, 0]
        );
    }
}

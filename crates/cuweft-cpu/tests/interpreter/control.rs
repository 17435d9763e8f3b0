//! Divergence, calls, barriers, and threads that wait for each other.

use cuweft_cpu::Launch;

use crate::{kernel, module, run, shape};

fn each(count: u32, value: impl Fn(u32) -> u32) -> Vec<u32> {
    (0..count).map(value).collect()
}

#[test]
fn threads_leave_a_loop_one_by_one_and_meet_again() {
    let sums = kernel(
        "",
        "mov.u32 %r1, 0; mov.u32 %r2, %t;
         again: setp.eq.u32 %p0, %r2, 0; @%p0 bra done;
         add.u32 %r1, %r1, %r2; sub.u32 %r2, %r2, 1; bra again;
         done: activemask.b32 %r3; popc.b32 %r3, %r3; add.u32 %r1, %r1, %r3; st.u32 [%mine], %r1;",
    );
    let together = |t| if t < 64 { 32 } else { 6 };
    let expected = each(70 * 300, |i| (0..=i % 70).sum::<u32>() + together(i % 70));
    assert_eq!(run(&sums, shape(300, 70)).unwrap(), expected);
}

#[test]
fn a_register_may_hold_constants_and_other_values_in_turn() {
    let mixed = kernel(
        "",
        "mov.u32 %r1, 3; add.u32 %r1, %r1, 4; add.u32 %r1, %r1, %t; mov.u32 %r2, %r1;
         mov.u32 %r1, 10; mul.lo.u32 %r2, %r2, %r1;
         mov.u32 %r3, 1; setp.lt.u32 %p0, %t, 2; @%p0 mov.u32 %r3, 2; add.u32 %r2, %r2, %r3;
         mov.u32 %r4, 100; @%p0 bra join; mov.u32 %r4, 200;
         join: mov.u32 %r5, 0;
         again: add.u32 %r2, %r2, %r4; mov.u32 %r4, 1000;
         add.u32 %r5, %r5, 1; setp.lt.u32 %p1, %r5, 2; @%p1 bra again; st.u32 [%mine], %r2;",
    );
    assert_eq!(run(&mixed, shape(1, 3)).unwrap(), [1172, 1182, 1291]);
}

#[test]
fn recursion_keeps_each_call_apart() {
    let fibonacci = kernel(
        ".func (.param .b32 r) f(.param .b32 n) {
           .reg .b32 a, b; .reg .pred p; .param .b32 x; .param .b32 y;
           ld.param.b32 a, [n]; st.param.b32 [r], a; setp.lt.u32 p, a, 2; @p ret;
           sub.u32 a, a, 1; st.param.b32 [x], a; call (y), f, (x); ld.param.b32 b, [y];
           sub.u32 a, a, 1; st.param.b32 [x], a; call (y), f, (x); ld.param.b32 a, [y];
           add.u32 a, a, b; st.param.b32 [r], a; }",
        "call (%r1), f, (%t); st.u32 [%mine], %r1;",
    );
    assert_eq!(
        run(&fibonacci, shape(1, 10)).unwrap(),
        [0, 1, 1, 2, 3, 5, 8, 13, 21, 34]
    );
}

#[test]
fn a_shuffle_pairs_up_across_branches() {
    let swap = kernel(
        "",
        "and.b32 %r1, %t, 1; setp.eq.u32 %p0, %r1, 0; @%p0 bra even;
         shfl.sync.bfly.b32 %r2, %t, 1, 31, -1; st.u32 [%mine], %r2; ret;
         even: add.u32 %r4, %t, 100; shfl.sync.bfly.b32 %r3, %r4, 1, 31, -1; st.u32 [%mine], %r3;",
    );
    assert_eq!(
        run(&swap, shape(1, 64)).unwrap(),
        each(64, |t| (t ^ 1) + t % 2 * 100)
    );
}

#[test]
fn teams_have_their_own_barriers() {
    // Each team of 64 counts its members at its own barrier, as often as its number says.
    let teams = kernel(
        "",
        "shr.u32 %r1, %t, 6; mov.u32 %r2, 0; mov.u32 %r3, 0; setp.eq.u32 %p1, %t, %t;
         again: bar.red.popc.u32 %r4, %r1, 64, %p1; add.u32 %r3, %r3, %r4;
         add.u32 %r2, %r2, 1; setp.le.u32 %p0, %r2, %r1; @%p0 bra again;
         bar.sync 15; st.u32 [%mine], %r3;",
    );
    assert_eq!(
        run(&teams, shape(1, 256)).unwrap(),
        each(256, |t| 64 * (t / 64 + 1))
    );
}

#[test]
fn threads_of_one_warp_take_a_lock_in_turn() {
    let locked = kernel(
        "",
        "spin: atom.acquire.cas.b32 %r1, [%out], 0, 1; setp.ne.u32 %p0, %r1, 0; @%p0 bra spin;
         ld.u32 %r2, [%out+4]; add.u32 %r2, %r2, 1; st.u32 [%out+4], %r2;
         st.release.gpu.u32 [%out], 0;",
    );
    assert_eq!(run(&locked, shape(5, 40)).unwrap()[..2], [0, 200]);
}

#[test]
fn blocks_may_wait_for_blocks_that_have_not_started() {
    let gather = kernel(
        "",
        "red.add.u32 [%out], 1;
         spin: ld.acquire.gpu.u32 %r1, [%out]; setp.lt.u32 %p0, %r1, 600; @%p0 bra spin;
         red.add.u32 [%out+4], 2;",
    );
    assert_eq!(run(&gather, shape(300, 2)).unwrap()[..2], [600, 1200]);
}

#[test]
fn a_cluster_shares_its_shared_memory() {
    let neighbour = kernel(
        ".shared .u32 s;",
        "st.shared.u32 [s], %b; barrier.cluster.arrive; barrier.cluster.wait;
         mov.u32 %r1, %cluster_ctarank; xor.b32 %r1, %r1, 3; mapa.shared::cluster.u32 %r2, s, %r1;
         ld.shared::cluster.u32 %r3, [%r2]; st.u32 [%mine], %r3;
         barrier.cluster.arrive; barrier.cluster.wait;",
    );
    let launch = Launch {
        cluster: Some([4, 1, 1]),
        ..shape(8, 33)
    };
    assert_eq!(
        run(&neighbour, launch).unwrap(),
        each(8 * 33, |i| (i / 33) ^ 3)
    );
}

#[test]
fn module_variables_are_initialized_once() {
    let counter = kernel(
        ".global .u32 grid[2][2] = {{1}, {7, 8}}; .global .u64 pointer = generic(grid)+8;",
        "ld.global.u64 %rd1, [pointer]; atom.add.u32 %r1, [%rd1], 1; st.u32 [%mine], %r1;",
    );
    assert_eq!(
        [0, 1].map(|_| run(&counter, shape(1, 1)).unwrap()[0]),
        [7, 8]
    );
}

#[test]
fn an_unknown_instruction_costs_only_its_kernel() {
    let module = module(".entry other() { frob.b32; }", "st.u32 [%mine], 5;");
    let refusal = module.kernel("other").unwrap_err().to_string();
    assert_eq!(
        refusal,
        "`frob.b32` on PTX line 4: the instruction is not known"
    );
    assert_eq!(run(&module.kernel("k").unwrap(), shape(1, 1)).unwrap(), [5]);
}

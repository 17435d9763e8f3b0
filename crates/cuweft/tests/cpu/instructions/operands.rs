//! The values that each form is tried on: every pair of edge cases, then random ones.

/// Threads, and so tries, for each form.
pub(super) const TRIES: usize = 4096;
/// Edge cases of each kind.
const EDGES: usize = 32;

/// SplitMix64's output function.
pub(super) fn mix(seed: u64) -> u64 {
    let z = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}

/// The widths of a floating-point kind's exponent and fraction.
pub(super) fn format_of(kind: &str) -> (u32, u32) {
    match kind {
        "f16" => (5, 10),
        "bf16" => (8, 7),
        "f32" | "angle" => (8, 23),
        "f64" => (11, 52),
        _ => panic!("{kind} is no kind of operand"),
    }
}

/// The values of the operand at `position`.
pub(super) fn column(kind: &str, position: usize) -> Vec<u64> {
    let value = |i: usize| {
        let random = mix((3 * i + position) as u64);
        let edge = [
            i % EDGES,
            (i / EDGES + i * 5) % EDGES,
            random as usize % EDGES,
        ][position];
        let edge = (i < EDGES * EDGES).then_some(edge);
        match kind {
            "count" => [random % 70, random % 256][usize::from(i.is_multiple_of(8))],
            "angle" => (((random % 2_000_001) as f32 / 1e6 - 1.0) * std::f32::consts::PI)
                .to_bits()
                .into(),
            "i16" => integer(16, edge, random),
            "i32" => integer(32, edge, random),
            "i64" => integer(64, edge, random),
            "f16" | "bf16" => float(kind, edge, random) | float(kind, None, mix(random)) << 16,
            _ => float(kind, edge, random),
        }
    };
    (0..TRIES).map(value).collect()
}

fn integer(bits: u32, edge: Option<usize>, random: u64) -> u64 {
    let Some(edge) = edge else {
        // Half are small, of any magnitude.
        let shift = mix(random) % 128;
        return (random as i64 >> shift.saturating_sub(64)) as u64;
    };
    let power = [0, 1, 7, 8, 15, 24 % bits, 31 % bits, bits - 1][edge / 4];
    [
        1 << power,
        (1 << power) - 1,
        (1u64 << power).wrapping_neg(),
        (1 << power) + 1,
    ][edge % 4]
}

fn float(kind: &str, edge: Option<usize>, random: u64) -> u64 {
    let (exponent_bits, fraction_bits) = format_of(kind);
    let (top, ones) = ((1u64 << exponent_bits) - 1, (1u64 << fraction_bits) - 1);
    let (one, half) = (top / 2, ones / 2 + 1);
    let edges = [
        (0, 0),
        (0, 1),
        (0, ones),
        (1, 0),
        (one - 1, 0),
        (one - 1, ones),
        (one, 0),
        (one, 1),
        (one, half),
        (one + 1, half / 2),
        (one + 15, ones),
        (one + 31, 0),
        (top - 1, ones),
        (top, 0),
        (top, half + 5),
        (top, 3),
    ];
    // Random values cluster where formats and integers end, and often lie on a tie.
    let centres = [
        one,
        one,
        one,
        1,
        top - 2,
        one / 2,
        one.saturating_sub(20),
        one.saturating_sub(135),
        one + 12,
        one + 58,
        one + 125,
    ];
    let choice = mix(random);
    let exponent =
        (centres[choice as usize % centres.len()] + (choice >> 8) % 17).saturating_sub(8);
    let zeros = (choice >> 16) % 2 * ((choice >> 24) % u64::from(fraction_bits));
    let drawn = (exponent.min(top - 1), (random & ones) >> zeros << zeros);
    let (exponent, fraction) = edge.map_or(drawn, |edge| edges[edge / 2]);
    let sign = edge.map_or(random >> 63, |edge| edge as u64 % 2);
    (sign << exponent_bits | exponent.min(top)) << fraction_bits | fraction
}

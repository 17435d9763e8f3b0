//! Values that follow patterns across threads, against running each thread on its own.

use cuweft_cpu::Launch;
use cuweft_ptx::code::{Code, Op, Special, Value};
use fastrand::Rng;

use crate::{kernel, run, shape, text};

/// Numbers at which something wraps, crosses or changes within a block.
const EDGES: [i64; 20] = [
    0,
    1,
    2,
    3,
    5,
    -1,
    -2,
    31,
    32,
    63,
    100,
    -100,
    255,
    0x7fc0,
    0xffc0,
    1 << 24,
    1 << 31,
    (1 << 31) - 50,
    (1 << 32) - 1,
    i64::MAX - 50,
];

const BLOCKS: [[u32; 3]; 9] = [
    [1, 1, 1],
    [2, 1, 1],
    [33, 1, 1],
    [70, 1, 1],
    [128, 1, 1],
    [1, 70, 1],
    [1, 1, 40],
    [16, 5, 1],
    [3, 4, 5],
];

struct Writer(Rng);

impl Writer {
    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.0.usize(..options.len())]
    }

    fn register(&mut self, bits: u32) -> String {
        let family = if bits == 64 { "rd" } else { "r" };
        format!("%{family}{}", self.0.u32(1..5))
    }

    fn operand(&mut self, bits: u32) -> String {
        match self.0.u32(..6) {
            0..3 => self.pick(&EDGES).to_string(),
            3 if bits == 32 => "%t".into(),
            _ => self.register(bits),
        }
    }

    fn predicate(&mut self) -> String {
        format!("%p{}", self.0.u32(..3))
    }

    fn guard(&mut self) -> String {
        format!("@{}{}", self.pick(&["", "!"]), self.predicate())
    }

    fn instruction(&mut self) -> String {
        let (bits, sign) = (self.pick(&[32, 32, 64]), self.pick(&["s", "u"]));
        let (d, a) = (self.register(bits), self.register(bits));
        let (b, c) = (self.operand(bits), self.operand(bits));
        let (narrow, small, wide) = (self.register(32), self.operand(32), self.register(64));
        let (p, q, r) = (self.predicate(), self.predicate(), self.predicate());
        match self.0.u32(..20) {
            0..3 => {
                let op = self.pick(&["add", "sub", "mul.lo", "min", "max", "div", "rem"]);
                format!("{op}.{sign}{bits} {d}, {a}, {b}")
            }
            3 => format!("{}.b{bits} {d}, {a}, {b}", self.pick(&["and", "and", "or"])),
            4 => format!("mad.lo.{sign}{bits} {d}, {a}, {b}, {c}"),
            5 => format!("mul.wide.{sign}32 {wide}, {narrow}, {small}"),
            6 => format!("shl.b{bits} {d}, {a}, {small}"),
            7 => format!("shr.{sign}{bits} {d}, {a}, {small}"),
            8 => format!("{}{bits} {d}, {a}", self.pick(&["neg.s", "not.b"])),
            9 => {
                let to = self.pick(&["s8", "u16", "s16", "s32", "u32", "s64", "u64"]);
                let from = self.pick(&[8, 16, bits, bits]);
                format!("cvt.{to}.{sign}{from} {wide}, {a}")
            }
            10..13 => {
                let test = self.pick(&["eq", "ne", "lt", "le", "gt", "ge"]);
                format!("setp.{test}.{sign}{bits} {p}, {a}, {b}")
            }
            13 => format!("{}.pred {p}, {q}, {r}", self.pick(&["and", "or", "xor"])),
            14 => format!("selp.b{bits} {d}, {b}, {c}, {p}"),
            15 => format!(
                "mad.wide.{sign}32 {wide}, {narrow}, {small}, {}",
                self.operand(64)
            ),
            16 => format!("mov.b{bits} {d}, {b}"),
            17 => format!("mov.u32 {narrow}, %tid.{}", self.pick(&["x", "y", "z"])),
            18 => {
                let op = self.pick(&["add", "mul.lo", "min", "div", "rem"]);
                let half = self.pick(&EDGES) as i16;
                format!(
                    "cvt.u16.u32 %h, {narrow}; {op}.{sign}16 %h, %h, {half};
                     mul.wide.{sign}16 {narrow}, %h, -3"
                )
            }
            _ => format!("mad.lo.u32 {narrow}, %t, {small}, {}", self.pick(&EDGES)),
        }
    }

    /// Guarded instructions and branches in a loop, and then a digest of all registers.
    fn body(&mut self, [x, y, _]: [u32; 3]) -> String {
        let mut body = format!(
            ".reg .b16 %h; .reg .u32 %left; mov.u16 %h, 7;
             mov.u32 %r1, %tid.y; mov.u32 %r2, %tid.z;
             mad.lo.u32 %r1, %r2, {y}, %r1; mad.lo.u32 %t, %r1, {x}, %t;
             mad.wide.u32 %mine, %t, 4, %out;\n"
        );
        for n in 1..5 {
            let (step, start) = (self.pick(&[0, 1, 1, -1, 4]), self.pick(&EDGES));
            body += &format!("mad.lo.s32 %r{n}, %t, {step}, {start}; cvt.s64.s32 %rd{n}, %r{n};\n");
        }
        body += "setp.lt.u32 %p0, %t, 40; setp.eq.u32 %p1, %t, 3; setp.eq.u32 %p2, %b, 0;\n";
        let passes = [
            "mov.u32 %left, 0",
            "mov.u32 %left, 2",
            "rem.u32 %left, %t, 3",
            "div.u32 %left, %t, 50",
        ];
        body += &format!("{}; again:\n", self.pick(&passes));
        for label in 0..3 {
            body += &format!("{} bra skip{label};\n", self.guard());
            for index in 0..6 {
                let guard = if self.0.u32(..5) == 0 {
                    self.guard()
                } else {
                    String::new()
                };
                body += &format!("{guard} {};\n", self.instruction());
                if index == label {
                    body += &format!("skip{label}:\n");
                }
            }
        }
        body += "setp.ne.u32 %p3, %left, 0; sub.u32 %left, %left, 1; @%p3 bra again;\n";
        body += "mov.u32 %r5, 0;\n";
        for n in 1..5 {
            body += &format!(
                "mov.b64 {{%r6, %r7}}, %rd{n}; selp.u32 %r8, 1, 0, %p{};
                 mad.lo.u32 %r5, %r5, 31, %r6; mad.lo.u32 %r5, %r5, 31, %r7;
                 mad.lo.u32 %r5, %r5, 31, %r8; mad.lo.u32 %r5, %r5, 31, %r{n};\n",
                n % 3
            );
        }
        body + "st.u32 [%mine], %r5;"
    }
}

/// What one thread of block 0 stores.
fn alone(code: &Code, [x, y, _]: [u32; 3], thread: u32) -> u32 {
    let tid = [thread % x, thread / x % y, thread / x / y];
    let (mut registers, mut pc) = (vec![0; code.registers.len()], 0);
    loop {
        let step = &code.steps[pc];
        pc += 1;
        let value = |value: &Value| match *value {
            Value::Reg(register) => registers[register.0 as usize],
            Value::Constant(bits) => bits,
            Value::Special(Special::Tid(axis)) => tid[usize::from(axis)].into(),
            Value::Special(_) | Value::Symbol(..) => 0,
        };
        match (&step.op, step.guard) {
            (_, Some(guard)) if (value(&Value::Reg(guard.register)) & 1 == 1) == guard.negated => {}
            (
                Op::Compute {
                    operation,
                    dst,
                    args,
                },
                _,
            ) => {
                let args: Vec<_> = args.iter().map(value).collect();
                registers[dst.0 as usize] = operation.evaluate(&args);
            }
            (Op::Branch(target), _) => pc = *target,
            (Op::Store { values, .. }, _) => return value(&values[0]) as u32,
            _ => {}
        }
    }
}

#[test]
fn random_integer_programs_give_what_each_thread_gets_alone() {
    for seed in 0..1000 {
        let mut writer = Writer(Rng::with_seed(seed));
        let block = writer.pick(&BLOCKS);
        let (body, threads) = (writer.body(block), block.iter().product());
        let ptx = cuweft_ptx::parse(&text("", &body)).unwrap();
        let code = cuweft_ptx::decode(ptx.kernel("k").unwrap());
        let expected: Vec<_> = (0..threads)
            .map(|thread| alone(&code, block, thread))
            .collect();
        let actual = run(&kernel("", &body), Launch::new([1; 3], block, &[])).unwrap();
        assert_eq!(actual, expected, "seed {seed}:\n{body}");
    }
}

/// The checker looks at each thread's access, so it never takes the short way.
#[test]
fn evenly_spaced_accesses_give_the_results_and_faults_of_single_ones() {
    let (mut writer, mut faults) = (Writer(Rng::with_seed(1)), 0);
    for _ in 0..200 {
        let (ty, bytes) =
            writer.pick(&[("s8", 1), ("u16", 2), ("s16", 2), ("u32", 4), ("v2.u32", 8)]);
        let data = if bytes == 8 { "{%r3, %r4}" } else { "%r3" };
        let space = writer.pick(&["shared", "local"]);
        let (first, last) = (writer.pick(&[0, 0, 5, 32]), writer.pick(&[5, 63, 68, 69]));
        let mut place = |steps: &[i32]| {
            let (step, start) = (writer.pick(steps), writer.pick(&[0, 0, 69, 138, 187]));
            let skew = writer.pick(&[0, 0, 0, 0, 0, 0, 0, 1]);
            format!(
                "mad.lo.s32 %r2, %t, {}, %r1; add.u32 %r2, %r2, {};",
                step * bytes + skew,
                start * bytes
            )
        };
        let body = format!(
            ".{space} .align 8 .b8 v[{size}]; mov.u32 %r1, v; mov.u32 %r5, 0;
             clear: add.u32 %r2, %r1, %r5; st.volatile.{space}.u8 [%r2], %r5;
             add.u32 %r5, %r5, 1; setp.lt.u32 %p0, %r5, {size}; @%p0 bra clear;
             setp.ge.u32 %p0, %t, {first}; setp.le.and.u32 %p0, %t, {last}, %p0;
             mul.lo.u32 %r3, %t, 0x1234567; not.b32 %r4, %r3;
             bar.sync 0; {} @%p0 st.volatile.{space}.{ty} [%r2], {data};
             bar.sync 0; {} @%p0 ld.{space}.{ty} {data}, [%r2];
             mad.lo.u32 %r3, %r4, 31, %r3; st.u32 [%mine], %r3;",
            place(&[0, 1, 1, 1, 2, -1]),
            place(&[0, 1, 1, 1, -1, -2, 1 << 27]),
            size = 256 * bytes,
        );
        let (kernel, plain) = (kernel("", &body), shape(1, 70));
        let outcome = run(&kernel, plain);
        assert_eq!(
            outcome,
            run(
                &kernel,
                Launch {
                    checked: true,
                    ..plain
                }
            ),
            "{body}"
        );
        faults += u32::from(outcome.is_err());
    }
    assert!((40..160).contains(&faults), "{faults} faults");
}

//! Mutated PTX must give an error or a result, never a panic or a hang.
//!
//! Each test tries a fixed few hundred cases. `CUWEFT_FUZZ_SECONDS` makes it go on for that long
//! with fresh ones.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cuweft_cpu::Launch;
use cuweft_cpu::memory::Allocation;
use fastrand::Rng;

const SYNTAX: &str = include_str!("syntax.ptx");
const NUMBERS: [&str; 12] = [
    "0",
    "1",
    "-1",
    "3",
    "16",
    "32",
    "64",
    "255",
    "0x7fffffff",
    "0x100000000",
    "0x7fffffffffffffff",
    "0x8000000000000000",
];

/// Modules of one kernel each: the planted bugs, every instruction form, and the rarer syntax.
fn seeds() -> [Vec<String>; 3] {
    let mut planted = include_str!("planted.ptx").split(".visible .entry");
    let header = planted.next().unwrap();
    let planted = planted
        .map(|kernel| format!("{header}.entry{kernel}"))
        .collect();
    [
        planted,
        crate::instructions::single_forms(),
        vec![SYNTAX.to_owned()],
    ]
}

/// Runs `check` on mutations, and prints how many got as far as it hoped.
fn fuzz(mutate: fn(&mut Rng, &mut String, &str), check: fn(&mut Rng, &str) -> bool) {
    let seconds = std::env::var("CUWEFT_FUZZ_SECONDS")
        .ok()
        .map(|text| text.parse().unwrap());
    let deadline = Instant::now() + Duration::from_secs(seconds.unwrap_or(0));
    let mut rng = if seconds.is_some() {
        Rng::new()
    } else {
        Rng::with_seed(1)
    };
    let seeds = seeds();
    let (mut cases, mut accepted) = (0, 0);
    while cases < 400 || Instant::now() < deadline {
        let [text, donor] = [(); 2].map(|()| {
            let family = &seeds[rng.usize(..seeds.len())];
            &family[rng.usize(..family.len())]
        });
        let mut text = text.clone();
        (0..rng.usize(1..4)).for_each(|_| mutate(&mut rng, &mut text, donor));
        let outcome = catch_unwind(AssertUnwindSafe(|| check(&mut rng, &text)));
        accepted += u64::from(outcome.unwrap_or_else(|_| panic!("the case was:\n{text}")));
        cases += 1;
    }
    println!("{cases} cases, {accepted} accepted");
    assert!(
        accepted * 20 > cases,
        "the mutations are too coarse to test much"
    );
}

fn span(rng: &mut Rng, text: &str, longest: usize) -> std::ops::Range<usize> {
    let start = text.floor_char_boundary(rng.usize(..=text.len()));
    start..text.floor_char_boundary(start + rng.usize(..=longest))
}

fn mutate_characters(rng: &mut Rng, text: &mut String, donor: &str) {
    let replacement = match rng.u8(..5) {
        0 => String::new(),
        1 => rng.char(..).to_string(),
        2 => char::from(rng.u8(..128))
            .to_string()
            .repeat(1 << rng.choice([0, 0, 1, 12]).unwrap()),
        3 => NUMBERS[rng.usize(..NUMBERS.len())].to_owned(),
        _ => donor[span(rng, donor, 40)].to_owned(),
    };
    let longest = if rng.u8(..20) == 0 { text.len() } else { 4 };
    text.replace_range(span(rng, text, longest), &replacement);
}

/// Swaps a word for another of its sort, copies a line or guards one, so that much still runs.
fn mutate_words(rng: &mut Rng, text: &mut String, donor: &str) {
    let is_word = |c: char| c.is_ascii_alphanumeric() || "_$%".contains(c);
    let at = rng.usize(..text.len());
    if rng.u8(..5) == 0 {
        let guard = if text.contains("%cp") {
            " @%cp"
        } else {
            " @%p1"
        };
        return text.insert_str(text[..at].rfind(';').map_or(0, |end| end + 1), guard);
    }
    if rng.u8(..4) == 0 {
        let source = if rng.bool() { text.as_str() } else { donor };
        let line = format!(
            "{}\n",
            rng.choice(source.lines().collect::<Vec<_>>()).unwrap()
        );
        return text.insert_str(text[..at].rfind('\n').map_or(0, |end| end + 1), &line);
    }
    let start = text[..at].trim_end_matches(is_word).len();
    let end = text.len() - text[at..].trim_start_matches(is_word).len();
    let sort =
        |text: &str, start: usize| (text[..start].ends_with('.'), text[start..].starts_with('%'));
    let source = if text[start..].starts_with('%') {
        text.as_str()
    } else {
        donor
    };
    let starts = source
        .match_indices(|c| !is_word(c))
        .map(|(before, _)| before + 1);
    let peers = starts.filter(|&other| {
        source[other..].starts_with(is_word) && sort(source, other) == sort(text, start)
    });
    let peer = rng
        .choice(peers.collect::<Vec<_>>())
        .and_then(|other| source[other..].split(|c| !is_word(c)).next());
    let is_number = text[start..].starts_with(|c: char| c.is_ascii_digit());
    let word = if is_number { rng.choice(NUMBERS) } else { peer }
        .unwrap_or_default()
        .to_owned();
    if start < end {
        text.replace_range(start..end, &word);
    }
}

#[test]
fn the_parser_survives_and_what_it_accepts_prints_back() {
    fuzz(mutate_characters, |_, text| match cuweft_ptx::parse(text) {
        Ok(module) => {
            let printed = module.to_string();
            assert_eq!(cuweft_ptx::parse(&printed).unwrap().to_string(), printed);
            module
                .functions()
                .for_each(|function| drop(cuweft_ptx::decode(function)));
            true
        }
        Err(error) => {
            assert!(error.line as usize <= text.lines().count() + 1, "{error}");
            false
        }
    });
}

#[test]
fn the_interpreter_survives() {
    fuzz(mutate_words, |rng, text| run(rng, text).is_some());
}

fn run(rng: &mut Rng, text: &str) -> Option<()> {
    let ptx = Arc::new(cuweft_ptx::parse(text).ok()?);
    let name = &ptx.kernels().next()?.name;
    let kernel = cuweft_cpu::Module::load(Arc::clone(&ptx))
        .ok()?
        .kernel(name)
        .ok()?;
    let buffer = Allocation::new(4096, "buffer").unwrap();
    let stride = if rng.bool() { 1 } else { 4 };
    let contents: Vec<_> = (0..4096)
        .map(|i| rng.u8(..) * u8::from(i % stride == 0))
        .collect();
    cuweft_cpu::memory::write(buffer.address(), &contents).unwrap();
    let parameters = buffer.address().to_le_bytes().repeat(8);
    let block = rng.choice([[1, 1, 1], [64, 1, 1], [7, 3, 2]]).unwrap();
    let launch = Launch {
        cluster: rng.bool().then_some([2, 1, 1]),
        shared_bytes: 64,
        print: &|_| (),
        step_limit: Some(2000),
        checked: rng.bool(),
        ..Launch::new([2, 1, 1], block, &parameters)
    };
    drop(kernel.launch(&launch).map_err(|fault| fault.to_string()));
    Some(())
}

//! Misuse that the types prevent, with the compiler's words pinned.

#[test]
#[ignore = "needs cargo, and the messages of the minimum Rust version"]
fn with_cargo_misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/misuse/*.rs");
}

//! Misuse that the types prevent, with the compiler's words pinned.

#[test]
fn with_cargo_misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/misuse/*.rs");
}

use cuweft_ptx::code::{Code, Op};
use cuweft_ptx::{decode, parse};

fn decoded(body: &str) -> Code {
    let text = format!(
        ".version 8.4\n.target sm_90\n.address_size 64\n.entry k() {{ .reg .b32 %r<4>;\n{body} }}"
    );
    decode(parse(&text).unwrap().kernel("k").unwrap())
}

#[test]
fn modifiers_may_come_in_any_order() {
    let [first, second] = ["add.rz.ftz.sat.f32", "add.f32.sat.rz.ftz"]
        .map(|mnemonic| decoded(&format!("{mnemonic} %r0, %r1, 1.0;")));
    assert_eq!(first.unsupported(), None);
    assert_eq!(format!("{first:?}"), format!("{second:?}"));
}

#[test]
fn scopes_keep_their_names_apart() {
    let scope = "{ .reg .b32 %r1; bra L; L: mov.b32 %r1, %r2; }";
    let code = decoded(&format!("{scope} {scope}"));
    let [first, second] = [1, 3].map(|i| &code.steps[i].op);
    assert_ne!(first.outputs(), second.outputs());
    assert_eq!(first.inputs(), second.inputs());
    assert_eq!([0, 2].map(|i| code.steps[i].op.targets()[0]), [1, 3]);
}

#[test]
fn what_is_not_understood_is_named_with_its_line() {
    for (body, message) in [
        (
            "frob.b32 %r0;",
            "`frob.b32` on PTX line 5: the instruction is not known",
        ),
        (
            "add.odd.s32 %r0, 1, 2;",
            "the modifier `.odd` is not supported",
        ),
        ("add.s32 %r0, 1;", "expected 3 operands, found 2"),
        (
            "mov.b32 %r4, 1;",
            "`%r4` is neither declared nor a supported special register",
        ),
        ("bra nowhere;", "`nowhere` is not a label"),
    ] {
        let code = decoded(&format!("{body} exit;"));
        let found = code.unsupported().unwrap().to_string();
        assert!(found.ends_with(message), "{found}");
        assert!(matches!(code.steps[1].op, Op::Exit));
    }
}

use cuweft_ptx::syntax::{Literal, Operand, SourceLocation, Statement};
use cuweft_ptx::{MAX_NESTING, parse};

const HEADER: &str = ".version 8.4\n.target sm_90a, debug\n.address_size 64\n";

const SAMPLE: &str = r#"// Größe
.version 8.4
.target sm_90a
.address_size 64
.extern .func (.param .b32 r) vprintf(.param .b64 a, .param .b64 b);
.global .align 4 .s32 table[][2] = {{-1, 2}, {3, 0x4}, {5, 6}};
.global .u64 pointer = generic(table)+4;
.extern .shared .align 16 .b8 dynamic[];
.visible .entry k(.param .u8 a, .param .u64 .ptr.global.align 1 p, .param .align 16 .b8 s[20])
.maxntid 128, 2
{
    .reg .b32 %r<4>, t; /* two
    lines */
    .loc 1 7 3
L:  @!p ld.shared::cta.v2.b32 {%r1, _}, [dynamic+-8];
    { .reg .pred p; shfl.sync.down.b32 %r1|p, %r2, (1 << 4) - 1, 31, -1; }
    mov.f64 d, -1.5e3;
    call.uni (r), vprintf, (a, b);
    .pragma "nounroll", "unused";
}
.file 1 "a;b.cu"
.section .debug_str { $L0: // c
.b8 1,2
}
"#;

#[test]
fn printing_reaches_a_fixed_point() {
    let printed = parse(SAMPLE).unwrap().to_string();
    assert!(printed.contains("@!p ld.shared::cta.v2.b32 {%r1, _}, [dynamic+-8];"));
    assert!(printed.contains("shfl.sync.down.b32 %r1|p, %r2, 15, 31, -1;"));
    assert_eq!(parse(&printed).unwrap().to_string(), printed);
}

#[test]
fn the_interface_follows_the_declarations() {
    let module = parse(SAMPLE).unwrap();
    let kernel = module.kernel("k").unwrap();
    let layout: Vec<_> = kernel
        .parameters()
        .iter()
        .map(|p| (p.offset, p.size))
        .collect();
    assert_eq!(layout, [(0, 1), (8, 8), (16, 20)]);
    assert_eq!(kernel.max_block(), Some([128, 2, 1]));
    assert_eq!(
        module.variables().map(|v| v.size()).collect::<Vec<_>>(),
        [24, 8, 0]
    );
    assert_eq!(module.architecture(), Some(90));
    assert_eq!(module.source_file(1), Some("a;b.cu"));
    assert!(module.kernel("vprintf").is_none());
}

#[test]
fn instructions_know_their_lines() {
    let module = parse(SAMPLE).unwrap();
    let mut body = module.kernel("k").unwrap().body.iter().flatten();
    let mov = body.find_map(|statement| match statement {
        Statement::Instruction(i) if i.opcode == "mov" => Some(i),
        _ => None,
    });
    let mov = mov.unwrap();
    assert_eq!(
        (mov.line, mov.source),
        (17, Some(SourceLocation { file: 1, line: 7 }))
    );
    assert_eq!(
        mov.operands[1],
        Operand::Literal(Literal::F64((-1500f64).to_bits()))
    );
}

#[test]
fn files_as_saved_read_like_clean_ones() {
    let saved = format!("\u{feff}{}\0", SAMPLE.replace('\n', "\r\n"));
    assert_eq!(parse(&saved).unwrap().items, parse(SAMPLE).unwrap().items);
}

#[test]
fn errors_give_line_and_column() {
    let error = parse(&format!("{HEADER}.entry k() {{\n  add.s32 a, b c;\n}}")).unwrap_err();
    assert_eq!(
        error.to_string(),
        "line 5, column 16: expected `;`, found \"c;\""
    );
    let error = parse(&format!("{HEADER}.entry k() {{ ret;")).unwrap_err();
    assert!(
        error.message.ends_with("found the end of the text"),
        "{error}"
    );
}

#[test]
fn limits_are_refused() {
    let deep = "{".repeat(100 * MAX_NESTING as usize);
    let error = parse(&format!("{HEADER}.entry k() {deep}")).unwrap_err();
    assert_eq!(error.message, "nested more than 100 deep");
    let error = parse(&format!("{HEADER}.global .b64 x[1 << 40][1 << 40];")).unwrap_err();
    assert!(error.message.contains("larger than"), "{error}");
}

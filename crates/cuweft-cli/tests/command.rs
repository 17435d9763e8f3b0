//! The command, run as a user runs it.

use std::process::{Command, Output};

use serde_json::{Value, json};

const PTX: &str = ".version 8.4\n.target sm_90\n.address_size 64
.entry copy(.param .u64 out, .param .u64 skip, .param .u64 in) {
    .reg .b64 a, b, c; .reg .b32 v;
    ld.param.u64 a, [out]; ld.param.u64 b, [skip]; ld.param.u64 c, [in];
    cvta.to.global.u64 a, a; cvta.to.global.u64 c, c; add.u64 c, c, b;
    ld.global.b32 v, [c]; st.global.b32 [a], v;
}
.entry timed(.param .u64 out) {
    .reg .b64 a, t; ld.param.u64 a, [out]; mov.u64 t, %clock64; st.global.b64 [a], t;
}
.entry strange() { frob.b32; }
";

fn cuweft() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cuweft"));
    command.current_dir(env!("CARGO_TARGET_TMPDIR"));
    command
}

fn inspect(name: &str, contents: impl AsRef<[u8]>, options: &[&str]) -> Output {
    std::fs::write(format!("{}/{name}", env!("CARGO_TARGET_TMPDIR")), contents).unwrap();
    cuweft()
        .args(["inspect", name])
        .args(options)
        .output()
        .unwrap()
}

fn printed(output: Output) -> String {
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn inspect_tells_pointers_from_sizes() {
    let text = printed(inspect("plain.ptx", PTX, &[]));
    let expected = "copy
  parameter 1  u64       writes
  parameter 2  u64
  parameter 3  u64       reads
  rewritable   yes
  runs on CPU  yes
";
    assert!(text.starts_with(expected), "{text}");
}

#[test]
fn json_gives_each_verdict_with_its_reason() {
    let list: Vec<Value> =
        serde_json::from_str(&printed(inspect("json.ptx", PTX, &["--json"]))).unwrap();
    let verdicts: Value = list
        .iter()
        .map(|k| json!([k["kernel"], k["rewritable"], k["runs_on_cpu"]]))
        .collect();
    assert_eq!(
        verdicts,
        json!([
            ["copy", true, true],
            ["timed", false, true],
            ["strange", false, false]
        ])
    );
    assert_eq!(list[0]["reason"], Value::Null);
    assert!(list[1]["reason"].as_str().unwrap().contains("%clock64"));
    assert!(
        list[2]["reason"]
            .as_str()
            .unwrap()
            .contains("`frob.b32` on PTX line 13")
    );
}

#[test]
fn a_file_as_saved_on_windows_reads_like_a_clean_one() {
    let saved = [
        b"\xef\xbb\xbf",
        PTX.replace('\n', "\r\n").as_bytes(),
        b"// Gr\xf6\xdfe\r\n\0",
    ]
    .concat();
    assert_eq!(
        printed(inspect("saved.ptx", saved, &[])),
        printed(inspect("clean.ptx", PTX, &[]))
    );
}

#[test]
fn a_truncated_file_is_an_error_with_its_place() {
    let output = inspect("cut.ptx", &PTX[..60], &["--json"]);
    assert!(!output.status.success() && output.stdout.is_empty());
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(
        message.starts_with("error: cut.ptx: line 4, column"),
        "{message}"
    );
}

#[test]
fn doctor_names_a_bad_setting() {
    let text = printed(
        cuweft()
            .arg("doctor")
            .env("CUWEFT_DEVICE", "cpu")
            .env("CUWEFT_CHECK", "maybe")
            .output()
            .unwrap(),
    );
    assert!(
        text.contains("CUWEFT_CHECK: \"maybe\" is not off, gpu-plan, written or planned"),
        "{text}"
    );
    assert!(text.contains("yes  graphs on the CPU"), "{text}");
}

#[test]
#[ignore = "needs the CUDA toolkit"]
fn toolkit_compiles_cuda_for_inspection() {
    let source =
        "\u{feff}extern \"C\" __global__ void scale(float* x) { x[threadIdx.x] *= BY; }\r\n";
    let text = printed(inspect("scale.cu", source, &["--", "-DBY=3"]));
    assert!(
        text.starts_with("scale\n  parameter 1  u64       reads and writes\n"),
        "{text}"
    );
    assert!(
        printed(cuweft().arg("doctor").output().unwrap()).contains("yes  kernels from CUDA C++")
    );
}

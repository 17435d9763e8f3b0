#!/usr/bin/env bash
# Runs a bundle made by `cargo xtask bundle`.
set -uo pipefail

usage() {
    cat <<'END'
Usage: run.sh [OPTION]... [PART]... [-- BENCHMARK-ARGUMENT...]

Parts (default: tests solve bench, as far as the bundle holds them):
  tests        every test binary, ignored tests included but for the load tests
  tests/GLOB   some of them, such as tests/cuweft.conformance
  solve        the example, on its own problem and on each matrix
  bench        the benchmarks
  load         the load tests at their full size, and the serve example
  leaks        the conformance tests under compute-sanitizer, with leak checking
  sanitize     the example and the benchmarks under compute-sanitizer: the small
               sizes, unless benchmark arguments pick others. Nothing else may use the GPU

Options:
  --matrix FILE      a Matrix Market file for solve and bench; may be repeated
  --filter TEXT      only tests with this in their name
  --timeout SECONDS  the limit for each program (default 120)

CUWEFT_DEVICE defaults to cuda, so that a missing GPU is a failure.
END
}

bundle=$(dirname "$0")
export CUWEFT_DEVICE=${CUWEFT_DEVICE:-cuda}
# Tests must run the optimizer.
export CUWEFT_PLANS=off
parts=() matrices=() filters=() bench_arguments=() summary=()
limit=120 failures=0
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Runs a command under the time limit, and records the outcome under the name $1.
attempt() {
    local name=$1 start=$SECONDS outcome=ok
    shift
    printf '\n== %s\n' "$name"
    timeout --kill-after=5 "$limit" "$@" </dev/null
    local status=$?
    case $status in
    0) ;;
    124) outcome='TIMED OUT' ;;
    *) outcome="FAILED ($status)" ;;
    esac
    [ "$status" = 0 ] || failures=$((failures + 1))
    summary+=("$(printf '%-13s %3d s  %s' "$outcome" $((SECONDS - start)) "$name")")
}

# Decompresses the program $1, and prints where it went.
unpack() {
    local binary
    binary=$scratch/$(basename "$1" .gz)
    gzip --decompress --stdout "$1" >"$binary" && chmod +x "$binary"
    echo "$binary"
}

# Runs the test binaries that match $1, under the command that follows it if there is one.
run_tests() {
    local archive binary
    # Poisoned on release, host memory that the driver goes on using causes a crash at once.
    local -x GLIBC_TUNABLES=glibc.malloc.tcache_count=0:glibc.malloc.perturb=165
    # shellcheck disable=SC2231 # $1 is a pattern.
    for archive in "$bundle"/$1.gz; do
        binary=$(unpack "$archive")
        # A test that starts cargo or Graphviz says so in its name.
        attempt "tests/${binary##*/}" "${@:2}" "$binary" --quiet --include-ignored \
            --skip cargo --skip graphviz --skip ::full_ "${filters[@]}"
    done
}

# Runs the compute-sanitizer tool $1, with the options that follow it.
sanitize() {
    local sanitizer=(compute-sanitizer --error-exitcode 99 --tool "$@")
    # The example's problem does not finish in 90 s under racecheck; the benchmarks have a smaller one.
    [ "$1" = racecheck ] || attempt "$1 solve" "${sanitizer[@]}" "$bundle/solve"
    attempt "$1 bench" "${sanitizer[@]}" "$bundle/cuweft-bench" --seconds 0 "${bench_arguments[@]:---small}"
}

run_part() {
    local matrix
    case $1 in
    tests) run_tests 'tests/*' ;;
    tests/*) run_tests "$1" ;;
    solve)
        attempt solve "$bundle/solve"
        for matrix in "${matrices[@]}"; do
            attempt "solve $matrix" "$bundle/solve" "$matrix"
        done
        ;;
    bench) attempt bench "$bundle/cuweft-bench" "${matrices[@]/#/--matrix=}" "${bench_arguments[@]}" ;;
    load)
        attempt load "$(unpack "$bundle/trust.gz")" --ignored --nocapture --test-threads 1 ::full_
        attempt serve "$(unpack "$bundle/serve.gz")"
        ;;
    leaks)
        # Tests provoke refusals, and some fault on purpose in a process of their own. The tool itself
        # serializes launches and spoils global captures, which two tests would report.
        local filters=("${filters[@]}" --skip readers_do_not_wait --skip breaks_a_global_capture)
        # These only repeat launches, and take most of the time there.
        filters+=(--skip launch_after_launch --skip shortest_bodies)
        RUST_TEST_THREADS=1 run_tests tests/cuweft.conformance compute-sanitizer --error-exitcode 99 \
            --leak-check full --report-api-errors no --target-processes application-only
        ;;
    sanitize)
        # Reading back a capture asks the driver questions that are meant to fail.
        sanitize memcheck --report-api-errors no
        # In a conditional's body, racecheck reports hazards between separate kernels, which share
        # no shared memory. So it is kept to the generated kernels.
        sanitize racecheck --kernel-name kns=cuweft_
        ;;
    esac
}

while [ $# -gt 0 ]; do
    case $1 in
    --matrix) matrices+=("${2:?--matrix needs a file}") && shift ;;
    --filter) filters+=("${2:?--filter needs a text}") && shift ;;
    --timeout) limit=${2:?--timeout needs a number} && shift ;;
    --help) usage && exit ;;
    --) bench_arguments=("${@:2}") && break ;;
    tests | tests/* | solve | bench | load | leaks | sanitize) parts+=("$1") ;;
    *) echo "run.sh: unknown argument $1" >&2 && usage >&2 && exit 2 ;;
    esac
    shift
done

if [ ${#parts[@]} = 0 ]; then
    compgen -G "$bundle/tests/*" >/dev/null && parts+=(tests)
    [ -e "$bundle/solve" ] && parts+=(solve)
    [ -e "$bundle/cuweft-bench" ] && parts+=(bench)
fi
for part in "${parts[@]}"; do
    run_part "$part"
done

printf '\n== summary\n'
printf '%s\n' "${summary[@]}" "$((${#summary[@]} - failures)) passed, $failures failed"
[ "$failures" = 0 ] && [ ${#summary[@]} -gt 0 ]

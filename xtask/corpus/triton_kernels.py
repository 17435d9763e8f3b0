"""Compiles Triton kernels to PTX in the folder given as the argument. It needs no GPU."""

import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def gelu(out: tl.tensor, x: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i, mask=i < n).to(tl.float32)
    tl.store(out + i, 0.5 * v * (1 + tl.erf(v * 0.70710678)), mask=i < n)


@triton.jit
def dropout(out: tl.tensor, x: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i, mask=i < n).to(tl.float32)
    tl.store(out + i, tl.where(tl.rand(7, i) > 0.5, 2 * v, 0.0), mask=i < n)


@triton.jit
def argmax(out: tl.tensor, x: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.arange(0, BLOCK)
    v = tl.load(x + tl.program_id(0) * n + i, mask=i < n, other=0.0).to(tl.float32)
    tl.store(out + tl.program_id(0), tl.argmax(v, 0) + tl.sum(v, 0))


@triton.jit
def softmax(out: tl.tensor, x: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.arange(0, BLOCK)
    row = tl.program_id(0) * n + i
    v = tl.load(x + row, mask=i < n, other=0.0).to(tl.float32)
    weights = tl.exp(v - tl.max(v, 0))
    tl.store(out + row, weights / tl.sum(weights, 0), mask=i < n)


@triton.jit
def layer_norm(out: tl.tensor, x: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.arange(0, BLOCK)
    row = tl.program_id(0) * n + i
    v = tl.load(x + row, mask=i < n, other=0.0).to(tl.float32)
    centred = tl.where(i < n, v - tl.sum(v, 0) / n, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 0) / n + 1e-5)
    tl.store(out + row, centred * scale, mask=i < n)


@triton.jit
def gather(out: tl.tensor, x: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    keys = tl.load(x + i).to(tl.float32).to(tl.uint32, bitcast=True)
    tl.store(out + i, tl.load(x + (keys >> 20) % n.to(tl.uint32)))


@triton.jit
def sort_and_sum(out: tl.tensor, x: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i).to(tl.float32)
    tl.store(out + i, tl.cumsum(tl.sort(v), 0), mask=i < n)


@triton.jit
def transpose(out: tl.tensor, x: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    rows = tl.program_id(0) * 16 + tl.arange(0, 16)
    columns = tl.arange(0, BLOCK // 16)
    tile = tl.load(x + rows[:, None] * (BLOCK // 16) + columns[None, :])
    tl.store(out + columns[:, None] * n + rows[None, :], tl.trans(tile))


def main(folder: Path) -> None:
    kernels = [gelu, dropout, argmax, softmax, layer_norm, gather, sort_and_sum, transpose]
    for kernel in kernels:
        for element in ["fp32", "fp16", "bf16", "fp8e4nv"]:
            pointer = f"*{element}"
            signature = {"out": pointer, "x": pointer, "n": "i32", "BLOCK": "constexpr"}
            aligned = {(position,): [["tt.divisibility", 16]] for position in range(3)}
            attributes = {} if element == "bf16" else aligned
            source = ASTSource(kernel, signature, {"BLOCK": 512}, attributes)
            # CUDA 13.0 does not read the PTX version that Triton would choose.
            options = {"ptx_version": 88}
            compiled = triton.compile(source, GPUTarget("cuda", 90, 32), options)
            name = f"triton-{kernel.__name__}-{element}.ptx"
            (folder / name).write_text(compiled.asm["ptx"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))

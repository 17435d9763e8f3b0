// Indexing and deterministic reductions that the kernels share.
#pragma once

constexpr int WARP = 32;

__device__ inline int element() { return blockIdx.x * blockDim.x + threadIdx.x; }

struct Sum {
    __device__ static float identity() { return 0.0f; }
    __device__ static float join(float a, float b) { return a + b; }
};

struct Max {
    __device__ static float identity() { return -INFINITY; }
    __device__ static float join(float a, float b) { return fmaxf(a, b); }
};

// Every lane gets the result.
template <class Op> __device__ inline float warp_reduce(float value) {
    for (int mask = WARP / 2; mask > 0; mask /= 2)
        value = Op::join(value, __shfl_xor_sync(0xffffffff, value, mask));
    return value;
}

// Every thread gets the result. A kernel may call this once for each operation.
template <class Op> __device__ inline float block_reduce(float value) {
    __shared__ float of_warp[WARP];
    int lane = threadIdx.x % WARP;
    value = warp_reduce<Op>(value);
    if (lane == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_reduce<Op>(lane < blockDim.x / WARP ? of_warp[lane] : Op::identity());
}

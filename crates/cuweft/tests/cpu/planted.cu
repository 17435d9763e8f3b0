// Kernels with a planted bug each. With `fixed` set, each does the same job correctly.
// All run as 4 blocks of 64 threads; `out` and `in` hold a word for each thread.

#include <cassert>

#define PLANTED(name) extern "C" __global__ void name(int* out, const int* in, int fixed)

constexpr int THREADS = 64;
constexpr int WORDS = 256;

__device__ inline int me() { return blockIdx.x * THREADS + threadIdx.x; }

PLANTED(copy) { out[me()] = in[me()]; }

PLANTED(gather) { out[me()] = in[(me() * me()) % WORDS]; }

PLANTED(scatter) { out[in[me()]] = me(); }

PLANTED(count) { atomicAdd(out, 1); }

PLANTED(asserts) { assert(in[me()] >= 0); }

PLANTED(write_past_the_end) {
    if (me() + 1 <= WORDS - fixed) out[me() + 1] = 1;
}

PLANTED(read_before_the_start) {
    if (me() >= fixed) out[me()] = in[me() - 1];
}

PLANTED(shared_overrun) {
    __shared__ int tile[THREADS];
    tile[threadIdx.x + 1 - fixed] = in[me()];
    __syncthreads();
    out[me()] = tile[THREADS - 1 - threadIdx.x];
}

PLANTED(local_overrun) {
    int table[16];
    for (int i = 0; i < 16; i++) table[i] = in[i];
    out[me()] = table[threadIdx.x % (17 - fixed)];
}

PLANTED(misaligned_vector) {
    int4 four = *reinterpret_cast<const int4*>(in + (fixed ? 4 : 1));
    out[me()] = four.x + four.y + four.z + four.w;
}

PLANTED(heap_after_free) {
    int* volatile block = static_cast<int*>(malloc(sizeof(int)));
    *block = me();
    if (!fixed) free(block);
    out[me()] = *block;
    if (fixed) free(block);
}

PLANTED(barrier_expects_too_many) {
    asm volatile("bar.sync 1, %0;" ::"r"(fixed ? THREADS : 2 * THREADS));
    out[me()] = 1;
}

PLANTED(shuffle_across_a_barrier) {
    int value = in[me()];
    if (threadIdx.x < 16) value = __shfl_xor_sync(fixed ? 0xffff : 0xffffffff, value, 1);
    __syncthreads();
    out[me()] = value;
}

PLANTED(runaway_loop) {
    for (unsigned i = threadIdx.x; i != 1000; i += 2 - fixed) out[me()] = i;
}

PLANTED(uninitialized_shared) {
    __shared__ int bins[8];
    if (fixed && threadIdx.x < 8) bins[threadIdx.x] = 0;
    __syncthreads();
    atomicAdd(&bins[in[me()] % 8], 1);
    __syncthreads();
    out[me()] = bins[threadIdx.x % 8];
}

PLANTED(read_without_barrier) {
    __shared__ int tile[THREADS];
    tile[threadIdx.x] = in[me()];
    if (fixed) __syncthreads();
    out[me()] = tile[THREADS - 1 - threadIdx.x];
}

PLANTED(reuse_without_barrier) {
    __shared__ int tile[THREADS];
    int sum = 0;
    for (int pass = 0; pass < 2; pass++) {
        tile[threadIdx.x] = in[me()] + pass;
        __syncthreads();
        sum += tile[THREADS - 1 - threadIdx.x];
        if (fixed) __syncthreads();
    }
    out[me()] = sum;
}

PLANTED(warp_assumed_in_step) {
    __shared__ int tile[THREADS];
    tile[threadIdx.x] = in[me()];
    if (fixed) __syncwarp();
    out[me()] = tile[threadIdx.x ^ 1];
}

PLANTED(warp_barrier_for_a_block) {
    __shared__ int tile[THREADS];
    tile[threadIdx.x] = in[me()];
    if (fixed) __syncthreads(); else __syncwarp();
    out[me()] = tile[threadIdx.x ^ 32];
}

PLANTED(sum_without_atomics) {
    if (threadIdx.x != 0) return;
    if (fixed) atomicAdd(out, in[me()] + 1); else *out += in[me()] + 1;
}

PLANTED(shift_in_place) {
    const int* from = fixed ? in : out;
    if (me() + THREADS < WORDS) out[me()] = from[me() + THREADS] + 1;
}

PLANTED(bytes_overlap) {
    reinterpret_cast<char*>(out)[fixed ? me() : me() / 2] = me();
}

PLANTED(last_block_without_fence) {
    if (threadIdx.x != 0) return;
    out[2 + blockIdx.x] = in[me()];
    if (fixed) __threadfence();
    if (atomicAdd(out, 1) != gridDim.x - 1) return;
    __threadfence();
    out[1] = out[2] + out[3] + out[4] + out[5];
    out[0] = 0;
}

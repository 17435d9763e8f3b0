// CUB's block and warp primitives.

#include <cub/block/block_discontinuity.cuh>
#include <cub/block/block_histogram.cuh>
#include <cub/block/block_load.cuh>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>

#include "kernel.cuh"

constexpr int ITEMS = 4;

// Runs `work` on the block's items, with storage for the primitive P.
template <typename P, typename T, typename Work>
__device__ void with_items(T* out, const T* in, Work work) {
    using Load = cub::BlockLoad<T, THREADS, ITEMS, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
    using Store = cub::BlockStore<T, THREADS, ITEMS, cub::BLOCK_STORE_VECTORIZE>;
    __shared__ typename Load::TempStorage loading;
    __shared__ typename P::TempStorage storage;
    T items[ITEMS];
    Load(loading).Load(in + blockIdx.x * THREADS * ITEMS, items);
    work(P(storage), items);
    Store().Store(out + blockIdx.x * THREADS * ITEMS, items);
}

KERNEL(radix_sort, float) {
    with_items<cub::BlockRadixSort<float, THREADS, ITEMS>>(out, in, [](auto p, auto& items) { p.Sort(items); });
}

KERNEL(merge_sort, int) {
    with_items<cub::BlockMergeSort<int, THREADS, ITEMS>>(
        out, in, [](auto p, auto& items) { p.Sort(items, [](int a, int b) { return a > b; }); });
}

KERNEL(raking_scan, double) {
    with_items<cub::BlockScan<double, THREADS>>(out, in, [](auto p, auto& items) { p.InclusiveSum(items, items); });
}

KERNEL(warp_scans, long long) {
    with_items<cub::BlockScan<long long, THREADS, cub::BLOCK_SCAN_WARP_SCANS>>(
        out, in, [](auto p, auto& items) { p.ExclusiveSum(items, items); });
}

KERNEL(run_heads, int) {
    with_items<cub::BlockDiscontinuity<int, THREADS>>(out, in, [](auto p, auto& items) {
        int heads[ITEMS];
        p.FlagHeads(heads, items, [](int a, int b) { return (a ^ b) & 1; });
        for (int i = 0; i < ITEMS; i++) items[i] = heads[i];
    });
}

KERNEL(block_sums, float) {
    using Warps = cub::BlockReduce<float, THREADS>;
    using Raking = cub::BlockReduce<float, THREADS, cub::BLOCK_REDUCE_RAKING>;
    __shared__ Warps::TempStorage first;
    __shared__ Raking::TempStorage second;
    float sum = Warps(first).Sum(in[me()], 100) + Raking(second).Sum(in[me()]);
    if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

KERNEL(histogram, unsigned) {
    using Histogram = cub::BlockHistogram<unsigned, THREADS, 1, THREADS, cub::BLOCK_HISTO_ATOMIC>;
    __shared__ Histogram::TempStorage storage;
    __shared__ unsigned bins[THREADS];
    unsigned items[] = {in[me()] % THREADS};
    Histogram(storage).Histogram(items, bins);
    __syncthreads();
    out[me()] = bins[threadIdx.x];
}

KERNEL(warp_segments, int) {
    __shared__ cub::WarpReduce<int>::TempStorage reducing[THREADS / 32];
    __shared__ cub::WarpScan<int, 16>::TempStorage scanning[THREADS / 16];
    int prefix, is_head = threadIdx.x % 32 == 0 || in[me()] % 5 == 0;
    cub::WarpScan<int, 16>(scanning[threadIdx.x / 16]).ExclusiveSum(in[me()], prefix);
    int sum = cub::WarpReduce<int>(reducing[threadIdx.x / 32]).HeadSegmentedSum(prefix, is_head);
    out[me()] = is_head ? sum : prefix;
}

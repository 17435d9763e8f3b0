// Cooperative groups, barriers and asynchronous copies.

#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda/pipeline>

#include "kernel.cuh"

namespace cg = cooperative_groups;

KERNEL(tile_sums, float) {
    auto block = cg::this_thread_block();
    float sum = cg::reduce(cg::tiled_partition<8>(block), in[me()], cg::plus<float>());
    out[me()] = cg::inclusive_scan(cg::tiled_partition<32>(block), sum);
}

KERNEL(wide_tile_maximum, int) {
    auto tile = cg::tiled_partition<64>(cg::this_thread_block());
    out[me()] = cg::reduce(tile, in[me()], cg::greater<int>());
}

KERNEL(labelled_sums, int) {
    auto warp = cg::tiled_partition<32>(cg::this_thread_block());
    auto group = cg::labeled_partition(warp, in[me()] & 3);
    out[me()] = cg::exclusive_scan(group, in[me()]) + group.shfl(in[me()], 0) + group.size();
}

KERNEL(binary_votes, int) {
    auto warp = cg::tiled_partition<32>(cg::this_thread_block());
    auto side = cg::binary_partition(warp, (in[me()] & 4) != 0);
    out[me()] = side.ballot(in[me()] & 1) + warp.match_any(in[me()] & 7) + __syncthreads_count(in[me()] & 2);
}

KERNEL(grid_reversal, int) {
    auto grid = cg::this_grid();
    out[me()] = in[me()] + 1;
    grid.sync();
    int mirrored = out[grid.size() - 1 - me()];
    grid.sync();
    out[me()] = mirrored;
}

__cluster_dims__(2, 1, 1) KERNEL(cluster_exchange, int) {
    __shared__ int tile[THREADS];
    auto cluster = cg::this_cluster();
    tile[threadIdx.x] = in[me()];
    cluster.sync();
    int* other = cluster.map_shared_rank(tile, cluster.block_rank() ^ 1);
    atomicAdd(other + threadIdx.x / 2, cluster.query_shared_rank(other) + 1);
    cluster.sync();
    out[me()] = other[THREADS - 1 - threadIdx.x];
    cluster.sync();
}

KERNEL(group_copy, int) {
    __shared__ int tile[THREADS];
    auto block = cg::this_thread_block();
    cg::memcpy_async(block, tile, in + blockIdx.x * THREADS, sizeof tile);
    cg::wait(block);
    out[me()] = tile[THREADS - 1 - threadIdx.x];
}

KERNEL(split_barrier, int) {
    __shared__ int tile[THREADS];
#pragma nv_diag_suppress static_var_with_dynamic_init
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    if (threadIdx.x == 0) init(&barrier, THREADS);
    __syncthreads();
    int sum = 0;
    for (int pass = 0; pass < 3; pass++) {
        tile[threadIdx.x] = in[me()] + pass;
        barrier.wait(barrier.arrive());
        sum += tile[(threadIdx.x + 33) % THREADS];
        barrier.arrive_and_wait();
    }
    out[me()] = sum;
}

KERNEL(staged_copies, int) {
    __shared__ int stages[2][THREADS];
    auto pipeline = cuda::make_pipeline();
    for (int stage = 0; stage < 2; stage++) {
        pipeline.producer_acquire();
        cuda::memcpy_async(&stages[stage][threadIdx.x], in + 2 * me() + stage, sizeof(int), pipeline);
        pipeline.producer_commit();
    }
    int sum = 0;
    for (int stage = 0; stage < 2; stage++) {
        pipeline.consumer_wait();
        sum = 3 * sum + stages[stage][threadIdx.x];
        pipeline.consumer_release();
    }
    out[me()] = sum;
}

KERNEL(scoped_atomics, int) {
    cuda::atomic_ref<int, cuda::thread_scope_device> slot(out[in[me()] & 63]);
    int seen = slot.load(cuda::memory_order_acquire);
    while (!slot.compare_exchange_weak(seen, seen ^ in[me()])) {}
}

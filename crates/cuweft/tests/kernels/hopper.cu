// Kernels that need sm_90, for the tests of launch attributes and edge kinds.
// nvcc: -arch=sm_90
#include <cooperative_groups.h>

#define KERNEL extern "C" __global__ void

KERNEL add_after_wait(int* x, int amount) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  *x += amount;
}

KERNEL report_cluster_rank(unsigned* ranks) {
  ranks[blockIdx.x] = cooperative_groups::this_cluster().block_rank();
}

// Every block stores its number; then every block reads its neighbour's.
KERNEL rotate_across_grid(unsigned* seen, unsigned* posted) {
  if (threadIdx.x == 0) posted[blockIdx.x] = blockIdx.x;
  cooperative_groups::this_grid().sync();
  if (threadIdx.x == 0) seen[blockIdx.x] = posted[(blockIdx.x + 1) % gridDim.x];
}

struct Table {
  int entries[8000];
};

KERNEL look_up(int* value, unsigned which, const __grid_constant__ Table table) {
  *value = table.entries[which];
}

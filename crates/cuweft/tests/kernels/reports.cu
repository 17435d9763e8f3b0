// Kernels for the cases from public bug reports.
// nvcc: -arch=sm_90
#include <cuda_runtime.h>

#define KERNEL extern "C" __global__ void

__device__ unsigned thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

KERNEL twice(int* to, const int* from) { to[thread()] = 2 * from[thread()]; }

KERNEL halve(int* x, int* passes, unsigned* more) {
  *x /= 2;
  *passes += 1;
  *more = *x > 1;
}

KERNEL above_one(unsigned* more, const int* x) { *more = *x > 1; }

// Lets its dependents start long before it writes.
KERNEL produce_late(int* x, unsigned* noise, unsigned rounds, int value) {
  asm volatile("griddepcontrol.launch_dependents;");
  unsigned state = *noise | 1;
  for (unsigned i = 0; i < rounds; i++) state = (state ^ (state >> 7)) * 2654435761u;
  *noise = state;
  __threadfence();
  *x = value;
}

KERNEL consume(int* __restrict__ next, const int* __restrict__ x) { *next = *x + 1; }

KERNEL consume_after_wait(int* __restrict__ next, const int* __restrict__ x) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  *next = *x + 1;
}

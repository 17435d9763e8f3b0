// The form of the corpus's own kernels.

constexpr int THREADS = 128;

#define KERNEL(name, T) __global__ void __launch_bounds__(THREADS) name(T* out, const T* in)

__device__ inline int me() { return blockIdx.x * THREADS + threadIdx.x; }

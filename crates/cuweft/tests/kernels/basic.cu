// Small kernels for the tests of the graph API.
#include <cuda_runtime.h>

#define KERNEL extern "C" __global__ void

__device__ unsigned thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

KERNEL saxpy(float* y, float a, const float* x, unsigned n) {
  if (thread() < n) y[thread()] += a * x[thread()];
}

KERNEL store(int* x, int value) { x[thread()] = value; }

KERNEL add(int* x, int amount) { x[thread()] += amount; }

KERNEL affine(int* x, int factor, int amount) { x[thread()] = x[thread()] * factor + amount; }

KERNEL square(int* x) { x[thread()] *= x[thread()]; }

KERNEL offset(int* to, const int* from, int amount) { to[thread()] = from[thread()] + amount; }

KERNEL accumulate(int* total, const int* x) { total[thread()] += x[thread()]; }

KERNEL combine(int* result, const int* high, const int* low) { *result = *high * 65536 + *low; }

KERNEL expect(int* failures, const int* x, int value) { *failures += *x != value; }

KERNEL square_floats(float* to, const float* from) { to[thread()] = from[thread()] * from[thread()]; }

KERNEL negate_floats(float* x) { x[thread()] = -x[thread()]; }

KERNEL set_condition(cudaGraphConditionalHandle condition, unsigned value) {
  cudaGraphSetConditional(condition, value);
}

KERNEL set_if_odd(cudaGraphConditionalHandle condition, const unsigned char* byte) {
  cudaGraphSetConditional(condition, *byte & 1);
}

KERNEL count_down(cudaGraphConditionalHandle condition, int* left) {
  cudaGraphSetConditional(condition, --*left > 0);
}

KERNEL heat_step(float* to, const float* from, float alpha, unsigned n) {
  unsigned i = thread();
  if (i >= n) return;
  bool is_end = i == 0 || i == n - 1;
  to[i] = is_end ? from[i] : from[i] + alpha * (from[i - 1] - 2 * from[i] + from[i + 1]);
}

// Needs blockDim.x doubles of dynamic shared memory.
template <class T> __device__ void sum_in_block(double* sums, const T* x, unsigned n) {
  extern __shared__ double partial[];
  double sum = 0;
  for (unsigned i = thread(); i < n; i += gridDim.x * blockDim.x) sum += x[i];
  partial[threadIdx.x] = sum;
  for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
  }
  if (threadIdx.x == 0) sums[blockIdx.x] = partial[0];
}

KERNEL sum_floats(double* sums, const float* x, unsigned n) { sum_in_block(sums, x, n); }

KERNEL sum_doubles(double* sums, const double* x, unsigned n) { sum_in_block(sums, x, n); }

struct Span {
  const int* data;
  size_t len;
};

KERNEL sum_span(int* total, Span span) {
  int sum = 0;
  for (size_t i = 0; i < span.len; i++) sum += span.data[i];
  *total = sum;
}

struct Descent {
  float* weight;
  float rate;
  float gradient;
};

KERNEL descend(Descent step) { *step.weight -= step.rate * step.gradient; }

KERNEL add_through(int* const* table, int amount) { *table[thread()] += amount; }

KERNEL report_shape(unsigned* shape) {
  if (thread() || blockIdx.y || blockIdx.z || threadIdx.y || threadIdx.z) return;
  unsigned sides[] = {gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z};
  for (int i = 0; i < 6; i++) shape[i] = sides[i];
}

// Keeps the device busy for a time that grows with `rounds`.
KERNEL churn(unsigned* state, unsigned rounds) {
  unsigned x = *state | 1;
  for (unsigned i = 0; i < rounds; i++) x = (x ^ (x >> 7)) * 2654435761u;
  *state = x;
}

__device__ int tally;
__constant__ int weights[4] = {1, 2, 3, 4};

KERNEL tally_weight(unsigned which) { tally += weights[which]; }

// The forward pass, backward pass and Adam update of a perceptron, in f32. Matrices are row-major.

#include "common.cuh"

constexpr int TILE = 16;

enum Layout { PLAIN, TRANSPOSED };

// Loads the tile at (row, column) of a matrix, or of its transpose, with coalesced reads.
template <Layout LAYOUT>
__device__ inline void load_tile(float (&tile)[TILE][TILE + 1], const float* matrix, int row,
                                 int column, int rows, int columns) {
    int y = LAYOUT == PLAIN ? threadIdx.y : threadIdx.x;
    int x = LAYOUT == PLAIN ? threadIdx.x : threadIdx.y;
    int r = row + y, c = column + x;
    int at = LAYOUT == PLAIN ? r * columns + c : c * rows + r;
    tile[y][x] = r < rows && c < columns ? matrix[at] : 0.0f;
}

// out (m by n) = a (m by k) b (k by n) + bias, in blocks of TILE by TILE threads.
template <Layout A, Layout B, bool BIASED>
__device__ inline void product(float* out, const float* a, const float* b, const float* bias, int m,
                               int n, int k) {
    __shared__ float a_tile[TILE][TILE + 1], b_tile[TILE][TILE + 1];
    int top = blockIdx.y * TILE, left = blockIdx.x * TILE;
    float value = 0.0f;
    for (int start = 0; start < k; start += TILE) {
        load_tile<A>(a_tile, a, top, start, m, k);
        load_tile<B>(b_tile, b, start, left, k, n);
        __syncthreads();
        for (int i = 0; i < TILE; i++) value += a_tile[threadIdx.y][i] * b_tile[i][threadIdx.x];
        __syncthreads();
    }
    int row = top + threadIdx.y, column = left + threadIdx.x;
    if (row < m && column < n) out[row * n + column] = BIASED ? value + bias[column] : value;
}

// out = x weights^T + bias
extern "C" __global__ void linear(float* __restrict__ out, const float* __restrict__ x,
                                  const float* __restrict__ weights,
                                  const float* __restrict__ bias, int m, int n, int k) {
    product<PLAIN, TRANSPOSED, true>(out, x, weights, bias, m, n, k);
}

// out = a b
extern "C" __global__ void matmul(float* __restrict__ out, const float* __restrict__ a,
                                  const float* __restrict__ b, int m, int n, int k) {
    product<PLAIN, PLAIN, false>(out, a, b, nullptr, m, n, k);
}

// out = a^T b
extern "C" __global__ void transposed_matmul(float* __restrict__ out, const float* __restrict__ a,
                                             const float* __restrict__ b, int m, int n, int k) {
    product<TRANSPOSED, PLAIN, false>(out, a, b, nullptr, m, n, k);
}

// The sum of each column, in blocks of TILE by TILE threads.
extern "C" __global__ void column_sums(float* __restrict__ out, const float* __restrict__ x,
                                       int rows, int columns) {
    __shared__ float shares[TILE][TILE];
    int column = blockIdx.x * TILE + threadIdx.x;
    float value = 0.0f;
    if (column < columns)
        for (int row = threadIdx.y; row < rows; row += TILE) value += x[row * columns + column];
    shares[threadIdx.y][threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.y != 0 || column >= columns) return;
    for (int i = 1; i < TILE; i++) value += shares[i][threadIdx.x];
    out[column] = value;
}

// Each block's share of the mean squared error.
extern "C" __global__ void squared_error(float* shares, const float* y, const float* target, int n) {
    float value = 0.0f;
    for (int i = element(); i < n; i += gridDim.x * blockDim.x) {
        float error = y[i] - target[i];
        value += error * error;
    }
    value = block_reduce<Sum>(value);
    if (threadIdx.x == 0) shares[blockIdx.x] = value / n;
}

extern "C" __global__ void squared_error_backward(float* out, const float* y, const float* target,
                                                  int n) {
    int i = element();
    if (i < n) out[i] = 2.0f / n * (y[i] - target[i]);
}

extern "C" __global__ void relu_backward(float* out, const float* gradient, const float* y, int n) {
    int i = element();
    if (i < n) out[i] = y[i] > 0.0f ? gradient[i] : 0.0f;
}

// `rate` includes both bias corrections, as in section 2 of Kingma and Ba's paper.
extern "C" __global__ void adam(float* weights, float* mean, float* variance, const float* gradient,
                                float rate, float beta1, float beta2, float epsilon, int n) {
    int i = element();
    if (i >= n) return;
    float g = gradient[i];
    float m = beta1 * mean[i] + (1.0f - beta1) * g;
    float v = beta2 * variance[i] + (1.0f - beta2) * g * g;
    float weight = weights[i] - rate * m / (sqrtf(v) + epsilon);
    mean[i] = m;
    variance[i] = v;
    weights[i] = weight;
}

// Operations on vectors of f32: a thread per element, except in `sum`.

#include "common.cuh"

extern "C" __global__ void add(float* out, const float* x, const float* y, int n) {
    int i = element();
    if (i < n) out[i] = x[i] + y[i];
}

extern "C" __global__ void subtract(float* out, const float* x, const float* y, int n) {
    int i = element();
    if (i < n) out[i] = x[i] - y[i];
}

extern "C" __global__ void multiply(float* out, const float* x, const float* y, int n) {
    int i = element();
    if (i < n) out[i] = x[i] * y[i];
}

extern "C" __global__ void maximum(float* out, const float* x, const float* y, int n) {
    int i = element();
    if (i < n) out[i] = fmaxf(x[i], y[i]);
}

extern "C" __global__ void axpy(float* out, const float* x, const float* y, float a, int n) {
    int i = element();
    if (i < n) out[i] = a * x[i] + y[i];
}

extern "C" __global__ void affine(float* out, const float* x, float scale, float shift, int n) {
    int i = element();
    if (i < n) out[i] = scale * x[i] + shift;
}

extern "C" __global__ void clamp(float* out, const float* x, float low, float high, int n) {
    int i = element();
    if (i < n) out[i] = fminf(fmaxf(x[i], low), high);
}

extern "C" __global__ void relu(float* out, const float* x, int n) {
    int i = element();
    if (i < n) out[i] = fmaxf(x[i], 0.0f);
}

extern "C" __global__ void square(float* out, const float* x, int n) {
    int i = element();
    if (i < n) out[i] = x[i] * x[i];
}

extern "C" __global__ void square_root(float* out, const float* x, int n) {
    int i = element();
    if (i < n) out[i] = sqrtf(x[i]);
}

extern "C" __global__ void sigmoid(float* out, const float* x, int n) {
    int i = element();
    if (i < n) out[i] = 1.0f / (1.0f + expf(-x[i]));
}

extern "C" __global__ void hyperbolic_tangent(float* out, const float* x, int n) {
    int i = element();
    if (i < n) out[i] = tanhf(x[i]);
}

extern "C" __global__ void exponential(float* out, const float* x, int n) {
    int i = element();
    if (i < n) out[i] = expf(x[i]);
}

extern "C" __global__ void divide(float* out, const float* x, const float* divisor, int n) {
    int i = element();
    if (i < n) out[i] = x[i] / *divisor;
}

// Mixes each element with one that another block wrote, so that successive calls cannot fuse.
extern "C" __global__ void blend(float* out, const float* x, float weight, int shift, int n) {
    int i = element();
    if (i < n) out[i] = weight * x[i] + (1.0f - weight) * x[(i + shift) % n];
}

// One sum for each block.
extern "C" __global__ void sum(float* sums, const float* x, int n) {
    float value = 0.0f;
    for (int i = element(); i < n; i += gridDim.x * blockDim.x) value += x[i];
    value = block_reduce<Sum>(value);
    if (threadIdx.x == 0) sums[blockIdx.x] = value;
}

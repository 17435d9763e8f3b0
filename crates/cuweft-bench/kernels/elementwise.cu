// Elementwise operations on f32, a thread per element.

__device__ inline int element() { return blockIdx.x * blockDim.x + threadIdx.x; }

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

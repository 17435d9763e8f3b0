// The steps of Jacobi-preconditioned conjugate gradients, one operation to a kernel.
// `cargo xtask ptx` compiles this file to cg.ptx.
//
// Every block has THREADS threads. Vector kernels take a thread per row. A dot product leaves one
// partial sum per block, which a one-block kernel adds up in a fixed order, so results repeat.

constexpr int THREADS = 256;
constexpr int WARP = 32;

__device__ inline int row() { return blockIdx.x * blockDim.x + threadIdx.x; }

__device__ inline double warp_sum(double value) {
    for (int offset = WARP / 2; offset > 0; offset /= 2)
        value += __shfl_down_sync(0xffffffff, value, offset);
    return value;
}

// The sum over the block, valid in its first thread.
__device__ inline double block_sum(double value) {
    __shared__ double of_warp[THREADS / WARP];
    value = warp_sum(value);
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    if (threadIdx.x < WARP)
        value = warp_sum(threadIdx.x < THREADS / WARP ? of_warp[threadIdx.x] : 0.0);
    return value;
}

__device__ inline double total(const double* partials, int count) {
    double value = 0.0;
    for (int i = threadIdx.x; i < count; i += THREADS) value += partials[i];
    return block_sum(value);
}

// y = A x, with A in compressed sparse rows.
extern "C" __global__ void spmv(double* __restrict__ y, const int* __restrict__ row_starts,
                                const int* __restrict__ columns, const double* __restrict__ values,
                                const double* __restrict__ x, int n) {
    int i = row();
    if (i >= n) return;
    double value = 0.0;
    for (int k = row_starts[i]; k < row_starts[i + 1]; k++) value += values[k] * x[columns[k]];
    y[i] = value;
}

// z = x y, element by element.
extern "C" __global__ void multiply(double* z, const double* x, const double* y, int n) {
    int i = row();
    if (i < n) z[i] = x[i] * y[i];
}

// y += a x
extern "C" __global__ void add_scaled(double* y, const double* a, const double* x, int n) {
    int i = row();
    if (i < n) y[i] += *a * x[i];
}

// y -= a x
extern "C" __global__ void subtract_scaled(double* y, const double* a, const double* x, int n) {
    int i = row();
    if (i < n) y[i] -= *a * x[i];
}

// y = a y + x
extern "C" __global__ void scale_and_add(double* y, const double* a, const double* x, int n) {
    int i = row();
    if (i < n) y[i] = *a * y[i] + x[i];
}

// Each block's share of x . y
extern "C" __global__ void dot(double* partials, const double* x, const double* y, int n) {
    int i = row();
    double value = block_sum(i < n ? x[i] * y[i] : 0.0);
    if (threadIdx.x == 0) partials[blockIdx.x] = value;
}

extern "C" __global__ void sum(double* result, const double* partials, int count) {
    double value = total(partials, count);
    if (threadIdx.x == 0) *result = value;
}

// alpha = (r . z) / (p . A p), from the partial sums of p . A p.
extern "C" __global__ void step_length(double* alpha, const double* rz, const double* partials,
                                       int count) {
    double curvature = total(partials, count);
    if (threadIdx.x == 0) *alpha = *rz / curvature;
}

// beta = (new r . z) / (old r . z), from the partial sums of the new one, which replaces the old.
extern "C" __global__ void direction_weight(double* beta, double* rz, const double* partials,
                                            int count) {
    double next = total(partials, count);
    if (threadIdx.x == 0) {
        *beta = next / *rz;
        *rz = next;
    }
}

// Whether to go on. A step length that is not positive is a breakdown; a NaN fails every test.
__device__ inline bool unfinished(double residual, double tolerance, double alpha,
                                  unsigned iterations, unsigned limit) {
    return residual > tolerance && alpha > 0.0 && iterations < limit;
}

// Counts an iteration and decides on the next, from the partial sums of r . r.
extern "C" __global__ void check(unsigned* running, unsigned* iterations, const double* alpha,
                                 const double* partials, int count, double b_norm, double tolerance,
                                 unsigned limit) {
    double rr = total(partials, count);
    if (threadIdx.x == 0)
        *running = unfinished(sqrt(rr) / b_norm, tolerance, *alpha, ++*iterations, limit);
}

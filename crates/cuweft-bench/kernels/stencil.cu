// One Jacobi step for Laplace's equation on a square grid whose edge is fixed.

extern "C" __global__ void jacobi(float* __restrict__ out, const float* __restrict__ u, int width) {
    int x = blockIdx.x * blockDim.x + threadIdx.x;
    int y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x < 1 || y < 1 || x >= width - 1 || y >= width - 1) return;
    int i = y * width + x;
    out[i] = 0.25f * (u[i - 1] + u[i + 1] + u[i - width] + u[i + width]);
}

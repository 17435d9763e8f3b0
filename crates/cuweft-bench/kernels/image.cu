// Edge detection on a square image, a thread per pixel. Reads past the border repeat its pixel.

struct Pixel {
    int x, y, width;

    __device__ explicit Pixel(int width)
        : x(blockIdx.x * blockDim.x + threadIdx.x),
          y(blockIdx.y * blockDim.y + threadIdx.y),
          width(width) {}

    __device__ bool outside() const { return x >= width || y >= width; }
    __device__ int index() const { return y * width + x; }

    __device__ float near(const float* image, int dx, int dy) const {
        return image[min(max(y + dy, 0), width - 1) * width + min(max(x + dx, 0), width - 1)];
    }
};

extern "C" __global__ void luminance(float* out, const uchar4* colours, int width) {
    Pixel pixel(width);
    if (pixel.outside()) return;
    uchar4 colour = colours[pixel.index()];
    out[pixel.index()] = (0.299f * colour.x + 0.587f * colour.y + 0.114f * colour.z) / 255.0f;
}

// A five-tap binomial filter along (dx, dy).
extern "C" __global__ void blur(float* __restrict__ out, const float* __restrict__ image, int dx,
                                int dy, int width) {
    Pixel pixel(width);
    if (pixel.outside()) return;
    auto tap = [&](int step) { return pixel.near(image, step * dx, step * dy); };
    out[pixel.index()] = (tap(-2) + 4.0f * tap(-1) + 6.0f * tap(0) + 4.0f * tap(1) + tap(2)) / 16.0f;
}

// The central difference along (dx, dy).
extern "C" __global__ void slope(float* __restrict__ out, const float* __restrict__ image, int dx,
                                 int dy, int width) {
    Pixel pixel(width);
    if (pixel.outside()) return;
    out[pixel.index()] = pixel.near(image, dx, dy) - pixel.near(image, -dx, -dy);
}

extern "C" __global__ void magnitude(float* out, const float* a, const float* b, int width) {
    Pixel pixel(width);
    if (!pixel.outside()) out[pixel.index()] = hypotf(a[pixel.index()], b[pixel.index()]);
}

extern "C" __global__ void quantize(unsigned char* out, const float* image, float gain, int width) {
    Pixel pixel(width);
    if (pixel.outside()) return;
    out[pixel.index()] = __float2uint_rn(255.0f * __saturatef(gain * image[pixel.index()]));
}

// Blocks of 256 threads, one for each bin.
extern "C" __global__ void histogram(unsigned* bins, const unsigned char* levels, int n) {
    __shared__ unsigned own[256];
    own[threadIdx.x] = 0;
    __syncthreads();
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
        atomicAdd(&own[levels[i]], 1);
    __syncthreads();
    atomicAdd(&bins[threadIdx.x], own[threadIdx.x]);
}

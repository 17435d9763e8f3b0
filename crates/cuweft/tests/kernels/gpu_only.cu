// Kernels for the tests of what only a GPU has: textures, and launching graphs.
#include <cuda_runtime.h>

#define KERNEL extern "C" __global__ void

KERNEL fetch(unsigned* out, cudaTextureObject_t texture) {
  out[threadIdx.x] = tex1Dfetch<unsigned>(texture, threadIdx.x);
}

KERNEL sample_line(float* out, cudaTextureObject_t texture, const float* at) {
  out[threadIdx.x] = tex1D<float>(texture, at[threadIdx.x]);
}

KERNEL sample_plane(float* out, cudaTextureObject_t texture, float x, float y) {
  *out = tex2D<float>(texture, x, y);
}

KERNEL sample_volume(int4* out, cudaTextureObject_t texture, float x, float y, float z) {
  *out = tex3D<int4>(texture, x, y, z);
}

KERNEL tail_launch(cudaGraphExec_t graph) { cudaGraphLaunch(graph, cudaStreamGraphTailLaunch); }

KERNEL fire_and_forget(cudaGraphExec_t graph) {
  cudaGraphLaunch(graph, cudaStreamGraphFireAndForget);
}

KERNEL write_nowhere() { *reinterpret_cast<volatile int*>(8) = 1; }

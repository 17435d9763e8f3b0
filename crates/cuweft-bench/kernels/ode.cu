// Classical Runge-Kutta for an ensemble of Lorenz systems, with grid-stride loops. A state is a
// float4 whose last field is its own rho.

#include "common.cuh"

#define FOR_EACH(i, n) for (int i = element(); i < (n); i += gridDim.x * blockDim.x)

__device__ inline float4 plus(float4 a, float scale, float4 b) {
    return {a.x + scale * b.x, a.y + scale * b.y, a.z + scale * b.z, a.w + scale * b.w};
}

extern "C" __global__ void lorenz(float4* __restrict__ rates, const float4* __restrict__ states,
                                  float sigma, float beta, int n) {
    FOR_EACH(i, n) {
        float4 s = states[i];
        rates[i] = {sigma * (s.y - s.x), s.x * (s.w - s.z) - s.y, s.x * s.y - beta * s.z, 0.0f};
    }
}

extern "C" __global__ void euler(float4* __restrict__ out, const float4* __restrict__ states,
                                 const float4* __restrict__ rates, float dt, int n) {
    FOR_EACH(i, n) out[i] = plus(states[i], dt, rates[i]);
}

extern "C" __global__ void combine(float4* __restrict__ out, const float4* __restrict__ states,
                                   const float4* __restrict__ k1, const float4* __restrict__ k2,
                                   const float4* __restrict__ k3, const float4* __restrict__ k4,
                                   float dt, int n) {
    FOR_EACH(i, n) {
        float4 rate = plus(plus(k1[i], 2.0f, k2[i]), 1.0f, plus(k4[i], 2.0f, k3[i]));
        out[i] = plus(states[i], dt / 6.0f, rate);
    }
}

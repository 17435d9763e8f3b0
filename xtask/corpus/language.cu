// The language and its mathematical library.

#include <cassert>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "kernel.cuh"

#define MAP(name, T, expression) \
    KERNEL(name, T) { T x = in[me()], y = in[me() + 1]; out[me()] = expression; }

MAP(exponentials, float, expf(x) + logf(fabsf(y) + 1) + powf(fabsf(x), y) + tanhf(x))
MAP(trigonometry, float, sinf(3 * x) + cosf(y) + atan2f(x, y) + 4)
MAP(special_functions, float, erff(x) + lgammaf(fabsf(y) + 1) + cbrtf(x) + hypotf(x, y) + fmodf(x, y) + 8)
MAP(double_functions, double, exp(x) + log1p(fabs(y)) + sin(1e9 * x) + pow(fabs(x), y) + rsqrt(fabs(y)))
MAP(intervals, double, __dadd_rd(x, y) * __ddiv_ru(x, y) + __fma_rz(x, y, x) + __dsqrt_ru(fabs(x)))
MAP(wide_integers, long long, (long long)((((__int128)x << 70) + y) / (y * 1000003 | 1) >> 9))
MAP(byte_vectors, unsigned, __vaddus4(x, y) ^ __vsadu4(x, y) ^ __vmaxs2(x, y) ^ __byte_perm(x, y, 0x5140) ^ __dp4a(x, y, 1u))
MAP(halves, __half2, __hfma2_relu(x, y, __hmax2(x, y)) + __hgt2(x, y))
MAP(brain_floats, __nv_bfloat162, __hfma2(x, y, __habs2(__lowhigh2highlow(x))))
MAP(eight_bits, float, float(__nv_fp8_e4m3(100 * x)) + float(__nv_fp8_e5m2(y)))

__constant__ int primes[8] = {2, 3, 5, 7, 11, 13, 17, 19};
__device__ int squares[4] = {0, 1, 4, 9};
__device__ const int* tables[2] = {squares, squares + 1};

MAP(module_variables, int, primes[x & 7] * tables[y & 1][x & 1])

__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }

MAP(recursion, int, fibonacci(x & 7) + y)

struct Shape {
    __device__ virtual int area(int side) const { return side * side; }
};
struct Triangle : Shape {
    __device__ int area(int side) const override { return side * (side + 1) / 2; }
};

__device__ __noinline__ int measure(const Shape& shape, int side) { return shape.area(side); }

KERNEL(virtual_calls, int) {
    Shape square;
    Triangle triangle;
    out[me()] = measure(in[me()] & 1 ? square : static_cast<Shape&>(triangle), in[me()] & 255);
}

struct Record {
    char tag;
    double weight;
    short parts[5];
};

__device__ __noinline__ Record rotated(Record record, int by) {
    Record result = record;
    for (int i = 0; i < 5; i++) result.parts[i] = record.parts[(i + by) % 5] + record.tag;
    return result;
}

KERNEL(structs_by_value, int) {
    Record record{char(in[me()]), 2.5, {1, -2, 3, -4, short(in[me()])}};
    Record result = rotated(record, in[me()] & 3);
    assert(result.weight == 2.5);
    out[me()] = result.parts[threadIdx.x % 5];
}

KERNEL(jump_table, unsigned) {
    unsigned x = in[me()];
    for (int step = 0; step < 20 && x != 1; step++) {
        switch (x % 9) {
            case 0: x = x / 3 + 1; break;
            case 1: x = __brev(x); break;
            case 2: x += __popc(x);  // falls through
            case 3: x ^= x >> 7; break;
            case 4: x = __funnelshift_l(x, ~x, 5); break;
            case 5: continue;
            case 6: x = __umulhi(x, x) + 1; break;
            case 7: x -= __ffs(x); break;
            default: x = 3 * x + 1;
        }
    }
    out[me()] = x;
}

KERNEL(heap, int) {
    int* cells = new int[4]{in[me()], 1, 2, 3};
    out[me()] = cells[in[me()] & 3];
    delete[] cells;
}

// One pass of a bitonic sort, a thread per pair of keys. `run` and `distance` are powers of two.

#include "common.cuh"

extern "C" __global__ void exchange(unsigned* keys, unsigned run, unsigned distance,
                                    unsigned pairs) {
    unsigned pair = element();
    if (pair >= pairs) return;
    unsigned low = 2 * pair - (pair & (distance - 1)), high = low + distance;
    unsigned a = keys[low], b = keys[high];
    if ((a > b) == ((low & run) == 0)) {
        keys[low] = b;
        keys[high] = a;
    }
}

// Hands a flag in memory to a conditional node of a graph built by hand.

extern "C" __global__ void set_condition(cudaGraphConditionalHandle condition,
                                         const unsigned* flag) {
    cudaGraphSetConditional(condition, *flag != 0);
}

// The solver example's kernels, and one more for the graph built by hand.

#include "../../cuweft/examples/solve/cg.cu"

// `check`, setting the driver's condition in place of a flag, which saves the baseline a kernel.
extern "C" __global__ void check_and_set(cudaGraphConditionalHandle running, unsigned* iterations,
                                         const double* alpha, const double* partials, int count,
                                         double b_norm, double tolerance, unsigned limit) {
    double rr = total(partials, count);
    if (threadIdx.x == 0)
        cudaGraphSetConditional(
            running, unfinished(sqrt(rr) / b_norm, tolerance, *alpha, ++*iterations, limit));
}

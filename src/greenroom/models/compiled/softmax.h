#include "matrix.h"

/* Outside of `from` and `to` the weights are 0. A row has room for whole vectors. */
INLINE void softmax(float *scores, size count, size from, size to, float scale) {
    const size padded = parts(count, LANES) * LANES;
    EACH (key, from) scores[key] = -INFINITY;
    EACH (key, padded - to) scores[to + key] = -INFINITY;
    float top = largest(scores, padded), sum = 0;
#pragma omp simd reduction(+ : sum)
    FOR (key, padded) sum += scores[key] = exponential((scores[key] - top) * scale);
    EACH (key, padded) scores[key] *= 1 / sum;
}

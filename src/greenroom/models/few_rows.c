/* A linear layer in fp32, for the few rows of a decode step.
 *
 * Its weight has to come from main memory. Library kernels wait for a part of it and then work on that part, so the
 * two times add up. This one fetches the next part while it works. */

#include <stddef.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define PANEL (2 * LANES) /* outputs that are computed together */
#define ROWS 6            /* inputs that are: the twelve sums stay in registers */
#define LINE 16           /* floats in a cache line */

typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float))));

const int panel_width = PANEL;

/* Always inlined with a constant `rows`, so that the loops over them unroll. */
static inline __attribute__((always_inline)) void tile(
    const int rows, const float *inputs, const vector *panel, const vector *bias, float *out, ptrdiff_t depth,
    ptrdiff_t width, const float *ahead, ptrdiff_t pace
) {
    vector left[ROWS], right[ROWS];
    for (int row = 0; row < rows; row++) left[row] = bias[0], right[row] = bias[1];
#pragma GCC unroll 4
    for (ptrdiff_t place = 0; place < depth; place++, panel += 2, ahead += pace) {
        for (int line = 0; line < PANEL; line += LINE) __builtin_prefetch(ahead + line, 0, 2);
        for (int row = 0; row < rows; row++) {
            left[row] += inputs[row * depth + place] * panel[0];
            right[row] += inputs[row * depth + place] * panel[1];
        }
    }
    for (int row = 0; row < rows; row++) {
        vector *results = (vector *)(out + row * width);
        results[0] = left[row], results[1] = right[row];
    }
}

/* `inputs` is [rows, depth], `panels` is [width / PANEL, depth, PANEL], `bias` is [width] and `out` is [rows, width]. */
void linear(
    const float *inputs, const float *panels, const float *bias, float *out, ptrdiff_t rows, ptrdiff_t depth,
    ptrdiff_t width
) {
    /* A panel meets every group of rows, and each meeting fetches its share of the next panel. */
    const ptrdiff_t groups = (rows + ROWS - 1) / ROWS, pace = (PANEL + groups - 1) / groups;
#pragma omp parallel for schedule(static)
    for (ptrdiff_t column = 0; column < width; column += PANEL) {
        const float *panel = panels + column * depth;
        for (ptrdiff_t group = 0, row = 0, count; group < groups; group++, row += count) {
            const float *ahead = panel + PANEL * depth + PANEL * depth * group / groups;
            count = (rows - row) / (groups - group);
#define TILE(count)                                                                                               \
    case count:                                                                                                   \
        tile(count, inputs + row * depth, (const vector *)panel, (const vector *)(bias + column),                 \
             out + row * width + column, depth, width, ahead, pace);                                              \
        break;
            switch (count) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) }
        }
    }
}

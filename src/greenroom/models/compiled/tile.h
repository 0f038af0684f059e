/* The heart of every product: a few rows of the left-hand side meet one panel of the right-hand side. */

#include "panels.h"

#define ROWS (LANES == 16 ? 12 : 6) /* their sums take three quarters of the registers */

/* Memory that is fetched while tiles are computed, a little at a time. All at once, it would hold them up. */
typedef struct {
    Matrix rest;
    size reach, pace, column; /* floats to fetch, floats to move on by, and where in the first row */
} Ahead;

INLINE void fetch_next(Ahead *ahead) {
    Matrix *rest = &ahead->rest;
    if (rest->rows <= 0) return;
    fetch(rest->data + least(ahead->column, rest->columns - 1), ahead->reach);
    if (ahead->column < rest->columns - 1)
        ahead->column += ahead->pace;
    else
        rest->data += rest->row_step, rest->rows--, ahead->column = 0;
}

INLINE void accumulate(Vector sums[ROWS][2], Matrix left, const float *panel, size place, int rounds) {
    const Vector *right = (const Vector *)(panel + place * PANEL);
    UNROLLED (row, left.rows)
        UNROLLED (half, 2) sums[row][half] = plus_product(sums[row][half], right[half], at(left, row, place), rounds);
}

static __attribute__((noinline)) void store_ragged(Matrix out, const float *sums, int add) {
    FOR (row, out.rows)
        EACH (column, out.columns)
            at(out, row, 0)[column] = (add ? at(out, row, 0)[column] : 0) + sums[row * PANEL + column];
}

/* `left` is cells. Its rows and `rounds` are constants wherever this is inlined. `out` may have fewer rows. */
INLINE void tile(Matrix out, Matrix left, const float *panel, int add, int rounds, Ahead *ahead) {
    Vector sums[ROWS][2] = {0};
    UNROLLED (row, left.rows) __builtin_prefetch(at(out, row, 0), 1), __builtin_prefetch(at(out, row, PANEL - 1), 1);
    for (size place = 0; place + 1 < left.columns; place += 2) {
        fetch_next(ahead);
        UNROLLED (next, 2) accumulate(sums, left, panel, place + next, rounds);
    }
    if (left.columns % 2) accumulate(sums, left, panel, left.columns - 1, rounds);
    Vector ragged[ROWS][2];
    const int whole = out.columns == PANEL && out.rows == left.rows;
    UNROLLED (row, left.rows)
        UNROLLED (half, 2) {
            Vector *results = whole ? (Vector *)at(out, row, 0) : ragged[row];
            results[half] = whole && add ? results[half] + sums[row][half] : sums[row][half];
        }
    if (!whole) store_ragged(out, (float *)ragged, add);
}

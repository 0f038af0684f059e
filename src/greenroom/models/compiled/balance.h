/* The operands of `winograd.c`, which adds numbers of one side to numbers of the other.
 *
 * So that neither drowns the other, each row of the left and each column of the right is divided by its `unit`: the
 * power of two at or below its largest number. That is exact. Its `excess` is what its own pairs add to a sum.
 *
 * A result's rounding error so follows its row's largest number times its column's, even if those two never meet. */

#include <immintrin.h>

#include "panels.h"

#define DEPTH 288 /* places of a panel that stay in the first cache */
#define TALL 5    /* rows of a strip. With a pair of places, their sums take all 16 registers */

/* Of each four places, the first two are a pair for a panel's first half, and the others for its second. */
typedef struct {
    Vector units[2], excess[2], cells[DEPTH][2];
} Panel;

/* Each row goes by in runs of LANES places. Both sides fill the last run with zeros. */
typedef struct {
    Vector units, excess[2], cells[DEPTH / LANES][TALL];
} Strip;

INLINE Vector unit_with(Vector units, Vector numbers) {
    return _mm256_max_ps(units, (Vector)((Integers)numbers & 0x7f800000));
}

INLINE Vector inverse(Vector units) { return 1 / _mm256_max_ps(units, _mm256_set1_ps(0x1p-126f)); }

static void balance_panel(Panel *panel, size depth) {
    const size padded = parts(depth, LANES) * LANES;
    memset(panel->cells + depth, 0, (padded - depth) * sizeof *panel->cells);
    Vector units[2] = {0}, excess[2] = {0};
    FOR (place, depth)
        UNROLLED (half, 2) units[half] = unit_with(units[half], panel->cells[place][half]);
    const Vector factors[2] = {inverse(units[0]), inverse(units[1])};
    for (Vector(*four)[2] = panel->cells; four < panel->cells + padded; four += 4)
        UNROLLED (half, 2) {
            UNROLLED (place, 4) four[place][half] *= factors[half];
            excess[half] += four[2 * half][half] * four[2 * half + 1][half];
        }
    UNROLLED (half, 2) panel->units[half] = units[half], panel->excess[half] = excess[half];
}

static void balance_strip(Strip *strip, size depth) {
    Vector units[TALL] = {0}, factors[TALL], excess[TALL] = {0};
    FOR (run, parts(depth, LANES))
        UNROLLED (row, TALL) units[row] = unit_with(units[row], strip->cells[run][row]);
    UNROLLED (row, TALL) {
        UNROLLED (round, __builtin_ctz(LANES)) units[row] = unit_with(units[row], swapped(units[row], 1 << round));
        factors[row] = inverse(units[row]), strip->units[row] = units[row][0];
    }
    FOR (run, parts(depth, LANES))
        UNROLLED (row, TALL) {
            const Vector cells = strip->cells[run][row] *= factors[row];
            excess[row] += cells * swapped(cells, 1);
        }
    UNROLLED (row, TALL)
        UNROLLED (half, 2) strip->excess[half][row] = excess[row][2 * half] + excess[row][4 + 2 * half];
}

/* Both of these read memory in its own order. */
static void make_panels(Panel *panels, Matrix right) {
    const size count = parts(right.columns, PANEL), copied = right.column_step == 1 ? right.columns / PANEL : 0;
    for (size first = 0; first < right.rows; first += LANES)
        FOR (panel, copied)
            for (size place = first; place < least(first + LANES, right.rows); place++) {
                fetch(at(right, place + LANES, panel * PANEL), 1);
                memcpy(panels[panel].cells[place], at(right, place, panel * PANEL), PANEL * sizeof(float));
            }
    FOR (panel, count) {
        if (panel >= copied) pack((float *)panels[panel].cells, columns_of(right, panel * PANEL, PANEL), 0);
        balance_panel(panels + panel, right.rows);
    }
}

static void make_strips(Strip *strips, Matrix left) {
    const size count = parts(left.rows, TALL), whole = left.rows / TALL, runs = left.columns / LANES;
    if (left.column_step == 1)
        FOR (strip, whole)
            FOR (run, runs)
                UNROLLED (row, TALL) {
                    const float *from = at(left, strip * TALL + row, run * LANES);
                    fetch(from + TALL * left.row_step, 1);
                    strips[strip].cells[run][row] = *(const Vector *)from;
                }
    else
        FOR (run, runs) {
            FOR (place, LANES) fetch(at(left, 0, (run + 1) * LANES + place), left.rows);
            FOR (strip, whole) {
                const float *from = at(left, strip * TALL, run * LANES);
                float *to = (float *)strips[strip].cells[run];
                transpose_square(to, LANES, from, left.column_step);
                transpose_square(to + 4, LANES, from + 4 * left.column_step, left.column_step);
                UNROLLED (place, LANES) to[4 * LANES + place] = from[4 + place * left.column_step];
            }
        }
    FOR (strip, count) {
        for (size place = strip < whole ? runs * LANES : 0; place < parts(left.columns, LANES) * LANES; place++)
            FOR (row, TALL) {
                const int inside = place < left.columns && strip * TALL + row < left.rows;
                strips[strip].cells[place / LANES][row][place % LANES] =
                    inside ? *at(left, strip * TALL + row, place) : 0;
            }
        balance_strip(strips + strip, left.columns);
    }
}

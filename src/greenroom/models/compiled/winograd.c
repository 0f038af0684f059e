/* Large fp32 products with a quarter fewer multiplications, by Winograd's identity of 1968:
 *
 *     a b + A B = (a + B) (A + b) - a A - b B
 *
 * `a A` is the same for a whole row of the result, and `b B` for a whole column. So two additions take the place of a
 * multiplication, which pays where they have pipes of their own. Half of the terms go this way, so that no pipe
 * is idle. */

#if defined(__AVX2__) && defined(__FMA__)
#undef LANES
#define LANES 8

#include <stdatomic.h>
#include <stdlib.h>

#include "balance.h"
#include "kernels.h"

#define TALLEST (24 * TALL)     /* rows of a band, whose strips stay in the second cache */
#define LOWEST (6 * TALL)       /* the last bands are lower, so that the threads end together */
#define SIDE (48 * PANEL)       /* columns that repay a thread for laying out its own strips */
#define GROUP (6 * PANEL)       /* columns that a thread lays out at a time */
#define BLOCK_DEPTH (6 * DEPTH) /* so much of the right-hand side is laid out at once, in 11 MB */
#define BLOCK_WIDTH (96 * PANEL)

/* Each run of a strip meets the same places of a panel. It fetches a line of `ahead` meanwhile.
 * In assembly, as no register is to spare, and one that gcc spills costs a fifth of the speed. */
INLINE void add_terms(Vector sums[TALL][2], const Vector *strip, const Vector *panel, size runs, const float *ahead) {
    __asm__(
        /* A row's a and A meet b and B: one by one in a half of the panel, and as a pair in the other. The first row
         * loads those from `place` on, each just as it is needed. */
        ".macro row at, paired, plain, place, half\n"
        "  vbroadcastss \\at(%[strip]), %%ymm14; vbroadcastss \\at+4(%[strip]), %%ymm15\n"
        "  .ifnb \\place; vmovups 64*(\\place)+32*(1-\\half)(%[panel]), %%ymm10; .endif\n"
        "  vfmadd231ps %%ymm14, %%ymm10, \\plain\n"
        "  .ifnb \\place; vmovups 64*(\\place+1)+32*\\half(%[panel]), %%ymm11; .endif\n"
        "  vaddps %%ymm14, %%ymm11, %%ymm14\n"
        "  .ifnb \\place; vmovups 64*(\\place+1)+32*(1-\\half)(%[panel]), %%ymm12; .endif\n"
        "  vfmadd231ps %%ymm15, %%ymm12, \\plain\n"
        "  .ifnb \\place; vmovups 64*(\\place)+32*\\half(%[panel]), %%ymm13; .endif\n"
        "  vaddps %%ymm15, %%ymm13, %%ymm15\n"
        "  vfmadd231ps %%ymm14, %%ymm15, \\paired\n"
        ".endm\n"
        "1: prefetcht1 (%[ahead])\n"
        ".irp k, 0, 4\n"
        "  row 4*\\k, %0, %1, \\k, 0\n"
        "  row 4*\\k+32, %2, %3; row 4*\\k+64, %4, %5; row 4*\\k+96, %6, %7; row 4*\\k+128, %8, %9\n"
        "  row 4*\\k+8, %1, %0, \\k+2, 1\n"
        "  row 4*\\k+40, %3, %2; row 4*\\k+72, %5, %4; row 4*\\k+104, %7, %6; row 4*\\k+136, %9, %8\n"
        ".endr\n"
        "add $160, %[strip]; add $512, %[panel]; add $64, %[ahead]; dec %[runs]; jnz 1b\n"
        ".purgem row"
        : "+x"(sums[0][0]), "+x"(sums[0][1]), "+x"(sums[1][0]), "+x"(sums[1][1]), "+x"(sums[2][0]), "+x"(sums[2][1]),
          "+x"(sums[3][0]), "+x"(sums[3][1]), "+x"(sums[4][0]),
          "+x"(sums[4][1]), [strip] "+r"(strip), [panel] "+r"(panel), [ahead] "+r"(ahead), [runs] "+r"(runs)
        :
        : "ymm10", "ymm11", "ymm12", "ymm13", "ymm14", "ymm15", "memory"
    );
}

INLINE void meet_panel(Matrix out, const Strip *strip, const Panel *panel, size runs, int add, const float *ahead) {
    Vector sums[TALL][2], done[TALL][2];
    UNROLLED (row, TALL) {
        __builtin_prefetch(at(out, row, 0), 1);
        UNROLLED (half, 2) sums[row][half] = -panel->excess[half] - strip->excess[half][row];
    }
    add_terms(sums, *strip->cells, *panel->cells, runs, ahead);
    const int whole = out.columns == PANEL && out.rows == TALL;
    UNROLLED (row, TALL)
        UNROLLED (half, 2) {
            const Vector sum = sums[row][half] * panel->units[half] * strip->units[row];
            Vector *results = whole ? (Vector *)at(out, row, 0) : done[row];
            results[half] = whole && add ? results[half] + sum : sum;
        }
    if (!whole) store_ragged(out, (float *)done, add);
}

static __attribute__((noinline)) void multiply_band(Matrix out, Matrix left, const Panel *panels, int add) {
    Strip strips[TALLEST / TALL] __attribute__((aligned(64)));
    const size runs = parts(left.columns, LANES);
    make_strips(strips, left);
    FOR (panel, parts(out.columns, PANEL))
        FOR (strip, parts(out.rows, TALL)) {
            const Matrix results = columns_of(rows_of(out, strip * TALL, TALL), panel * PANEL, PANEL);
            const float *next = (const float *)(panels + panel + 1) + least(strip, LANES - 1) * runs * LINE;
            meet_panel(results, strips + strip, panels + panel, runs, add, next);
        }
}

/* Takes the next band of `rows`, of which `taken` are gone. Returns its first row. */
static size take_band(size *taken, size rows, size takers, size *height) {
    size first;
#pragma omp critical(winograd)
    {
        first = *taken;
        *height = most(LOWEST, least(TALLEST, (rows - first) / (takers + 1) / TALL * TALL));
        *taken += *height;
    }
    return first;
}

/* Columns are split into sides if they are many, or the rows few. No result depends on which thread takes what. */
static void multiply_block(Matrix out, Matrix left, Matrix right, int add, Panel *panels) {
    const size depths = parts(left.columns, DEPTH), depth = parts(left.columns, depths * LANES) * LANES;
    const size across = parts(out.columns, PANEL), groups = parts(out.columns, GROUP), threads = omp_get_max_threads();
    const size wanted = most(least(threads, parts(out.columns, SIDE)), parts(threads * 2 * LOWEST, out.rows));
    const size width = parts(across, wanted) * PANEL, sides = parts(out.columns, width);
    size taken[sides];
    memset(taken, 0, sizeof taken);
#pragma omp parallel
    {
#pragma omp for collapse(2)
        FOR (group, groups)
            FOR (part, depths) {
                const Matrix numbers = rows_of(columns_of(right, group * GROUP, GROUP), part * depth, depth);
                make_panels(panels + part * across + group * GROUP / PANEL, numbers);
            }
        FOR (turn, sides) {
            const size side = (omp_get_thread_num() * sides / threads + turn) % sides;
            for (size row, height; (row = take_band(taken + side, out.rows, threads / sides, &height)) < out.rows;)
                FOR (part, depths)
                    multiply_band(
                        columns_of(rows_of(out, row, height), side * width, width),
                        columns_of(rows_of(left, row, height), part * depth, depth),
                        panels + part * across + side * width / PANEL, add || part
                    );
        }
    }
}

int multiply_winograd(Matrix out, Matrix left, Matrix right, int add) {
    const size depth = parts(left.columns, parts(left.columns, BLOCK_DEPTH));
    const size width = parts(out.columns, parts(out.columns, BLOCK_WIDTH) * PANEL) * PANEL;
    static Panel *_Atomic spare; /* the last call's room, which is still in a cache */
    Panel *panels = atomic_exchange(&spare, NULL);
    if (!panels) panels = aligned_alloc(64, BLOCK_DEPTH / DEPTH * BLOCK_WIDTH / PANEL * sizeof(Panel));
    if (!panels) return 0;
    for (size column = 0; column < out.columns; column += width)
        for (size place = 0; place < left.columns; place += depth)
            multiply_block(
                columns_of(out, column, width), columns_of(left, place, depth),
                rows_of(columns_of(right, column, width), place, depth), add || place, panels
            );
    free(atomic_exchange(&spare, panels));
    return 1;
}
#endif

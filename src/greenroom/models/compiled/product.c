/* Matrix products. The right-hand side is laid out in narrow panels, and a few rows meet one panel at a time. */

#include "matrix.h"

#define PANEL (2 * LANES) /* columns that are computed together */
#define ROWS 6            /* rows that are: the twelve sums stay in registers */
#define DEPTH 288         /* DEPTH x WIDTH of the right-hand side stay in the second cache, */
#define WIDTH 288
#define STRIP 12 /* and STRIP x DEPTH of the left-hand side in the first */
#define SHARES 8 /* of a block's rows, any of which a thread with nothing left to do may take */

/* An array stays in registers only if every loop over it is. */
#define UNROLLED(index, count) _Pragma("GCC unroll 6") FOR (index, count)

typedef float Four __attribute__((vector_size(4 * sizeof(float)), aligned(sizeof(float))));
typedef int Order __attribute__((vector_size(4 * sizeof(int))));

const int panel_width = PANEL;

INLINE void transpose_square(float *to, size to_step, const float *from, size from_step) {
    const Order low = {0, 4, 1, 5}, high = {2, 6, 3, 7};
    Four lines[4];
    UNROLLED (line, 4) lines[line] = *(const Four *)(from + line * from_step);
    UNROLLED (round, 2) {
        const Four a = lines[0], b = lines[1], c = lines[2], d = lines[3];
        lines[0] = __builtin_shuffle(a, c, low), lines[1] = __builtin_shuffle(a, c, high);
        lines[2] = __builtin_shuffle(b, d, low), lines[3] = __builtin_shuffle(b, d, high);
    }
    UNROLLED (line, 4) *(Four *)(to + line * to_step) = lines[line];
}

/* Into rows that are `step` apart. */
INLINE void copy(float *restrict to, size step, Matrix from) {
    if (from.column_step == 1) {
        FOR (row, from.rows) memcpy(to + row * step, at(from, row, 0), from.columns * sizeof(float));
        return;
    }
    const size rows = from.row_step == 1 ? from.rows / 4 * 4 : 0, columns = from.columns / 4 * 4;
    for (size column = 0; column < columns; column += 4)
        for (size row = 0; row < rows; row += 4)
            transpose_square(to + row * step + column, step, at(from, row, column), from.column_step);
    FOR (row, from.rows)
        for (size column = row < rows ? columns : 0; column < from.columns; column++)
            to[row * step + column] = *at(from, row, column);
}

static void pack(float *panels, Matrix right) {
    const size whole = right.columns / PANEL * PANEL;
    const size run = right.column_step == 1 ? 8 : right.rows; /* so that memory is read in its own order */
    for (size row = 0; row < right.rows; row += run)
        for (size column = 0; column < whole; column += PANEL) {
            Matrix part = rows_of(columns_of(right, column, PANEL), row, run);
            part.columns = PANEL; /* as it was, but now the compiler knows */
            copy(panels + column * right.rows + row * PANEL, PANEL, part);
        }
    if (whole < right.columns) {
        memset(panels + whole * right.rows, 0, PANEL * right.rows * sizeof(float));
        copy(panels + whole * right.rows, PANEL, columns_of(right, whole, PANEL));
    }
}

/* Memory that is fetched while a tile is computed: `pace` floats for each place in the panel. */
typedef struct {
    int wanted;
    const float *next;
    size pace;
} Ahead;

/* `rows` is a constant wherever this is inlined. */
INLINE void tile_of(const int rows, Matrix out, Matrix left, const Vector *panel, int add, Ahead ahead) {
    Vector sums[ROWS][2] = {0};
    UNROLLED (row, rows) __builtin_prefetch(at(out, row, 0), 1), __builtin_prefetch(at(out, row, PANEL - 1), 1);
#pragma GCC unroll 4
    for (size place = 0; place < left.columns; place++, panel += 2, ahead.next += ahead.pace) {
        if (ahead.wanted) fetch(ahead.next, PANEL);
        UNROLLED (row, rows)
            UNROLLED (half, 2) sums[row][half] += at(left, row, 0)[place] * panel[half];
    }
    Vector ragged[ROWS][2];
    const int whole = out.columns == PANEL;
    UNROLLED (row, rows)
        UNROLLED (half, 2) {
            Vector *results = whole ? (Vector *)at(out, row, 0) : ragged[row];
            results[half] = whole && add ? results[half] + sums[row][half] : sums[row][half];
        }
    if (!whole)
        FOR (row, rows)
            FOR (column, out.columns) {
                float *result = at(out, row, column);
                *result = (add ? *result : 0) + ((float *)ragged[row])[column];
            }
}

INLINE void tile(Matrix out, Matrix left, const float *panel, int add, Ahead ahead) {
#define CASE(rows)                                                                                                     \
    case rows: return tile_of(rows, out, left, (const Vector *)panel, add, ahead);
    switch (out.rows) {
        CASE(1)
        CASE(2)
        CASE(3)
        CASE(4)
        CASE(5)
        CASE(6)
    }
}

INLINE void fetch_matrix(Matrix part) {
    if (part.column_step != 1) part = transposed(part);
    FOR (row, part.rows) fetch(at(part, row, 0), part.columns), fetch(at(part, row, part.columns - 1), 1);
}

static void multiply_block(Matrix out, Matrix left, const float *panels, int add) {
    float room[STRIP * DEPTH] __attribute__((aligned(64)));
    const size depth = left.columns, count = parts(out.columns, PANEL), share = parts(depth, count);
    const Matrix strip = {room, STRIP, depth, DEPTH, 1};
    for (size first = 0; first < out.rows; first += STRIP) {
        const Matrix results = rows_of(out, first, STRIP), next = rows_of(left, first + STRIP, STRIP);
        copy(room, DEPTH, rows_of(left, first, STRIP));
        FOR (panel, count) {
            if (next.rows > 0 && panel * share < depth) fetch_matrix(columns_of(next, panel * share, share));
            for (size row = 0; row < results.rows; row += ROWS)
                tile(
                    columns_of(rows_of(results, row, ROWS), panel * PANEL, PANEL), rows_of(strip, row, ROWS),
                    panels + panel * PANEL * depth, add, (Ahead){.wanted = 0}
                );
        }
    }
}

/* Threads seldom run equally fast. Which of them computes a row has no bearing on the result. */
static void share_block(Matrix out, Matrix left, const float *panels, int add) {
    const size height = parts(out.rows, SHARES * STRIP) * STRIP;
#pragma omp taskloop grainsize(1)
    for (size row = 0; row < out.rows; row += height)
        multiply_block(rows_of(out, row, height), rows_of(left, row, height), panels, add);
}

INLINE void by_blocks(typeof(multiply_block) work, Matrix out, Matrix left, Matrix right, int add) {
    static _Thread_local float panels[DEPTH * WIDTH] __attribute__((aligned(64)));
    const size depth = parts(left.columns, parts(left.columns, DEPTH));
    const size width = parts(out.columns, parts(out.columns, WIDTH) * PANEL) * PANEL;
    for (size column = 0; column < out.columns; column += width)
        for (size place = 0; place < left.columns; place += depth) {
            pack(panels, rows_of(columns_of(right, column, width), place, depth));
            work(columns_of(out, column, width), columns_of(left, place, depth), panels, add || place);
        }
}

void multiply_alone(Matrix out, Matrix left, Matrix right, int add) {
    by_blocks(multiply_block, out, left, right, add);
}

/* Each thread starts on a rectangle of `out`. None of the three may be empty. */
void multiply(Matrix out, Matrix left, Matrix right, int add) {
#pragma omp parallel
    {
        const size threads = omp_get_num_threads(), thread = omp_get_thread_num();
        size across = threads;
        while (across > 1 && (threads % across || out.columns / across < WIDTH / 2)) across--;
        const size width = parts(out.columns, across * PANEL) * PANEL, column = thread % across * width;
        const size height = parts(out.rows, threads / across * ROWS) * ROWS, row = thread / across * height;
        if (column < out.columns && row < out.rows)
            by_blocks(
                share_block, rows_of(columns_of(out, column, width), row, height), rows_of(left, row, height),
                columns_of(right, column, width), add
            );
    }
}

/* For `multiply_few`: each row of `panels` is one, at its whole depth. */
void pack_whole(Matrix panels, Matrix right) {
#pragma omp parallel for
    FOR (panel, panels.rows) pack(at(panels, panel, 0), columns_of(right, panel * PANEL, PANEL));
}

/* For the few rows of a decode step, whose weight has to come from main memory. Library kernels wait for a part of it
 * and then work on that part, so the two times add up. This one fetches the next panel while it works. */
void multiply_few(Matrix out, Matrix left, Matrix panels, Matrix bias, int add) {
    const size groups = parts(out.rows, ROWS), pace = parts(PANEL, groups); /* each group fetches its share */
#pragma omp parallel for schedule(guided)
    FOR (panel, panels.rows) {
        const Matrix results = columns_of(out, panel * PANEL, PANEL);
        for (size group = 0, row = 0, count; group < groups; group++, row += count) {
            count = (out.rows - row) / (groups - group);
            const Ahead next = {1, at(panels, panel + 1, panels.columns * group / groups), pace};
            tile(rows_of(results, row, count), rows_of(left, row, count), at(panels, panel, 0), add, next);
        }
        if (bias.data)
            FOR (row, out.rows)
                EACH (column, results.columns) at(results, row, 0)[column] += bias.data[panel * PANEL + column];
    }
}

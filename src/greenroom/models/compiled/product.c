/* Matrix products, in which a few rows of the left-hand side meet one panel of the right-hand side at a time. */

#include "panels.h"

#define ROWS (LANES == 16 ? 12 : 6) /* that are computed together: their sums take three quarters of the registers */
#define WIDTH (LANES == 16 ? 576 : 288) /* DEPTH x WIDTH cells of the right-hand side stay in the second cache, */
#define DEPTH 288
#define STRIP 12 /* and STRIP x DEPTH of the left-hand side in the first */
#define SHARES 8 /* of a block's rows, any of which a thread with nothing left to do may take */

const int panel_width = PANEL;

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
    if (!whole)
        FOR (row, out.rows)
            EACH (column, out.columns) {
                float *result = at(out, row, column);
                *result = (add ? *result : 0) + ((float *)ragged[row])[column];
            }
}

/* A strip of `left` is copied as it lies, which is `by_rows` or by columns. */
INLINE void multiply_strips(Matrix out, Matrix left, const float *panels, int add, int rounds, int by_rows) {
    float room[STRIP * DEPTH] __attribute__((aligned(64)));
    const size depth = cells_in(left.columns, rounds), count = parts(out.columns, PANEL);
    for (size first = 0; first < out.rows; first += STRIP) {
        const Matrix results = rows_of(out, first, STRIP), strip = rows_of(left, first, STRIP);
        const Matrix following = rows_of(left, first + STRIP, STRIP);
        Ahead next = {by_rows ? following : transposed(following), LINE, LINE, 0};
        if (following.rows <= 0) next.rest.rows = 0;
        if (strip.rows < STRIP) memset(room, 0, sizeof room);
        if (by_rows)
            cells_along(room, DEPTH, strip, rounds);
        else if (strip.rows < STRIP)
            cells_across(room, STRIP, transposed(strip), rounds);
        else
            cells_across(room, STRIP, (Matrix){strip.data, strip.columns, STRIP, strip.column_step, 1}, rounds);
        FOR (panel, count) {
            for (size row = 0; row < results.rows; row += ROWS) {
                const Matrix cells = by_rows ? (Matrix){room + row * DEPTH, ROWS, depth, DEPTH, 1}
                                             : (Matrix){room + row, ROWS, depth, 1, STRIP};
                const Matrix sums = columns_of(rows_of(results, row, ROWS), panel * PANEL, PANEL);
                tile(sums, cells, panels + panel * PANEL * depth, add, rounds, &next);
            }
        }
    }
}

static void multiply_block(Matrix out, Matrix left, const float *panels, int add, int rounds) {
    if (left.column_step == 1)
        return rounds ? multiply_strips(out, left, panels, add, 1, 1) : multiply_strips(out, left, panels, add, 0, 1);
    return rounds ? multiply_strips(out, left, panels, add, 1, 0) : multiply_strips(out, left, panels, add, 0, 0);
}

/* Threads seldom run equally fast. Which of them computes a row has no bearing on the result. */
static void share_block(Matrix out, Matrix left, const float *panels, int add, int rounds) {
    const size height = parts(out.rows, SHARES * STRIP) * STRIP;
#pragma omp taskloop grainsize(1)
    for (size row = 0; row < out.rows; row += height)
        multiply_block(rows_of(out, row, height), rows_of(left, row, height), panels, add, rounds);
}

INLINE void by_blocks(typeof(multiply_block) work, Matrix out, Matrix left, Matrix right, int add, int rounds) {
    static _Thread_local float panels[DEPTH * WIDTH] __attribute__((aligned(64)));
    const size cells = cells_in(left.columns, rounds), depth = parts(cells, parts(cells, DEPTH)) * (rounds ? 2 : 1);
    const size width = parts(out.columns, parts(out.columns, WIDTH) * PANEL) * PANEL;
    for (size column = 0; column < out.columns; column += width)
        for (size place = 0; place < left.columns; place += depth) {
            pack(panels, rows_of(columns_of(right, column, width), place, depth), rounds);
            work(columns_of(out, column, width), columns_of(left, place, depth), panels, add || place, rounds);
        }
}

void multiply_alone(Matrix out, Matrix left, Matrix right, int add) {
    by_blocks(multiply_block, out, left, right, add, 0);
}

/* Each thread starts on a rectangle of `out`. None of the three may be empty, and each has a step of 1. */
void multiply(Matrix out, Matrix left, Matrix right, int add, int rounds) {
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
                columns_of(right, column, width), add, rounds
            );
    }
}

/* For `multiply_few`: each row of `panels` is one, at its whole depth. */
void pack_whole(Matrix panels, Matrix right, int rounds) {
#pragma omp parallel for
    FOR (panel, panels.rows) pack(at(panels, panel, 0), columns_of(right, panel * PANEL, PANEL), rounds);
}

/* Each group of rows fetches its share of the panel that comes next. */
INLINE void multiply_panel(Matrix out, Matrix cells, float *panel, int add, int rounds) {
    const size groups = parts(out.rows, ROWS), floats = cells.columns * PANEL, share = floats / groups;
    for (size group = 0, row = 0, count; group < groups; group++, row += count) {
        count = (out.rows - row) / (groups - group);
        Ahead next = {dense(panel + floats + group * share, 1, share), 2 * PANEL, parts(2 * PANEL, groups), 0};
        UNROLLED (fewer, ROWS)
            if (count == ROWS - fewer) {
                const Matrix left = {at(cells, row, 0), ROWS - fewer, cells.columns, cells.row_step, 1};
                tile(rows_of(out, row, count), left, panel, add, rounds, &next);
            }
    }
}

/* For the few rows of a decode step, whose weight has to come from main memory. Library kernels wait for a part of it
 * and then work on that part, so the two times add up. This one fetches the next panel while it works.
 *
 * If the panels are rounded, `room` is for the cells of `left`. Else it is null. */
void multiply_few(Matrix out, Matrix left, Matrix panels, Matrix bias, Matrix room, int add) {
    const Matrix cells = room.data ? dense(room.data, left.rows, cells_in(left.columns, 1)) : left;
    if (room.data) cells_along(cells.data, cells.row_step, left, 1);
#pragma omp parallel for schedule(guided)
    FOR (panel, panels.rows) {
        const Matrix results = columns_of(out, panel * PANEL, PANEL);
        if (room.data)
            multiply_panel(results, cells, at(panels, panel, 0), add, 1);
        else
            multiply_panel(results, cells, at(panels, panel, 0), add, 0);
        if (bias.data)
            FOR (row, out.rows)
                EACH (column, results.columns) at(results, row, 0)[column] += bias.data[panel * PANEL + column];
    }
}

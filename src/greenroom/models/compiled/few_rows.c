/* Products for the few rows of a decode step, whose weight is laid out once and has to come from main memory.
 * Library kernels wait for a part of it and then work on that part, so the two times add up. These fetch the next
 * part while they work. */

#include "kernels.h"
#include "tile.h"

#define TALLEST (ROWS < 8 ? ROWS : 8) /* each height is compiled apart, and more would gain nothing */
#define PART 192                      /* places of a panel, which stay in the first cache for all groups of rows */

const int panel_width = PANEL;

/* Each row of `panels` is one, at its whole depth. */
void pack_whole(Matrix panels, Matrix right, int rounds) {
#pragma omp parallel for
    FOR (panel, panels.rows) pack(at(panels, panel, 0), columns_of(right, panel * PANEL, PANEL), rounds);
}

/* Each group of rows fetches its share of the part that comes next. */
INLINE void multiply_part(Matrix out, Matrix cells, const float *part, int add, int rounds) {
    const size groups = parts(out.rows, TALLEST), floats = cells.columns * PANEL;
    for (size group = 0, row = 0, count; group < groups; group++, row += count) {
        count = (out.rows - row) / (groups - group);
        const Ahead next = {
            STREAMS, .stream = part + PART * PANEL + floats * group / groups, .pace = parts(PANEL, groups)
        };
        UNROLLED (fewer, TALLEST)
            if (count == TALLEST - fewer) {
                const Matrix left = {at(cells, row, 0), TALLEST - fewer, cells.columns, cells.row_step, 1};
                tile(rows_of(out, row, count), left, part, PANEL, add, rounds, next);
            }
    }
}

INLINE void multiply_panel(Matrix out, Matrix cells, const float *panel, int add, int rounds) {
    for (size place = 0; place < cells.columns; place += PART)
        multiply_part(out, columns_of(cells, place, PART), panel + place * PANEL, add || place, rounds);
}

/* If the panels are rounded, `room` is for the cells of `left`. Else it is null. */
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

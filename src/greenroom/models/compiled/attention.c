/* Causal attention over a packed row. A token's heads lie side by side in its row.
 *
 * Heads that share keys go in as a run of queries, so that those keys are read once for all of them. */

#include "kernels.h"
#include "softmax.h"

/* Neighbouring queries of one branch. Its path, as far as the last of them, lists the rows of their keys. */
typedef struct {
    int64_t first, queries, path, length;
} Tile;

/* One tile and one head of keys, and the thread's room to work on them. */
typedef struct {
    Tile tile;
    Settings layer;
    size head, group, unseen, seen;
    const int64_t *keys;
    float *room;
} Task;

INLINE Task
nth_task(size index, const Tile *tiles, const int64_t *paths, Matrix query, Matrix key, Settings layer, Matrix rooms) {
    const size heads = key.columns / layer.width;
    const Tile tile = tiles[index / heads];
    const size unseen = most(tile.length - tile.queries + 1 - layer.window, 0);
    const size head = index % heads, group = query.columns / key.columns;
    float *room = at(rooms, omp_get_thread_num(), 0);
    return (Task){tile, layer, head, group, unseen, tile.length - unseen, paths + tile.path + unseen, room};
}

INLINE Matrix take_room(Task *task, size rows, size columns) {
    const Matrix taken = {task->room, rows, columns, parts(columns, LANES) * LANES, 1};
    task->room = at(taken, rows, 0);
    return taken;
}

INLINE float *query_in(Matrix states, const Task *task, size row) {
    return at(
        states, task->tile.first + row / task->group, (task->head * task->group + row % task->group) * task->layer.width
    );
}

INLINE float *key_in(Matrix states, const Task *task, size row) {
    return at(states, task->keys[row], task->head * task->layer.width);
}

static Matrix gather_queries(Task *task, Matrix states) {
    const Matrix found = take_room(task, task->tile.queries * task->group, task->layer.width);
    FOR (row, found.rows) memcpy(at(found, row, 0), query_in(states, task, row), found.columns * sizeof(float));
    return found;
}

static Matrix gather_keys(Task *task, Matrix states) {
    const Matrix found = take_room(task, task->seen, task->layer.width);
    FOR (row, found.rows) memcpy(at(found, row, 0), key_in(states, task, row), found.columns * sizeof(float));
    return found;
}

static void scatter_queries(const Task *task, Matrix states, Matrix found) {
    FOR (row, found.rows) memcpy(query_in(states, task, row), at(found, row, 0), found.columns * sizeof(float));
}

static void add_to_keys(const Task *task, Matrix states, Matrix found) {
    FOR (row, found.rows) {
        float *sums = key_in(states, task, row);
        EACH (column, found.columns) sums[column] += at(found, row, 0)[column];
    }
}

static Matrix product(Task *task, Matrix left, Matrix right) {
    const Matrix out = take_room(task, left.rows, right.columns);
    multiply_alone(out, left, right, 0);
    return out;
}

static Matrix weigh(Task *task, Matrix queries, Matrix keys) {
    const Matrix weights = product(task, queries, transposed(keys));
    FOR (row, weights.rows) {
        const size to = task->seen - task->tile.queries + row / task->group + 1;
        softmax(at(weights, row, 0), task->seen, most(to - task->layer.window, 0), to, task->layer.scale);
    }
    return weights;
}

void attend(
    Matrix out, Matrix query, Matrix key, Matrix value, const Tile *tiles, size count, const int64_t *paths,
    Settings layer, Matrix rooms
) {
#pragma omp parallel for schedule(dynamic) num_threads(rooms.rows)
    FOR (index, count * key.columns / layer.width) {
        Task task = nth_task(index, tiles, paths, query, key, layer, rooms);
        const Matrix weights = weigh(&task, gather_queries(&task, query), gather_keys(&task, key));
        scatter_queries(&task, out, product(&task, weights, gather_keys(&task, value)));
    }
}

/* The weights are worked out again. `for_key` and `for_value` start as zeros. */
void attend_back(
    Matrix for_query, Matrix for_key, Matrix for_value, Matrix gradient, Matrix query, Matrix key, Matrix value,
    const Tile *tiles, size count, const int64_t *paths, Settings layer, Matrix rooms
) {
#pragma omp parallel for schedule(dynamic) ordered num_threads(rooms.rows)
    FOR (index, count * key.columns / layer.width) {
        Task task = nth_task(index, tiles, paths, query, key, layer, rooms);
        const Matrix queries = gather_queries(&task, query), keys = gather_keys(&task, key);
        const Matrix weights = weigh(&task, queries, keys), pulls = gather_queries(&task, gradient);
        const Matrix for_scores = product(&task, pulls, transposed(gather_keys(&task, value)));
        FOR (row, weights.rows) {
            float *weight = at(weights, row, 0), *pull = at(for_scores, row, 0);
            const float mean = dot(weight, pull, task.seen);
            EACH (column, task.seen) pull[column] = weight[column] * (pull[column] - mean) * layer.scale;
        }
        scatter_queries(&task, for_query, product(&task, for_scores, keys));
        const Matrix for_keys = product(&task, transposed(for_scores), queries);
        const Matrix for_values = product(&task, transposed(weights), pulls);
#pragma omp ordered /* tiles share keys, and the order of a sum must not depend on timing */
        add_to_keys(&task, for_key, for_keys), add_to_keys(&task, for_value, for_values);
    }
}

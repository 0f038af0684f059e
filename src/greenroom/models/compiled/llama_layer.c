/* A Llama's layer over a packed row, forward and backward. A row of a matrix is a token. */

#include "kernels.h"

/* What is not there, or does not learn, is null. */
typedef struct {
    Matrix weight, for_weight, bias, for_bias;
    int adds; /* to `for_weight`, which else holds nothing yet */
} Projection;

typedef struct {
    Matrix weight, for_weight;
    float epsilon;
} LearningNorm;

typedef struct {
    LearningNorm before_attention, of_queries, of_keys, before_mlp;
    Projection query, key, value, output, gate, up, down;
    Matrix cosines, sines;
    int rounds;
} LearningLayer;

/* For the backward pass. Queries and keys are `raw` before their norms, if they have any. */
typedef struct {
    Matrix raw_queries, raw_keys, queries, keys, values, attended, middle, gates, ups;
} Kept;

/* `runs` has a few rows, which are as wide as the widest norm. */
typedef struct {
    Matrix normed, gated, for_normed, for_middle, for_attended, for_queries, for_keys, for_values, runs;
} Room;

static void add(Matrix out, Matrix other) {
#pragma omp parallel for schedule(guided, 8)
    FOR (row, out.rows)
        EACH (column, out.columns) at(out, row, 0)[column] += at(other, row, 0)[column];
}

static void add_rows(Matrix sums, Matrix rows) {
#pragma omp parallel for
    for (size first = 0; first < sums.columns; first += 4 * LINE)
        FOR (row, rows.rows)
            EACH (column, least(4 * LINE, sums.columns - first))
                sums.data[first + column] += at(rows, row, first)[column];
}

static void project(Matrix out, Matrix inputs, Projection by, int rounds) {
    multiply(out, inputs, transposed(by.weight), 0, rounds);
    if (by.bias.data) add(out, (Matrix){by.bias.data, out.rows, out.columns, 0, 1});
}

static void learn(Projection by, Matrix gradient, Matrix inputs, int rounds) {
    if (by.for_weight.data) multiply(by.for_weight, transposed(gradient), inputs, by.adds, rounds);
    if (by.for_bias.data) add_rows(by.for_bias, gradient);
}

static void project_back(Matrix for_inputs, Matrix gradient, Matrix inputs, Projection by, int adds, int rounds) {
    learn(by, gradient, inputs, rounds);
    multiply(for_inputs, gradient, by.weight, adds, rounds);
}

static void norm(Matrix out, Matrix inputs, LearningNorm by) {
    if (by.weight.data) normalize(out, inputs, by.weight, by.epsilon);
}

INLINE Matrix by_head(Matrix of, size width) { return dense(of.data, of.rows * of.columns / width, width); }

/* Returns the inputs' gradient, which with no norm is the outputs'. */
static Matrix norm_back(Matrix for_inputs, Matrix gradient, Matrix inputs, LearningNorm by, Matrix runs) {
    if (!by.weight.data) return gradient;
    const size width = by.weight.columns;
    runs = zeroed(dense(runs.data, runs.rows, width));
    normalize_back(
        by_head(for_inputs, width), runs, by_head(gradient, width), by_head(inputs, width), by.weight, by.epsilon
    );
    if (by.for_weight.data) add_rows(by.for_weight, runs);
    return for_inputs;
}

void llama_layer(Matrix out, Matrix hidden, const LearningLayer *layer, Attention attention, Kept kept, Room room) {
    const int rounds = layer->rounds;
    norm(room.normed, hidden, layer->before_attention);
    project(layer->of_queries.weight.data ? kept.raw_queries : kept.queries, room.normed, layer->query, rounds);
    project(layer->of_keys.weight.data ? kept.raw_keys : kept.keys, room.normed, layer->key, rounds);
    project(kept.values, room.normed, layer->value, rounds);
    norm(kept.queries, kept.raw_queries, layer->of_queries), norm(kept.keys, kept.raw_keys, layer->of_keys);
    rotate(kept.queries, kept.queries, layer->cosines, layer->sines, 1);
    rotate(kept.keys, kept.keys, layer->cosines, layer->sines, 1);
    attend(kept.attended, kept.queries, kept.keys, kept.values, attention);
    project(kept.middle, kept.attended, layer->output, rounds);
    add(kept.middle, hidden);

    norm(room.normed, kept.middle, layer->before_mlp);
    project(kept.gates, room.normed, layer->gate, rounds), project(kept.ups, room.normed, layer->up, rounds);
    gate(room.gated, kept.gates, kept.ups);
    project(out, room.gated, layer->down, rounds);
    add(out, kept.middle);
}

/* It writes over what was kept, as soon as that is of no more use: those places are in a cache. */
void llama_layer_back(
    Matrix for_hidden, Matrix gradient, Matrix hidden, const LearningLayer *layer, Attention attention, Kept kept,
    Room room
) {
    const int rounds = layer->rounds;
    const Matrix for_gates = room.gated, for_ups = kept.ups, gated = kept.gates;
    multiply(for_gates, gradient, layer->down.weight, 0, rounds);
    gate_back(for_gates, for_ups, gated, kept.gates, kept.ups);
    learn(layer->down, gradient, gated, rounds);
    norm(room.normed, kept.middle, layer->before_mlp);
    project_back(room.for_normed, for_gates, room.normed, layer->gate, 0, rounds);
    project_back(room.for_normed, for_ups, room.normed, layer->up, 1, rounds);
    add(norm_back(room.for_middle, room.for_normed, kept.middle, layer->before_mlp, room.runs), gradient);

    project_back(room.for_attended, room.for_middle, kept.attended, layer->output, 0, rounds);
    attend_back(
        room.for_queries, room.for_keys, room.for_values, room.for_attended, kept.queries, kept.keys, kept.values,
        attention
    );
    rotate(room.for_queries, room.for_queries, layer->cosines, layer->sines, -1);
    rotate(room.for_keys, room.for_keys, layer->cosines, layer->sines, -1);
    const Matrix for_queries =
        norm_back(kept.queries, room.for_queries, kept.raw_queries, layer->of_queries, room.runs);
    const Matrix for_keys = norm_back(kept.keys, room.for_keys, kept.raw_keys, layer->of_keys, room.runs);
    norm(room.normed, hidden, layer->before_attention);
    project_back(room.for_normed, for_queries, room.normed, layer->query, 0, rounds);
    project_back(room.for_normed, for_keys, room.normed, layer->key, 1, rounds);
    project_back(room.for_normed, room.for_values, room.normed, layer->value, 1, rounds);
    add(norm_back(for_hidden, room.for_normed, hidden, layer->before_attention, room.runs), room.for_middle);
}

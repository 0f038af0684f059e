/* The kernels that other kernels call. */

#include "matrix.h"

typedef struct {
    size width, window; /* of a head, and in tokens */
    float scale;
} Settings;

/* A sequence that is being decoded. Its first `shared` keys and values are also in the slot of its `twin`. */
typedef struct {
    int64_t position, twin, shared;
} Sequence;

/* `out` becomes, or has added to it, `left` times `right`. */
int multiply_winograd(Matrix out, Matrix left, Matrix right, int add); /* false if it finds no memory */
void multiply_few(Matrix out, Matrix left, Matrix panels, Matrix bias, Matrix room, int add);
void normalize(Matrix out, Matrix inputs, Matrix weight, float epsilon);
void rotate(Matrix out, Matrix inputs, Matrix cosines, Matrix sines, float direction);
void gate(Matrix out, Matrix gates, Matrix ups);
void attend_cached(
    Matrix out, Matrix query, Matrix key, Matrix value, Matrix key_store, Matrix value_store, const Sequence *sequences,
    Settings layer, Matrix rooms
);

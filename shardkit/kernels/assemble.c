/* Tiles, frames and whole arrays into the rows of a batch, cut to a window. */
#include "kernels.h"

#define AXES 3

/* A sample's blocks lie in a grid, in C order from the piece `first`. `origin` is the first one's corner, counted from
   the window's, and `extent` is how much of the window holds data. The last axis counts bytes. */
typedef struct { int64_t row, first, origin[AXES], block[AXES], extent[AXES]; } Window;
typedef struct {
    const uint8_t *data;
    int64_t data_size;
    const int64_t *starts;
    int64_t piece_count;
    uint8_t *out;
    int64_t rows, shape[AXES];
} Batch;

/* The product of three sizes, or -1 if one is negative or it overflows. */
static int64_t volume(const int64_t sizes[AXES]) {
    int64_t product = 1;
    for (int axis = 0; axis < AXES; axis++)
        if (sizes[axis] < 0 || __builtin_mul_overflow(product, sizes[axis], &product)) return -1;
    return product;
}

/* A tile's rows are so short that calling memcpy for each would take longer than the copy. */
INLINE void copy_row(uint8_t *target, const uint8_t *source, int64_t size) {
    if (size < 8 || size > 256) {
        memcpy(target, source, (size_t)size);
    } else if (size < 16) {
        memcpy(target, source, 8);
        memcpy(target + size - 8, source + size - 8, 8);
    } else {
        for (int64_t at = 0; at < size - 16; at += 16) memcpy(target + at, source + at, 16);
        memcpy(target + size - 16, source + size - 16, 16);
    }
}

static void copy_block(const Batch *batch, const Window *window, const uint8_t *block, const int64_t corner[AXES]) {
    int64_t low[AXES], high[AXES];
    for (int axis = 0; axis < AXES; axis++) {
        int64_t end = corner[axis] + window->block[axis];
        low[axis] = corner[axis] > 0 ? corner[axis] : 0;
        high[axis] = end < window->extent[axis] ? end : window->extent[axis];
    }
    uint8_t *out = batch->out;
    int64_t size = high[2] - low[2], rows = high[1] - low[1], out_step = batch->shape[2], step = window->block[2];
    for (int64_t z = low[0]; z < high[0]; z++) {
        int64_t to = ((window->row * batch->shape[0] + z) * batch->shape[1] + low[1]) * out_step + low[2];
        int64_t from = ((z - corner[0]) * window->block[1] + low[1] - corner[1]) * step + low[2] - corner[2];
        for (int64_t y = 0; y < rows; y++) copy_row(out + to + y * out_step, block + from + y * step, size);
    }
}

static const char *assemble_one(const Batch *batch, const Window *window) {
    if (!fits(window->row, 1, batch->rows)) return "a row lies outside the batch";
    for (int axis = 0; axis < AXES; axis++)
        if (!fits(0, window->extent[axis], batch->shape[axis])) return "a window is larger than its row";
    if (volume(window->extent) == 0) return NULL;
    int64_t size = volume(window->block), piece = window->first, corner[AXES];
    if (size <= 0 || size > batch->data_size) return "a block has an impossible shape";
    for (int axis = 0; axis < AXES; axis++)
        if (window->origin[axis] > 0 || window->origin[axis] <= -window->block[axis]) return "a block misses its window";
#define EACH(axis) for (corner[axis] = window->origin[axis]; corner[axis] < window->extent[axis]; corner[axis] += window->block[axis])
    EACH(0) EACH(1) EACH(2) {
        if (!fits(piece, 1, batch->piece_count) || !fits(batch->starts[piece], size, batch->data_size))
            return "a block lies outside the data";
        copy_block(batch, window, batch->data + batch->starts[piece++], corner);
    }
    return NULL;
}

/* assemble(data, starts, windows, out, the three sizes of a row of out) */
PyObject *assemble(PyObject *module, PyObject *args) {
    Py_buffer buffers[4], *data = buffers, *starts = buffers + 1, *windows = buffers + 2, *out = buffers + 3;
    long long shape[AXES];
    if (!PyArg_ParseTuple(args, "y*y*y*w*LLL", data, starts, windows, out, shape, shape + 1, shape + 2)) return NULL;
    Batch batch = {data->buf, data->len, starts->buf, COUNT(*starts, int64_t), out->buf, 0, {shape[0], shape[1], shape[2]}};
    int64_t row_size = volume(batch.shape);
    const char *problem = row_size < 0 ? "the batch has an impossible shape" : NULL;
    if (row_size > 0) {
        batch.rows = out->len / row_size;
        Py_BEGIN_ALLOW_THREADS
        for (int64_t at = 0; at < COUNT(*windows, Window) && !problem; at++)
            problem = assemble_one(&batch, (const Window *)windows->buf + at);
        Py_END_ALLOW_THREADS
    }
    return finish_call(Py_NewRef(Py_None), problem, buffers, 4);
}

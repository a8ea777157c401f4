/* Rotate, shear, scale and shift images, each by a matrix of its own. affine.py describes the matrices. */
#include "images.h"

enum { RUN = 128 }; /* Pixels of a row whose places in the source are found together. */

/* For each pixel of a run, the source's pixel under it, or -1. For filters, also the pixel whose centre is the last
 * before it, and how far past that centre it lies. */
struct places {
    int32_t under[RUN], left[RUN], top[RUN];
    float across[RUN], down[RUN];
};

INLINE void find_places(struct places *restrict places, const double *restrict matrix, struct pair frame, int row,
                        int first, int count, int taps) {
    double x_start = matrix[1] * (row + 0.5) + matrix[2], y_start = matrix[4] * (row + 0.5) + matrix[5];
    double width = frame.width, height = frame.height, xs[RUN], ys[RUN];
    for (int at = 0; at < count; at++) {
        double x = matrix[0] * (first + at + 0.5) + x_start, y = matrix[3] * (first + at + 0.5) + y_start;
        /* Whatever lies outside, NaN too, comes to lie just outside, where it fits an integer. */
        x = x >= 0 ? x : -1, y = y >= 0 ? y : -1;
        x = x < width ? x : -1, y = y < height ? y : -1;
        int32_t column = x, line = y;
        places->under[at] = (line * (int32_t)frame.width + column) | (column | line) >> 31;
        xs[at] = x, ys[at] = y;
    }
    for (int at = 0; taps > 1 && at < count; at++) { /* In one loop with the choices above, GCC makes no vectors. */
        int32_t right = xs[at] + 0.5, bottom = ys[at] + 0.5;
        places->left[at] = right - 1, places->across[at] = xs[at] + 0.5 - right;
        places->top[at] = bottom - 1, places->down[at] = ys[at] + 0.5 - bottom;
    }
}

/* Between the middle two of 2 or 4 values. The cubic is that of Pillow's `transform`. */
#define BETWEEN(v, t, taps) \
    (taps == 2 ? v[0] + (v[1] - v[0]) * t \
               : v[1] + t * (v[2] - v[0] + t * (2 * (v[0] - v[1]) + v[2] - v[3] + t * (v[1] - v[0] - v[2] + v[3]))))

/* For each of a filter's taps along one axis, the pixel that it takes, times `stride`. Edges are repeated. */
INLINE void find_taps(int32_t found[restrict 4][RUN], const int32_t *restrict before, int count, int32_t length,
                      int32_t stride, int taps) {
    for (int tap = 0; tap < taps; tap++)
        for (int at = 0; at < count; at++)
            found[tap][at] = lower(higher(before[at] + tap + 1 - taps / 2, 0), length - 1) * stride;
}

/* One channel of a run. `gathered` has each tap's pixels: up to four bytes of them, or one wider value. */
INLINE void filter_channel(uint8_t *restrict out, uint32_t gathered[restrict 16][RUN],
                           const struct places *restrict places, int count, int shift, int size, int taps) {
    for (int at = 0; at < count; at++) {
        float rows[4], values[4];
        _Pragma("GCC unroll 4") for (int down = 0; down < taps; down++) {
            _Pragma("GCC unroll 4") for (int across = 0; across < taps; across++) {
                uint32_t bits = gathered[down * taps + across][at];
                if (size == 4) memcpy(&values[across], &bits, 4);
                else values[across] = (int32_t)(size == 1 ? bits >> shift & 255 : bits);
            }
            rows[down] = BETWEEN(values, places->across[at], taps);
        }
        store_value(out, at, size, BETWEEN(rows, places->down[at], taps));
    }
}

/* Gathers and filters in separate loops, so that the arithmetic runs on vectors. RGB bytes are gathered together. */
INLINE void filter_run(uint8_t *out, struct pair frame, const struct places *places, int count, int64_t channels,
                       int size, int taps) {
    int32_t rows[4][RUN], columns[4][RUN];
    uint32_t gathered[16][RUN];
    union { uint16_t halves[RUN]; float floats[RUN]; } filtered[3];
    int together = channels == 3 && size == 1 ? 3 : 1;
    find_taps(rows, places->top, count, frame.height, frame.width, taps);
    find_taps(columns, places->left, count, frame.width, 1, taps);
    for (int64_t first = 0; first < channels; first += together) {
        for (int tap = 0; tap < taps * taps; tap++)
            for (int at = 0; at < count; at++) {
                int64_t pixel = rows[tap / taps][at] + columns[tap % taps][at];
                const uint8_t *in = frame.in + (pixel * channels + first) * size;
                if (size == 4) memcpy(&gathered[tap][at], in, 4);
                else if (size == 2) gathered[tap][at] = *(const uint16_t *)in;
                else gathered[tap][at] = together == 3 ? (uint16_t)(in[0] | in[1] << 8) | in[2] << 16 : in[0];
            }
        for (int channel = 0; channel < together; channel++)
            filter_channel((uint8_t *)&filtered[channel], gathered, places, count, 8 * channel, size, taps);
        for (int at = 0; at < count; at++)
            for (int channel = 0; channel < together; channel++)
                memcpy(out + (at * channels + first + channel) * size, (uint8_t *)&filtered[channel] + at * size, size);
    }
}

INLINE void move_frame(struct pair frame, const double *matrix, const uint8_t *fill, int64_t channels, int size,
                       int taps) {
    struct places places;
    int64_t pixel = channels * size;
    uint8_t *out = frame.out;
    for (int row = 0; row < frame.height; row++)
        for (int first = 0; first < frame.width; first += RUN) {
            int count = lower(frame.width - first, RUN);
            find_places(&places, matrix, frame, row, first, count, taps);
            if (taps > 1) filter_run(out, frame, &places, count, channels, size, taps);
            for (int at = 0; at < count; at++, out += pixel)
                if (places.under[at] < 0) memcpy(out, fill, pixel);
                else if (taps == 1) memcpy(out, frame.in + places.under[at] * pixel, pixel);
        }
}

INLINE void filter_frame(struct pair frame, const double *matrix, const uint8_t *fill, int taps) {
    if (frame.size == 1 && frame.channels == 3) move_frame(frame, matrix, fill, 3, 1, taps);
    else if (frame.size == 1) move_frame(frame, matrix, fill, frame.channels, 1, taps);
    else if (frame.size == 2) move_frame(frame, matrix, fill, frame.channels, 2, taps);
    else move_frame(frame, matrix, fill, frame.channels, 4, taps);
}

/* The common cases are compiled with their numbers known. */
INLINE void move_any(struct pair frame, const double *matrix, const uint8_t *fill, int taps) {
    int64_t pixel = frame.channels * frame.size;
    if (taps == 2) filter_frame(frame, matrix, fill, 2);
    else if (taps == 4) filter_frame(frame, matrix, fill, 4);
    else if (pixel == 3) move_frame(frame, matrix, fill, 3, 1, 1);
    else if (pixel == 1) move_frame(frame, matrix, fill, 1, 1, 1);
    else move_frame(frame, matrix, fill, pixel, 1, 1);
}

AVX2 static void move_with_vectors(struct pair frame, const double *matrix, const uint8_t *fill, int taps) {
    move_any(frame, matrix, fill, taps);
}

static void move_image(struct pair pair, const double *m, const uint8_t *fill, int taps) {
    int64_t bytes = frame_bytes(pair);
    if (!bytes || (m[0] == 1 && m[1] == 0 && m[2] == 0 && m[3] == 0 && m[4] == 1 && m[5] == 0)) return copy_pair(pair);
    for (int64_t at = 0; at < pair.depth; at++, pair.in += bytes, pair.out += bytes)
        if (level == VECTORS) move_with_vectors(pair, m, fill, taps);
        else move_any(pair, m, fill, taps);
}

/* affine(source, starts, target, starts, sizes, matrices, fill, value_size, taps). `fill` is one pixel. */
PyObject *affine(PyObject *module, PyObject *args) {
    enum { MATRICES = IMAGE_BUFFERS, FILL, BUFFERS };
    Py_buffer buffers[BUFFERS];
    int size, taps;
    if (!PyArg_ParseTuple(args, IMAGE_FORMAT "y*y*ii", IMAGE_ARGUMENTS(buffers), &buffers[MATRICES], &buffers[FILL],
                          &size, &taps))
        return NULL;
    const double(*matrices)[6] = buffers[MATRICES].buf;
    int64_t count = pair_count(buffers), channels = size > 0 ? buffers[FILL].len / size : 0;
    const char *problem = check_pairs(buffers, channels, size);
    if (!problem && taps != 1) problem = check_filtered(buffers, size);
    if (taps != 1 && taps != 2 && taps != 4) problem = "there is no such filter";
    if (COUNT(buffers[MATRICES], *matrices) != count) problem = "each image needs one matrix";
    for (int64_t at = 0; !problem && at < count; at++) {
        struct pair pair = pair_at(buffers, at, channels, size);
        if ((pair.height + 1) * (pair.width + RUN) > INT32_MAX) problem = "a frame must have under 2**31 pixels";
    }
    if (problem) return finish_call(NULL, problem, buffers, BUFFERS);

    Py_BEGIN_ALLOW_THREADS
    for (int64_t at = 0; at < count; at++)
        move_image(pair_at(buffers, at, channels, size), matrices[at], buffers[FILL].buf, taps);
    Py_END_ALLOW_THREADS
    return finish_call(Py_NewRef(Py_None), NULL, buffers, BUFFERS);
}

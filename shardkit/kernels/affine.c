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
    double width = frame.width, height = frame.height;
    for (int at = 0; at < count; at++) {
        double x = matrix[0] * (first + at + 0.5) + x_start, y = matrix[3] * (first + at + 0.5) + y_start;
        /* Whatever lies outside, NaN too, comes to lie just outside, where it fits an integer. */
        x = x >= 0 ? x : -1, y = y >= 0 ? y : -1;
        x = x < width ? x : -1, y = y < height ? y : -1;
        int32_t column = x, line = y;
        places->under[at] = (line * (int32_t)frame.width + column) | (column | line) >> 31;
        if (taps == 1) continue;
        int32_t right = x + 0.5, bottom = y + 0.5;
        places->left[at] = right - 1, places->across[at] = x + 0.5 - right;
        places->top[at] = bottom - 1, places->down[at] = y + 0.5 - bottom;
    }
}

/* Between the middle two of 2 or 4 values. The cubic is that of Pillow's `transform`. */
#define BETWEEN(v, t, taps) \
    (taps == 2 ? v[0] + (v[1] - v[0]) * t \
               : v[1] + t * (v[2] - v[0] + t * (2 * (v[0] - v[1]) + v[2] - v[3] + t * (v[1] - v[0] - v[2] + v[3]))))

typedef float floats __attribute__((vector_size(16)));
typedef int32_t integers __attribute__((vector_size(16)));

/* Up to four channels of a pixel. */
INLINE floats load_channels(const uint8_t *in, int count, int size) {
    if (size == 1 && count == 3) {
        int32_t packed = in[0] | in[1] << 8 | in[2] << 16;
        integers all = {packed, packed, packed, packed};
        return __builtin_convertvector(all & (integers){0xFF, 0xFF00, 0xFF0000, 0}, floats) *
               (floats){1, 0x1p-8f, 0x1p-16f, 0};
    }
    floats values = {0};
    for (int at = 0; at < count; at++) values[at] = load_value(in, at, size);
    return values;
}

INLINE void filter_pixel(uint8_t *out, struct pair frame, const struct places *places, int at, int64_t channels,
                         int size, int taps) {
    for (int64_t first = 0; first < channels; first += 4) {
        int count = lower(channels - first, 4);
        floats rows[4], values[4];
        for (int down = 0; down < taps; down++) {
            int64_t row = lower(higher(places->top[at] + down + 1 - taps / 2, 0), frame.height - 1);
            for (int across = 0; across < taps; across++) {
                int64_t column = lower(higher(places->left[at] + across + 1 - taps / 2, 0), frame.width - 1);
                values[across] =
                    load_channels(frame.in + ((row * frame.width + column) * channels + first) * size, count, size);
            }
            rows[down] = BETWEEN(values, places->across[at], taps);
        }
        floats result = BETWEEN(rows, places->down[at], taps);
        for (int channel = 0; channel < count; channel++) store_value(out, first + channel, size, result[channel]);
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
            for (int at = 0; at < count; at++, out += pixel)
                if (places.under[at] < 0) memcpy(out, fill, pixel);
                else if (taps == 1) memcpy(out, frame.in + places.under[at] * pixel, pixel);
                else filter_pixel(out, frame, &places, at, channels, size, taps);
        }
}

/* The common cases are compiled with their numbers known. */
INLINE void move_any(struct pair frame, const double *matrix, const uint8_t *fill, int taps) {
    bool is_rgb = frame.channels == 3 && frame.size == 1, is_grey = frame.channels == 1 && frame.size == 1;
    if (is_rgb && taps == 1) move_frame(frame, matrix, fill, 3, 1, 1);
    else if (is_rgb && taps == 2) move_frame(frame, matrix, fill, 3, 1, 2);
    else if (is_rgb) move_frame(frame, matrix, fill, 3, 1, 4);
    else if (is_grey && taps == 1) move_frame(frame, matrix, fill, 1, 1, 1);
    else if (taps == 1) move_frame(frame, matrix, fill, frame.channels, frame.size, 1);
    else if (taps == 2) move_frame(frame, matrix, fill, frame.channels, frame.size, 2);
    else move_frame(frame, matrix, fill, frame.channels, frame.size, 4);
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

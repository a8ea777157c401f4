/* Blur images with symmetric weights, down and then across. Edges are mirrored about their last pixel. */
#include "images.h"

/* The weights of the centre and of the pixels up to `reach` away from it. */
struct taps {
    const float *weights;
    int64_t reach;
};

static int64_t reflected(int64_t at, int64_t count) {
    if (at >= 0 && at < count) return at;
    if (count == 1) return 0;
    int64_t period = 2 * count - 2, phase = (at % period + period) % period;
    return phase < count ? phase : period - phase;
}

INLINE void begin_sums(float *restrict sums, const uint8_t *restrict in, float weight, int64_t count, int size) {
    for (int64_t at = 0; at < count; at++) sums[at] = weight * load_value(in, at, size);
}

INLINE void add_both(float *restrict sums, const uint8_t *restrict one, const uint8_t *restrict other, float weight,
                     int64_t count, int size) {
    for (int64_t at = 0; at < count; at++) {
        float both = size == 1 ? one[at] + other[at] : load_value(one, at, size) + load_value(other, at, size);
        sums[at] += weight * both;
    }
}

/* `sums` has room for a row, and then for a row with its margins. `in` is not `out`. */
INLINE void blur_frame(struct pair frame, struct taps down, struct taps across, float *sums, int size) {
    int64_t channels = frame.channels, count = frame.width * channels, stride = count * size;
    float *line = sums + count + across.reach * channels;
    for (int64_t row = 0; row < frame.height; row++) {
        begin_sums(line, frame.in + row * stride, down.weights[0], count, size);
        for (int64_t tap = 1; tap <= down.reach; tap++)
            add_both(line, frame.in + reflected(row - tap, frame.height) * stride,
                     frame.in + reflected(row + tap, frame.height) * stride, down.weights[tap], count, size);
        begin_sums(sums, (uint8_t *)line, across.weights[0], count, 4);
        for (int64_t tap = 1; tap <= across.reach; tap++) {
            int64_t last = frame.width - 1 + tap;
            memcpy(line - tap * channels, line + reflected(-tap, frame.width) * channels, channels * sizeof(float));
            memcpy(line + last * channels, line + reflected(last, frame.width) * channels, channels * sizeof(float));
        }
        for (int64_t tap = 1; tap <= across.reach; tap++)
            add_both(sums, (uint8_t *)(line - tap * channels), (uint8_t *)(line + tap * channels), across.weights[tap],
                     count, 4);
        uint8_t *restrict out = frame.out + row * stride;
        for (int64_t at = 0; at < count; at++) store_value(out, at, size, sums[at]);
    }
}

INLINE void blur_any(struct pair frame, struct taps down, struct taps across, float *sums) {
    if (frame.size == 1) blur_frame(frame, down, across, sums, 1);
    else if (frame.size == 2) blur_frame(frame, down, across, sums, 2);
    else blur_frame(frame, down, across, sums, 4);
}

AVX2 static void blur_with_vectors(struct pair frame, struct taps down, struct taps across, float *sums) {
    blur_any(frame, down, across, sums);
}

static struct taps trimmed(const float *weights, int64_t count) {
    while (count > 1 && weights[count - 1] == 0) count--;
    return (struct taps){weights, count - 1};
}

/* False if memory ran out. */
static bool blur_image(struct pair pair, struct taps down, struct taps across) {
    int64_t bytes = frame_bytes(pair);
    if (!bytes || !pair.depth || (!down.reach && !across.reach)) return copy_pair(pair), true;
    int64_t floats = 2 * (pair.width + across.reach) * pair.channels;
    float *sums = malloc(floats * sizeof(float) + bytes);
    if (!sums) return false;
    for (int64_t at = 0; at < pair.depth; at++) {
        struct pair frame = pair;
        frame.in = memcpy(sums + floats, pair.in + at * bytes, bytes);
        frame.out += at * bytes;
        if (level == VECTORS) blur_with_vectors(frame, down, across, sums);
        else blur_any(frame, down, across, sums);
    }
    free(sums);
    return true;
}

/* blur(source, starts, target, starts, sizes, weights, channels, value_size). Each image has two rows of weights. */
PyObject *blur(PyObject *module, PyObject *args) {
    enum { WEIGHTS = IMAGE_BUFFERS, BUFFERS };
    Py_buffer buffers[BUFFERS];
    int channels, size;
    if (!PyArg_ParseTuple(args, IMAGE_FORMAT "y*ii", IMAGE_ARGUMENTS(buffers), &buffers[WEIGHTS], &channels, &size))
        return NULL;
    const float *weights = buffers[WEIGHTS].buf;
    int64_t count = pair_count(buffers), each = count ? COUNT(buffers[WEIGHTS], float) / (2 * count) : 1;
    const char *problem = check_pairs(buffers, channels, size);
    if (!problem) problem = check_filtered(buffers, size);
    if (each < 1 || each > 4096) problem = "each axis needs from 1 to 4096 weights";
    for (int64_t at = 0; !problem && at < 2 * count * each; at++)
        if (!(weights[at] >= 0 && weights[at] <= 1)) problem = "weights must be from 0 to 1";
    if (problem) return finish_call(NULL, problem, buffers, BUFFERS);

    bool has_memory = true;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t at = 0; has_memory && at < count; at++, weights += 2 * each)
        has_memory =
            blur_image(pair_at(buffers, at, channels, size), trimmed(weights, each), trimmed(weights + each, each));
    Py_END_ALLOW_THREADS
    return finish_call(has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory(), NULL, buffers, BUFFERS);
}

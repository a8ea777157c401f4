/* What the kernels share that keep an image's size: their first five arguments, and the types that they filter. */
#pragma once
#include "../kernels.h"

#include <math.h>
#include <stdlib.h>

enum { IN, IN_STARTS, OUT, OUT_STARTS, SIZES, IMAGE_BUFFERS };
#define IMAGE_FORMAT "y*y*w*y*y*"
#define IMAGE_ARGUMENTS(all) &all[IN], &all[IN_STARTS], &all[OUT], &all[OUT_STARTS], &all[SIZES]

/* A source and its target. `size` is the bytes of a value, and tells the type to filter: uint8, uint16 or float. */
struct pair {
    const uint8_t *in;
    uint8_t *out;
    int64_t depth, height, width, channels, size;
};

static inline int64_t pair_count(const Py_buffer *buffers) { return COUNT(buffers[SIZES], int64_t[3]); }

/* What is wrong with the images, or NULL. */
static inline const char *check_pairs(const Py_buffer *buffers, int64_t channels, int64_t size) {
    const int64_t *in_starts = buffers[IN_STARTS].buf, *out_starts = buffers[OUT_STARTS].buf;
    const int64_t(*sizes)[3] = buffers[SIZES].buf, count = pair_count(buffers);
    if (channels < 1 || channels > INT32_MAX || size < 1 || size > 64) return "there is no such pixel";
    if (COUNT(buffers[IN_STARTS], int64_t) != count || COUNT(buffers[OUT_STARTS], int64_t) != count)
        return "each source needs one target";
    for (int64_t at = 0; at < count; at++)
        if (!image_fits(in_starts[at], sizes[at], channels, buffers[IN].len / size) ||
            !image_fits(out_starts[at], sizes[at], channels, buffers[OUT].len / size))
            return "an image lies outside its array";
    return NULL;
}

static inline const char *check_filtered(const Py_buffer *buffers, int64_t size) {
    bool is_known = size == 1 || size == 2 || size == 4;
    if (is_known && !((uintptr_t)buffers[IN].buf % size) && !((uintptr_t)buffers[OUT].buf % size)) return NULL;
    return "filters need aligned values of 1, 2 or 4 bytes";
}

static inline struct pair pair_at(const Py_buffer *buffers, int64_t at, int64_t channels, int64_t size) {
    const int64_t *sides = (const int64_t *)buffers[SIZES].buf + 3 * at;
    return (struct pair){(const uint8_t *)buffers[IN].buf + ((const int64_t *)buffers[IN_STARTS].buf)[at] * size,
                         (uint8_t *)buffers[OUT].buf + ((const int64_t *)buffers[OUT_STARTS].buf)[at] * size,
                         sides[0], sides[1], sides[2], channels, size};
}

INLINE int64_t frame_bytes(struct pair pair) { return pair.width * pair.channels * pair.height * pair.size; }

INLINE void copy_pair(struct pair pair) {
    if (pair.in != pair.out) memmove(pair.out, pair.in, pair.depth * frame_bytes(pair));
}

INLINE int32_t lower(int32_t a, int32_t b) { return a < b ? a : b; }
INLINE int32_t higher(int32_t a, int32_t b) { return a > b ? a : b; }

INLINE float load_value(const uint8_t *values, int64_t at, int size) {
    return size == 1 ? values[at] : size == 2 ? ((const uint16_t *)values)[at] : ((const float *)values)[at];
}

INLINE void store_value(uint8_t *values, int64_t at, int size, float value) {
    if (size == 1) values[at] = lower(higher((int32_t)(value + 0.5f), 0), 255);
    else if (size == 2) ((uint16_t *)values)[at] = lower(higher((int32_t)(value + 0.5f), 0), 65535);
    else ((float *)values)[at] = value;
}

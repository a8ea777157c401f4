/* Paint over a rectangle of each image, with one colour or with noise. */
#include "images.h"

struct patch {
    int64_t top, left, height, width, seed;
};

/* The number that SplitMix64 gives at one step. */
INLINE uint64_t scrambled(uint64_t step) {
    uint64_t bits = step * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    return (bits ^ bits >> 27) * 0x94D049BB133111EB;
}

INLINE void paint(struct pair pair, struct patch patch, const uint8_t *palette, uint64_t colours, int size) {
    int64_t pixel = pair.channels * size, stride = pair.width * pixel;
    for (int64_t frame = 0; patch.height && frame < pair.depth; frame++) {
        uint8_t *corner = pair.out + (frame * pair.height + patch.top) * stride + patch.left * pixel;
        uint64_t step = (uint64_t)patch.seed << 32;
        for (int64_t row = 0; row < patch.height; row++) {
            uint8_t *out = corner + row * stride;
            if (row && colours == 1) memcpy(out, corner, patch.width * pixel);
            else for (int64_t column = 0; column < patch.width; column++)
                for (int64_t channel = 0; channel < pair.channels; channel++, out += size)
                    memcpy(out, palette + ((scrambled(step++) >> 32) * colours >> 32) * pixel + channel * size, size);
        }
    }
}

/* erase(source, starts, target, starts, sizes, patches, palette, channels, value_size) */
PyObject *erase(PyObject *module, PyObject *args) {
    enum { PATCHES = IMAGE_BUFFERS, PALETTE, BUFFERS };
    Py_buffer buffers[BUFFERS];
    int channels, size;
    if (!PyArg_ParseTuple(args, IMAGE_FORMAT "y*y*ii", IMAGE_ARGUMENTS(buffers), &buffers[PATCHES], &buffers[PALETTE],
                          &channels, &size))
        return NULL;
    const struct patch *patches = buffers[PATCHES].buf;
    const char *problem = check_pairs(buffers, channels, size);
    int64_t count = pair_count(buffers), colours = problem ? 1 : buffers[PALETTE].len / size / channels;
    if (colours < 1 || colours > INT32_MAX) problem = "there is no such palette";
    if (COUNT(buffers[PATCHES], *patches) != count) problem = "each image needs one patch";
    for (int64_t at = 0; !problem && at < count; at++) {
        struct pair pair = pair_at(buffers, at, channels, size);
        struct patch patch = patches[at];
        if (!fits(patch.top, patch.height, pair.height) || !fits(patch.left, patch.width, pair.width))
            problem = "a patch lies outside its image";
    }
    if (problem) return finish_call(NULL, problem, buffers, BUFFERS);

    Py_BEGIN_ALLOW_THREADS
    for (int64_t at = 0; at < count; at++) {
        struct pair pair = pair_at(buffers, at, channels, size);
        copy_pair(pair);
        if (!patches[at].width) continue;
        if (size == 1) paint(pair, patches[at], buffers[PALETTE].buf, colours, 1);
        else paint(pair, patches[at], buffers[PALETTE].buf, colours, size);
    }
    Py_END_ALLOW_THREADS
    return finish_call(Py_NewRef(Py_None), NULL, buffers, BUFFERS);
}

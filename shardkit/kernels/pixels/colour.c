/* Changes of colour and tone in 8-bit images, rounded as Pillow rounds them. */
#include "images.h"

enum change { BRIGHTNESS, CONTRAST, SATURATION, HUE, SHARPNESS, POSTERIZE, SOLARIZE, AUTOCONTRAST, EQUALIZE, NOTHING };

struct step {
    int64_t change;
    double amount;
};

/* The loops below work on one plane for each channel, and have no branches, so that compilers make vectors of them. */
#define PLANES uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue

INLINE int32_t luma(int32_t red, int32_t green, int32_t blue) {
    return (red * 19595 + green * 38470 + blue * 7471 + 32768) >> 16;
}

/* `value` moved away from `base` by a factor. */
INLINE uint8_t stretched(int32_t base, int32_t value, float factor) {
    return lower(higher((int32_t)(base + factor * (value - base)), 0), 255);
}

INLINE int32_t mean_luma(const uint8_t *planes, int64_t count, int channels) {
    int64_t total = 0;
    if (channels == 1) for (int64_t at = 0; at < count; at++) total += planes[at];
    else for (int64_t at = 0; at < count; at++) total += luma(planes[at], planes[count + at], planes[2 * count + at]);
    return (2 * total + count) / (2 * count);
}

INLINE void saturate(PLANES, int64_t count, float factor) {
    for (int64_t at = 0; at < count; at++) {
        int32_t grey = luma(red[at], green[at], blue[at]);
        red[at] = stretched(grey, red[at], factor);
        green[at] = stretched(grey, green[at], factor);
        blue[at] = stretched(grey, blue[at], factor);
    }
}

/* One channel of a colour whose hue is `phase` past that channel's own, in 255ths of a sixth of the wheel. */
INLINE uint8_t from_hue(int32_t phase, float top, float depth) {
    phase -= phase >= 1530 ? 1530 : 0;
    return (int32_t)(top - depth * lower(higher(lower(phase, 1020 - phase), 0), 255) + 0.5f);
}

/* Hue and saturation pass through 8 bits, as in Pillow. One step of that hue is six levels, so its rounding matters. */
INLINE void turn_hue(PLANES, int64_t count, int32_t shift) {
    for (int64_t at = 0; at < count; at++) {
        int32_t r = red[at], g = green[at], b = blue[at];
        int32_t top = higher(higher(r, g), b), chroma = top - lower(lower(r, g), b);
        int32_t sector = r == top ? 0 : g == top ? 2 : 4;
        int32_t ahead = r == top ? b : g == top ? r : g, behind = r == top ? g : g == top ? b : r;
        /* With one division for Pillow's three. The tests hold it to the twin for every colour. */
        float middle = (float)(top - higher(ahead, behind)) / higher(chroma, 1);
        float sixths = (float)(sector + (ahead < behind ? 1 : -1)) - (ahead < behind ? middle : -middle);
        float turns = sixths * (1 / 6.0) + (sixths < 0 ? 1 : 0);
        int32_t hue = 6 * (((int32_t)(turns * 255.0) + shift) & 255);
        int32_t saturation = (float)chroma / higher(top, 1) * 255.0;
        float depth = top * saturation * (1.0f / (255 * 255));
        red[at] = from_hue(hue + 5 * 255, top, depth);
        green[at] = from_hue(hue + 3 * 255, top, depth);
        blue[at] = from_hue(hue + 255, top, depth);
    }
}

INLINE void split(PLANES, const uint8_t *restrict pixels, int64_t count) {
    for (int64_t at = 0; at < count; at++) {
        red[at] = pixels[3 * at];
        green[at] = pixels[3 * at + 1];
        blue[at] = pixels[3 * at + 2];
    }
}

INLINE void join(PLANES, uint8_t *restrict pixels, int64_t count) {
    for (int64_t at = 0; at < count; at++) {
        pixels[3 * at] = red[at];
        pixels[3 * at + 1] = green[at];
        pixels[3 * at + 2] = blue[at];
    }
}

/* Moves the inner pixels of one frame's plane away from Pillow's SMOOTH filter of them. `old` is a copy of it. */
INLINE void sharpen(uint8_t *restrict plane, const uint8_t *restrict old, int64_t height, int64_t width, float factor) {
    for (int64_t row = 1; row < height - 1; row++)
        for (int64_t at = row * width + 1; at < (row + 1) * width - 1; at++) {
            uint16_t sum = 4 * old[at] + 6;
            for (int across = -1; across <= 1; across++)
                sum += old[at - width + across] + old[at + across] + old[at + width + across];
            plane[at] = stretched((uint16_t)(sum / 13), old[at], factor);
        }
}

INLINE void stretch_to_ends(uint8_t *plane, int64_t count) {
    uint8_t low = 255, high = 0;
    for (int64_t at = 0; at < count; at++) {
        low = plane[at] < low ? plane[at] : low;
        high = plane[at] > high ? plane[at] : high;
    }
    if (low == high) return;
    double scale = 255.0 / (high - low), offset = -low * scale;
    for (int64_t at = 0; at < count; at++) plane[at] = (int32_t)(plane[at] * scale + offset);
}

INLINE void equalize(uint8_t *plane, int64_t count) {
    int64_t tallies[4][256] = {{0}}, last = 0; /* Four, since equal neighbours would wait for each other. */
    for (int64_t at = 0; at < count; at++) tallies[at & 3][plane[at]]++;
    for (int value = 0; value < 256; value++)
        if ((tallies[0][value] += tallies[1][value] + tallies[2][value] + tallies[3][value])) last = tallies[0][value];
    int64_t step = (count - last) / 255, below = step / 2;
    if (!step) return;
    uint8_t table[256];
    for (int value = 0; value < 256; below += tallies[0][value++])
        table[value] = below / step < 255 ? below / step : 255;
    for (int64_t at = 0; at < count; at++) plane[at] = table[plane[at]];
}

/* Frames that share their statistics. `planes` has room for their pixels, and for one more plane of one frame. */
INLINE void change_frames(struct pair frames, const struct step *steps, int64_t step_count, uint8_t *planes) {
    int64_t area = frames.height * frames.width, count = frames.depth * area, values = count * frames.channels;
    bool is_rgb = frames.channels == 3;
    if (is_rgb) split(planes, planes + count, planes + 2 * count, frames.in, count);
    else memcpy(planes, frames.in, count);
    for (const struct step *step = steps; step < steps + step_count; step++) {
        /* Past 256 every difference is clipped anyway, and the product must fit an integer. */
        float factor = step->amount < 256 ? step->amount : 256;
        if (step->change == BRIGHTNESS || step->change == CONTRAST) {
            int32_t base = step->change == CONTRAST ? mean_luma(planes, count, frames.channels) : 0;
            for (int64_t at = 0; at < values; at++) planes[at] = stretched(base, planes[at], factor);
        } else if (step->change == SATURATION && is_rgb) {
            saturate(planes, planes + count, planes + 2 * count, count, factor);
        } else if (step->change == HUE && is_rgb) {
            turn_hue(planes, planes + count, planes + 2 * count, count, step->amount * 255);
        } else if (step->change == SHARPNESS) {
            for (uint8_t *plane = planes; plane < planes + values; plane += area)
                sharpen(plane, memcpy(planes + values, plane, area), frames.height, frames.width, factor);
        } else if (step->change == POSTERIZE) {
            uint8_t kept = 0xFF00 >> lower(factor, 8);
            for (int64_t at = 0; at < values; at++) planes[at] &= kept;
        } else if (step->change == SOLARIZE) {
            int16_t threshold = step->amount > 1 ? 256 : ceil(step->amount * 255);
            for (int64_t at = 0; at < values; at++) planes[at] ^= planes[at] < threshold ? 0 : 255;
        } else if (step->change == AUTOCONTRAST) {
            for (int64_t first = 0; first < values; first += count) stretch_to_ends(planes + first, count);
        } else if (step->change == EQUALIZE) {
            for (int64_t first = 0; first < values; first += count) equalize(planes + first, count);
        }
    }
    if (is_rgb) join(planes, planes + count, planes + 2 * count, frames.out, count);
    else memcpy(frames.out, planes, count);
}

AVX2 static void change_with_vectors(struct pair frames, const struct step *steps, int64_t count, uint8_t *planes) {
    change_frames(frames, steps, count, planes);
}

/* False if memory ran out. */
static bool change_image(struct pair pair, const struct step *steps, int64_t count, bool by_frame) {
    while (count && steps[count - 1].change == NOTHING) count--;
    if (!count || !pair.depth || !frame_bytes(pair)) return copy_pair(pair), true;
    int64_t parts = by_frame ? pair.depth : 1;
    pair.depth /= parts;
    int64_t bytes = pair.depth * frame_bytes(pair);
    uint8_t *planes = malloc(bytes + pair.height * pair.width);
    if (!planes) return false;
    for (int64_t at = 0; at < parts; at++, pair.in += bytes, pair.out += bytes)
        if (level == VECTORS) change_with_vectors(pair, steps, count, planes);
        else change_frames(pair, steps, count, planes);
    free(planes);
    return true;
}

static bool is_sound(struct step step) {
    return fits(step.change, 0, NOTHING) && (step.change == HUE ? fabs(step.amount) <= 1 : step.amount >= 0);
}

/* colour(source, starts, target, starts, sizes, steps, channels, by_frame). Each image has an equal share of steps. */
PyObject *colour(PyObject *module, PyObject *args) {
    enum { STEPS = IMAGE_BUFFERS, BUFFERS };
    Py_buffer buffers[BUFFERS];
    int channels, by_frame;
    if (!PyArg_ParseTuple(args, IMAGE_FORMAT "y*ip", IMAGE_ARGUMENTS(buffers), &buffers[STEPS], &channels, &by_frame))
        return NULL;
    const struct step *steps = buffers[STEPS].buf;
    int64_t count = pair_count(buffers), each = count ? COUNT(buffers[STEPS], *steps) / count : 0;
    const char *problem = check_pairs(buffers, channels, 1);
    if (channels != 1 && channels != 3) problem = "images must be grey or RGB";
    for (int64_t at = 0; at < count * each; at++)
        if (!is_sound(steps[at])) problem = "there is no such change of colour";
    if (problem) return finish_call(NULL, problem, buffers, BUFFERS);

    bool has_memory = true;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t at = 0; has_memory && at < count; at++)
        has_memory = change_image(pair_at(buffers, at, channels, 1), steps + at * each, each, by_frame);
    Py_END_ALLOW_THREADS
    return finish_call(has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory(), NULL, buffers, BUFFERS);
}

/* Crop, resize, pad, flip and turn images, each by a map of its own. warp.py describes the maps. */
#include "../kernels.h"

#include <math.h>
#include <stdlib.h>

enum filter { BILINEAR, BICUBIC, LANCZOS, NEAREST };
enum padding { CONSTANT, EDGE, REFLECT, SYMMETRIC };
enum { BAND = 32 };              /* Rows that are resized together. */
enum { LONGEST_SCALED = 1 << 24 }; /* Bounds the tables of weights. */

/* How one axis of a target is made. */
struct axis {
    int64_t source_axis, window_start, window;
    double corner, extent;
    int64_t scaled, start, step;
};

/* What all images of a call share. The size of a value also tells the type to filter: uint8, uint16, float, double. */
struct job {
    int filter, padding;
    int64_t value_size, channels, pixel_size;
    const uint8_t *fill;
};

/* A source's window: its first pixel, and the bytes from one slice, row and pixel to the next. */
struct view {
    const uint8_t *pixels;
    int64_t strides[3];
};

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t clamped(int64_t value, int64_t low, int64_t high) { return value < low ? low : least(value, high); }

static bool rescales(const struct axis *axis) {
    return axis->scaled != axis->window || axis->corner != 0 || axis->extent != axis->window;
}

/* ---- The few vector operations that are written once for both kinds of processor ---- */

#if defined(__x86_64__)
#define HAS_VECTORS
typedef __m256i vector;
#define LOAD(from) _mm256_loadu_si256((const __m256i *)(from))
#define ZIP_LOW(bits, a, b) _mm256_unpacklo_epi##bits(a, b)
#define ZIP_HIGH(bits, a, b) _mm256_unpackhi_epi##bits(a, b)
/* AVX2 zips each half of a vector by itself, so the halves belong `apart` bytes from each other. */
#define STORE(to, apart, value) _mm256_storeu2_m128i((__m128i *)((to) + (apart)), (__m128i *)(to), value)
#define SHUFFLE_16(to, from, order) \
    _mm_storeu_si128((__m128i *)(to), _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)(from)), \
                                                       _mm_loadu_si128((const __m128i *)(order))))
#elif defined(__aarch64__)
#define HAS_VECTORS
typedef uint8x16_t vector;
#define LOAD(from) vld1q_u8(from)
#define ZIP_LOW(bits, a, b) (vector) vzip1q_u##bits((lanes##bits)(a), (lanes##bits)(b))
#define ZIP_HIGH(bits, a, b) (vector) vzip2q_u##bits((lanes##bits)(a), (lanes##bits)(b))
#define STORE(to, apart, value) vst1q_u8(to, value)
#define SHUFFLE_16(to, from, order) vst1q_u8(to, vqtbl1q_u8(vld1q_u8(from), vld1q_u8(order)))
typedef uint8x16_t lanes8;
typedef uint16x8_t lanes16;
typedef uint32x4_t lanes32;
typedef uint64x2_t lanes64;
#endif

/* ---- Weights ---- */

/* For each scaled pixel of an axis, the `count` source pixels from `first` on, and their weights. */
struct taps {
    int64_t count, pitch, *first; /* `pitch` is `count` made even, with a weight of zero. */
    double *weights;
    int16_t *whole; /* For bytes: the weights times 2**bits. */
    int bits;
};

/* sin(pi x) / (pi x) for x >= 0. A series, because the sines of C and NumPy differ in their last bits. */
INLINE double sinc(double x) {
    int turns = (int)(x + 0.5);
    double rest = x - turns, square = (M_PI * rest) * (M_PI * rest), series = 1;
    for (int k = 8; k > 0; k--) series = 1 - series * (square * (1.0 / (2 * k * (2 * k + 1))));
    return turns ? series * rest / (turns % 2 ? -x : x) : series;
}

INLINE double weight_at(int filter, double x) {
    if (filter == BILINEAR) return x < 1 ? 1 - x : 0;
    if (filter == LANCZOS) return x < 3 ? sinc(x) * sinc(x / 3) : 0;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

/* The caller frees `first`, which is NULL if memory ran out. */
static struct taps make_taps(const struct axis *axis, int filter) {
    double scale = axis->extent / axis->scaled, stretch = scale > 1 ? scale : 1, shrink = 1 / stretch;
    double reach = (filter + 1) * stretch, largest = 0;
    struct taps taps = {.count = least((int64_t)ceil(2 * reach), axis->window)};
    taps.pitch = taps.count + taps.count % 2;
    taps.first = calloc(axis->scaled, sizeof(int64_t) + taps.pitch * (sizeof(double) + sizeof(int16_t)));
    if (!taps.first) return taps;
    taps.weights = (double *)(taps.first + axis->scaled);
    taps.whole = (int16_t *)(taps.weights + axis->scaled * taps.pitch);
    for (int64_t at = 0; at < axis->scaled; at++) {
        double centre = axis->corner + (at + 0.5) * scale, total = 0, *weights = taps.weights + at * taps.pitch;
        int64_t first = taps.first[at] = clamped((int64_t)(centre - reach + 0.5), 0, axis->window - taps.count);
        for (int64_t tap = 0; tap < taps.count; tap++)
            total += weights[tap] = weight_at(filter, fabs(first + tap + 0.5 - centre) * shrink);
        for (int64_t tap = 0; tap < taps.count; tap++) {
            weights[tap] /= total;
            largest = weights[tap] > largest ? weights[tap] : largest;
        }
    }
    /* As many bits as the largest weight leaves room for in 16, and as a sum of bytes leaves room for in 32. */
    for (taps.bits = 21; largest * (1 << taps.bits) >= 32767.5;) taps.bits--;
    for (int64_t at = 0; at < axis->scaled * taps.pitch; at++)
        taps.whole[at] = (int32_t)(taps.weights[at] * (1 << taps.bits) + copysign(0.5, taps.weights[at]));
    return taps;
}

/* ---- Blending: rows that are weighted sums of other rows ---- */

/* `count` rows of `length` values, which are the scaled rows `start`, `start + step` and so on. */
struct blend {
    uint8_t *out;
    const uint8_t *in;
    int64_t out_stride, in_stride, length, start, step, count;
    struct taps taps;
};

/* Defines a function that blends up to 32 values of a row, in loops that a compiler turns into vectors. */
#define BLEND_RUN(name, type, sum_type, table, initial, result)                                           \
    INLINE void name(const struct blend *job, uint8_t *out, const uint8_t *in, int64_t row, int length) { \
        sum_type sums[32];                                                                                \
        for (int at = 0; at < length; at++) sums[at] = initial;                                           \
        for (int64_t tap = 0; tap < job->taps.count; tap++, in += job->in_stride) {                       \
            sum_type weight = job->taps.table[row * job->taps.pitch + tap];                               \
            _Pragma("GCC unroll 8") for (int at = 0; at < length; at++) sums[at] += weight * ((const type *)in)[at]; \
        }                                                                                                 \
        for (int at = 0; at < length; at++) ((type *)out)[at] = result;                                   \
    }
INLINE int32_t at_most(int32_t value, int32_t most) { return value < 0 ? 0 : value > most ? most : value; }
BLEND_RUN(blend_uint8, uint8_t, int32_t, whole, 1 << (job->taps.bits - 1), at_most(sums[at] >> job->taps.bits, 255))
BLEND_RUN(blend_uint16, uint16_t, double, weights, 0.5, at_most((int32_t)sums[at], 65535))
BLEND_RUN(blend_float, float, double, weights, 0, sums[at])
BLEND_RUN(blend_double, double, double, weights, 0, sums[at])

#if defined(__x86_64__)
/* blend_uint8 for 32 values. One instruction weighs and adds two rows, which compilers do not find. */
AVX2 INLINE void blend_uint8_avx2(const struct blend *job, uint8_t *out, const uint8_t *in, int64_t row, int length) {
    __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (job->taps.bits - 1));
    __m256i sums[4] = {half, half, half, half}, bits = _mm256_set1_epi32(job->taps.bits);
    for (int64_t tap = 0; tap < job->taps.count; tap += 2) {
        int32_t pair;
        memcpy(&pair, job->taps.whole + row * job->taps.pitch + tap, sizeof pair);
        __m256i weights = _mm256_set1_epi32(pair), upper = LOAD(in + tap * job->in_stride);
        __m256i lower = LOAD(in + least(tap + 1, job->taps.count - 1) * job->in_stride);
        __m256i low = ZIP_LOW(8, upper, lower), high = ZIP_HIGH(8, upper, lower);
        __m256i words[4] = {ZIP_LOW(8, low, zero), ZIP_HIGH(8, low, zero),
                            ZIP_LOW(8, high, zero), ZIP_HIGH(8, high, zero)};
        for (int at = 0; at < 4; at++) sums[at] = _mm256_add_epi32(sums[at], _mm256_madd_epi16(words[at], weights));
    }
    for (int at = 0; at < 4; at++) sums[at] = _mm256_srav_epi32(sums[at], bits);
    __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3]));
    _mm256_storeu_si256((__m256i *)out, bytes);
}
#else
#define blend_uint8_avx2 blend_uint8
#endif

/* Blends all rows in runs of 32 values. A row's last run overlaps the one before it. */
#define BLEND_ROWS(run_of_32, shorter_run, size)                                            \
    for (int64_t made = 0, row = job.start; made < job.count; made++, row += job.step) {    \
        uint8_t *out = job.out + made * job.out_stride;                                     \
        const uint8_t *in = job.in + job.taps.first[row] * job.in_stride;                   \
        if (job.length < 32) shorter_run(&job, out, in, row, job.length);                   \
        else for (int64_t done = 0; done < job.length; done += 32) {                        \
            int64_t skipped = least(done, job.length - 32) * size;                          \
            run_of_32(&job, out + skipped, in + skipped, row, 32);                          \
        }                                                                                   \
    }

INLINE void blend_any(struct blend job, int64_t size) {
    if (size == 1) BLEND_ROWS(blend_uint8, blend_uint8, 1)
    if (size == 2) BLEND_ROWS(blend_uint16, blend_uint16, 2)
    if (size == 4) BLEND_ROWS(blend_float, blend_float, 4)
    if (size == 8) BLEND_ROWS(blend_double, blend_double, 8)
}

AVX2 static void blend_with_vectors(struct blend job, int64_t size) {
    /* The branches are alike, but in the first three the compiler knows the number of taps. */
    if (size != 1) blend_any(job, size);
    else if (job.taps.count == 2) BLEND_ROWS(blend_uint8_avx2, blend_uint8, 1)
    else if (job.taps.count == 3) BLEND_ROWS(blend_uint8_avx2, blend_uint8, 1)
    else if (job.taps.count == 4) BLEND_ROWS(blend_uint8_avx2, blend_uint8, 1)
    else BLEND_ROWS(blend_uint8_avx2, blend_uint8, 1)
}

static void blend(struct blend job, int64_t size) {
    if (level == VECTORS) blend_with_vectors(job, size);
    else blend_any(job, size);
}

/* ---- Transposing, so that columns can be blended as rows are, whatever the number of channels ---- */

#ifdef HAS_VECTORS
/* Squares of 16 bytes a side. Zipping the upper rows with the lower, once for each bit of a row's number, turns one. */
#define TRANSPOSE_SQUARES(bits, size)                                                                \
    for (int64_t row = 0, side = 16 / size; row < rows; row += side)                                 \
        for (int64_t column = 0; column < columns; column += sizeof(vector) / size) {                \
            vector square[16], zipped[16];                                                           \
            for (int at = 0; at < side; at++) square[at] = LOAD(in + ((row + at) * columns + column) * size); \
            for (int round = 1; round < side; round *= 2) {                                          \
                for (int at = 0; at < side / 2; at++) {                                              \
                    zipped[2 * at] = ZIP_LOW(bits, square[at], square[at + side / 2]);               \
                    zipped[2 * at + 1] = ZIP_HIGH(bits, square[at], square[at + side / 2]);          \
                }                                                                                    \
                for (int at = 0; at < side; at++) square[at] = zipped[at];                           \
            }                                                                                        \
            for (int at = 0; at < side; at++) STORE(out + ((column + at) * rows + row) * size, 16 * rows, square[at]); \
        }

AVX2 static void transpose_with_vectors(uint8_t *out, const uint8_t *in, int64_t rows, int64_t columns, int64_t size) {
    if (size == 1) TRANSPOSE_SQUARES(8, 1)
    if (size == 2) TRANSPOSE_SQUARES(16, 2)
    if (size == 4) TRANSPOSE_SQUARES(32, 4)
    if (size == 8) TRANSPOSE_SQUARES(64, 8)
}
#endif

/* memcpy, made quick for the sizes of common values and pixels. */
INLINE void copy_small(uint8_t *out, const uint8_t *in, int64_t size) {
    if (size == 3) memcpy(out, in, 3);
    else if (size == 1) memcpy(out, in, 1);
    else if (size == 2) memcpy(out, in, 2);
    else if (size == 4) memcpy(out, in, 4);
    else memcpy(out, in, size);
}

/* `rows` and `columns` are multiples of 32. */
static void transpose(uint8_t *out, const uint8_t *in, int64_t rows, int64_t columns, int64_t size) {
#ifdef HAS_VECTORS
    if (level == VECTORS) return transpose_with_vectors(out, in, rows, columns, size);
#endif
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            copy_small(out + (column * rows + row) * size, in + (row * columns + column) * size, size);
}

/* `resize` where the columns stay as they are, so that rows go straight from the source to the target. */
static bool resize_down(const struct job *job, struct view source, const struct axis axes[3], uint8_t *out,
                        const int64_t sides[3]) {
    struct taps down = make_taps(&axes[1], job->filter);
    if (!down.first) return false;
    int64_t row_size = sides[2] * job->pixel_size;
    for (int64_t slice = 0; slice < sides[0]; slice++, out += sides[1] * row_size) {
        const uint8_t *in = source.pixels + (axes[0].start + slice * axes[0].step) * source.strides[0];
        blend((struct blend){out, in + axes[2].start * job->pixel_size, row_size, source.strides[1],
                             sides[2] * job->channels, axes[1].start, axes[1].step, sides[1], down}, job->value_size);
    }
    free(down.first);
    return true;
}

/* Filters down and then across, a band of rows at a time. The axes are in the source's order, and need no padding. */
static bool resize(const struct job *job, struct view source, const struct axis axes[3], uint8_t *out,
                   const int64_t sides[3]) {
    if (!rescales(&axes[2]) && axes[2].step > 0) return resize_down(job, source, axes, out, sides);
    struct taps down = make_taps(&axes[1], job->filter), across = make_taps(&axes[2], job->filter);
    int64_t size = job->value_size, column_size = BAND * job->pixel_size, row_size = sides[2] * job->pixel_size;
    int64_t in_values = axes[2].window * job->channels, out_values = sides[2] * job->channels;
    int64_t in_pitch = (in_values + 31) / 32 * 32, out_pitch = (out_values + 31) / 32 * 32;
    int64_t band_size = BAND * (in_pitch > out_pitch ? in_pitch : out_pitch) * size;
    uint8_t *memory = calloc(2 * band_size + 64, 1);
    bool has_memory = down.first && across.first && memory;
    for (int64_t slice = 0; has_memory && slice < sides[0]; slice++) {
        uint8_t *one = memory + -(uintptr_t)memory % 64, *other = one + band_size;
        const uint8_t *in = source.pixels + (axes[0].start + slice * axes[0].step) * source.strides[0];
        for (int64_t top = 0; top < sides[1]; top += BAND) {
            int64_t rows = least(BAND, sides[1] - top), first_row = axes[1].start + top * axes[1].step;
            blend((struct blend){one, in, in_pitch * size, source.strides[1], in_values, first_row, axes[1].step, rows,
                                 down}, size);
            transpose(other, one, BAND, in_pitch, size);
            blend((struct blend){one, other, column_size, column_size, BAND * job->channels, axes[2].start,
                                 axes[2].step, sides[2], across}, size);
            transpose(other, one, out_pitch, BAND, size);
            for (int64_t row = 0; row < rows; row++, out += row_size)
                memcpy(out, other + row * out_pitch * size, row_size);
        }
    }
    free(down.first);
    free(across.first);
    free(memory);
    return has_memory;
}

/* ---- Placing: every target pixel is one source pixel, or the fill ---- */

/* The pixel that padding shows at `at` on an axis of `count` pixels, or -1 for the fill. */
static int64_t padded(int64_t at, int64_t count, int padding) {
    if (at >= 0 && at < count) return at;
    if (padding == CONSTANT || !count) return -1;
    if (padding == EDGE || count == 1) return clamped(at, 0, count - 1);
    int64_t period = padding == REFLECT ? 2 * count - 2 : 2 * count, phase = (at % period + period) % period;
    return phase < count ? phase : padding == REFLECT ? period - phase : period - 1 - phase;
}

/* For each of a target's `length` pixels, how many bytes into the source it is along this axis, or -1. */
static bool find_offsets(int64_t *offsets, int64_t length, const struct axis *axis, int64_t stride, int padding) {
    int64_t *nearest = NULL;
    if (rescales(axis)) {
        if (!(nearest = malloc(axis->scaled * sizeof(int64_t)))) return false;
        double scale = axis->extent / axis->scaled, centre = axis->corner + scale / 2;
        /* A running sum, so that ties fall as Pillow's do. */
        for (int64_t at = 0; at < axis->scaled; at++, centre += scale) nearest[at] = least(centre, axis->window - 1);
    }
    for (int64_t at = 0; at < length; at++) {
        int64_t shown = padded(axis->start + at * axis->step, axis->scaled, padding);
        offsets[at] = shown < 0 ? -1 : (nearest ? nearest[shown] : shown) * stride;
    }
    free(nearest);
    return true;
}

/* Copies the pixels from `in` backward, 16 bytes at a time. Returns how many: a few are left. */
AVX2 static int64_t mirror(uint8_t *out, const uint8_t *in, int64_t count, int64_t size, const uint8_t order[17]) {
    int64_t done = 0;
#ifdef HAS_VECTORS
    for (; (count - done) * size >= 16; done += order[16])
        SHUFFLE_16(out + done * size, in + (1 - done) * size - 16, order);
#endif
    return done;
}

/* The columns `first` to `stop` lie side by side in the source, and run in `direction`. */
struct columns {
    const int64_t *offsets;
    int64_t count, first, stop, direction;
    uint8_t order[17]; /* The shuffle that mirrors the last pixels of 16 bytes, and then how many those are. */
};

INLINE void place_row(uint8_t *out, const uint8_t *in, const struct columns *columns, const uint8_t *fill,
                      int64_t size) {
    const int64_t *offsets = columns->offsets;
    int64_t at = 0, count = columns->count, first = columns->first, run = columns->stop - first;
    if (!in) for (; at < count; at++) copy_small(out + at * size, fill, size);
    for (; at < first; at++) copy_small(out + at * size, offsets[at] < 0 ? fill : in + offsets[at], size);
    if (in && run && columns->direction > 0) {
        memcpy(out + at * size, in + offsets[at], run * size);
        at += run;
    } else if (in && run && size <= 8 && level == VECTORS) {
        at += mirror(out + at * size, in + offsets[at], run, size, columns->order);
    }
    for (; at < count; at++) copy_small(out + at * size, offsets[at] < 0 ? fill : in + offsets[at], size);
}

static bool place(const struct job *job, struct view source, const struct axis axes[3], uint8_t *out,
                  const int64_t sides[3]) {
    int64_t size = job->pixel_size, *slices = malloc((sides[0] + sides[1] + sides[2]) * sizeof(int64_t));
    if (!slices) return false;
    int64_t *rows = slices + sides[0], *offsets[3] = {slices, rows, rows + sides[1]};
    bool has_memory = true;
    for (int at = 0; at < 3; at++)
        has_memory &=
            find_offsets(offsets[at], sides[at], &axes[at], source.strides[axes[at].source_axis], job->padding);

    const struct axis *across = &axes[2];
    struct columns columns = {offsets[2], sides[2], 0, 0, across->step, {[16] = 16 / size}};
    if (across->source_axis == 2 && !rescales(across)) {
        int64_t first = across->step > 0 ? -across->start : across->start - across->scaled + 1;
        columns.first = clamped(first, 0, sides[2]);
        columns.stop = clamped(first + across->scaled, 0, sides[2]);
    }
    for (int pixel = 0, at = 0; pixel < columns.order[16]; pixel++)
        for (int byte = 0; byte < size; byte++) columns.order[at++] = 16 - (pixel + 1) * size + byte;

    for (int64_t slice = 0; has_memory && slice < sides[0]; slice++)
        for (int64_t row = 0; row < sides[1]; row++, out += sides[2] * size) {
            const uint8_t *in = slices[slice] < 0 || rows[row] < 0 ? NULL : source.pixels + slices[slice] + rows[row];
            if (size == 3) place_row(out, in, &columns, job->fill, 3);
            else if (size == 1) place_row(out, in, &columns, job->fill, 1);
            else place_row(out, in, &columns, job->fill, size);
        }
    free(slices);
    return has_memory;
}

/* ---- One image, and the call ---- */

static struct view view_of(const uint8_t *pixels, const int64_t sides[3], int64_t pixel_size) {
    return (struct view){pixels, {sides[1] * sides[2] * pixel_size, sides[2] * pixel_size, pixel_size}};
}

/* False if memory ran out. */
static bool warp_image(const struct job *job, const uint8_t *in, const int64_t in_sides[3], const struct axis axes[3],
                       uint8_t *out, const int64_t sides[3]) {
    if (!sides[0] || !sides[1] || !sides[2]) return true;
    struct view source = view_of(in, in_sides, job->pixel_size);
    bool is_empty = !axes[0].window || !axes[1].window || !axes[2].window; /* Then all of the target is the fill. */
    bool filters = false, only_crops_and_flips = true;
    for (int at = 0; at < 3; at++) {
        const struct axis *axis = &axes[at];
        source.pixels += axis->window_start * source.strides[axis->source_axis];
        filters |= job->filter != NEAREST && rescales(axis);
        only_crops_and_flips &= axis->source_axis == at && fits(axis->start, 1, axis->scaled) &&
                                fits(axis->start + (sides[at] - 1) * axis->step, 1, axis->scaled);
    }
    if (!filters || is_empty) return place(job, source, axes, out, sides);
    if (only_crops_and_flips) return resize(job, source, axes, out, sides);

    struct axis resizing[3], placing[3];
    int64_t scaled[3];
    for (int at = 0; at < 3; at++) {
        int64_t from = axes[at].source_axis, count = scaled[from] = axes[at].scaled;
        resizing[from] = (struct axis){from, 0, axes[at].window, axes[at].corner, axes[at].extent, count, 0, 1};
        placing[at] = (struct axis){from, 0, count, 0, count, count, axes[at].start, axes[at].step};
    }
    uint8_t *resized = calloc(scaled[1] * scaled[2], scaled[0] * job->pixel_size);
    bool has_memory = resized && resize(job, source, resizing, resized, scaled) &&
                      place(job, view_of(resized, scaled, job->pixel_size), placing, out, sides);
    free(resized);
    return has_memory;
}

static bool is_sound(const struct axis axes[3], const int64_t sides[3], int filter) {
    int seen = 0;
    for (const struct axis *axis = axes; axis < axes + 3; axis++) {
        if (!fits(axis->source_axis, 1, 3) || !fits(axis->window_start, axis->window, sides[axis->source_axis]))
            return false;
        if ((axis->step != 1 && axis->step != -1) || axis->start < -INT32_MAX || axis->start > INT32_MAX) return false;
        seen |= 1 << axis->source_axis;
        if (!rescales(axis)) continue;
        if (!axis->window || axis->scaled < 1 || axis->scaled > LONGEST_SCALED) return false;
        /* NaN fails this too. Rounding may carry a box a little past the edge. */
        if (!(axis->corner >= 0 && axis->extent > 0 && axis->corner + axis->extent <= axis->window + 1e-3))
            return false;
        if (filter != NEAREST && axis->source_axis == 0) return false;
    }
    return seen == 7;
}

/* warp(source, starts, sizes, target, starts, sizes, maps, fill, value_size, filter, padding). `fill` is one pixel. */
PyObject *warp(PyObject *module, PyObject *args) {
    enum { IN, IN_STARTS, IN_SIZES, OUT, OUT_STARTS, OUT_SIZES, MAPS, FILL, BUFFERS };
    Py_buffer buffers[BUFFERS];
    int size, filter, padding;
    if (!PyArg_ParseTuple(args, "y*y*y*w*y*y*y*y*iii", &buffers[IN], &buffers[IN_STARTS], &buffers[IN_SIZES],
                          &buffers[OUT], &buffers[OUT_STARTS], &buffers[OUT_SIZES], &buffers[MAPS], &buffers[FILL],
                          &size, &filter, &padding))
        return NULL;
    const int64_t *in_starts = buffers[IN_STARTS].buf, *out_starts = buffers[OUT_STARTS].buf;
    const int64_t(*in_sizes)[3] = buffers[IN_SIZES].buf, (*out_sizes)[3] = buffers[OUT_SIZES].buf;
    const struct axis(*maps)[3] = buffers[MAPS].buf;
    const uint8_t *in = buffers[IN].buf;
    uint8_t *out = buffers[OUT].buf;
    int64_t count = COUNT(buffers[MAPS], *maps), pixel_size = buffers[FILL].len;

    if (size < 1 || !pixel_size || pixel_size > INT32_MAX || pixel_size % size ||
        !fits(filter, 1, 4) || !fits(padding, 1, 4))
        return finish_call(NULL, "there is no such pixel, filter or padding", buffers, BUFFERS);
    if (filter != NEAREST && (size > 8 || size & (size - 1) || (uintptr_t)in % size || (uintptr_t)out % size))
        return finish_call(NULL, "filters need aligned values of 1, 2, 4 or 8 bytes", buffers, BUFFERS);
    if (COUNT(buffers[IN_STARTS], int64_t) != count || COUNT(buffers[IN_SIZES], *in_sizes) != count ||
        COUNT(buffers[OUT_STARTS], int64_t) != count || COUNT(buffers[OUT_SIZES], *out_sizes) != count)
        return finish_call(NULL, "each map needs one source and one target", buffers, BUFFERS);
    struct job job = {filter, padding, size, pixel_size / size, pixel_size, buffers[FILL].buf};
    for (int64_t at = 0; at < count; at++) {
        if (!image_fits(in_starts[at], in_sizes[at], job.channels, buffers[IN].len / size) ||
            !image_fits(out_starts[at], out_sizes[at], job.channels, buffers[OUT].len / size))
            return finish_call(NULL, "an image lies outside its array", buffers, BUFFERS);
        if (!is_sound(maps[at], in_sizes[at], filter))
            return finish_call(NULL, "a map does not fit its image", buffers, BUFFERS);
    }

    bool has_memory = true;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t at = 0; has_memory && at < count; at++)
        has_memory = warp_image(&job, in + in_starts[at] * size, in_sizes[at], maps[at], out + out_starts[at] * size,
                                out_sizes[at]);
    Py_END_ALLOW_THREADS
    return finish_call(has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory(), NULL, buffers, BUFFERS);
}

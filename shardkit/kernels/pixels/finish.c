/* Stored pixels into model input: clip, normalise, cast, and move the channels first. */
#include "../kernels.h"

#define BLOCK 3072 /* Values at a time, so that they stay in the first-level cache between steps. */
#define LEAST_STREAMED (4 << 20)

/* In the order of TYPES in finish.py. Targets are the last three. */
enum type { UINT8, INT8, UINT16, INT16, INT32, FLOAT32, FLOAT16, BFLOAT16 };
static const int64_t type_sizes[] = {1, 1, 2, 2, 4, 4, 2, 2};

typedef struct {
    const uint8_t *source;
    uint8_t *target;
    enum type source_type, target_type;
    int64_t images, pixels, channels;
    const float *offsets, *scales; /* For BLOCK values in a row: the channels' constants, repeated. */
    float low, high;
    bool channels_first, streaming;
} Work;

INLINE uint32_t bits_of(float value) { return (union { float value; uint32_t bits; }){value}.bits; }
INLINE float float_of(uint32_t bits) { return (union { uint32_t bits; float value; }){bits}.value; }

INLINE float from_half(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = (uint32_t)(half & 0x7FFF) << 13;
    return float_of(sign | (rest >= 0x0F800000 ? rest | 0x7F800000 : bits_of(float_of(rest) * 0x1p112f)));
}

INLINE uint16_t to_half(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000, rest = bits_of(value) & 0x7FFFFFFF;
    if (rest >= 0x47800000) return sign | (rest > 0x7F800000 ? 0x7E00 : 0x7C00);
    if (rest < 0x38800000) return sign | (bits_of(float_of(rest) + 0.5f) - 0x3F000000); /* The sum rounds it. */
    return sign | (rest - 0x38000000 + 0xFFF + (rest >> 13 & 1)) >> 13;
}

INLINE uint16_t to_bfloat(float value) {
    return value != value ? 0x7FC0 : (bits_of(value) + 0x7FFF + (bits_of(value) >> 16 & 1)) >> 16;
}

/* Each of these does the first values of a run, and returns how many. */
#if defined(__x86_64__)
AVX2 static int64_t widen_by_vectors(float *target, const uint16_t *source, int64_t count) {
    for (int64_t at = 0; at + 8 <= count; at += 8)
        _mm256_storeu_ps(target + at, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(source + at))));
    return count & ~7;
}

AVX2 static int64_t narrow_by_vectors(uint16_t *target, const float *source, int64_t count) {
    for (int64_t at = 0; at + 8 <= count; at += 8)
        _mm_storeu_si128((__m128i *)(target + at), _mm256_cvtps_ph(_mm256_loadu_ps(source + at), 0));
    return count & ~7;
}

AVX2 static int64_t stream_by_vectors(uint8_t *target, const uint8_t *source, int64_t size) {
    int64_t at = -(uintptr_t)target % 32;
    if (at > size) return 0;
    memcpy(target, source, at);
    for (; at + 32 <= size; at += 32)
        _mm256_stream_si256((__m256i *)(target + at), _mm256_loadu_si256((const __m256i *)(source + at)));
    return at;
}
#elif defined(__aarch64__)
static int64_t widen_by_vectors(float *target, const uint16_t *source, int64_t count) {
    for (int64_t at = 0; at + 4 <= count; at += 4)
        vst1q_f32(target + at, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source + at))));
    return count & ~3;
}

static int64_t narrow_by_vectors(uint16_t *target, const float *source, int64_t count) {
    for (int64_t at = 0; at + 4 <= count; at += 4)
        vst1_u16(target + at, vreinterpret_u16_f16(vcvt_f16_f32(vld1q_f32(source + at))));
    return count & ~3;
}
#define stream_by_vectors(...) 0
#else
#define widen_by_vectors(...) 0
#define narrow_by_vectors(...) 0
#define stream_by_vectors(...) 0
#endif

/* Every `stride`th value from `first`, normalised. `step` is 1 where the constants change from value to value. */
INLINE void load(float *restrict values, const void *restrict source, enum type type, int64_t first, int64_t stride,
                 int64_t count, const Work *work, int step) {
    const float low = work->low, high = work->high, *offsets = work->offsets + first, *scales = work->scales + first;
#define LOAD(Type)                                                         \
    for (int64_t at = 0; at < count; at++) {                               \
        float value = (float)((const Type *)source + first)[at * stride];  \
        value = low > value ? low : value;                                 \
        value = high < value ? high : value;                               \
        values[at] = (value - offsets[at * step]) * scales[at * step];     \
    }                                                                      \
    break
    switch (type) {
    case UINT8: LOAD(uint8_t);
    case INT8: LOAD(int8_t);
    case UINT16: LOAD(uint16_t);
    case INT16: LOAD(int16_t);
    case INT32: LOAD(int32_t);
    default: LOAD(float);
    }
}

INLINE void store(const Work *work, int64_t first, const float *values, int64_t count) {
    uint16_t halves[BLOCK];
    if (work->target_type == FLOAT16)
        for (int64_t at = level == VECTORS ? narrow_by_vectors(halves, values, count) : 0; at < count; at++)
            halves[at] = to_half(values[at]);
    if (work->target_type == BFLOAT16)
        for (int64_t at = 0; at < count; at++) halves[at] = to_bfloat(values[at]);
    const uint8_t *bytes = work->target_type == FLOAT32 ? (const uint8_t *)values : (const uint8_t *)halves;
    int64_t size = count * type_sizes[work->target_type];
    uint8_t *target = work->target + first * type_sizes[work->target_type];
    int64_t done = work->streaming ? stream_by_vectors(target, bytes, size) : 0;
    memcpy(target + done, bytes + done, size - done);
}

/* `count` pixels of one image, from the pixel `first` on. */
INLINE void finish_block(const Work *work, int64_t image, int64_t first, int64_t count) {
    float widened[BLOCK], values[BLOCK] __attribute__((aligned(64)));
    int64_t channels = work->channels, start = (image * work->pixels + first) * channels, total = count * channels;
    const void *source = work->source + start * type_sizes[work->source_type];
    if (work->source_type == FLOAT16) {
        for (int64_t at = level == VECTORS ? widen_by_vectors(widened, source, total) : 0; at < total; at++)
            widened[at] = from_half(((const uint16_t *)source)[at]);
        source = widened;
    }
    if (!work->channels_first || channels == 1) {
        load(values, source, work->source_type, 0, 1, total, work, 1);
        store(work, start, values, total);
        return;
    }
    for (int64_t channel = 0; channel < channels; channel++) {
        /* Compilers use shuffles only for a stride that they know. */
        if (channels == 3) load(values, source, work->source_type, channel, 3, count, work, 0);
        else load(values, source, work->source_type, channel, channels, count, work, 0);
        store(work, (image * channels + channel) * work->pixels + first, values, count);
    }
}

INLINE void finish_all(const Work *work) {
    int64_t step = BLOCK / work->channels;
    if (step > 32) step &= ~31; /* Whole cache lines of the target. */
    for (int64_t image = 0; image < work->images; image++)
        for (int64_t first = 0; first < work->pixels; first += step)
            finish_block(work, image, first, work->pixels - first < step ? work->pixels - first : step);
}

#if defined(__x86_64__)
AVX2 static void finish_by_vectors(const Work *work) {
    finish_all(work);
    _mm_sfence();
}
#else
#define finish_by_vectors finish_all
#endif

/* finish(source, its type, target, its type, pixels, channels, channels_first, offsets, scales, low, high) */
PyObject *finish(PyObject *module, PyObject *args) {
    Py_buffer buffers[4], *source = buffers, *target = buffers + 1, *offsets = buffers + 2, *scales = buffers + 3;
    int source_type, target_type, channels_first;
    long long pixels, channels;
    float low, high;
    if (!PyArg_ParseTuple(args, "y*iw*iLLpy*y*ff", source, &source_type, target, &target_type, &pixels, &channels,
                          &channels_first, offsets, scales, &low, &high))
        return NULL;
    if (source_type < UINT8 || source_type > FLOAT16 || target_type < FLOAT32 || target_type > BFLOAT16)
        return finish_call(NULL, "there is no kernel for these types", buffers, 4);
    int64_t count = source->len / type_sizes[source_type];
    if (channels < 1 || channels > BLOCK || pixels < 1 || count % channels || count / channels % pixels ||
        target->len != count * type_sizes[target_type] || COUNT(*offsets, float) < BLOCK || COUNT(*scales, float) < BLOCK)
        return finish_call(NULL, "the shapes do not fit the buffers", buffers, 4);
    Work work = {source->buf, target->buf, source_type, target_type, count / channels / pixels, pixels, channels,
                 offsets->buf, scales->buf, low, high, channels_first, level == VECTORS && target->len >= LEAST_STREAMED};
    Py_BEGIN_ALLOW_THREADS
    if (level == VECTORS) finish_by_vectors(&work);
    else finish_all(&work);
    Py_END_ALLOW_THREADS
    return finish_call(Py_NewRef(Py_None), NULL, buffers, 4);
}

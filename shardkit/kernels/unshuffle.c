/* Decompressed parts into their places, with the bytes of each shuffled value or pixel brought together again. */
#include "kernels.h"

INLINE void interleave(uint8_t *restrict out, const uint8_t *restrict planes, int64_t count, int64_t width) {
    for (int64_t at = 0; at < count; at++)
        for (int64_t byte = 0; byte < width; byte++) out[at * width + byte] = planes[byte * count + at];
}

/* The usual widths are constants, for which the compiler uses vectors. */
static void place(uint8_t *out, const uint8_t *part, int64_t size, int64_t width) {
    if (width == 1) memcpy(out, part, (size_t)size);
    else if (width == 2) interleave(out, part, size / 2, 2);
    else if (width == 3) interleave(out, part, size / 3, 3);
    else if (width == 4) interleave(out, part, size / 4, 4);
    else if (width == 8) interleave(out, part, size / 8, 8);
    else interleave(out, part, size / width, width);
}

/* Takes the buffer of each item of a sequence. Returns how many it took: fewer than `count` if an exception is set. */
static Py_ssize_t take_buffers(PyObject *sequence, Py_buffer *buffers, Py_ssize_t count) {
    for (Py_ssize_t at = 0; at < count; at++) {
        PyObject *item = PySequence_GetItem(sequence, at);
        int failed = !item || PyObject_GetBuffer(item, &buffers[at], PyBUF_SIMPLE);
        Py_XDECREF(item);
        if (failed) return at;
    }
    return count;
}

/* unshuffle(a sequence of parts, the width by which each is shuffled, out, starts) */
PyObject *unshuffle(PyObject *module, PyObject *args) {
    Py_buffer buffers[3], *shuffles = buffers, *out = buffers + 1, *places = buffers + 2;
    PyObject *sequence;
    if (!PyArg_ParseTuple(args, "Oy*w*y*", &sequence, shuffles, out, places)) return NULL;
    Py_ssize_t count = COUNT(*shuffles, int64_t);
    if (COUNT(*places, int64_t) != count) return finish_call(NULL, "the columns do not agree", buffers, 3);
    Py_buffer *parts = PyMem_Calloc((size_t)count + 1, sizeof(Py_buffer));
    if (!parts) return finish_call(PyErr_NoMemory(), NULL, buffers, 3);
    Py_ssize_t taken = take_buffers(sequence, parts, count);
    const int64_t *starts = places->buf, *widths = shuffles->buf;
    const char *problem = NULL;
    if (taken == count) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t at = 0; at < count && !problem; at++) {
            int64_t size = parts[at].len;
            if (!fits(starts[at], size, out->len) || widths[at] < 1 || size % widths[at]) problem = "a part does not fit";
            else if (size) place((uint8_t *)out->buf + starts[at], parts[at].buf, size, widths[at]);
        }
        Py_END_ALLOW_THREADS
    }
    for (Py_ssize_t at = 0; at < taken; at++) PyBuffer_Release(&parts[at]);
    PyMem_Free(parts);
    return finish_call(taken == count ? Py_NewRef(Py_None) : NULL, problem, buffers, 3);
}

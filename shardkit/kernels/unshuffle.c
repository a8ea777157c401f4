/* Decompressed parts into their places, with the bytes of each shuffled value brought together again. */
#include "kernels.h"

INLINE void interleave(uint8_t *restrict out, const uint8_t *restrict planes, int64_t count, int64_t width) {
    for (int64_t at = 0; at < count; at++)
        for (int64_t byte = 0; byte < width; byte++) out[at * width + byte] = planes[byte * count + at];
}

/* The usual widths are constants, for which the compiler uses vectors. */
static void place(uint8_t *out, const uint8_t *part, int64_t size, int64_t width) {
    if (width == 1) memcpy(out, part, (size_t)size);
    else if (width == 2) interleave(out, part, size / 2, 2);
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

/* unshuffle(a sequence of parts, whether each is shuffled, the bytes in a value, out, starts) */
PyObject *unshuffle(PyObject *module, PyObject *args) {
    Py_buffer buffers[3], *flags = buffers, *out = buffers + 1, *places = buffers + 2;
    PyObject *sequence;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(args, "Oy*nw*y*", &sequence, flags, &width, out, places)) return NULL;
    Py_ssize_t count = flags->len;
    if (width < 1 || COUNT(*places, int64_t) != count) return finish_call(NULL, "the columns do not agree", buffers, 3);
    Py_buffer *parts = PyMem_Calloc((size_t)count + 1, sizeof(Py_buffer));
    if (!parts) return finish_call(PyErr_NoMemory(), NULL, buffers, 3);
    Py_ssize_t taken = take_buffers(sequence, parts, count);
    const int64_t *starts = places->buf;
    const uint8_t *is_shuffled = flags->buf;
    const char *problem = NULL;
    if (taken == count) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t at = 0; at < count && !problem; at++) {
            if (!fits(starts[at], parts[at].len, out->len) || parts[at].len % width) problem = "a part does not fit";
            else if (parts[at].len)
                place((uint8_t *)out->buf + starts[at], parts[at].buf, parts[at].len, is_shuffled[at] ? width : 1);
        }
        Py_END_ALLOW_THREADS
    }
    for (Py_ssize_t at = 0; at < taken; at++) PyBuffer_Release(&parts[at]);
    PyMem_Free(parts);
    return finish_call(taken == count ? Py_NewRef(Py_None) : NULL, problem, buffers, 3);
}

/* The extension module: the list of kernels, and the instructions that this processor has. */
#include "crc.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

enum level level;

static enum level best_level(void) {
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("sse4.2")) return PLAIN;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? VECTORS : CRC_INSTRUCTION;
#elif defined(__aarch64__) && defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_CRC32 ? VECTORS : PLAIN;
#elif defined(__aarch64__) && defined(__APPLE__)
    return VECTORS;
#else
    return PLAIN;
#endif
}

/* use_level(most) -> the level now in use. For tests, which run every path that the processor can. */
PyObject *use_level(PyObject *module, PyObject *args) {
    int most;
    if (!PyArg_ParseTuple(args, "i", &most)) return NULL;
    level = most >= 0 && most < (int)best_level() ? (enum level)most : best_level();
    return PyLong_FromLong(level);
}

PyObject *finish_call(PyObject *result, const char *problem, Py_buffer *buffers, int count) {
    for (int at = 0; at < count; at++) PyBuffer_Release(&buffers[at]);
    if (!problem) return result;
    Py_XDECREF(result);
    PyErr_SetString(PyExc_ValueError, problem);
    return NULL;
}

#define KERNELS(each) \
    each(use_level) each(gather) each(map_file) each(assemble) each(unshuffle) each(finish) \
    each(seed_streams) each(draw_uniform) each(draw_below) each(draw_orders) each(warp) each(colour) \
    each(affine) each(blur) each(erase) \
    each(pack) each(sum_bytes) each(look_up)

#define DECLARE(name) PyObject *name(PyObject *, PyObject *);
#define LIST(name) {#name, name, METH_VARARGS, NULL},
KERNELS(DECLARE)
static PyMethodDef methods[] = {KERNELS(LIST){NULL, NULL, 0, NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_compiled", .m_methods = methods};

PyMODINIT_FUNC PyInit__compiled(void) {
    level = best_level();
    crc_prepare();
    return PyModule_Create(&definition);
}

/* parallel_device.tracing.fusion._driver: runs fused loops, and keeps freed buffers for reuse. */
#define DRIVER_MODULE
#include "driver.h"

/* Warns, or does whatever else np.errstate says, as a ufunc of this name would. */
static PyObject *report(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    int errors;
    if (!PyArg_ParseTuple(args, "si", &name, &errors) ||
        PyUFunc_GiveFloatingpointErrors(name, errors) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {{"report", report, METH_VARARGS},
                                  {"pool_enter", pool_enter, METH_NOARGS},
                                  {"pool_leave", pool_leave, METH_O},
                                  {"pool_empty", pool_empty, METH_NOARGS},
                                  {NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_size = -1, .m_methods = functions,
                                        .m_name = "parallel_device.tracing.fusion._driver"};

PyMODINIT_FUNC PyInit__driver(void) {
    import_array();
    import_umath();
    if (pool_init() < 0) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &LoopType) < 0) Py_CLEAR(module);
    return module;
}

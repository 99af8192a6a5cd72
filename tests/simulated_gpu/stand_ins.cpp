// Loads the kernels that are written in Python along with the extension, so that every process of a test has them.
#include <Python.h>

#include <cstdlib>

namespace {

constexpr const char* kProgram =
    "import sys\n"
    "sys.path.insert(0, r'" NPU_SIMULATED_GPU_DIR
    "')\n"
    "import attention_kernels, library_kernels\n"
    "del sys.path[0]\n";

[[maybe_unused]] const bool loaded = [] {
  PyObject* names = PyDict_New();
  if (PyRun_String(kProgram, Py_file_input, names, names) == nullptr) {
    PyErr_Print();
    std::abort();
  }
  return true;
}();

}  // namespace

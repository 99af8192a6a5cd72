// Every operator asks for its site, and PyTorch has released the interpreter's lock by then. A thread's own frames
// stand still while it runs C++, so where their layout is known they are read without that lock.
#include "python/sites.h"

#include <c10/util/flat_hash_map.h>
#include <frameobject.h>
#include <pybind11/pybind11.h>

#if PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x030E0000 && !defined(Py_GIL_DISABLED)
#define NPU_READS_INTERPRETER_FRAMES
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE
#endif

namespace torch_npu {
namespace {

namespace py = pybind11;

enum class Author : int8_t { kUser, kLibrary, kTorchLibrary, kTorch };

PyObject* classifier = nullptr;

// A code object that has been seen is kept for ever, so its address names it.
Author author_of(PyCodeObject* code) {
  thread_local ska::flat_hash_map<PyCodeObject*, Author> known;
  if (const auto found = known.find(code); found != known.end()) {
    return found->second;
  }
  const py::gil_scoped_acquire gil;
  const py::error_scope pending_error;
  Py_INCREF(code);
  const auto author = static_cast<Author>(py::handle(classifier)(py::handle(code->co_filename)).cast<int>());
  known.emplace(code, author);
  return author;
}

PyThreadState* this_thread() { return Py_IsInitialized() != 0 ? PyGILState_GetThisThreadState() : nullptr; }

// Calls visit(code, byte offset) from the innermost frame outwards, until it returns true.
template <class Visit>
void walk_frames(PyThreadState* thread, const Visit& visit) {
#ifdef NPU_READS_INTERPRETER_FRAMES
#if PY_VERSION_HEX >= 0x030D0000
  _PyInterpreterFrame* frame = thread->current_frame;
#else
  _PyInterpreterFrame* frame = thread->cframe->current_frame;
#endif
  for (; frame != nullptr; frame = frame->previous) {
    if (_PyFrame_IsIncomplete(frame)) {
      continue;
    }
#if PY_VERSION_HEX >= 0x030D0000
    PyCodeObject* code = _PyFrame_GetCode(frame);
#else
    PyCodeObject* code = frame->f_code;
#endif
    if (visit(code, _PyInterpreterFrame_LASTI(frame) * static_cast<int>(sizeof(_Py_CODEUNIT)))) {
      return;
    }
  }
#else
  const py::gil_scoped_acquire gil;
  const auto own = [](auto* object) { return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object)); };
  for (py::object held = own(PyThreadState_GetFrame(thread)); held;) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    if (visit(reinterpret_cast<PyCodeObject*>(own(PyFrame_GetCode(frame)).ptr()), held.attr("f_lasti").cast<int>())) {
      return;
    }
    held = own(PyFrame_GetBack(frame));
  }
#endif
}

}  // namespace

void set_code_classifier(PyObject* classify) { classifier = Py_NewRef(classify); }

check::Site find_site(bool only_users) {
  PyThreadState* thread = this_thread();
  check::Site best;
  Author limit = only_users ? Author::kUser : Author::kTorch;
  if (thread != nullptr) {
    walk_frames(thread, [&](PyCodeObject* code, int offset) {
      const Author author = author_of(code);
      if (best.code == nullptr ? author <= limit : author < limit) {
        best = {code, offset};
        limit = author;
      }
      return author == Author::kUser;
    });
  }
  return best;
}

check::Site find_library_site() {
  check::Site found;
  if (PyThreadState* thread = this_thread()) {
    walk_frames(thread, [&](PyCodeObject* code, int offset) {
      const Author author = author_of(code);
      if (author == Author::kLibrary || author == Author::kTorchLibrary) {
        found = {code, offset};
      }
      return author != Author::kTorch;
    });
  }
  return found;
}

check::Place find_place(check::Site site) {
  const py::gil_scoped_acquire gil;
  auto* code = const_cast<PyCodeObject*>(static_cast<const PyCodeObject*>(site.code));
  // A file's name need not be valid Unicode.
  const py::bytes file = py::handle(code->co_filename).attr("encode")("utf-8", "backslashreplace");
  return {file, PyCode_Addr2Line(code, site.offset)};
}

}  // namespace torch_npu

// torch_npu._C. The Python package adds argument conventions and documentation, and no behaviour.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/utils/device_lazy_init.h>
#include <torch/csrc/utils/pybind.h>

#include "bridge/bridge.h"
#include "bridge/hooks.h"
#include "formats/format.h"
#include "kernels/launch.h"
#include "ops/operator.h"
#include "python/operator_log.h"
#include "runtime/chip.h"
#include "runtime/device.h"
#include "runtime/engine.h"
#include "runtime/generator.h"
#include "runtime/warning.h"

namespace torch_npu {
namespace {

// Gives c10 errors their Python types, and c10 warnings to Python's filters.
template <class Function>
void bind(py::module_& m, const char* name, Function function) {
  m.def(name, torch::wrap_pybind_function(std::move(function)));
}

void warn_in_python(const char* message) {
  const py::gil_scoped_acquire gil;
  if (PyErr_WarnEx(PyExc_UserWarning, message, 1) != 0) {
    throw py::error_already_set();
  }
}

void bind_device(py::module_& m) {
  bind(m, "_register", [] {
    set_warning_sink(&warn_in_python);
    register_hooks();
    register_bridge();
  });
  bind(m, "_initialize", [] {
    initialize_device();
    torch::utils::register_fork_handler_for_device_init(kNpu);
  });
  bind(m, "_is_in_bad_fork", [] { return torch::utils::is_device_in_bad_fork(kNpu); });
  bind(m, "_device_count", [] { return int{device_count()}; });
  bind(m, "_current_device", [] { return int{current_device()}; });
  bind(m, "_set_device", [](int64_t index) { set_current_device(resolve_device(index)); });
  bind(m, "_engine", [] { return engine().name(); });
  bind(m, "_allow_internal_formats", [](bool allow) { allow_internal_formats(allow); });
  bind(m, "_default_generators", [] {
    py::list generators;
    for (c10::DeviceIndex index = 0; index < kMaxDevices; ++index) {
      generators.append(py::reinterpret_steal<py::object>(THPGenerator_Wrap(default_generator(index))));
    }
    return generators;
  });

  py::class_<Chip>(m, "_Chip")
      .def_readonly("name", &Chip::name)
      .def_readonly("soc_version", &Chip::soc_version)
      .def_readonly("memory_bytes", &Chip::memory_bytes)
      .def_readonly("cube_cores", &Chip::cube_cores)
      .def_readonly("vector_cores", &Chip::vector_cores)
      .def_readonly("l2_bytes", &Chip::l2_bytes);
  bind(m, "_chip", [] { return chip(); });
}

py::list list_operators() {
  py::list operators;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (name.name.starts_with("npu::") || name.name.starts_with("_npu_aten::")) {
      const c10::OperatorHandle op = dispatcher.findSchemaOrThrow(name.name.c_str(), name.overload_name.c_str());
      operators.append(py::dict(py::arg("name") = c10::toString(name), py::arg("schema") = c10::toString(op.schema()),
                                py::arg("computes") = op.hasKernelForDispatchKey(c10::DispatchKey::Meta),
                                py::arg("tuned") = op.hasKernelForDispatchKey(c10::DispatchKey::CPU),
                                py::arg("gradient") = ops::has_gradient(name.name)));
    }
  }
  return operators;
}

void bind_introspection(py::module_& m) {
  m.def("_operators", &list_operators);
  m.def("_instruction_set", [] { return kernels::isa_name(kernels::active_isa()); });
  m.def("_runnable_instruction_sets", [] {
    py::list names;
    for (int isa = 0; isa <= static_cast<int>(kernels::widest_isa()); ++isa) {
      names.append(kernels::isa_name(static_cast<kernels::Isa>(isa)));
    }
    return names;
  });

  py::class_<OperatorLog, std::shared_ptr<OperatorLog>>(m, "_OperatorLog")
      .def(py::init<std::string>(), py::arg("refuse") = "")
      .def("__enter__",
           [](const std::shared_ptr<OperatorLog>& log) {
             add_observer(log);
             return log;
           })
      .def("__exit__", [](const OperatorLog& log, const py::args& /*error*/) { remove_observer(&log); })
      .def_property_readonly("events", &OperatorLog::events);
}

}  // namespace
}  // namespace torch_npu

PYBIND11_MODULE(_C, m) {
  torch_npu::bind_device(m);
  torch_npu::bind_introspection(m);
}

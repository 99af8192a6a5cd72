// torch_npu._C._distributed_c10d
#include "distributed/c10d.h"

// c10d.h comes first.
#include <c10/core/SafePyObject.h>
#include <pybind11/chrono.h>
#include <torch/csrc/PyInterpreter.h>

#include "check/findings.h"
#include "distributed/backend.h"
#include "distributed/engine_transport.h"
#include "python/bind.h"
#include "runtime/device.h"

namespace torch_npu {
namespace {

using distributed::Group;
using distributed::ProcessGroupHCCL;
using Options = ProcessGroupHCCL::Options;
using Unlocked = py::call_guard<py::gil_scoped_release>;
using namespace pybind11::literals;

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

// A lane calls it, and may be the last to hold it.
distributed::MakeLink link_maker(py::object function) {
  const auto held = std::make_shared<c10::SafePyObject>(function.release().ptr(), getPyInterpreter());
  return [held](const std::string& name, int rank, int size, c10::Device device, std::chrono::milliseconds timeout) {
    const py::gil_scoped_acquire gil;
    const py::object link = py::handle(held->ptr(getPyInterpreter()))(name, rank, size, int{device.index()}, timeout);
    return link.is_none() ? BackendPtr() : link.cast<BackendPtr>();
  };
}

// PyTorch does not ship the headers that its backends need, so an engine makes its own in Python.
c10::intrusive_ptr<ProcessGroupHCCL> connect(const py::object& store, int rank, int size,
                                             c10::intrusive_ptr<Options> options) {
  TORCH_CHECK_VALUE(options && rank >= 0 && rank < size,
                    "ProcessGroupHCCL: expected options and a rank below the size, but got rank ", rank, " of ", size);
  const py::object engine = py::module_::import("torch_npu._engines").attr("active")();
  const bool checks = check::mode() != check::Mode::kOff && engine.attr("HAS_PEERS").cast<bool>();
  const py::object backend = engine.attr("connect")(store, rank, size, options->timeout);
  auto transport = py::hasattr(engine, "linker")
                       ? distributed::make_linking_transport(backend.cast<BackendPtr>(),
                                                             link_maker(engine.attr("linker")(store)), options->timeout)
                       : distributed::make_transport(backend.cast<BackendPtr>(), options->timeout);

  const py::gil_scoped_release unlocked;
  const at::Tensor any_checks = at::full({1}, int{checks}, at::kInt);
  transport->all_reduce(any_checks, distributed::Reduction::kMax);
  // Groups that are made directly have no id.
  static std::atomic<int> unnamed = 0;
  const std::string id = options->group_id.empty() ? c10::str("unnamed_", unnamed++) : options->group_id;
  const auto chosen = options->hccl_config.find("group_name");
  const auto* name = chosen != options->hccl_config.end() ? std::get_if<std::string>(&chosen->second) : nullptr;
  auto group =
      Group::make(std::move(transport), any_checks.item<int>() != 0, name != nullptr ? *name : "group_name_" + id);
  return c10::make_intrusive<ProcessGroupHCCL>(std::move(group), std::move(options));
}

int64_t stream_id(const ProcessGroupHCCL& self, c10::DeviceIndex index, std::optional<int> peer) {
  const std::optional<c10::Stream> stream = self.group()->stream(resolve_device(index), peer);
  return stream ? stream->id() : -1;
}

void bind_options(const py::object& backend) {
  py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(backend, "Options")
      .def(py::init<>())
      .def_readwrite("op_timeout", &Options::op_timeout)
      .def_readwrite("is_high_priority_stream", &Options::is_high_priority_stream)
      .def_readwrite("global_ranks_in_group", &Options::global_ranks_in_group)
      .def_readwrite("hccl_config", &Options::hccl_config)
      .def_readwrite("group_id", &Options::group_id);
}

}  // namespace

void bind_distributed(py::module_& parent) {
  set_interpreter_lock({[] { return Py_IsInitialized() != 0 && PyGILState_Check() != 0; },
                        [](c10::function_ref<void()> call) {
                          const py::gil_scoped_release unlocked;
                          call();
                        }});

  py::module_ m = parent.def_submodule("_distributed_c10d");
  py::class_<ProcessGroupHCCL, c10d::Backend, c10::intrusive_ptr<ProcessGroupHCCL>> backend(m, "ProcessGroupHCCL");
  bind_options(backend);
  backend.def(py::init(&connect), "store"_a, "rank"_a, "size"_a, "options"_a)
      .def(py::init([](const py::object& store, int rank, int size, std::chrono::milliseconds timeout) {
             auto options = c10::make_intrusive<Options>();
             options->timeout = timeout;
             return connect(store, rank, size, options);
           }),
           "store"_a, "rank"_a, "size"_a, "timeout"_a = kBackendDefaultTimeout)
      .def_property_readonly("options", &ProcessGroupHCCL::options)
      .def("get_hccl_comm",
           [](const ProcessGroupHCCL& self, int /*rankid*/) { return reinterpret_cast<intptr_t>(self.group().get()); })
      .def(
          "get_hccl_comm_name",
          [](const ProcessGroupHCCL& self, int rankid, bool /*init_comm*/) {
            TORCH_CHECK(rankid >= 0, "get_hccl_comm_name: Invalid rank ", rankid);
            return self.group()->name();
          },
          "rankid"_a, "init_comm"_a = true)
      .def("_set_hccl_comm_name",
           [](const ProcessGroupHCCL& self, const std::string& name) {
             TORCH_CHECK(!name.empty() && name.size() < 128,
                         "The length of the name must be between 1 and 127, but got ", name.size());
             Group::rename(self.group(), name);
           })
      .def(
          "_get_stream_id",
          [](const ProcessGroupHCCL& self, bool p2p, int peer) {
            return stream_id(self, -1, p2p ? std::optional(peer) : std::nullopt);
          },
          "p2p"_a = false, "peer"_a = -1)
      .def("_set_default_timeout", &ProcessGroupHCCL::setTimeout, "timeout"_a)
      .def("_group_start", &ProcessGroupHCCL::startCoalescing)
      .def("_group_end", [](ProcessGroupHCCL& self) { self.endCoalescing(); })
      .def(
          "all_gather_into_tensor_uneven",
          [](ProcessGroupHCCL& self, const at::Tensor& output, const at::Tensor& input,
             const std::vector<int64_t>& rows, const std::optional<c10d::AllgatherOptions>& /*opts*/) {
            return self.allgather_uneven(output, input, rows);
          },
          "output"_a, "input"_a, "output_split_sizes"_a = py::list(), "opts"_a = py::none(), Unlocked())
      .def("reduce_scatter_tensor_uneven", &ProcessGroupHCCL::reduce_scatter_uneven, "output"_a, "input"_a,
           "input_split_sizes"_a = py::list(), "opts"_a = c10d::ReduceScatterOptions(), Unlocked());
}

}  // namespace torch_npu

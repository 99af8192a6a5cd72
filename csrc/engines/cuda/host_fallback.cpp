#include "engines/cuda/host_fallback.h"

#include <set>

#include "bridge/compound/kind.h"
#include "bridge/plan.h"
#include "engines/engines.h"
#include "formats/storage.h"
#include "runtime/fork_safe.h"
#include "runtime/warning.h"

namespace torch_npu::cuda {
namespace {

using at::Tensor;
using c10::DispatchKey;

// Whole storages are copied, so that arguments overlap on the host as they did on the GPU.
class HostCopies {
 public:
  Tensor of(Tensor device, bool written) {
    if (!device.is_cuda()) {
      return device;
    }
    const auto known = std::ranges::find_if(pairs_, [&](const Pair& pair) { return pair.device.is_same(device); });
    if (known != pairs_.end()) {
      return known->host;
    }
    Tensor host = is_dense(device)
                      ? make_tensor_like(storage_of(device), DispatchKey::CPU, *device.unsafeGetTensorImpl())
                      : compound(device);
    pairs_.push_back({std::move(device), host, written});
    return host;
  }

  void copy_back() const {
    for (const auto& [device, host, written] : pairs_) {
      if (written && is_dense(host)) {
        (device.sizes() == host.sizes() ? device : device.resize_(host.sizes())).copy_(host);
      } else if (written) {
        Parts parts = split(host);
        for (Tensor& part : parts.dense) {
          part = part.to(device.device());
        }
        parts.assemble(parts.dense, device);
      }
    }
  }

  // Other results stay on the host, from where the bridge copies them.
  Tensor original(const Tensor& result) const {
    const auto own = std::ranges::find_if(pairs_, [&](const Pair& pair) { return pair.host.is_same(result); });
    return own != pairs_.end() ? own->device : result;
  }

 private:
  struct Pair {
    Tensor device;
    Tensor host;
    bool written;
  };

  c10::Storage storage_of(const Tensor& device) const {
    for (const Pair& pair : pairs_) {
      if (is_dense(pair.device) && pair.device.is_alias_of(device)) {
        return pair.host.storage();
      }
    }
    const auto bytes = static_cast<int64_t>(device.storage().nbytes());
    return leading_elements(device, caffe2::TypeMeta::Make<uint8_t>(), bytes).cpu().storage();
  }

  Tensor compound(const Tensor& device) {
    Parts parts = split(device);
    for (Tensor& part : parts.dense) {
      part = of(std::move(part), /*written=*/false);
    }
    Tensor host = parts.assemble(parts.dense, {});
    return device.requires_grad() ? host.set_requires_grad(true) : host;
  }

  std::vector<Pair> pairs_;
};

void warn_once(const c10::OperatorHandle& op, const std::string& reason) {
  static auto* const warned = new std::set<std::string>();
  const std::string name = c10::toString(op.operator_name());
  std::unique_lock lock(fork_safe_mutex<HostCopies>());
  const bool first = warned->insert(name).second;
  lock.unlock();
  if (first) {
    warn(c10::str("The cuda engine ran ", name, " on the host, which is slow: ", reason).c_str());
  }
}

void run_on_host(const EngineCall& call, const std::string& reason) {
  HostCopies copies;
  for (const Plan::Argument& argument : call.plan.arguments) {
    c10::IValue& value = torch::jit::peek(call.stack, argument.position, call.plan.argument_count);
    if (value.isGenerator()) {
      value = cpu_generator(value.toGenerator().current_seed(), 0);
    } else if (value.isDevice() && value.toDevice().is_cuda()) {
      value = c10::Device(c10::kCPU);
    } else {
      map_tensors(value, [&](Tensor tensor) { return copies.of(std::move(tensor), argument.written); });
    }
  }
  call.kernel(call.stack, DispatchKey::CPU);
  copies.copy_back();
  for (size_t i = 0; i < call.plan.result_count; ++i) {
    map_tensors(torch::jit::peek(call.stack, i, call.plan.result_count),
                [&](const Tensor& result) { return copies.original(result); });
  }
  warn_once(call.op, reason);
}

// A composite kernel may stand in for a dense one, but knows nothing of the other kinds.
bool has_only_host_kernel(const EngineCall& call) {
  const auto key = [&](DispatchKey backend) { return call.plan.kind.add(backend).highestPriorityTypeId(); };
  return !call.op.hasKernelForDispatchKey(key(DispatchKey::CUDA)) &&
         call.op.hasKernelForDispatchKey(key(DispatchKey::CPU)) &&
         !(call.plan.kind.empty() &&
           (call.plan.replacement || call.op.hasComputedKernelForDispatchKey(DispatchKey::CUDA)));
}

// ATen's kernels check their arguments before they write, except those that work through a list. Other operators make
// no such promise.
bool can_start_again(const EngineCall& call) {
  const std::string& name = call.op.operator_name().name;
  const auto is_written_list = [&](const Plan::Argument& argument) {
    return argument.written && torch::jit::peek(call.stack, argument.position, call.plan.argument_count).isList();
  };
  return name.starts_with("aten::") && name != "aten::copy_" && call.plan.reads_memory &&
         std::ranges::none_of(call.plan.arguments, is_written_list);
}

// As opposed to a failure of the GPU or of one of its libraries.
bool is_refusal(const c10::Error& error) {
  const auto says = [&](std::string_view text) { return error.msg().find(text) != std::string::npos; };
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) == nullptr &&
         dynamic_cast<const c10::AcceleratorError*>(&error) == nullptr &&
         (says("NOT_SUPPORTED") || !(says("CUDA error") || says("_STATUS_") || says("cuFFT error")));
}

}  // namespace

// Which dtypes, shapes and options a CUDA kernel takes is written nowhere but in the kernel, so it is asked. If the
// CPU's kernel refuses too, its error is raised, and so bad arguments read the same on both engines.
void run_with_fallback(const EngineCall& call) {
  if (has_only_host_kernel(call)) {
    return run_on_host(call, "PyTorch has no CUDA kernel for it.");
  }
  if (call.op.operator_name().name == "aten::linalg_lstsq") {
    return run_on_host(call, "PyTorch's CUDA kernel assumes full rank.");
  }
  if (!can_start_again(call)) {
    return call.kernel(call.stack, DispatchKey::CUDA);
  }
  const auto given = torch::jit::last(call.stack, call.plan.argument_count);
  const c10::SmallVector<c10::IValue, 8> arguments(given.begin(), given.end());
  const size_t below = call.stack.size() - arguments.size();
  try {
    call.kernel(call.stack, DispatchKey::CUDA);
  } catch (const c10::Error& error) {
    if (!is_refusal(error)) {
      throw;
    }
    call.stack.resize(below);
    call.stack.insert(call.stack.end(), arguments.begin(), arguments.end());
    run_on_host(call, error.msg().substr(0, error.msg().find('\n')));
  }
}

}  // namespace torch_npu::cuda

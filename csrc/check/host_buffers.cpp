// CPU operators never reach the bridge, so a watched tensor carries an extra dispatch key, and other tensors pay
// nothing. The key is PythonTLSSnapshot: the rest of PyTorch ignores it on a tensor that lacks the Python key, and it
// comes before autograd. The kernels here keep doing its own job, which is to open a MaybeSetTLSOnEntryGuard.
#include "check/host_buffers.h"

#include <ATen/core/PythonFallbackKernel.h>
#include <c10/util/ScopeExit.h>

#include "bridge/registration.h"
#include "check/operator_uses.h"
#include "runtime/engine.h"

namespace torch_npu::check {
namespace {

using torch::jit::Stack;

constexpr c10::DispatchKey kMark = c10::DispatchKey::PythonTLSSnapshot;

// Set inside an operator that has been judged.
thread_local bool judging = false;

struct KeySetAccess : c10::TensorImpl {
  static c10::DispatchKeySet& of(const at::TensorBase& tensor) {
    return tensor.unsafeGetTensorImpl()->*&KeySetAccess::key_set_;
  }
};

bool is_plain_host_tensor(const at::TensorBase& tensor) {
  return tensor.is_cpu() && !tensor.key_set().has(c10::DispatchKey::Python) && tensor.has_storage();
}

void set_mark(const at::TensorBase& tensor, bool marked) {
  if (is_plain_host_tensor(tensor)) {
    KeySetAccess::of(tensor) = marked ? tensor.key_set().add(kMark) : tensor.key_set().remove(kMark);
  }
}

// Those that only call others are judged by those. tolist() and numpy() read memory without an operator, but call
// resolve_neg first.
bool touches_memory(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  if (name == "aten::copy_" || name == "aten::resolve_neg") {
    return true;
  }
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && !is_view(op) && name != "aten::set_" &&
         name != "aten::is_set_to" && name != "aten::is_pinned";
}

class WatchKernel final : public c10::OperatorKernel {
 public:
  explicit WatchKernel(bool touches) : touches_(touches) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    const bool watched = !judging && !is_inside_engine() && has_watched_tensor(arguments);
    // The bridge sees a copy to or from the device.
    const bool is_transfer = keys.has_backend(c10::BackendComponent::PrivateUse1Bit) && op.schema().is_mutable();
    if (watched && touches_ && !is_transfer && mode() != Mode::kOff) {
      std::call_once(once_, [&] { uses_ = std::make_unique<OperatorUses>(op.schema(), Plan(op)); });
      uses_->run_on_host(arguments);
    }
    {
      const bool outer = std::exchange(judging, judging || (watched && touches_));
      const auto restore = c10::make_scope_exit([&] { judging = outer; });
      const at::impl::MaybeSetTLSOnEntryGuard snapshot;
      op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kMark), stack);
    }
    if (watched && !touches_) {
      for (const c10::IValue& view : torch::jit::last(*stack, op.schema().returns().size())) {
        for_each_tensor(view, [](const at::Tensor& tensor) { set_mark(tensor, true); });
      }
    }
  }

 private:
  // Marks whose copies are over are taken off.
  static bool has_watched_tensor(c10::ArrayRef<c10::IValue> arguments) {
    bool found = false;
    for (const c10::IValue& argument : arguments) {
      for_each_tensor(argument, [&](const at::Tensor& tensor) {
        if (tensor.key_set().has(kMark) && is_plain_host_tensor(tensor)) {
          const bool in_flight = is_being_copied(tensor.storage());
          set_mark(tensor, in_flight);
          found = found || in_flight;
        }
      });
    }
    return found;
  }

  bool touches_;
  std::once_flag once_;
  std::unique_ptr<OperatorUses> uses_;
};

bool install_kernels() {
  for (const c10::OperatorHandle& op : all_operators()) {
    const bool touches = touches_memory(op);
    if (op.operator_name().name.starts_with("aten::") && !op.hasKernelForDispatchKey(kMark) &&
        (touches || is_view(op))) {
      install_kernel(op, kMark, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<WatchKernel>(touches)));
    }
  }
  return true;
}

}  // namespace

void watch_host_buffer(const at::Tensor& host) {
  [[maybe_unused]] static const bool installed = install_kernels();
  set_mark(host, true);
  if (host.is_view()) {
    set_mark(host._base(), true);
  }
}

}  // namespace torch_npu::check

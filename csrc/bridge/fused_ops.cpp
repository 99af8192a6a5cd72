#include "bridge/fused_ops.h"

#include "bridge/bridge.h"
#include "bridge/dtype_table.h"
#include "bridge/registration.h"
#include "formats/storage.h"
#include "runtime/engine.h"

namespace torch_npu {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

// Any others are left to the operators of the definition, whose rules and checks are the chip's.
bool is_plain_float(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kSpecial({DispatchKey::Python, DispatchKey::Functionalize, DispatchKey::Negative,
                                          DispatchKey::FuncTorchGradWrapper, DispatchKey::FuncTorchBatched,
                                          DispatchKey::ZeroTensor});
  return tensor.is_privateuseone() && kChipFloats.has(tensor.scalar_type()) &&
         tensor.key_set().has(DispatchKey::Dense) && !tensor.key_set().has_any(kSpecial) && tensor.has_storage() &&
         find_private_layout(*tensor.storage().unsafeGetStorageImpl()) == nullptr;
}

// Above autograd, the fused form takes the operator's own gradient, and the definition those of its steps.
template <bool kAboveAutograd>
class FusedKernel final : public c10::OperatorKernel {
 public:
  FusedKernel(const c10::OperatorHandle& op, DispatchKey definition) : plan_(op), definition_(definition) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) {
    if (!can_run_fused(op, plan_, *stack)) {
      op.callBoxedForDispatchKey(definition_, *stack);
    } else if (kAboveAutograd) {
      op.callBoxedForDispatchKey(DispatchKey::Autograd, *stack);
    } else {
      run_on_engine(op, plan_, *stack);
    }
  }

 private:
  Plan plan_;
  DispatchKey definition_;
};

template <bool kAboveAutograd>
void install(const c10::OperatorHandle& op, DispatchKey definition) {
  install_kernel(
      op, kAboveAutograd ? DispatchKey::AutogradPrivateUse1 : DispatchKey::PrivateUse1,
      torch::CppFunction::makeFromBoxedFunctor(std::make_unique<FusedKernel<kAboveAutograd>>(op, definition)));
}

}  // namespace

void register_if_fused(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  const auto has = [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); };
  if (!has(DispatchKey::CUDA) || has(DispatchKey::PrivateUse1)) {
    return;
  }
  if ((name.starts_with("aten::_foreach_") || name == "aten::_chunk_cat" || name == "aten::split_with_sizes_copy") &&
      has(DispatchKey::CompositeExplicitAutograd)) {
    install<false>(op, DispatchKey::CompositeExplicitAutograd);
  } else if (name == "aten::_fused_rms_norm" && has(DispatchKey::CompositeImplicitAutograd) &&
             has(DispatchKey::Autograd)) {
    install<false>(op, DispatchKey::CompositeImplicitAutograd);
    install<true>(op, DispatchKey::CompositeImplicitAutograd);
  }
}

bool can_run_fused(const c10::OperatorHandle& op, const Plan& plan, const Stack& stack) {
  std::optional<c10::Device> device;
  // A meta kernel fuses nothing, and would hide the temporaries of the definition.
  bool suits = engine_state() == EngineState::kRunning && engine().dispatch_key() != DispatchKey::Meta &&
               op.hasKernelForDispatchKey(engine().dispatch_key());
  for (size_t i = 0; suits && i < plan.arguments.size(); ++i) {
    const c10::IValue& value = torch::jit::last(stack, plan.argument_count)[plan.arguments[i].position];
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      device = device.value_or(tensor.device());
      // The kernels for lists pass over empty tensors, which the shards of a model include.
      suits = suits && tensor.device() == device && is_plain_float(tensor) && (value.isList() || tensor.numel() > 0);
    });
  }
  return suits;
}

}  // namespace torch_npu

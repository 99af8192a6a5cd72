#include "bridge/compound/kernels.h"

#include "bridge/bridge.h"
#include "formats/storage.h"
#include "runtime/engine.h"

namespace torch_npu {
namespace {

void check_parts(const c10::OperatorHandle& op, size_t position, const c10::IValue& value) {
  if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) {
      check_parts(op, position, element);
    }
  } else if (value.isTensor() && value.toTensor().is_privateuseone() && !is_dense(value.toTensor())) {
    const Parts parts = split(value.toTensor());
    for (const at::Tensor& part : parts.dense) {
      const size_t needed = extent_bytes(*part.unsafeGetTensorImpl());
      TORCH_CHECK(needed <= part.storage().nbytes(), op.operator_name(), ": a part of argument '",
                  op.schema().arguments()[position].name(), "' needs ", needed, " bytes, but its storage has ",
                  part.storage().nbytes());
    }
  }
}

}  // namespace

Plan plan_for(const c10::OperatorHandle& op, const Kind& kind) {
  Plan plan(op);
  plan.kind = c10::DispatchKeySet(kind.functionality);
  plan.replacement.reset();  // ours take dense tensors
  return plan;
}

void run_compound_on_engine(const c10::OperatorHandle& op, const Plan& plan, torch::jit::Stack& stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(engine().has_compound_tensors(), op.operator_name(), ": the ", engine().name(),
                              " engine has no sparse, quantized or nested tensors");
  if (plan.reads_memory) {
    for (const Plan::Argument& argument : plan.arguments) {
      check_parts(op, argument.position, torch::jit::peek(stack, argument.position, plan.argument_count));
    }
  }
  run_on_engine(op, plan, stack);
}

}  // namespace torch_npu

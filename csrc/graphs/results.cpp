#include "graphs/results.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/full.h>

#include "bridge/bridge.h"
#include "bridge/engine_memory.h"
#include "engines/meta/shapes.h"
#include "runtime/generator.h"

namespace torch_npu::graphs {
namespace {

using meta::Stack;
using meta::Tensor;

// Meta kernels describe CUDA's results. The engine's can have other strides, which would cost each replay a copy, and
// what they save for backward can have other shapes and dtypes. Ascend operators' shape functions are exact.
bool asks_engine(const meta::Call& call) {
  constexpr double kCheapElements = 1 << 24;
  const meta::Tensors operands = call.replacements([](const meta::Operand& operand) { return operand.tensor; });
  return call.name().starts_with("aten::") &&
         (call.plan().result_count > 1 || meta::element_count(operands) <= kCheapElements);
}

// The program's own memory may hold anything during a capture. Indices of 0 and numbers of 1 suit most kernels.
Tensor harmless_like(const meta::Operand& operand, c10::Device device) {
  const Tensor& like = operand.tensor;
  if (like.is_cpu()) {
    return operand.written ? like.clone() : like;
  }
  const auto count = static_cast<int64_t>(at::detail::computeStorageNbytes(like.sizes(), like.strides(), 1));
  const Tensor flat =
      at::full({count}, c10::isIntegralType(like.scalar_type(), true) ? 0 : 1, like.options().device(device));
  Tensor tensor = make_tensor(flat.storage(), engine().dispatch_key(), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides());
  tensor._set_conj(like.is_conj());
  return tensor;
}

meta::Outcome run_on_stand_ins(const meta::Call& call, c10::DeviceIndex index) {
  const c10::Device device = engine().device(index);
  const meta::Tensors operands =
      call.replacements([&](const meta::Operand& operand) { return harmless_like(operand, device); });
  Stack stack = call.arguments_for(engine().dispatch_key(), operands);
  for (const Plan::Argument& argument : call.plan().arguments) {
    c10::IValue& value = stack[argument.position];
    if (argument.kind == Plan::Kind::kGenerator) {
      value = engine().generator(index, 0, 0);
    } else if (value.isDevice()) {
      value = device;
    }
  }
  run_aliased(call.op(), call.plan(), stack);
  return meta::outcome_of(operands, std::move(stack));
}

std::shared_ptr<const meta::Outcome> foresee(const c10::OperatorHandle& op, const Plan& plan, Stack arguments,
                                             c10::DeviceIndex index) {
  for (const Plan::Argument& argument : plan.arguments) {
    c10::IValue& value = arguments[argument.position];
    map_tensors(value, [](const Tensor& tensor) { return tensor.is_cpu() ? tensor : meta::blank_like(tensor); });
    if (argument.kind == Plan::Kind::kGenerator) {
      value = cpu_generator(0, 0);
    } else if (value.isDevice() && value.toDevice().is_privateuseone()) {
      value = c10::Device(c10::kMeta);
    }
  }
  const EngineScope scope(index);
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  const auto kernel = [&](Stack& values, c10::DispatchKey key) { run_kernel(op, plan, values, key); };
  const EngineCall engine_call{op, plan, arguments, kernel};
  const meta::Call call(engine_call);
  // The kernel may only have disliked the stand-ins' values, so the meta kernel decides after an error.
  return meta::foresee(call, [&]() -> std::optional<meta::Outcome> {
    try {
      return asks_engine(call) ? std::optional(run_on_stand_ins(call, index)) : std::nullopt;
    } catch (const std::exception&) {
      return std::nullopt;
    }
  });
}

void resize_like(const Tensor& npu, const Tensor& like, bool restrides) {
  if (npu.sizes() == like.sizes() && !restrides) {
    return;
  }
  const size_t bytes =
      at::detail::computeStorageNbytes(like.sizes(), like.strides(), npu.itemsize(), npu.storage_offset());
  if (bytes > npu.storage().nbytes()) {
    resize_storage(npu.storage(), bytes);
  }
  npu.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides());
}

Tensor new_like(const Tensor& like, c10::DeviceIndex index) {
  const size_t bytes = at::detail::computeStorageNbytesContiguous(like.sizes(), like.itemsize());
  Tensor result = make_dense_like(allocate_storage(index, bytes), c10::DispatchKey::PrivateUse1, like);
  *find_layout(*result.storage().unsafeGetStorageImpl()) = fresh_layout(*result.unsafeGetTensorImpl());
  return result;
}

}  // namespace

Stack allocate_results(const c10::OperatorHandle& op, const Plan& plan, c10::ArrayRef<c10::IValue> arguments,
                       c10::DeviceIndex index) {
  // Generated code, which only fills buffers that it was compiled for.
  if (op.schema().name().starts_with("_npu_fused::")) {
    return {};
  }
  const std::shared_ptr<const meta::Outcome> outcome = foresee(op, plan, arguments.vec(), index);
  meta::Tensors operands;
  for (const Plan::Argument& argument : plan.arguments) {
    for_each_tensor(arguments[argument.position], [&](const Tensor& tensor) {
      if (argument.written && tensor.is_privateuseone()) {
        resize_like(tensor, outcome->operands[operands.size()], /*restrides=*/!plan.reads_memory);
      }
      operands.push_back(tensor);
    });
  }
  Stack results = outcome->results;
  for (c10::IValue& result : results) {
    map_tensors(result, [&](const Tensor& blank) {
      const auto same =
          std::ranges::find_if(outcome->operands, [&](const Tensor& each) { return each.is_same(blank); });
      return same != outcome->operands.end() ? operands[same - outcome->operands.begin()] : new_like(blank, index);
    });
  }
  return results;
}

}  // namespace torch_npu::graphs

#include "engines/meta/values.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include "check/assumptions.h"
#include "engines/meta/contents.h"
#include "engines/meta/shapes.h"

namespace torch_npu::meta {
namespace {

constexpr c10::DispatchKey kCpu = c10::DispatchKey::CPU;

// Of all the tensors of an operator that runs on the host. Floating-point work costs more for each element.
constexpr double kHostElements = 1 << 22;
constexpr double kFloatingHostElements = 1 << 20;

Tensors operand_tensors(const Call& call) {
  return call.replacements([](const Operand& operand) { return operand.tensor; });
}

Tensor writable_stand_in(const Operand& operand) {
  const Tensor values = stand_in(operand.tensor);
  return operand.written && !operand.tensor.is_cpu() ? values.clone(at::MemoryFormat::Contiguous) : values;
}

Tensor first_element(const Operand& operand) {
  const Tensor values = stand_in(operand.tensor);
  c10::DimVector sizes(values.sizes());
  std::ranges::for_each(sizes, [](int64_t& size) { size = std::min<int64_t>(size, 1); });
  return values.as_strided(sizes, values.strides()).clone();
}

bool is_overwritten(const Call& call, const Operand& operand) {
  return operand.written &&
         (call.op().schema().arguments()[operand.position].is_out() ||
          call.is_among({"aten::copy_", "aten::fill_", "aten::zero_", "aten::random_", "aten::bernoulli_"}));
}

bool has_exact_inputs(const Call& call) {
  return std::ranges::all_of(call.operands(), [&](const Operand& operand) {
    return is_overwritten(call, operand) || is_exact(operand.tensor);
  });
}

bool has_floating_arrays(const Call& call) {
  return std::ranges::any_of(call.operands(), [](const Operand& operand) {
    return is_floating(operand.tensor) && operand.tensor.numel() > 1;
  });
}

// What they give for tensors of one repeated value, or for a sum something nonzero, they give for one element.
bool can_shrink(const Call& call) {
  return call.op().hasTag(at::Tag::pointwise) ||
         call.is_among({"aten::copy_", "aten::fill_", "aten::zero_", "aten::all", "aten::any", "aten::sum", "aten::max",
                        "aten::min", "aten::amax", "aten::amin", "aten::equal"});
}

// The aliases that the operator wrote, then its new results. `tensors` stand for the operands.
Tensors outputs_of(const Call& call, const Tensors& tensors, const Stack& results) {
  Tensors outputs;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (call.operands()[i].written && !call.operands()[i].tensor.is_cpu()) {
      outputs.push_back(tensors[i]);
    }
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (call.op().schema().returns()[i].alias_info() == nullptr) {
      for_each_tensor(results[i], [&](const Tensor& result) { outputs.push_back(result); });
    }
  }
  return outputs;
}

// A loss that was really computed from ones would look like a result, so it stays 1.
bool is_wanted(const Tensor& output, bool from_floating_arrays) {
  return has_contents(output) && !(is_floating(output) && from_floating_arrays);
}

void remember_outputs(const Call& call, const Tensors& outputs, const Tensors& computed, bool exact) {
  const bool from_floating_arrays = has_floating_arrays(call);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const bool fits =
        computed.size() == outputs.size() && at::is_expandable_to(computed[i].sizes(), outputs[i].sizes());
    fits&& is_wanted(outputs[i], from_floating_arrays) ? remember(outputs[i], computed[i], exact) : doubt(outputs[i]);
  }
}

bool is_mask(const Tensor& tensor) { return tensor.scalar_type() == at::kBool || tensor.scalar_type() == at::kByte; }

bool is_unique(const Call& call) {
  return call.is_among({"aten::_unique", "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive",
                        "aten::unique_dim_consecutive"});
}

// Whether the operand picks the elements of the result.
bool selects(const Call& call, const Operand& operand) {
  if (call.is_among({"aten::index", "aten::masked_select"})) {
    return operand.position == 1 && is_mask(operand.tensor);
  }
  return operand.position == 0 && (call.name() == "aten::nonzero" || is_unique(call));
}

int64_t selected_count(const Tensor& mask) {
  return is_exact(mask) ? stand_in(mask).count_nonzero().item<int64_t>() : mask.numel();
}

// "Will it fit" must err on the large side, so an unknown selection selects everything.
Tensor selecting_stand_in(const Call& call, const Operand& operand) {
  const Tensor& tensor = operand.tensor;
  if (!selects(call, operand) || is_exact(tensor)) {
    return writable_stand_in(operand);
  }
  return (is_unique(call) ? at::arange(tensor.numel()).view(tensor.sizes()) : at::ones(tensor.sizes(), at::kByte))
      .to(tensor.scalar_type());
}

Tensor blank(c10::IntArrayRef sizes, at::ScalarType dtype) {
  return at::empty(sizes, at::device(at::kMeta).dtype(dtype));
}

Tensor index_with_masks(const Tensor& self, const c10::IValue& given) {
  c10::List<std::optional<Tensor>> indices;
  for (const c10::IValue& each : given.toListRef()) {
    if (each.isNone() || !each.toTensor().defined()) {
      indices.push_back(std::nullopt);
    } else if (const Tensor& index = each.toTensor(); !is_mask(index)) {
      indices.push_back(blank_like(index));
    } else {
      const size_t first = indices.size();
      TORCH_CHECK_INDEX(
          first + index.dim() <= self.sizes().size() && self.sizes().slice(first, index.dim()) == index.sizes(),
          "The shape of the mask ", index.sizes(), " does not match the shape of the indexed tensor ", self.sizes(),
          " at index ", first);
      indices.resize(first + index.dim(), blank({selected_count(index)}, at::kLong));
    }
  }
  return blank_like(self).index(indices);
}

// The values, the inverse and the counts. Without `dim` the input is flattened.
Stack all_distinct(const Call& call) {
  const c10::FunctionSchema& schema = call.op().schema();
  const auto named = [&](const char* name) {
    const std::optional<int> position = schema.argumentIndexWithName(name);
    return position ? call.arguments()[*position] : c10::IValue();
  };
  const Tensor& self = call.arguments()[0].toTensor();
  const std::optional<int64_t> dim = named("dim").toOptional<int64_t>();
  const c10::DimVector count{dim ? self.size(*dim) : self.numel()};
  const auto if_asked = [&](const char* name, c10::IntArrayRef sizes) {
    return named(name).toOptional<bool>().value_or(false) ? blank(sizes, at::kLong) : blank({0}, at::kLong);
  };
  Stack results = {blank(dim ? self.sizes() : count, self.scalar_type()),
                   if_asked("return_inverse", dim ? count : self.sizes()), if_asked("return_counts", count)};
  results.resize(schema.returns().size());
  return results;
}

// The results of a selection among more elements than the host should hold.
Stack large_results(const Call& call) {
  const Stack& arguments = call.arguments();
  const Tensor& self = arguments[0].toTensor();
  if (call.name() == "aten::nonzero") {
    return {blank({selected_count(self), self.dim()}, at::kLong)};
  }
  if (call.name() == "aten::masked_select") {
    const Tensor& mask = arguments[1].toTensor();
    const int64_t copies =
        c10::multiply_integers(at::infer_size(self.sizes(), mask.sizes())) / std::max<int64_t>(mask.numel(), 1);
    return {blank({selected_count(mask) * copies}, self.scalar_type())};
  }
  if (call.name() == "aten::index") {
    return {index_with_masks(self, arguments[1])};
  }
  if (is_unique(call)) {
    return all_distinct(call);
  }
  if (call.name() == "aten::repeat_interleave") {
    return {blank({stand_in(self).sum().item<int64_t>()}, self.scalar_type())};
  }
  TORCH_CHECK_NOT_IMPLEMENTED(call.name() == "aten::bincount", call.op().operator_name(),
                              ": the meta engine cannot tell the shapes of its results for more than ", kHostElements,
                              " elements");
  const Tensor largest = stand_in(self).max();
  const Tensor weights = arguments[1].isNone() ? Tensor() : arguments[1].toTensor();
  const at::ScalarType dtype = !weights.defined()                    ? at::kLong
                               : weights.scalar_type() == at::kFloat ? at::kFloat
                                                                     : at::kDouble;
  return {blank({std::max(largest.item<int64_t>() + 1, arguments[2].toInt())}, dtype)};
}

Outcome large_outcome(const Call& call) {
  Tensors blanks = call.replacements([](const Operand& operand) { return blank_like(operand.tensor); });
  Stack results = large_results(call);
  if (call.operands()[0].written) {  // the out= overload
    results = {blanks[0].resize_(results[0].toTensor().sizes())};
  }
  return outcome_of(blanks, std::move(results));
}

Stack read_shapes(const Call& call) {
  const bool by_mask = call.is_among({"aten::index", "aten::masked_select"});
  const bool shapes_are_exact = std::ranges::all_of(call.operands(), [&](const Operand& operand) {
    const bool decides =
        by_mask ? selects(call, operand) : !operand.written && !(operand.position > 0 && is_floating(operand.tensor));
    return !decides || is_exact(operand.tensor);
  });
  // Indexing a large table's rows by a small mask, or a small table by broadcast masks, gives a large result.
  const bool small = element_count(operand_tensors(call)) <= kHostElements &&
                     (!by_mask || element_count(tensors_in(large_results(call))) <= kHostElements);
  Stack results;
  if (small) {
    const Tensors on_host = call.replacements([&](const Operand& each) { return selecting_stand_in(call, each); });
    const Stack computed = call.run(kCpu, on_host);
    const bool exact = has_exact_inputs(call);
    results = allocate(call, outcome_of(on_host, computed));
    remember_outputs(call, outputs_of(call, operand_tensors(call), results), outputs_of(call, on_host, computed),
                     exact);
  } else {
    results = allocate(call, large_outcome(call));
    std::ranges::for_each(outputs_of(call, operand_tensors(call), results), &doubt);
  }
  if (!shapes_are_exact) {
    check::assume(check::Assumption::kShape, call.name(),
                  [&] { return c10::str("took its result to have shape ", results[0].toTensor().sizes()); });
  }
  return results;
}

std::string describe_read(const c10::IValue& result) {
  if (result.isTensor()) {
    return c10::str("copied placeholders of shape ", result.toTensor().sizes(), " to the host");
  }
  return "took the value to be " + (result.isDouble() ? c10::str(result.toDouble()) : c10::str(result));
}

// item, equal, or a copy to the host.
Stack read_to_host(const Call& call) {
  const bool shrinks = call.name() == "aten::equal" && element_count(operand_tensors(call)) > kHostElements &&
                       call.operands()[0].tensor.sizes() == call.operands()[1].tensor.sizes();
  Stack results = call.run(kCpu, call.replacements(shrinks ? &first_element : &writable_stand_in));
  if (!has_exact_inputs(call)) {
    check::assume(check::Assumption::kValue, call.name(), [&] { return describe_read(results[0]); });
  }
  return results;
}

bool leaves_device(const Call& call) {
  return call.is_among({"aten::_local_scalar_dense", "aten::equal"}) ||
         (call.name() == "aten::copy_" && call.arguments()[0].toTensor().is_cpu());
}

}  // namespace

void follow_values(const Call& call, const Stack& results) {
  if (call.name() == "aten::resize_") {
    return;
  }
  const Tensors operands = operand_tensors(call);
  const Tensors outputs = outputs_of(call, operands, results);
  const bool from_floating_arrays = has_floating_arrays(call);
  const bool small = element_count(operands) + element_count(outputs) <=
                     (from_floating_arrays ? kFloatingHostElements : kHostElements);
  // A matrix of ones is singular, and PyTorch raises for a factorisation whose status says so.
  const bool wanted =
      std::ranges::any_of(outputs, [&](const Tensor& each) { return is_wanted(each, from_floating_arrays); }) &&
      call.name().find("linalg") == std::string::npos && (small || can_shrink(call));
  if (wanted) {
    const bool exact = small && has_exact_inputs(call);
    try {
      const Tensors on_host = call.replacements(small ? &writable_stand_in : &first_element);
      remember_outputs(call, outputs, outputs_of(call, on_host, call.run(kCpu, on_host)), exact);
      return;
    } catch (const c10::Error&) {
      if (exact) {
        throw;  // as an index out of range would on any engine; placeholders prove nothing
      }
    }
  }
  std::ranges::for_each(outputs, &doubt);
}

bool reads_values(const Call& call) {
  if (call.name() == "aten::index") {
    return std::ranges::any_of(call.operands(), [&](const Operand& operand) { return selects(call, operand); });
  }
  if (call.name() == "aten::repeat_interleave") {
    return call.arguments()[1].isNone();  // its output_size
  }
  return leaves_device(call) || is_unique(call) ||
         call.is_among({"aten::nonzero", "aten::masked_select", "aten::bincount"});
}

Stack read_values(const Call& call) { return leaves_device(call) ? read_to_host(call) : read_shapes(call); }

void run_collective(const Call& call) {
  const Tensors operands = operand_tensors(call);
  const Tensors outputs = outputs_of(call, operands, {});
  const bool reduces = !call.arguments().back().toStringRef().empty();
  if (reduces || element_count(operands) > kHostElements || std::ranges::none_of(outputs, &has_contents)) {
    std::ranges::for_each(outputs, &doubt);
    return;
  }
  const Tensors on_host = call.replacements(&writable_stand_in);
  call.run(kCpu, on_host);
  remember_outputs(call, outputs, outputs_of(call, on_host, {}), /*exact=*/false);
}

}  // namespace torch_npu::meta

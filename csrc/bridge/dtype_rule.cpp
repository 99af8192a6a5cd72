#include "bridge/dtype_rule.h"

#include <ATen/native/TypeProperties.h>

#include <array>

#include "bridge/plan.h"

namespace torch_npu {
namespace {

constexpr std::array<std::string_view, 8> kNotValues = {"index", "indices", "mask",          "condition",
                                                        "info",  "targets", "input_lengths", "target_lengths"};

const at::Tensor* tensor_in(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() ? &value.toTensor() : nullptr;
}

std::optional<size_t> position_of(const c10::FunctionSchema& schema, std::string_view name) {
  const auto found = std::ranges::find(schema.arguments(), name, &c10::Argument::name);
  return found == schema.arguments().end() ? std::nullopt : std::optional<size_t>(found - schema.arguments().begin());
}

}  // namespace

// Converted copies in place of arguments. Those of written arguments are copied back once the kernel has succeeded.
class DtypeRule::Substitutes {
 public:
  Substitutes(const c10::FunctionSchema& schema, c10::IValue* arguments) : schema_(schema), arguments_(arguments) {}

  void convert(size_t position, at::ScalarType dtype) {
    const at::Tensor* given = tensor_in(arguments_[position]);
    if (given == nullptr || given->scalar_type() == dtype) {
      return;
    }
    const c10::Argument& argument = schema_.arguments()[position];
    at::Tensor copy =
        argument.is_out() ? given->new_empty(given->sizes(), given->options().dtype(dtype)) : given->to(dtype);
    if (is_written(argument)) {
      written_.emplace_back(*given, copy);
    }
    arguments_[position] = std::move(copy);
  }

  void copy_back() const {
    for (const auto& [given, copy] : written_) {
      given.resize_(copy.sizes()).copy_(copy);
    }
  }

  // The argument that `result` stands for, if any.
  const at::Tensor* original(const at::Tensor& result) const {
    const auto found = std::ranges::find_if(written_, [&](const auto& pair) { return pair.second.is_same(result); });
    return found == written_.end() ? nullptr : &found->first;
  }

 private:
  const c10::FunctionSchema& schema_;
  c10::IValue* arguments_;
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 2> written_;
};

std::shared_ptr<const DtypeRule> DtypeRule::find(const c10::FunctionSchema& schema) {
  constexpr std::string_view kAten = "aten::";
  const std::string_view name = schema.name();
  const Allowance* allowance = name.starts_with(kAten) ? find_allowance(name.substr(kAten.size())) : nullptr;
  return allowance == nullptr ? nullptr : std::make_shared<const DtypeRule>(schema, *allowance);
}

DtypeRule::DtypeRule(const c10::FunctionSchema& schema, const Allowance& allowance)
    : allowance_(allowance),
      selector_(position_of(schema, allowance.selector)),
      dtype_(position_of(schema, "dtype")),
      half_to_float_(position_of(schema, "half_to_float")),
      input_dtype_(position_of(schema, "input_dtype")) {
  const auto holds_values = [&](const c10::Argument& argument) {
    const bool is_selector = selector_ && argument.name() == allowance.selector;
    return argument.type()->isSubtypeOf(*c10::OptionalType::ofTensor()) && !is_selector &&
           std::ranges::count(kNotValues, argument.name()) == 0;
  };
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    const std::string_view like = i < allowance.results.size() ? allowance.results[i] : "";
    results_.push_back({std::nullopt, position_of(schema, like), holds_values(schema.returns()[i]), like == "fp32"});
  }
  auto next_result = results_.begin();
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (argument.is_out() && next_result != results_.end()) {
      next_result->out = i;
      next_result++->holds_values = holds_values(argument);
    } else if (holds_values(argument)) {
      operands_.push_back({i, argument.name() == "input" || argument.name() == "grad_out"});
    }
  }
}

bool DtypeRule::converts_selector(const c10::IValue* arguments) const {
  const at::Tensor* selector = selector_ ? tensor_in(arguments[*selector_]) : nullptr;
  return selector != nullptr && allowance_.selector_dtypes.has(selector->scalar_type());
}

// The operands' one dtype, or fp32 for a mix of the chip's floats. Other mixes are the kernel's to promote or refuse.
std::optional<at::ScalarType> DtypeRule::promoted_dtype(const c10::IValue* arguments) const {
  std::optional<at::ScalarType> promoted;
  for (const Operand& operand : operands_) {
    const at::Tensor* tensor = tensor_in(arguments[operand.position]);
    if (tensor == nullptr || tensor->scalar_type() == promoted) {
      continue;
    }
    if (promoted &&
        !(allowance_.mixes_floats && kChipFloats.has(*promoted) && kChipFloats.has(tensor->scalar_type()))) {
      return std::nullopt;
    }
    promoted = promoted ? at::kFloat : tensor->scalar_type();
  }
  return promoted;
}

std::optional<at::ScalarType> DtypeRule::number_beside_bool(const c10::IValue* arguments) const {
  const auto is_bool = [&](const Operand& operand) {
    return arguments[operand.position].toTensor().scalar_type() == at::kBool;
  };
  if (!allowance_.mixes_bool || std::ranges::none_of(operands_, is_bool) || std::ranges::all_of(operands_, is_bool)) {
    return std::nullopt;
  }
  at::native::ResultTypeState state;
  for (const Operand& operand : operands_) {
    state = at::native::update_result_type_state(arguments[operand.position].toTensor(), state);
  }
  return at::native::result_type(state);
}

bool DtypeRule::kernel_mixes(const c10::IValue* arguments) const {
  if (!allowance_.fp32_parameters) {
    return false;
  }
  const at::ScalarType first = arguments[operands_.front().position].toTensor().scalar_type();
  return std::ranges::all_of(operands_, [&](const Operand& operand) {
    const at::Tensor* tensor = tensor_in(arguments[operand.position]);
    return tensor == nullptr || tensor->scalar_type() == (operand.activation ? first : at::kFloat);
  });
}

at::ScalarType DtypeRule::result_dtype(const Result& result, const c10::IValue* arguments,
                                       at::ScalarType promoted) const {
  if (result.stays_wide || (half_to_float_ && arguments[*half_to_float_].toBool() && kHalves.has(promoted))) {
    return at::kFloat;
  }
  if (input_dtype_ && promoted == at::kFloat && kHalves.has(arguments[*input_dtype_].toScalarType())) {
    return arguments[*input_dtype_].toScalarType();
  }
  const at::Tensor* like = result.like ? tensor_in(arguments[*result.like]) : nullptr;
  return like != nullptr ? like->scalar_type() : promoted;
}

bool DtypeRule::takes_outs(const c10::IValue* arguments, at::ScalarType promoted) const {
  return std::ranges::all_of(results_, [&](const Result& result) {
    const at::Tensor* out = result.out && result.holds_values ? tensor_in(arguments[*result.out]) : nullptr;
    return out == nullptr || out->scalar_type() == result_dtype(result, arguments, promoted) ||
           (allowance_.converts_out && kChipFloats.has(out->scalar_type()));
  });
}

// None if the kernel is to see the operands as they are.
std::optional<at::ScalarType> DtypeRule::compute_dtype(const c10::IValue* arguments) const {
  const std::optional<at::ScalarType> promoted = promoted_dtype(arguments);
  const bool names_other_dtype =
      dtype_ && !arguments[*dtype_].isNone() && arguments[*dtype_].toScalarType() != promoted;
  if (!promoted || names_other_dtype || !takes_outs(arguments, *promoted)) {
    return std::nullopt;
  }
  if (allowance_.widened.has(*promoted)) {
    return kHalves.has(*promoted) ? at::kFloat : at::kDouble;
  }
  const auto differs = [&](size_t position) {
    const at::Tensor* tensor = tensor_in(arguments[position]);
    return tensor != nullptr && tensor->scalar_type() != *promoted && kChipFloats.has(tensor->scalar_type());
  };
  const auto changes_dtype = [&](const Result& result) {
    return result.holds_values && !result.stays_wide &&
           (result_dtype(result, arguments, *promoted) != *promoted ||
            (allowance_.converts_out && result.out && differs(*result.out)));
  };
  const bool mixed = std::ranges::any_of(operands_, differs, &Operand::position);
  if (kChipFloats.has(*promoted) && (mixed ? !kernel_mixes(arguments) : std::ranges::any_of(results_, changes_dtype))) {
    return at::kFloat;
  }
  return std::nullopt;
}

bool DtypeRule::applies(const c10::IValue* arguments) const {
  return converts_selector(arguments) || number_beside_bool(arguments) || compute_dtype(arguments);
}

// Converts everything that holds values to `compute`, and returns the dtype that each result is to have.
c10::SmallVector<at::ScalarType, 3> DtypeRule::widen(c10::IValue* arguments, at::ScalarType compute,
                                                     Substitutes& substitutes) const {
  const at::ScalarType promoted = promoted_dtype(arguments).value_or(compute);
  c10::SmallVector<at::ScalarType, 3> dtypes;
  for (const Result& result : results_) {
    dtypes.push_back(result_dtype(result, arguments, promoted));
    if (result.out && result.holds_values) {
      substitutes.convert(*result.out, compute);
    }
  }
  for (const Operand& operand : operands_) {
    substitutes.convert(operand.position, compute);
  }
  if (half_to_float_) {
    arguments[*half_to_float_] = false;
  }
  for (const std::optional<size_t>& named : {dtype_, input_dtype_}) {
    if (named) {
      arguments[*named] = compute;
    }
  }
  return dtypes;
}

void DtypeRule::run(const c10::FunctionSchema& schema, torch::jit::Stack& stack,
                    c10::function_ref<void()> kernel) const {
  c10::IValue* arguments = stack.data() + (stack.size() - schema.arguments().size());
  Substitutes substitutes(schema, arguments);
  if (selector_ && converts_selector(arguments)) {
    substitutes.convert(*selector_, allowance_.selector == "mask" ? at::kBool : at::kLong);
  }
  if (const auto number = number_beside_bool(arguments)) {
    for (const Operand& operand : operands_) {
      if (arguments[operand.position].toTensor().scalar_type() == at::kBool) {
        TORCH_CHECK(!is_written(schema.arguments()[operand.position]), schema.operator_name(), ": result type ",
                    *number, " can't be cast to the desired output type Bool");
        substitutes.convert(operand.position, *number);
      }
    }
  }
  const std::optional<at::ScalarType> compute = compute_dtype(arguments);
  const auto dtypes = compute ? widen(arguments, *compute, substitutes) : c10::SmallVector<at::ScalarType, 3>();

  kernel();

  substitutes.copy_back();
  for (size_t i = 0; i < results_.size(); ++i) {
    c10::IValue& slot = torch::jit::peek(stack, i, results_.size());
    const at::Tensor* result = tensor_in(slot);
    if (result == nullptr) {
      continue;
    }
    if (const at::Tensor* argument = substitutes.original(*result)) {
      slot = *argument;
    } else if (result->scalar_type() == compute && schema.returns()[i].alias_info() == nullptr) {
      slot = result->to(dtypes[i]);
    }
  }
}

}  // namespace torch_npu

#include "check/value.h"

#include <c10/util/overloaded.h>

#include <array>

namespace torch_npu::check {
namespace {

using namespace std::string_view_literals;

Value from_integer(int64_t value, c10::TypeKind kind) {
  constexpr std::array kMemoryFormats = {"contiguous_format"sv, "preserve_format"sv, "channels_last"sv,
                                         "channels_last_3d"sv};
  if (kind == c10::TypeKind::ScalarTypeType) {
    const bool exists = value >= 0 && value < static_cast<int64_t>(at::ScalarType::Undefined);
    return exists ? Value(static_cast<at::ScalarType>(value)) : Value();
  }
  if (kind == c10::TypeKind::MemoryFormatType) {
    return value >= 0 && value < std::ssize(kMemoryFormats) ? Value(kMemoryFormats.at(value)) : Value();
  }
  return value;
}

std::string text_of(const Sequence& items) {
  constexpr int64_t kShown = 12;
  std::string text = "[";
  for (int64_t i = 0; i < items.size; ++i) {
    if (i < kShown || i == items.size - 1) {
      text.append(i == 0 ? "" : i > kShown ? ", ..., " : ", ").append(to_text(items[i]));
    }
  }
  return text + "]";
}

}  // namespace

std::optional<bool> Value::general_truth() const {
  using Truth = std::optional<bool>;
  return std::visit(c10::overloaded([](Unknown) -> Truth { return std::nullopt; }, [](None) -> Truth { return false; },
                                    [](at::ScalarType) -> Truth { return true; },
                                    [](std::string_view text) -> Truth { return !text.empty(); },
                                    [](Sequence items) -> Truth { return items.size > 0; },
                                    [](auto other) -> Truth { return static_cast<bool>(other); }),
                    static_cast<const Alternatives&>(*this));
}

std::span<Value> allocate_values(Scratch& scratch, size_t count) {
  auto* values = static_cast<Value*>(scratch.allocate(std::max<size_t>(count, 1) * sizeof(Value), alignof(Value)));
  std::uninitialized_default_construct_n(values, count);
  return {values, count};
}

Value from_argument(const c10::IValue& argument, const c10::TypePtr& type, Scratch& scratch) {
  if (argument.isTensor()) {
    return argument.toTensor().defined() ? Value(&argument.toTensor()) : Value(None());
  }
  if (argument.isNone()) {
    return None();
  }
  if (argument.isInt()) {
    const auto* optional = type->castRaw<c10::OptionalType>();
    return from_integer(argument.toInt(), (optional != nullptr ? optional->getElementType() : type)->kind());
  }
  if (argument.isBool()) {
    return argument.toBool();
  }
  if (argument.isDouble()) {
    return argument.toDouble();
  }
  if (argument.isString()) {
    return std::string_view(argument.toStringRef());
  }
  if (argument.isDevice()) {
    return argument.toDevice().is_privateuseone() ? "npu"sv : argument.toDevice().is_cpu() ? "cpu"sv : "other"sv;
  }
  if (!argument.isList()) {
    return {};
  }
  const c10::ArrayRef<c10::IValue> list = argument.toListRef();
  const std::span<Value> items = allocate_values(scratch, list.size());
  std::ranges::transform(list, items.begin(), [&](const auto& each) { return from_argument(each, type, scratch); });
  return sequence_of(items);
}

std::optional<at::ScalarType> find_dtype(const std::string& name) {
  const auto& dtypes = c10::getStringToDtypeMap();
  const auto found = dtypes.find(name);
  return found != dtypes.end() ? std::optional(found->second) : std::nullopt;
}

std::string to_text(const Value& value) {
  using Text = std::string;
  return std::visit(
      c10::overloaded([](Unknown) { return Text("<unknown>"); }, [](None) { return Text("None"); },
                      [](bool flag) { return Text(flag ? "True" : "False"); },
                      [](at::ScalarType dtype) { return Text(c10::getDtypeNames(dtype).first); },
                      [](const at::Tensor*) { return Text("a tensor"); }, [](Sequence items) { return text_of(items); },
                      [](auto other) { return Text(c10::str(other)); }),
      static_cast<const Alternatives&>(value));
}

}  // namespace torch_npu::check

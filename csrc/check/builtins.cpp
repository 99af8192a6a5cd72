#include "check/builtins.h"

#include <c10/core/GradMode.h>

#include <array>
#include <cmath>

#include "check/findings.h"
#include "formats/storage.h"

namespace torch_npu::check {
namespace {

using Integer = std::optional<int64_t>;

// Upstream's operators take dtypes as integers.
Integer integer_of(const Value& value) {
  if (const auto* integer = value.as<int64_t>()) {
    return *integer;
  }
  if (const auto* dtype = value.as<at::ScalarType>()) {
    return static_cast<int64_t>(*dtype);
  }
  const bool* flag = value.as<bool>();
  return flag != nullptr ? Integer(*flag) : std::nullopt;
}

std::optional<double> real_of(const Value& value) {
  if (const Integer integer = integer_of(value)) {
    return static_cast<double>(*integer);
  }
  const auto* real = value.as<double>();
  return real != nullptr ? std::optional(*real) : std::nullopt;
}

// `function` of two integers, else of two reals.
template <class Function>
Value on_numbers(const Value& a, const Value& b, Function function) {
  if (const Integer i = integer_of(a), j = integer_of(b); i && j) {
    return function(*i, *j);
  }
  const std::optional<double> x = real_of(a);
  const std::optional<double> y = real_of(b);
  return x && y ? Value(function(*x, *y)) : Value();
}

// An overflow is unknown.
template <char kSymbol>
Value arithmetic(const Value& a, const Value& b) {
  return on_numbers(a, b, []<class T>(T x, T y) -> Value {
    if constexpr (std::is_integral_v<T>) {
      T result = 0;
      const bool overflows = kSymbol == '+'   ? __builtin_add_overflow(x, y, &result)
                             : kSymbol == '-' ? __builtin_sub_overflow(x, y, &result)
                                              : __builtin_mul_overflow(x, y, &result);
      return overflows ? Value() : Value(result);
    } else {
      return kSymbol == '+' ? x + y : kSymbol == '-' ? x - y : x * y;
    }
  });
}

Value divide(const Value& a, const Value& b) {
  return on_numbers(a, b, [](double x, double y) { return y == 0 ? Value() : Value(x / y); });
}

Value floor_divide(const Value& a, const Value& b) {
  if (a.as<double>() != nullptr || b.as<double>() != nullptr) {
    const std::optional<double> quotient = real_of(divide(a, b));
    return quotient ? Value(std::floor(*quotient)) : Value();
  }
  const Integer x = integer_of(a);
  const Integer y = integer_of(b);
  if (!x || !y || *y == 0 || *y == -1) {
    return y == -1 ? arithmetic<'*'>(a, b) : Value();
  }
  return *x / *y - int64_t{*x % *y != 0 && (*x < 0) != (*y < 0)};
}

Value negate(const Value& a) { return arithmetic<'-'>(int64_t{0}, a); }
Value modulo(const Value& a, const Value& b) { return arithmetic<'-'>(a, arithmetic<'*'>(floor_divide(a, b), b)); }
Value ceil_divide(const Value& a, const Value& b) { return negate(floor_divide(negate(a), b)); }

Value power(const Value& base, const Value& exponent) {
  const int64_t count = integer_of(exponent).value_or(-1);
  Value result = count >= 0 && count < 64 ? Value(int64_t{1}) : Value();
  for (int64_t i = 0; i < count && result.as<Unknown>() == nullptr; ++i) {
    result = arithmetic<'*'>(result, base);
  }
  return result;
}

template <class Compare>
Value order(const Value& a, const Value& b) {
  return on_numbers(a, b, Compare());
}

template <class Compare>
Value extreme(const Value& a, const Value& b) {
  const std::optional<bool> second = order<Compare>(b, a).truth();
  return !second ? Value() : *second ? b : a;
}

Value logical_not(const Value& a) {
  const std::optional<bool> truth = a.truth();
  return truth ? Value(!*truth) : Value();
}

// any() for true and all() for false: one decisive item outweighs the unknowns.
template <class Item>
Value quantify(bool decisive, int64_t count, Item item) {
  Value result = !decisive;
  for (int64_t i = 0; i < count; ++i) {
    const std::optional<bool> truth = item(i).truth();
    if (truth == decisive) {
      return decisive;
    }
    result = truth ? result : Value();
  }
  return result;
}

Value equal(const Value& a, const Value& b) {
  if (a.as<Unknown>() != nullptr || b.as<Unknown>() != nullptr) {
    return {};
  }
  if (a.index() == b.index()) {
    if (const auto* text = a.as<std::string_view>()) {
      return *text == *b.as<std::string_view>();
    }
    if (const auto* tensor = a.as<const at::Tensor*>()) {
      return (*tensor)->is_same(**b.as<const at::Tensor*>());
    }
    if (const auto* items = a.as<Sequence>()) {
      const Sequence& others = *b.as<Sequence>();
      const auto same = [&](int64_t i) { return equal((*items)[i], others[i]); };
      return items->size == others.size ? quantify(false, items->size, same) : Value(false);
    }
    if (a.as<None>() != nullptr) {
      return true;
    }
  }
  return order<std::equal_to<>>(a, b).truth().value_or(false);
}

Value not_equal(const Value& a, const Value& b) { return logical_not(equal(a, b)); }

Value is_in(const Value& item, const Value& container) {
  if (const auto* items = container.as<Sequence>()) {
    return quantify(true, items->size, [&](int64_t i) { return equal(item, (*items)[i]); });
  }
  const auto* text = container.as<std::string_view>();
  const auto* part = item.as<std::string_view>();
  return text != nullptr && part != nullptr ? Value(text->find(*part) != std::string_view::npos) : Value();
}

Value length(const Value& a) {
  const auto* items = a.as<Sequence>();
  const auto* text = a.as<std::string_view>();
  return items != nullptr ? Value(items->size) : text != nullptr ? Value(int64_t{std::ssize(*text)}) : Value();
}

Value subscript(const Value& container, const Value& position) {
  const int64_t size = integer_of(length(container)).value_or(0);
  const int64_t given = integer_of(position).value_or(size);
  if (given < -size || given >= size) {
    return {};
  }
  const int64_t i = given < 0 ? given + size : given;
  const auto* items = container.as<Sequence>();
  return items != nullptr ? (*items)[i] : Value(container.as<std::string_view>()->substr(i, 1));
}

Value slice(const Value* operands, Scratch& /*scratch*/) {
  const Integer size = integer_of(length(operands[0]));
  const Integer from = operands[1].as<None>() != nullptr ? 0 : integer_of(operands[1]);
  const Integer to = operands[2].as<None>() != nullptr ? size : integer_of(operands[2]);
  if (!size || !from || !to) {
    return {};
  }
  const auto clamped = [whole = *size](int64_t i) { return std::clamp<int64_t>(i < 0 ? i + whole : i, 0, whole); };
  const int64_t first = clamped(*from);
  const int64_t count = std::max<int64_t>(clamped(*to) - first, 0);
  if (const auto* items = operands[0].as<Sequence>()) {
    return items->values != nullptr ? Sequence{nullptr, items->values + first, count}
                                    : Sequence{items->integers + first, nullptr, count};
  }
  return operands[0].as<std::string_view>()->substr(first, count);
}

template <class Item>
Value generate(Scratch& scratch, int64_t count, Item item) {
  const std::span<Value> values = allocate_values(scratch, count);
  for (int64_t i = 0; i < count; ++i) {
    values[i] = item(i);
  }
  return sequence_of(values);
}

Value add(const Value* operands, Scratch& scratch) {
  const auto* a = operands[0].as<Sequence>();
  const auto* b = operands[1].as<Sequence>();
  if (a == nullptr || b == nullptr) {
    return arithmetic<'+'>(operands[0], operands[1]);
  }
  return generate(scratch, a->size + b->size, [&](int64_t i) { return i < a->size ? (*a)[i] : (*b)[i - a->size]; });
}

Value diffs(const Value* operands, Scratch& scratch) {
  const auto* totals = operands[0].as<Sequence>();
  const auto step = [&](int64_t i) { return i == 0 ? (*totals)[0] : arithmetic<'-'>((*totals)[i], (*totals)[i - 1]); };
  return totals != nullptr ? generate(scratch, totals->size, step) : Value();
}

Value range(const Value* operands, Scratch& scratch) {
  constexpr int64_t kLongest = 1 << 24;
  const int64_t count = integer_of(operands[0]).value_or(-1);
  return count >= 0 && count <= kLongest ? generate(scratch, count, [](int64_t i) { return i; }) : Value();
}

Value upper(const Value* operands, Scratch& scratch) {
  const auto* text = operands[0].as<std::string_view>();
  if (text == nullptr) {
    return {};
  }
  auto* copy = static_cast<char*>(scratch.allocate(text->size() + 1, 1));
  std::ranges::transform(*text, copy, [](unsigned char c) { return static_cast<char>(std::toupper(c)); });
  return std::string_view(copy, text->size());
}

Value index_of(const Value& container, const Value& item) {
  for (int64_t i = 0; i < integer_of(length(container)).value_or(0); ++i) {
    if (const std::optional<bool> same = equal(subscript(container, i), item).truth(); same != false) {
      return same ? Value(i) : Value();
    }
  }
  return {};
}

// kEmpty is the result for no items, or negative where that is unknown.
template <auto kCombine, int64_t kEmpty>
Value fold(const Value& a) {
  const auto* items = a.as<Sequence>();
  if (items == nullptr || (items->size == 0 && kEmpty < 0)) {
    return {};
  }
  Value result = kEmpty < 0 ? (*items)[0] : Value(kEmpty);
  for (int64_t i = 0; i < items->size; ++i) {
    result = kCombine(result, (*items)[i]);
  }
  return result;
}

template <bool kDecisive>
Value quantified(const Value& a) {
  const auto* items = a.as<Sequence>();
  return items != nullptr ? quantify(kDecisive, items->size, [&](int64_t i) { return (*items)[i]; }) : Value();
}

Value absolute(const Value& a) { return extreme<std::greater<>>(a, negate(a)); }

struct Entry {
  std::string_view name;
  size_t operand_count;
  Builtin function;
};

template <Value (*kFunction)(const Value&)>
constexpr Entry unary(std::string_view name) {
  return {name, 1, [](const Value* operands, Scratch&) { return kFunction(operands[0]); }};
}

template <Value (*kFunction)(const Value&, const Value&)>
constexpr Entry binary(std::string_view name) {
  return {name, 2, [](const Value* operands, Scratch&) { return kFunction(operands[0], operands[1]); }};
}

constexpr std::array kBuiltins = {
    Entry{"+", 2, &add},
    binary<&arithmetic<'-'>>("-"),
    binary<&arithmetic<'*'>>("*"),
    binary<&divide>("/"),
    binary<&floor_divide>("//"),
    binary<&modulo>("%"),
    binary<&power>("**"),
    binary<&equal>("=="),
    binary<&not_equal>("!="),
    binary<&order<std::less<>>>("<"),
    binary<&order<std::less_equal<>>>("<="),
    binary<&order<std::greater<>>>(">"),
    binary<&order<std::greater_equal<>>>(">="),
    binary<&is_in>("in"),
    unary<&logical_not>("not"),
    binary<&subscript>("[]"),
    Entry{"[:]", 3, &slice},
    unary<&length>("len"),
    unary<&fold<&arithmetic<'+'>, 0>>("sum"),
    unary<&fold<&arithmetic<'*'>, 1>>("prod"),
    unary<&fold<&extreme<std::less<>>, -1>>("min"),
    unary<&fold<&extreme<std::greater<>>, -1>>("max"),
    unary<&quantified<true>>("any"),
    unary<&quantified<false>>("all"),
    binary<&index_of>("index"),
    Entry{"range", 1, &range},
    Entry{"diffs", 1, &diffs},
    unary<&absolute>("abs"),
    binary<&extreme<std::less<>>>("min"),
    binary<&extreme<std::greater<>>>("max"),
    binary<&ceil_divide>("ceil_div"),
    Entry{"upper", 1, &upper},
    Entry{"grad_enabled", 0, [](const Value*, Scratch&) { return Value(c10::GradMode::is_enabled()); }},
    Entry{"in_backward", 0, [](const Value*, Scratch&) { return Value(is_in_backward()); }},
};

bool is_dense(const at::Tensor& tensor) { return tensor.key_set().has(c10::DispatchKey::Dense); }

Sequence integers(c10::IntArrayRef values) { return {values.data(), nullptr, std::ssize(values)}; }

Format format_of(const at::Tensor& tensor) {
  const bool stored = tensor.is_privateuseone() && is_dense(tensor) && tensor.has_storage();
  const Layout* layout = stored ? find_layout(*tensor.storage().unsafeGetStorageImpl()) : nullptr;
  return layout != nullptr ? layout->format : Format::kND;
}

bool is_transposed(const at::Tensor& tensor) {
  const int64_t rank = tensor.dim();
  if (rank < 2 || tensor.is_contiguous()) {
    return false;
  }
  int64_t expected = 1;
  for (int64_t i = rank - 1; i >= 0; --i) {
    const int64_t axis = i < rank - 2 ? i : 2 * rank - 3 - i;
    if (tensor.size(axis) != 1 && tensor.stride(axis) != expected) {
      return false;
    }
    expected *= tensor.size(axis);
  }
  return true;
}

using Of = const at::Tensor&;

constexpr auto kAttributes = std::to_array<std::pair<std::string_view, Attribute>>({
    {"shape", [](Of t) { return t.is_nested() ? Value() : Value(integers(t.sizes())); }},
    {"stride", [](Of t) { return is_dense(t) ? Value(integers(t.strides())) : Value(); }},
    {"ndim", [](Of t) { return Value(t.dim()); }},
    {"numel", [](Of t) { return Value(t.numel()); }},
    {"dtype", [](Of t) { return Value(t.scalar_type()); }},
    {"itemsize", [](Of t) { return Value(t.element_size()); }},
    {"contiguous", [](Of t) { return is_dense(t) ? Value(t.is_contiguous()) : Value(); }},
    {"transposed", [](Of t) { return is_dense(t) ? Value(is_transposed(t)) : Value(); }},
    {"format", [](Of t) { return Value(static_cast<int64_t>(format_of(t))); }},
    {"private", [](Of t) { return Value(has_private_format(t)); }},
    {"on_host", [](Of t) { return Value(t.is_cpu()); }},
    {"sparse", [](Of t) { return Value(t.is_sparse() || t.key_set().has(c10::DispatchKey::SparseCsr)); }},
    {"requires_grad", [](Of t) { return Value(t.requires_grad()); }},
});

}  // namespace

Builtin find_builtin(std::string_view name, size_t operand_count) {
  const auto* found = std::ranges::find_if(
      kBuiltins, [&](const Entry& entry) { return entry.name == name && entry.operand_count == operand_count; });
  return found != kBuiltins.end() ? found->function : nullptr;
}

Attribute find_attribute(std::string_view name) {
  const auto* found = std::ranges::find(kAttributes, name, [](const auto& entry) { return entry.first; });
  return found != kAttributes.end() ? found->second : nullptr;
}

bool has_private_format(const at::Tensor& tensor) { return is_private(format_of(tensor)); }

}  // namespace torch_npu::check

// What a rule's expressions compute with. Anything that would raise in Python gives an unknown.
#pragma once

#include <ATen/core/ivalue.h>

#include <memory_resource>
#include <span>
#include <variant>

namespace torch_npu::check {

struct Unknown {};
struct None {};
struct Value;

// A sequence that owns nothing: a tensor's sizes, or values in the scratch memory of one evaluation.
struct Sequence {
  const int64_t* integers = nullptr;
  const Value* values = nullptr;
  int64_t size = 0;

  Value operator[](int64_t i) const;
};

using Alternatives =
    std::variant<Unknown, None, bool, int64_t, double, at::ScalarType, std::string_view, const at::Tensor*, Sequence>;

struct Value : Alternatives {
  using Alternatives::Alternatives;

  template <class T>
  const T* as() const {
    return std::get_if<T>(this);
  }

  // Python's bool(), or nothing for an unknown.
  std::optional<bool> truth() const {
    const bool* plain = as<bool>();
    return plain != nullptr ? *plain : general_truth();
  }

 private:
  std::optional<bool> general_truth() const;
};

inline Value Sequence::operator[](int64_t i) const { return values != nullptr ? values[i] : Value(integers[i]); }

using Scratch = std::pmr::memory_resource;

// `count` unknowns that live as long as `scratch`.
std::span<Value> allocate_values(Scratch& scratch, size_t count);
inline Sequence sequence_of(std::span<const Value> values) { return {nullptr, values.data(), std::ssize(values)}; }

// `type` is the argument's real type, which tells a dtype or a memory format from the integer that it is passed as.
Value from_argument(const c10::IValue& argument, const c10::TypePtr& type, Scratch& scratch);

std::optional<at::ScalarType> find_dtype(const std::string& name);
std::string to_text(const Value& value);

}  // namespace torch_npu::check

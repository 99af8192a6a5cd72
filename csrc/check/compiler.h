// Turns a rule's expressions into functions of one overload's arguments.
#pragma once

#include <ATen/core/function_schema.h>

#include <array>
#include <functional>
#include <map>
#include <stdexcept>

#include "check/rule.h"
#include "check/syntax.h"
#include "check/value.h"

namespace torch_npu::check {

// The state of one call's evaluation, shared by all of its rules so that each name is computed once.
class Frame {
 public:
  Frame(c10::ArrayRef<c10::IValue> given, size_t slot_count) : arguments(given), slots(slot_count, &scratch) {}

 private:
  std::array<std::byte, 8192> buffer_;

 public:
  std::pmr::monotonic_buffer_resource scratch{buffer_.data(), buffer_.size()};
  c10::ArrayRef<c10::IValue> arguments;
  std::pmr::vector<std::optional<Value>> slots;
  const at::Tensor* tensor = nullptr;  // the one that set off a trigger
};

using Expression = std::function<Value(Frame&)>;

// The rule is not for this overload.
struct MissingName : std::invalid_argument {
  using invalid_argument::invalid_argument;
};

// It must outlive its expressions. Anything else that is wrong with one is a std::invalid_argument.
class Compiler {
 public:
  explicit Compiler(c10::FunctionSchema schema) : schema_(std::move(schema)) {}

  Expression compile(std::string_view text, const Rule& rule);

  // Text with expressions in braces.
  std::function<std::string(Frame&)> compile_message(std::string_view text, const Rule& rule);

  size_t slot_count() const { return slot_count_; }

 private:
  struct Compiled {
    Expression run;
    bool constant = false;
    bool reads_tensor = false;  // so its value differs within a frame
  };

  struct Scope {
    const Let* lets;
    bool has_tensor;
    std::vector<std::pair<std::string, size_t>> variables;  // of generators, with their slots
  };

  Compiled compile(const Syntax& syntax, const Scope& scope);
  Compiled compile_name(const std::string& name, const Scope& scope);
  Compiled compile_given(const Syntax& syntax);
  Compiled compile_generator(const Syntax& syntax, const Scope& scope);
  Compiled argument(int position);
  Expression remembered(Expression expression);

  c10::FunctionSchema schema_;
  size_t slot_count_ = 0;
  std::map<const void*, Compiled> named_;  // lets and arguments
  std::deque<std::string> texts_;
  Frame constants_{{}, 0};  // whose scratch memory holds the values that were folded
};

}  // namespace torch_npu::check

#include "check/compiler.h"

#include <charconv>

#include "check/builtins.h"

namespace torch_npu::check {
namespace {

using Operands = std::vector<Expression>;

Expression constant(Value value) {
  return [value](Frame&) { return value; };
}

Value parse_number(std::string text) {
  std::erase(text, '_');
  int64_t integer = 0;
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, integer);
  return end == last && error == std::errc() ? Value(integer) : Value(std::stod(text));
}

// `or` for true and `and` for false. After an unknown, only a decisive bool settles the result.
Expression short_circuit(bool decisive, Operands operands) {
  return [decisive, operands = std::move(operands)](Frame& frame) {
    const Value left = operands[0](frame);
    const std::optional<bool> truth = left.truth();
    if (truth == decisive) {
      return left;
    }
    const Value right = operands[1](frame);
    return truth || (right.as<bool>() != nullptr && right.truth() == decisive) ? right : Value();
  };
}

Expression call(const std::string& name, Operands operands) {
  if (name == "and" || name == "or") {
    return short_circuit(name == "or", std::move(operands));
  }
  if (name == "if") {
    return [operands = std::move(operands)](Frame& frame) {
      const std::optional<bool> truth = operands[0](frame).truth();
      return truth ? operands[*truth ? 1 : 2](frame) : Value();
    };
  }
  const Builtin builtin = find_builtin(name, operands.size());
  if (builtin == nullptr) {
    throw std::invalid_argument(c10::str("there is no function ", name, " of ", operands.size(), " arguments"));
  }
  if (operands.size() == 2) {
    return [builtin, a = operands[0], b = operands[1]](Frame& frame) {
      return builtin(std::array{a(frame), b(frame)}.data(), frame.scratch);
    };
  }
  return [builtin, operands = std::move(operands)](Frame& frame) {
    std::array<Value, 3> values;
    std::ranges::transform(operands, values.begin(), [&](const Expression& operand) { return operand(frame); });
    return builtin(values.data(), frame.scratch);
  };
}

Expression attribute(const std::string& name, Expression owner) {
  const Attribute read = find_attribute(name);
  if (read == nullptr) {
    throw std::invalid_argument("tensors have no attribute " + name);
  }
  return [read, owner = std::move(owner)](Frame& frame) {
    const Value value = owner(frame);
    const auto* tensor = value.as<const at::Tensor*>();
    return tensor != nullptr ? read(**tensor) : Value();
  };
}

Expression tuple(Operands operands) {
  return [operands = std::move(operands)](Frame& frame) -> Value {
    const std::span<Value> values = allocate_values(frame.scratch, operands.size());
    std::ranges::transform(operands, values.begin(), [&](const Expression& operand) { return operand(frame); });
    return sequence_of(values);
  };
}

}  // namespace

Expression Compiler::compile(std::string_view text, const Rule& rule) {
  return compile(parse_expression(text), Scope{rule.lets, rule.has_trigger(), {}}).run;
}

std::function<std::string(Frame&)> Compiler::compile_message(std::string_view text, const Rule& rule) {
  std::vector<std::pair<std::string, Expression>> parts;
  for (size_t open = 0; (open = text.find('{')) != std::string_view::npos;) {
    const size_t close = text.find('}', open);
    if (close == std::string_view::npos) {
      throw std::invalid_argument("expected a closing brace in: " + std::string(text));
    }
    parts.emplace_back(text.substr(0, open), compile(text.substr(open + 1, close - open - 1), rule));
    text.remove_prefix(close + 1);
  }
  return [parts = std::move(parts), end = std::string(text)](Frame& frame) {
    std::string message;
    for (const auto& [before, expression] : parts) {
      message.append(before).append(to_text(expression(frame)));
    }
    return message + end;
  };
}

Compiler::Compiled Compiler::compile(const Syntax& syntax, const Scope& scope) {
  using Kind = Syntax::Kind;
  if (syntax.kind == Kind::kNumber) {
    return {constant(parse_number(syntax.text)), true};
  }
  if (syntax.kind == Kind::kText) {
    return {constant(std::string_view(texts_.emplace_back(syntax.text))), true};
  }
  if (syntax.kind == Kind::kName) {
    return compile_name(syntax.text, scope);
  }
  if (syntax.kind == Kind::kGenerator) {
    return compile_generator(syntax, scope);
  }
  if (syntax.kind == Kind::kCall && syntax.text == "given") {
    return compile_given(syntax);
  }
  Compiled result{nullptr, !syntax.operands.empty()};  // a function of nothing reads the thread's state
  Operands operands;
  for (const Syntax& each : syntax.operands) {
    const Compiled operand = compile(each, scope);
    operands.push_back(operand.run);
    result.constant = result.constant && operand.constant;
    result.reads_tensor = result.reads_tensor || operand.reads_tensor;
  }
  result.run = syntax.kind == Kind::kTuple       ? tuple(std::move(operands))
               : syntax.kind == Kind::kAttribute ? attribute(syntax.text, operands[0])
                                                 : call(syntax.text, std::move(operands));
  if (result.constant) {
    result.run = constant(result.run(constants_));
  }
  return result;
}

Compiler::Compiled Compiler::compile_name(const std::string& name, const Scope& scope) {
  for (auto variable = scope.variables.rbegin(); variable != scope.variables.rend(); ++variable) {
    if (variable->first == name) {
      return {[slot = variable->second](Frame& frame) { return frame.slots[slot].value_or(Value()); }};
    }
  }
  if (name == "None" || name == "True" || name == "False") {
    return {constant(name == "None" ? Value(None()) : Value(name == "True")), true};
  }
  if (name == "tensor" && scope.has_tensor) {
    return {[](Frame& frame) { return frame.tensor != nullptr ? Value(frame.tensor) : Value(); }, false, true};
  }
  for (const Let* let = scope.lets; let != nullptr; let = let->previous) {
    if (let->name != name) {
      continue;
    }
    if (!named_.contains(let)) {
      Compiled value = compile(parse_expression(let->expression), Scope{let->previous, scope.has_tensor, {}});
      value.run = value.constant || value.reads_tensor ? value.run : remembered(value.run);
      named_.emplace(let, std::move(value));
    }
    return named_.at(let);
  }
  if (const std::optional<int> position = schema_.argumentIndexWithName(name)) {
    return argument(*position);
  }
  if (const std::optional<at::ScalarType> dtype = find_dtype(name)) {
    return {constant(*dtype), true};
  }
  throw MissingName("there is no " + name);
}

Compiler::Compiled Compiler::compile_given(const Syntax& syntax) {
  for (const Syntax& name : syntax.operands) {
    if (const std::optional<int> position = schema_.argumentIndexWithName(name.text)) {
      return argument(*position);
    }
  }
  return {constant(None()), true};
}

Compiler::Compiled Compiler::compile_generator(const Syntax& syntax, const Scope& scope) {
  Scope inner = scope;
  const size_t slot = inner.variables.emplace_back(syntax.text, slot_count_++).second;
  const Compiled item = compile(syntax.operands[0], inner);
  const Compiled sequence = compile(syntax.operands[1], scope);
  const Compiled filter = compile(syntax.operands[2], inner);
  auto run = [slot, item = item.run, sequence = sequence.run, filter = filter.run](Frame& frame) {
    const Value source = sequence(frame);
    const auto* items = source.as<Sequence>();
    if (items == nullptr) {
      return Value();
    }
    const std::span<Value> values = allocate_values(frame.scratch, items->size);
    size_t count = 0;
    for (int64_t i = 0; i < items->size; ++i) {
      frame.slots[slot] = (*items)[i];
      if (const std::optional<bool> kept = filter(frame).truth(); kept != false) {
        values[count++] = kept ? item(frame) : Value();
      }
    }
    return Value(sequence_of(values.first(count)));
  };
  return {run, false, item.reads_tensor || sequence.reads_tensor || filter.reads_tensor};
}

Compiler::Compiled Compiler::argument(int position) {
  const c10::Argument& declared = schema_.arguments()[position];
  if (!named_.contains(&declared)) {
    named_[&declared].run = remembered([position, type = declared.real_type()](Frame& frame) {
      return from_argument(frame.arguments[position], type, frame.scratch);
    });
  }
  return named_.at(&declared);
}

Expression Compiler::remembered(Expression expression) {
  // Shared, since a name's expression is copied into each one that uses it.
  return [slot = slot_count_++, shared = std::make_shared<Expression>(std::move(expression))](Frame& frame) {
    std::optional<Value>& value = frame.slots[slot];
    return value ? *value : value.emplace((*shared)(frame));
  };
}

}  // namespace torch_npu::check

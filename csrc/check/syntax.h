// The expressions of docs/rules.md, as trees.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace torch_npu::check {

struct Syntax {
  enum class Kind : int8_t {
    kNumber,     // text
    kText,       // text
    kName,       // text
    kTuple,      // operands
    kAttribute,  // operands[0].text
    kCall,       // text(operands); an operator is a call too, as in "+", "[]" and "[:]"
    kGenerator,  // operands[0] for text in operands[1] if operands[2]
  };

  Kind kind;
  std::string text;
  std::vector<Syntax> operands;
};

// Throws std::invalid_argument.
Syntax parse_expression(std::string_view text);

}  // namespace torch_npu::check

// The operators, functions and tensor attributes that rules may use.
#pragma once

#include "check/value.h"

namespace torch_npu::check {

using Builtin = Value (*)(const Value* operands, Scratch& scratch);
using Attribute = Value (*)(const at::Tensor& tensor);

// Null if there is none. Those that skip operands, such as `and`, are the compiler's.
Builtin find_builtin(std::string_view name, size_t operand_count);
Attribute find_attribute(std::string_view name);

bool has_private_format(const at::Tensor& tensor);

}  // namespace torch_npu::check

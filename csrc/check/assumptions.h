// What an engine without data reports when a program asks it for some. They are findings in every mode.
#pragma once

#include <c10/util/FunctionRef.h>

#include <span>

#include "check/rule.h"

namespace torch_npu::check {

enum class Assumption : int8_t { kValue, kShape, kNoOutput };

std::span<const Rule> assumption_rules();

// `what` continues "The dry run has no data for OP, and ". `op` lives for ever.
void assume(Assumption kind, const std::string& op, c10::function_ref<std::string()> what);

}  // namespace torch_npu::check

// Environment variables. This header is free of PyTorch so that kernels can use it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace torch_npu {

// The variable without surrounding spaces, or nothing if it is unset or blank.
std::optional<std::string> read_setting(const char* name);

// Lower case with all spaces removed: the form in which settings are compared.
std::string fold_setting(std::string_view text);

}  // namespace torch_npu

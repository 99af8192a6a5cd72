// Graph capture allocates before it records, so upstream gives an attention operator two companions: one that sizes the
// chip's scratch memory, and an overload that writes into given outputs.
#pragma once

#include <torch/library.h>

#include <string>

namespace torch_npu::ops::attention {

// Defines _name_get_max_workspace and name.out. `arguments` are those of npu::name, which returns `results` tensors.
void define_capture_operators(torch::Library& library, const std::string& name, const std::string& arguments,
                              size_t results);

}  // namespace torch_npu::ops::attention

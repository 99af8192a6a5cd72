// What the meta engine takes its memory to hold. docs/dry-runs.md states the policy.
//
// Floating-point elements are 1. Programs steer by small integer and boolean tensors and by scalars, such as lengths,
// masks, pickled objects and a loss scale, so the values of those are followed in host memory.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_npu::meta {

inline bool is_floating(const at::Tensor& tensor) { return !c10::isIntegralType(tensor.scalar_type(), true); }

// Whether anything is remembered of what is written to this alias.
bool has_contents(const at::Tensor& alias);

// Whether its values owe nothing to an assumption. Those of a floating-point alias always do.
bool is_exact(const at::Tensor& tensor);

// A host tensor with its values, which must not be written and may be expanded from one element. A host tensor stands
// for itself.
at::Tensor stand_in(const at::Tensor& tensor);

// `values` is on the host, and broadcasts to the alias.
void remember(const at::Tensor& alias, const at::Tensor& values, bool exact);

// After a write that could not be followed. The values stay, as assumptions.
void doubt(const at::Tensor& alias);

// For a storage that has grown into another block.
void move_contents(const void* from, const void* to);
void forget_contents(const void* block);

}  // namespace torch_npu::meta

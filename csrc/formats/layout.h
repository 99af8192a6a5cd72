// Where the elements of a storage lie, and the conversions between dense and blocked order.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/DimVector.h>

#include "formats/format.h"

namespace torch_npu {

// A format belongs to a storage, and all views of it share it. Their sizes, strides and offsets always refer to
// the dense order: a contiguous tensor of shape `sizes`.
struct Layout {
  Format format = Format::kND;
  c10::DimVector sizes;
  size_t itemsize = 0;  // 0 if the storage has no known shape; its format is then a base one

  size_t dense_bytes() const;
  size_t stored_bytes() const;  // padding included

  // Whether every element lies where the dense order has it, so that nothing needs unpacking.
  bool is_dense_order() const;
};

// Both take flat uint8 engine tensors, of at least dense_bytes() and stored_bytes(). Padding is zero from
// its allocation on, and is not touched: clearing the storage first would show zeros to another thread's views.
void pack(const Layout& layout, const at::Tensor& dense, const at::Tensor& blocked);
void unpack(const Layout& layout, const at::Tensor& blocked, const at::Tensor& dense);

}  // namespace torch_npu

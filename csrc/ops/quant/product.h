// The products with quantised weights that operators share. Callers have checked the shapes.
#pragma once

#include "ops/quant/encoding.h"

namespace torch_npu::ops {

// out = (sums + bias) * scale * row_scale + offset, rounded once. Each may be undefined, and of any real dtype.
// An int8 result saturates. An int32 one is for integer sums, and takes only the bias.
struct Epilogue {
  Tensor bias{};       // [1] or [n], or [batch, 1, n]; it is converted to the type of the sums
  Tensor scale{};      // [1] or [n]
  Tensor row_scale{};  // broadcasts to [..., m]
  Tensor offset{};     // like bias

  void add_offset(const Tensor& term) {
    if (term.defined()) {
      offset = offset.defined() ? widen(offset) + term : term;
    }
  }
};

// The matrix (values + offset) * scale, where each `group` rows share a row of scale and of offset.
struct QuantizedWeight {
  Tensor values;      // [..., k, n], as weight_columns describes
  Tensor scale;       // broadcasts to [ceil(k / group), n]
  Tensor offset{};    // likewise, or undefined
  int64_t group = 0;  // 0 for all rows
};

// int8 [..., m, k] @ int8 [..., k, n], summed in int32. Operands have any strides, and batches broadcast. `out` is
// contiguous [..., m, n].
void int8_product(Path path, const Tensor& a, const Tensor& b, const Epilogue& epilogue, const Tensor& out);

// The same for a floating `a`, summed in its compute dtype.
void dequantized_product(Path path, const Tensor& a, const QuantizedWeight& b, const Epilogue& epilogue,
                         const Tensor& out);

}  // namespace torch_npu::ops

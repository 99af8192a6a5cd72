// Compound tensors: the sparse, quantized and nested ones, which are made of dense parts and a little metadata.
// The bridge aliases and adopts the parts, so it needs to know only how each kind comes apart.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <array>
#include <functional>
#include <span>
#include <string_view>

namespace torch_npu {

struct Parts {
  using Dense = c10::SmallVector<at::Tensor, 3>;

  Dense dense;

  // Gives `target` the metadata of the tensor that was split, and the parts `dense`. An undefined target stands for a
  // new tensor on their device. It holds no part of the original, so their memory can be taken over.
  std::function<at::Tensor(const Dense& dense, at::Tensor target)> assemble;
};

struct Kind {
  const char* name;
  c10::DispatchKey functionality;
  Parts (*split)(const at::Tensor& tensor);

  // Operators whose kernel only reads metadata or calls other operators. Like all views, they run on the npu tensors
  // themselves, and so share memory, move between devices and reach our kernels as dense operators do.
  std::span<const std::string_view> portable;
};

extern const Kind kSparseCoo;
extern const Kind kSparseCompressed;
extern const Kind kQuantized;
extern const Kind kNested;
inline constexpr std::array kKinds = {&kSparseCoo, &kSparseCompressed, &kQuantized, &kNested};

inline bool is_dense(const at::Tensor& tensor) { return tensor.key_set().has(c10::DispatchKey::Dense); }

// Takes a tensor that is not dense.
Parts split(const at::Tensor& tensor);

// The dispatch key of a tensor of `kind` on the device of `part`.
c10::DispatchKeySet keys_beside(const Kind& kind, const at::Tensor& part);

// The first `count` elements of the storage of `tensor`, as a dense tensor on its device.
at::Tensor leading_elements(const at::Tensor& tensor, caffe2::TypeMeta dtype, int64_t count);

}  // namespace torch_npu

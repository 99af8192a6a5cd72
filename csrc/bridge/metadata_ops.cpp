// Operators that change only a tensor's metadata. They never cross the bridge.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "bridge/engine_memory.h"
#include "formats/storage.h"

namespace torch_npu::this_file {
namespace {

// The storage is grown here, so that PyTorch's kernel, which would grow it as host memory, only sets metadata.
at::Tensor& set_storage(at::Tensor& self, at::Storage source, int64_t offset, c10::IntArrayRef sizes,
                        c10::IntArrayRef strides) {
  at::detail::check_size_nonnegative(sizes);
  TORCH_CHECK(offset >= 0, "set_: expected a storage offset of at least 0, but got ", offset);
  const size_t needed = strides.empty() ? at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), offset)
                                        : at::detail::computeStorageNbytes(sizes, strides, self.itemsize(), offset);
  if (source.device() == self.device() && needed > source.nbytes() && std::ranges::count(sizes, 0) == 0) {
    resize_storage(source, needed);
  }
  return at::native::set_storage_cpu_(self, std::move(source), offset, sizes, strides);
}

at::Tensor& set_empty(at::Tensor& self) {
  return set_storage(self, allocate_storage(self.device().index(), 0), 0, {0}, {});
}

// Without this, Module.to("npu") replaces parameters instead of their data, which unties shared weights and
// breaks lazy modules. npu tensors are plain TensorImpls, like the CPU's and CUDA's.
bool has_compatible_shallow_copy_type(const at::Tensor& self, const at::Tensor& from) {
  const auto is_plain = [](const at::Tensor& tensor) {
    const c10::DispatchKeySet keys = tensor.key_set();
    return keys.has(c10::DispatchKey::CPU) || keys.has(c10::DispatchKey::CUDA) ||
           keys.has(c10::DispatchKey::PrivateUse1);
  };
  return is_plain(self) && is_plain(from);
}

void record_stream(at::Tensor& self, at::Stream stream) {
  engine().allocator().recordStream(self.storage().data_ptr(), stream);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  m.impl("view", TORCH_FN(at::native::view));
  m.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  m.impl("unfold", TORCH_FN(at::native::unfold));
  m.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  m.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  m.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  m.impl("set_", TORCH_FN(set_empty));
  m.impl("set_.source_Storage", TORCH_FN(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  m.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
  m.impl("record_stream", TORCH_FN(record_stream));
}

}  // namespace
}  // namespace torch_npu::this_file

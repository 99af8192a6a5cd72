#include "formats/storage.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/strides.h>

#include "runtime/device.h"
#include "runtime/engine.h"

namespace torch_npu {

Layout fresh_layout(const c10::TensorImpl& tensor) {
  const bool fills_storage = tensor.is_contiguous() && tensor.storage_offset() == 0;
  return {default_format(tensor.dim()), c10::DimVector(tensor.sizes()), fills_storage ? tensor.itemsize() : 0};
}

c10::Storage make_storage(c10::DataPtr data, size_t bytes) {
  return {c10::make_intrusive<NpuStorage>(c10::StorageImpl::use_byte_size_t(), static_cast<int64_t>(bytes),
                                          std::move(data), &engine().allocator(), /*resizable=*/true)};
}

c10::Storage allocate_storage(c10::DeviceIndex index, size_t bytes) {
  const c10::DeviceGuard guard(c10::Device(kNpu, resolve_device(index)));
  return make_storage(engine().allocator().allocate(bytes), bytes);
}

at::Tensor make_tensor(c10::Storage storage, c10::DispatchKey key, caffe2::TypeMeta dtype, bool zero_tensor) {
  const c10::DispatchKeySet keys(key);
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                  zero_tensor ? keys.add(c10::DispatchKey::ZeroTensor) : keys, dtype);
}

void copy_geometry(const c10::TensorImpl& from, c10::TensorImpl& to) {
  const auto same = [](c10::IntArrayRef a, c10::IntArrayRef b) {
    return std::ranges::equal(a, b, [](int64_t x, int64_t y) { return x == y; });  // too short to pay for a memcmp
  };
  if (!same(to.sizes(), from.sizes()) || !same(to.strides(), from.strides()) ||
      to.storage_offset() != from.storage_offset()) {
    to.set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
  }
  if (to.is_conj() != from.is_conj()) {
    to._set_conj(from.is_conj());
  }
  if (to.is_neg() != from.is_neg()) {
    to._set_neg(from.is_neg());
  }
}

at::Tensor make_tensor_like(c10::Storage storage, c10::DispatchKey key, const c10::TensorImpl& like) {
  at::Tensor tensor = make_tensor(std::move(storage), key, like.dtype(), like._is_zerotensor());
  copy_geometry(like, *tensor.unsafeGetTensorImpl());
  return tensor;
}

at::Tensor make_dense_like(c10::Storage storage, c10::DispatchKey key, const at::Tensor& like) {
  at::Tensor tensor = make_tensor(std::move(storage), key, like.dtype());
  const c10::DimVector strides =
      like.is_non_overlapping_and_dense() ? c10::DimVector(like.strides()) : c10::contiguous_strides(like.sizes());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), strides);
  return tensor;
}

size_t extent_bytes(const c10::TensorImpl& tensor) {
  if (tensor.numel() == 0) {
    return 0;
  }
  constexpr int64_t kSafe = uint64_t{1} << 56U;  // from overflow
  if (tensor.is_contiguous() && tensor.numel() < kSafe && tensor.storage_offset() < kSafe) {
    return (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  }
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
}

}  // namespace torch_npu

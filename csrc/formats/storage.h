// npu storages, which know their layout, and the tensors on them.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

#include <atomic>

#include "formats/layout.h"

namespace torch_npu {

// The checker's note of a call that used a whole storage. Threads that read one storage may write theirs at once.
struct Stamp {
  std::atomic<uint64_t> epoch = 0;  // 0 for none
  std::atomic<const c10::FunctionSchema*> schema;
  std::atomic<const void*> code;
  std::atomic<int> offset;
  std::atomic<int> position;
};

struct NpuStorage final : c10::StorageImpl {
  using StorageImpl::StorageImpl;
  Layout layout;
  Stamp last_read;
  Stamp last_write;
};

// Null for a storage that PyTorch wrapped around foreign memory. Those are dense.
inline NpuStorage* as_npu_storage(c10::StorageImpl& storage) {
  return typeid(storage) == typeid(NpuStorage) ? static_cast<NpuStorage*>(&storage) : nullptr;
}

inline Layout* find_layout(c10::StorageImpl& storage) {
  NpuStorage* ours = as_npu_storage(storage);
  return ours != nullptr ? &ours->layout : nullptr;
}

// Null unless the storage is in a private format.
inline Layout* find_private_layout(c10::StorageImpl& storage) {
  Layout* layout = find_layout(storage);
  return layout != nullptr && is_private(layout->format) ? layout : nullptr;
}

// The layout of a storage that was allocated for `tensor`.
Layout fresh_layout(const c10::TensorImpl& tensor);

c10::Storage make_storage(c10::DataPtr data, size_t bytes);
c10::Storage allocate_storage(c10::DeviceIndex index, size_t bytes);

// A tensor of size [0] on `storage`, for the backend `key`. A zero tensor reads as zeros and has no memory.
at::Tensor make_tensor(c10::Storage storage, c10::DispatchKey key, caffe2::TypeMeta dtype, bool zero_tensor = false);

// Gives `to` the sizes, strides, offset and lazy conjugate and negative bits of `from`.
void copy_geometry(const c10::TensorImpl& from, c10::TensorImpl& to);

// A tensor that reads `storage` as `like` reads its own.
at::Tensor make_tensor_like(c10::Storage storage, c10::DispatchKey key, const c10::TensorImpl& like);

// A tensor of the shape and dtype of `like` that fills `storage`. It keeps strides that have no gaps or overlaps.
at::Tensor make_dense_like(c10::Storage storage, c10::DispatchKey key, const at::Tensor& like);

// Whether this reference is the only way to reach the tensor or its storage, from C++ or Python.
inline bool is_unshared(const at::Tensor& tensor) noexcept {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::Storage& storage = impl.unsafe_storage();
  return tensor.use_count() == 1 && tensor.weak_use_count() == 1 && impl.pyobj_slot()->load_pyobj() == nullptr &&
         storage.use_count() == 1 && storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() == nullptr;
}

// How many bytes of its storage a tensor needs.
size_t extent_bytes(const c10::TensorImpl& tensor);

}  // namespace torch_npu

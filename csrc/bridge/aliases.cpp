#include "bridge/aliases.h"

#include "bridge/engine_memory.h"
#include "formats/storage.h"

namespace torch_npu {

at::Tensor Aliases::alias(at::Tensor npu, bool written) {
  for (const TensorPair& pair : tensors_) {
    if (pair.npu.is_same(npu)) {
      return pair.engine;
    }
  }
  const c10::TensorImpl& source = *npu.unsafeGetTensorImpl();
  at::Tensor alias = make_tensor_like(engine_storage(npu.storage(), written), engine().dispatch_key(), source);
  if (source.is_wrapped_number()) {
    alias.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  tensors_.push_back({std::move(npu), alias, written});
  return alias;
}

const c10::Storage& Aliases::engine_storage(const c10::Storage& npu, bool written) {
  for (const StoragePair& pair : storages_) {
    if (pair.npu.is_alias_of(npu)) {
      return pair.engine;
    }
  }
  if (written) {
    npu.mutable_data();
  }
  storages_.push_back({npu, dense_storage(npu), written});
  return storages_.back().engine;
}

void Aliases::write_back() {
  for (StoragePair& pair : storages_) {
    if (pair.written && !is_alias_of(pair.engine, pair.npu)) {
      write_back(pair);
    }
  }
  for (const TensorPair& pair : tensors_) {
    if (!pair.written) {
      continue;
    }
    // A few kernels point an out= argument at another storage.
    const auto own = std::ranges::find_if(storages_, [&](const StoragePair& candidate) {
      return candidate.npu.is_alias_of(pair.npu.storage()) && candidate.engine.is_alias_of(pair.engine.storage());
    });
    c10::TensorImpl& npu = *pair.npu.unsafeGetTensorImpl();
    const c10::TensorImpl& alias = *pair.engine.unsafeGetTensorImpl();
    if (own == storages_.end()) {
      npu.set_storage_keep_dtype(adopt(make_tensor_like(alias.storage(), engine().dispatch_key(), alias)).storage());
    }
    // A resize that failed to allocate leaves the alias with sizes that its memory does not cover.
    if (extent_bytes(alias) <= npu.storage().nbytes()) {
      copy_geometry(alias, npu);
    }
  }
}

// The engine storage is either an unpacked copy or has grown.
void Aliases::write_back(StoragePair& pair) {
  const c10::TensorImpl* furthest = nullptr;
  for (const TensorPair& tensors : tensors_) {
    const c10::TensorImpl* alias = tensors.engine.unsafeGetTensorImpl();
    if (tensors.written && alias->storage().is_alias_of(pair.engine) &&
        (furthest == nullptr || extent_bytes(*alias) > extent_bytes(*furthest))) {
      furthest = alias;
    }
  }
  if (furthest == nullptr) {
    return;
  }
  Layout* layout = find_layout(*pair.npu.unsafeGetStorageImpl());
  if (layout != nullptr && is_private(layout->format) && extent_bytes(*furthest) <= layout->dense_bytes()) {
    store_dense(pair.engine, *layout, pair.npu);
    return;
  }
  // What was written no longer fits the old memory or the blocked shape, so the storage becomes the dense one.
  replace_memory(pair.npu, adopt_memory(pair.engine, index_, /*may_take=*/true), pair.engine.nbytes());
  if (layout != nullptr) {
    *layout = fresh_layout(*furthest);
  }
}

at::Tensor Aliases::adopt(at::Tensor result) {
  for (const TensorPair& pair : tensors_) {
    if (pair.engine.is_same(result)) {
      return pair.npu;
    }
  }
  TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == at::kStrided && !result.is_quantized() && !result.is_nested(),
                              "sparse, quantized, nested and mkldnn tensors are not implemented on npu");
  c10::TensorImpl& source = *result.unsafeGetTensorImpl();
  const c10::Storage& memory = source.storage();
  for (const StoragePair& pair : storages_) {
    if (pair.engine.is_alias_of(memory)) {
      return make_tensor_like(pair.npu, c10::DispatchKey::PrivateUse1, source);
    }
  }
  const bool unshared = result.use_count() == 1 && memory.use_count() == 1;
  c10::Storage storage = make_storage(adopt_memory(memory, index_, unshared), memory.nbytes());
  static_cast<NpuStorage*>(storage.unsafeGetStorageImpl())->layout = fresh_layout(source);
  if (!unshared || source.is_python_dispatch() || source.pyobj_slot()->load_pyobj() != nullptr) {
    return make_tensor_like(std::move(storage), c10::DispatchKey::PrivateUse1, source);
  }
  // Nobody else can see this tensor change its device, and a new one would be a tenth of a small operator's time.
  source._change_backend_component_keys(storage.device());
  source.set_storage_keep_dtype(std::move(storage));
  return result;
}

bool Aliases::stands_for_npu(const at::Tensor& tensor) const {
  return std::ranges::any_of(tensors_, [&](const TensorPair& pair) { return pair.engine.is_alias_of(tensor); });
}

}  // namespace torch_npu

#include "bridge/aliases.h"

#include "bridge/alias_pool.h"
#include "bridge/engine_memory.h"
#include "formats/storage.h"

namespace torch_npu {

Aliases::~Aliases() {
  storages_.clear();
  for (TensorPair& pair : tensors_) {
    if (!pair.written) {
      retire_alias(std::move(pair.engine));
    }
  }
}

at::Tensor Aliases::alias(at::Tensor npu, bool written) {
  for (const TensorPair& pair : tensors_) {
    if (pair.npu.is_same(npu)) {
      return pair.engine;
    }
  }
  at::Tensor alias = make_alias(npu, written);
  if (npu.unsafeGetTensorImpl()->is_wrapped_number()) {
    alias.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  tensors_.push_back({std::move(npu), alias, written});
  return alias;
}

at::Tensor Aliases::make_alias(const at::Tensor& npu, bool written) {
  const c10::TensorImpl& source = *npu.unsafeGetTensorImpl();
  const c10::Storage& memory = source.storage();
  for (const StoragePair& pair : storages_) {
    if (pair.npu.is_alias_of(memory)) {
      return make_tensor_like(pair.engine, engine().dispatch_key(), source);
    }
  }
  if (written) {
    memory.mutable_data();
  }
  at::Tensor alias = find_private_layout(*memory.unsafeGetStorageImpl()) == nullptr
                         ? take_alias(npu)
                         : make_tensor_like(dense_storage(memory), engine().dispatch_key(), source);
  storages_.push_back({memory, alias.storage(), written});
  return alias;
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
  const bool unshared = is_unshared(result);
  c10::Storage storage = make_storage(adopt_memory(memory, index_, unshared), memory.nbytes());
  static_cast<NpuStorage*>(storage.unsafeGetStorageImpl())->layout = fresh_layout(source);
  if (!unshared) {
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

#include "bridge/aliases.h"

#include "bridge/alias_pool.h"
#include "bridge/compound/kind.h"
#include "bridge/engine_memory.h"
#include "formats/storage.h"

namespace torch_npu {

Aliases::~Aliases() {
  compounds_.clear();
  storages_.clear();
  for (TensorPair& pair : tensors_) {
    if (!pair.written) {
      retire_alias(std::move(pair.engine));
    }
  }
}

at::Tensor Aliases::alias(at::Tensor npu, bool written) {
  if (!is_dense(npu)) [[unlikely]] {
    return alias_compound(std::move(npu), written);
  }
  if (const TensorPair* pair = tensors_.find(npu)) {
    return pair->engine;
  }
  at::Tensor alias = make_alias(npu, written);
  if (npu.unsafeGetTensorImpl()->is_wrapped_number()) {
    alias.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  tensors_.add({std::move(npu), alias, written});
  return alias;
}

at::Tensor Aliases::make_alias(const at::Tensor& npu, bool written) {
  const c10::TensorImpl& source = *npu.unsafeGetTensorImpl();
  const c10::Storage& memory = source.unsafe_storage();
  if (const StoragePair* pair = storages_.find(memory)) {
    return make_tensor_like(pair->engine, engine().dispatch_key(), source);
  }
  if (written) {
    memory.mutable_data();
  }
  const Layout* layout = find_private_layout(*memory.unsafeGetStorageImpl());
  const bool packed = layout != nullptr && !layout->is_dense_order();
  const uint64_t packings = packed ? packing_count(memory) : 0;
  at::Tensor alias =
      packed ? make_tensor_like(dense_storage(memory), engine().dispatch_key(), source) : take_alias(npu);
  storages_.add({memory, alias.unsafeGetTensorImpl()->unsafe_storage(), written, packings});
  return alias;
}

at::Tensor Aliases::alias_compound(at::Tensor npu, bool written) {
  for (const TensorPair& pair : compounds_) {
    if (pair.npu.is_same(npu)) {
      return pair.engine;
    }
  }
  Parts parts = split(npu);
  for (at::Tensor& part : parts.dense) {
    part = alias(std::move(part), written);
  }
  at::Tensor alias = parts.assemble(parts.dense, {});
  if (npu.requires_grad()) {
    alias.set_requires_grad(true);  // some kernels save what their gradient needs only then
  }
  compounds_.push_back({std::move(npu), alias, written});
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
    const StoragePair* own = storages_.find(pair.npu.storage());
    c10::TensorImpl& npu = *pair.npu.unsafeGetTensorImpl();
    const c10::TensorImpl& alias = *pair.engine.unsafeGetTensorImpl();
    if (own == nullptr || !own->engine.is_alias_of(pair.engine.storage())) {
      npu.set_storage_keep_dtype(adopt(make_tensor_like(alias.storage(), engine().dispatch_key(), alias)).storage());
    }
    // A resize that failed to allocate leaves the alias with sizes that its memory does not cover.
    if (extent_bytes(alias) <= npu.storage().nbytes()) {
      copy_geometry(alias, npu);
    }
  }
  // Kernels also give compound tensors new parts.
  for (const TensorPair& pair : compounds_) {
    if (pair.written) {
      adopt_compound(pair.engine, pair.npu);
    }
  }
}

// The engine storage is either an unpacked copy or has grown.
void Aliases::write_back(StoragePair& pair) {
  c10::SmallVector<at::Tensor, 2> views;
  for (const TensorPair& tensors : tensors_) {
    if (tensors.written && tensors.engine.storage().is_alias_of(pair.engine)) {
      views.push_back(tensors.engine);
    }
  }
  if (views.empty()) {
    return;
  }
  const auto extent = [](const at::Tensor& view) { return extent_bytes(*view.unsafeGetTensorImpl()); };
  const c10::TensorImpl* furthest = std::ranges::max_element(views, {}, extent)->unsafeGetTensorImpl();
  Layout* layout = find_layout(*pair.npu.unsafeGetStorageImpl());
  if (layout != nullptr && is_private(layout->format) && extent_bytes(*furthest) <= layout->dense_bytes()) {
    store_views(views, pair.packings, *layout, pair.npu);
    return;
  }
  // What was written no longer fits the old memory or the blocked shape, so the storage becomes the dense one.
  replace_memory(pair.npu, adopt_memory(pair.engine, index_, /*may_take=*/true), pair.engine.nbytes());
  if (layout != nullptr) {
    *layout = fresh_layout(*furthest);
  }
}

at::Tensor Aliases::adopt(at::Tensor result) {
  if (!is_dense(result)) [[unlikely]] {
    const auto own =
        std::ranges::find_if(compounds_, [&](const TensorPair& pair) { return pair.engine.is_same(result); });
    return own != compounds_.end() ? own->npu : adopt_compound(std::move(result), {});
  }
  if (const TensorPair* pair = tensors_.find(result)) {
    return pair->npu;
  }
  c10::TensorImpl& source = *result.unsafeGetTensorImpl();
  const c10::Storage& memory = source.unsafe_storage();
  if (const StoragePair* pair = storages_.find(memory)) {
    return make_tensor_like(pair->npu, c10::DispatchKey::PrivateUse1, source);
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

at::Tensor Aliases::adopt_compound(at::Tensor source, at::Tensor target) {
  Parts parts = split(source);
  source.reset();  // or its parts would all count as shared
  for (at::Tensor& part : parts.dense) {
    part = adopt(std::move(part));
    // A copy between devices hands the scales of a quantized source to the destination.
    if (part.device().index() != index_) {
      part = part.to(c10::Device(part.device().type(), index_));
    }
  }
  return parts.assemble(parts.dense, std::move(target));
}

bool Aliases::stands_for_npu(const at::Tensor& tensor) const {
  if (!is_dense(tensor)) [[unlikely]] {
    return std::ranges::any_of(compounds_, [&](const TensorPair& pair) { return pair.engine.is_same(tensor); }) ||
           stands_for_npu(split(tensor).dense.front());
  }
  return std::ranges::any_of(tensors_, [&](const TensorPair& pair) { return pair.engine.is_alias_of(tensor); });
}

}  // namespace torch_npu

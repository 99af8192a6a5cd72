// Moving whole storages between the npu device and its engine.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "formats/layout.h"
#include "runtime/engine.h"

namespace torch_npu {

// The state in which engine kernels run: allocating from npu:`index`, and below autograd and autocast, which have
// already had their turn. The other functions here need it.
class EngineScope {
 public:
  explicit EngineScope(c10::DeviceIndex index) : workspace_(index) {}

 private:
  WorkspaceScope workspace_;
  c10::impl::ExcludeDispatchKeyGuard below_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset};
};

// An engine storage over the same bytes as `npu`, which it keeps alive. It can grow, and then has its own memory.
c10::Storage alias_storage(const c10::Storage& npu);
void rebind_alias_storage(const c10::Storage& alias, const c10::Storage& npu);
bool is_alias_of(const c10::Storage& alias, const c10::Storage& npu);

// An engine storage with the elements of `npu` in dense order and as many bytes: an alias, or for a private format
// an unpacked copy followed by zeros.
c10::Storage dense_storage(const c10::Storage& npu);

// Writes the dense engine storage `dense` into `npu`, laid out as `layout`.
void store_dense(const c10::Storage& dense, const Layout& layout, const c10::Storage& npu);

// A number that changes whenever `npu` is packed, and now and then when another storage is.
uint64_t packing_count(const c10::Storage& npu);

// Writes `views`, of one unpacked copy of `npu`, back into it. `packings` is its packing_count from before that copy
// was made: if another thread has written since, the rest of the copy is stale and is not stored.
void store_views(c10::ArrayRef<at::Tensor> views, uint64_t packings, const Layout& layout, const c10::Storage& npu);

// The bytes of the engine storage `source` as memory of npu:`index`: taken from it if `may_take` and they are
// workspace, else copied.
c10::DataPtr adopt_memory(const c10::Storage& source, c10::DeviceIndex index, bool may_take);

// Storage.resize_, which keeps the leading bytes in dense order. Needs no EngineScope.
void resize_storage(const c10::Storage& npu, size_t bytes);

// Gives `npu` the memory `data`, which is dense, so a private format falls back to its base.
void replace_memory(const c10::Storage& npu, c10::DataPtr data, size_t bytes);

}  // namespace torch_npu

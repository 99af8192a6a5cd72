#include "bridge/alias_pool.h"

#include <c10/core/InferenceMode.h>

#include "bridge/engine_memory.h"
#include "formats/storage.h"

namespace torch_npu {
namespace {

constexpr size_t kMaxRetired = 8;
thread_local c10::SmallVector<at::Tensor, kMaxRetired> retired;

}  // namespace

at::Tensor take_alias(const at::Tensor& npu) {
  const c10::TensorImpl& source = *npu.unsafeGetTensorImpl();
  auto& pool = retired;
  at::Tensor alias = pool.empty() ? at::Tensor() : pool.pop_back_val();
  // Whether it is an inference or a zero tensor is fixed when a tensor is made.
  if (!alias.defined() || alias.is_inference() != c10::InferenceMode::is_enabled() || source._is_zerotensor()) {
    return make_tensor_like(alias_storage(source.storage()), engine().dispatch_key(), source);
  }
  c10::TensorImpl& impl = *alias.unsafeGetTensorImpl();
  rebind_alias_storage(impl.unsafe_storage(), source.unsafe_storage());
  if (impl.dtype() != source.dtype() || impl.device() != impl.unsafe_storage().device()) {
    impl.set_storage_and_dtype(impl.storage(), source.dtype());
  }
  copy_geometry(source, impl);
  return alias;
}

void retire_alias(at::Tensor alias) noexcept {
  auto& pool = retired;
  c10::TensorImpl& impl = *alias.unsafeGetTensorImpl();
  if (pool.size() < kMaxRetired && is_unshared(alias) && !impl._is_zerotensor() && !impl.is_wrapped_number()) {
    impl.unsafe_storage().unsafeGetStorageImpl()->reset();
    pool.push_back(std::move(alias));
  }
}

}  // namespace torch_npu

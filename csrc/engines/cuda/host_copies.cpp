#include "engines/cuda/host_copies.h"

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/stack.h>

#include <span>

#include "runtime/fork_safe.h"
#include "runtime/stream_listener.h"

namespace torch_npu::cuda {
namespace {

// PyTorch's allocator keeps a pinned block from reuse until its copies are over. The listener must hear of the free
// too, or it would take the block's next owner for one who did not wait. Pinned tensors do not pass through us when
// they are made, so their deleter is exchanged at their first asynchronous copy.
class PinnedBlocks {
 public:
  static PinnedBlocks& get() {
    static auto* const instance = new PinnedBlocks();
    return *instance;
  }

  void follow(c10::StorageImpl& storage) {
    const std::scoped_lock lock(mutex_);
    c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
    if (data.compare_exchange_deleter(stock_, &release)) {
      by_context_[data.get_context()] = {static_cast<const std::byte*>(data.get()), storage.nbytes()};
    }
  }

 private:
  static void release(void* context) {
    PinnedBlocks& self = get();
    std::unique_lock lock(self.mutex_);
    const std::span<const std::byte> block = self.by_context_.extract(context).mapped();
    lock.unlock();
    stream_listener()->pinned_freed(block.data(), block.size());
    self.stock_(context);
  }

  c10::DeleterFnPtr stock_ = engine().pinned_allocator()->allocate(1).get_deleter();
  std::mutex& mutex_ = fork_safe_mutex<PinnedBlocks>();
  std::unordered_map<void*, std::span<const std::byte>> by_context_;
};

// PyTorch applies a lazy conjugation or negation on the host without waiting for the copy.
bool may_return_early(const at::Tensor& host, const at::Tensor& device) {
  return host.has_storage() && host.is_contiguous() && host.dtype() == device.dtype() &&
         host.numel() == device.numel() && host.is_conj() == device.is_conj() && host.is_neg() == device.is_neg() &&
         engine().is_pinned(host.storage().data());
}

}  // namespace

void prepare_copy(const EngineCall& call) {
  const auto arguments = torch::jit::last(call.stack, 3);
  const at::Tensor& to = arguments[0].toTensor();
  const at::Tensor& from = arguments[1].toTensor();
  if (!arguments[2].toBool() || to.is_cpu() == from.is_cpu()) {
    return;
  }
  const at::Tensor& host = to.is_cpu() ? to : from;
  if (may_return_early(host, to.is_cpu() ? from : to)) {
    PinnedBlocks::get().follow(*host.storage().unsafeGetStorageImpl());
  } else {
    call.stack.back() = false;
  }
}

}  // namespace torch_npu::cuda

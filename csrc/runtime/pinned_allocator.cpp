#include "runtime/pinned_allocator.h"

#include <c10/core/impl/alloc_cpu.h>

#include <map>

#include "runtime/fork_safe.h"

namespace torch_npu {
namespace {

class PinnedAllocator final : public c10::Allocator {
 public:
  static PinnedAllocator& get() {
    static auto* const instance = new PinnedAllocator();
    return *instance;
  }

  c10::DataPtr allocate(size_t bytes) override {
    auto* block = static_cast<std::byte*>(c10::alloc_cpu(bytes));
    if (block != nullptr) {
      const std::scoped_lock lock(mutex_);
      ends_.emplace(block, block + bytes);
    }
    return {block, block, &release, c10::kCPU};
  }

  bool contains(const void* address) {
    const std::scoped_lock lock(mutex_);
    const auto after = ends_.upper_bound(address);
    return after != ends_.begin() && std::less()(address, std::prev(after)->second);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  static void release(void* block) {
    const std::scoped_lock lock(get().mutex_);
    get().ends_.erase(block);
    c10::free_cpu(block);
  }

  std::mutex& mutex_ = fork_safe_mutex<PinnedAllocator>();
  std::map<const void*, const void*> ends_;  // first byte -> one past the last
};

}  // namespace

c10::Allocator& pinned_allocator() { return PinnedAllocator::get(); }

bool is_pinned(const void* address) { return PinnedAllocator::get().contains(address); }

}  // namespace torch_npu

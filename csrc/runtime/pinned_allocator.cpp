#include "runtime/pinned_allocator.h"

#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <chrono>

#include "runtime/arena.h"
#include "runtime/engine.h"
#include "runtime/fork_safe.h"
#include "runtime/host_memory.h"
#include "runtime/stream_listener.h"

namespace torch_npu {
namespace {

using Clock = std::chrono::steady_clock;

// In PyTorch's host statistics "allocated" means taken from the system, and "active" handed out.
class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& get() {
    static auto* const instance = new PinnedAllocator();
    return *instance;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* block = nullptr;
    if (bytes > 0) {
      const std::scoped_lock lock(mutex_);
      if (arena_ == nullptr) {
        arena_ = new Arena(2 * installed_host_memory());
      }
      const Clock::time_point start = Clock::now();
      block = arena_.load()->allocate(bytes);
      TORCH_CHECK_WITH(OutOfMemoryError, block != nullptr, "Host out of memory. Tried to allocate ",
                       c10::CachingAllocator::format_size(bytes), " of pinned memory.");
      sizes_.emplace(block, bytes);
      stats_.active_requests.increase(1);
      stats_.active_bytes.increase(Arena::round_up(bytes));
      update_reserved(start);
    }
    return {block, block, &release, c10::kCPU};
  }

  bool contains(const void* address) const {
    const Arena* arena = arena_;
    return arena != nullptr && arena->contains(address);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  // No copy can still be using a freed block, so there is nothing to wait for.
  bool record_event(void* address, void* /*context*/, c10::Stream /*stream*/) override { return contains(address); }

  void empty_cache() override {
    const std::scoped_lock lock(mutex_);
    if (Arena* arena = arena_) {
      const Clock::time_point start = Clock::now();
      arena->empty_cache();
      update_reserved(start);
    }
  }

  at::HostStats get_stats() override {
    const std::scoped_lock lock(mutex_);
    return stats_;
  }

  void reset_accumulated_stats() override {
    const std::scoped_lock lock(mutex_);
    for_each_stat([](auto& stat) { stat.reset_accumulated(); });
    stats_.num_host_alloc = stats_.num_host_free = 0;
  }

  void reset_peak_stats() override {
    const std::scoped_lock lock(mutex_);
    for_each_stat([](auto& stat) { stat.reset_peak(); });
  }

 private:
  static void release(void* block) {
    PinnedAllocator& self = get();
    stream_listener()->pinned_freed(block, self.size_of(block));
    const std::scoped_lock lock(self.mutex_);
    if (const auto entry = self.sizes_.find(block); entry != self.sizes_.end()) {
      self.arena_.load()->free(block, entry->second);
      self.stats_.active_requests.decrease(1);
      self.stats_.active_bytes.decrease(Arena::round_up(entry->second));
      self.sizes_.erase(entry);
    }
  }

  size_t size_of(void* block) {
    const std::scoped_lock lock(mutex_);
    const auto entry = sizes_.find(block);
    return entry != sizes_.end() ? entry->second : 0;
  }

  // Each mapped page is one allocation from the system.
  void update_reserved(Clock::time_point start) {
    const int64_t change = static_cast<int64_t>(arena_.load()->mapped_bytes()) - stats_.allocated_bytes.current;
    const int64_t elapsed = std::chrono::duration_cast<std::chrono::microseconds>(Clock::now() - start).count();
    if (change > 0) {
      stats_.allocated_bytes.increase(change);
      stats_.allocations.increase(change / Arena::kPage);
      stats_.host_alloc_time.increase(elapsed);
      ++stats_.num_host_alloc;
    } else if (change < 0) {
      stats_.allocated_bytes.decrease(-change);
      stats_.allocations.decrease(-change / Arena::kPage);
      stats_.host_free_time.increase(elapsed);
      ++stats_.num_host_free;
    }
  }

  template <class Visit>
  void for_each_stat(Visit visit) {
    for (auto* stat : {&stats_.active_requests, &stats_.active_bytes, &stats_.allocations, &stats_.allocated_bytes}) {
      visit(*stat);
    }
    visit(stats_.host_alloc_time);
    visit(stats_.host_free_time);
  }

  std::mutex& mutex_ = fork_safe_mutex<PinnedAllocator>();
  std::atomic<Arena*> arena_{nullptr};  // made at the first allocation
  ska::flat_hash_map<void*, size_t> sizes_;
  at::HostStats stats_;
};

}  // namespace

at::HostAllocator& pinned_allocator() {
  at::HostAllocator* engines = engine_state() == EngineState::kRunning ? engine().pinned_allocator() : nullptr;
  return engines != nullptr ? *engines : PinnedAllocator::get();
}

bool is_pinned(const void* address) {
  return PinnedAllocator::get().contains(address) ||
         (engine_state() == EngineState::kRunning && engine().is_pinned(address));
}

}  // namespace torch_npu

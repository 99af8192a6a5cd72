#include "runtime/caching_allocator.h"

#include <c10/util/flat_hash_map.h>

#include <array>
#include <atomic>

#include "runtime/arena.h"
#include "runtime/chip.h"
#include "runtime/device.h"
#include "runtime/fork_safe.h"

namespace torch_npu {
namespace {

using c10::CachingAllocator::format_size;
using c10::CachingAllocator::StatArray;
using c10::CachingAllocator::StatType;
using c10::CachingDeviceAllocator::DeviceStats;

// Small blocks have an arena of their own, or a long-lived scalar would split the holes that large tensors reuse.
constexpr size_t kSmallBytes = size_t{1} << 20;

void update(StatArray& stats, bool small, int64_t change) {
  for (const StatType type : {StatType::AGGREGATE, small ? StatType::SMALL_POOL : StatType::LARGE_POOL}) {
    auto& stat = stats[static_cast<size_t>(type)];
    change >= 0 ? stat.increase(change) : stat.decrease(-change);
  }
}

// The memory of one device. Every member but `contains` needs the allocator's lock.
class DeviceMemory {
 public:
  explicit DeviceMemory(c10::DeviceIndex index) : index_(index) {}

  bool contains(const void* block) const { return small_.contains(block) || large_.contains(block); }

  void* allocate(size_t bytes) {
    // Workspace is not held against the capacity, but no single request may exceed what is left of it.
    if (bytes > available()) {
      fail(bytes, "");
    }
    const bool small = bytes <= kSmallBytes;
    void* block = arena(small).allocate(bytes);
    if (block == nullptr) {
      ++stats_.num_alloc_retries;
      empty_cache();
      block = arena(small).allocate(bytes);
    }
    if (block == nullptr) {
      fail(bytes, " The chip has room for this, but the host, where npu memory lives, does not.");
    }
    update_reserved(small);
    blocks_.emplace(block, Block{bytes, false});
    return block;
  }

  void count_as_allocated(void* address) {
    Block& block = blocks_.at(address);
    if (block.bytes > available()) {
      fail(block.bytes, "");
    }
    block.counted = true;
    account(block.bytes, 1);
  }

  void free(void* address) {
    const auto entry = blocks_.find(address);
    const Block block = entry->second;
    blocks_.erase(entry);
    arena(block.bytes <= kSmallBytes).free(address, block.bytes);
    if (block.counted) {
      account(block.bytes, -1);
    }
  }

  void empty_cache() {
    for (const bool small : {true, false}) {
      arena(small).trim(0);
      update_reserved(small);
    }
  }

  DeviceStats& stats() { return stats_; }

  std::array<StatArray*, 5> tracked_stats() {
    return {&stats_.allocation, &stats_.allocated_bytes, &stats_.requested_bytes, &stats_.segment,
            &stats_.reserved_bytes};
  }

  size_t capacity() const { return capacity_; }
  size_t reserved() const { return small_.mapped_bytes() + large_.mapped_bytes(); }

 private:
  struct Block {
    size_t bytes;
    bool counted;
  };

  Arena& arena(bool small) { return small ? small_ : large_; }
  size_t allocated() const { return stats_.allocated_bytes[static_cast<size_t>(StatType::AGGREGATE)].current; }
  size_t available() const { return capacity_ - allocated(); }

  void account(size_t bytes, int64_t sign) {
    const bool small = bytes <= kSmallBytes;
    const auto rounded = static_cast<int64_t>(Arena::round_up(bytes));
    update(stats_.allocation, small, sign);
    update(stats_.allocated_bytes, small, sign * rounded);
    update(stats_.requested_bytes, small, sign * static_cast<int64_t>(bytes));
  }

  // Each mapped page is reported as a segment.
  void update_reserved(bool small) {
    const auto pool = static_cast<size_t>(small ? StatType::SMALL_POOL : StatType::LARGE_POOL);
    const int64_t change = static_cast<int64_t>(arena(small).mapped_bytes()) - stats_.reserved_bytes[pool].current;
    if (change != 0) {
      update(stats_.reserved_bytes, small, change);
      update(stats_.segment, small, change / static_cast<int64_t>(Arena::kPage));
      ++(change > 0 ? stats_.num_device_alloc : stats_.num_device_free);
    }
  }

  [[noreturn]] void fail(size_t bytes, const char* remark) {
    ++stats_.num_ooms;
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("NPU out of memory. Tried to allocate ", format_size(bytes), " (NPU ", int{index_}, "; ",
                             format_size(capacity_), " total capacity; ", format_size(allocated()),
                             " already allocated; ", format_size(reserved()), " reserved).", remark));
  }

  c10::DeviceIndex index_;
  size_t capacity_ = chip().memory_bytes;
  Arena small_{capacity_};
  Arena large_{2 * capacity_};  // spare addresses for holes and workspace
  ska::flat_hash_map<void*, Block> blocks_;
  DeviceStats stats_;
};

class HostBackedAllocator final : public CachingAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const c10::DeviceIndex index = resolve_device(-1);
    c10::DataPtr data = workspace(index, bytes);
    try_adopt(data, index);
    return data;
  }

  c10::DataPtr workspace(c10::DeviceIndex index, size_t bytes) override {
    void* block = nullptr;
    if (bytes > 0) {
      const std::scoped_lock lock(mutex_);
      block = memory(index).allocate(bytes);
    }
    return {block, block, &release, c10::kCPU};
  }

  bool try_adopt(c10::DataPtr& data, c10::DeviceIndex index) override {
    if (data.get_deleter() != &release) {
      return false;
    }
    if (data) {
      const std::scoped_lock lock(mutex_);
      if (!memory(index).contains(data.get())) {
        return false;
      }
      memory(index).count_as_allocated(data.get());
    }
    data.unsafe_set_device({kNpu, index});
    return true;
  }

  bool try_free(void* block) override {
    for (const auto& slot : devices_) {
      if (DeviceMemory* device = slot.load(std::memory_order_acquire); device != nullptr && device->contains(block)) {
        const std::scoped_lock lock(mutex_);
        device->free(block);
        return true;
      }
    }
    return false;
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
  bool initialized() override { return true; }

  // Work runs in program order, so no stream can still be using a freed block.
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    const std::scoped_lock lock(mutex_);
    for (const auto& slot : devices_) {
      if (DeviceMemory* device = slot.load()) {
        device->empty_cache();
      }
    }
  }

  DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const std::scoped_lock lock(mutex_);
    DeviceStats stats = memory(resolve_device(index)).stats();
    // A freed block is never kept waiting for a stream, so the active blocks are the allocated ones.
    stats.active = stats.allocation;
    stats.active_bytes = stats.allocated_bytes;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex index) override {
    const std::scoped_lock lock(mutex_);
    DeviceStats& stats = reset(index, &c10::CachingAllocator::Stat::reset_accumulated);
    stats.num_alloc_retries = stats.num_ooms = stats.num_device_alloc = stats.num_device_free = 0;
  }

  void resetPeakStats(c10::DeviceIndex index) override {
    const std::scoped_lock lock(mutex_);
    reset(index, &c10::CachingAllocator::Stat::reset_peak);
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const std::scoped_lock lock(mutex_);
    const DeviceMemory& device = memory(resolve_device(index));
    return {device.capacity() - std::min(device.reserved(), device.capacity()), device.capacity()};
  }

 private:
  static void release(void* block) { caching_allocator().try_free(block); }

  DeviceMemory& memory(c10::DeviceIndex index) {
    auto& slot = devices_.at(index);
    if (slot.load() == nullptr) {
      slot.store(new DeviceMemory(index));
    }
    return *slot.load();
  }

  DeviceStats& reset(c10::DeviceIndex index, void (c10::CachingAllocator::Stat::*how)()) {
    DeviceMemory& device = memory(resolve_device(index));
    for (StatArray* stats : device.tracked_stats()) {
      for (auto& stat : *stats) {
        (stat.*how)();
      }
    }
    return device.stats();
  }

  std::mutex& mutex_ = fork_safe_mutex<HostBackedAllocator>();
  std::array<std::atomic<DeviceMemory*>, kMaxDevices> devices_{};
};

}  // namespace

CachingAllocator& caching_allocator() {
  static auto* const instance = new HostBackedAllocator();
  return *instance;
}

}  // namespace torch_npu

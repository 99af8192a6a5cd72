#include "engines/cuda/heap.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/flat_hash_map.h>

#include <sstream>

#include "runtime/caching_allocator.h"
#include "runtime/engine.h"
#include "runtime/queues.h"

namespace torch_npu::cuda {
namespace {

using c10::CachingAllocator::format_size;
using c10::CachingDeviceAllocator::DeviceStats;

class GpuHeap final : public Heap {
 public:
  explicit GpuHeap(c10::DeviceIndex index) : index_(index), gpu_(engine().device(index)) {}

  void* allocate(size_t bytes) override {
    const WorkspaceScope on_its_stream(index_);
    try {
      c10::DataPtr data = cache_.allocate(bytes);
      void* block = data.get();
      take(std::move(data), bytes);
      return block;
    } catch (const c10::OutOfMemoryError&) {
      return nullptr;
    }
  }

  bool can_take(const c10::DataPtr& data) const override {
    return data.device() == gpu_ && data.get_deleter() == cache_.raw_deleter() && data.get() == data.get_context();
  }

  void take(c10::DataPtr&& data, size_t bytes) override {
    void* block = data.get();
    blocks_.emplace(block, Block{std::move(data), bytes});
  }

  void free(void* block, size_t /*bytes*/) override {
    const auto entry = blocks_.find(block);
    // A forked child cannot reach the GPU, and may have inherited the allocator's lock from another thread.
    if (engine_state() == EngineState::kForked) {
      entry->second.data.release_context();
    }
    blocks_.erase(entry);
  }

  void hold(void* block, c10::Stream queue) override { cache_.recordStream(blocks_.at(block).data, queue); }

  // PyTorch's copy is on none of our streams. It serves only the first write to a lazy clone.
  void copy(void* to, const void* from, size_t bytes) const override {
    const c10::DeviceGuard guard(gpu_);
    synchronize_queues(index_);
    cache_.copy_data(to, from, bytes);
    synchronize_queues(index_);
  }

  // The chip's allocator waits for the device even if it has nothing to give back.
  void empty_cache() override {
    const c10::DeviceGuard guard(gpu_);
    synchronize_queues(index_);
    cache_.emptyCache();
  }

  bool contains(const void* /*block*/) const override { return false; }
  Reserved reserved(bool /*small*/) const override { return {}; }

  // The device-independent interface does not tell the cache's segments, so each block stands for one.
  std::vector<std::span<std::byte>> segments(bool small) const override {
    std::vector<std::span<std::byte>> runs;
    for (const auto& [address, block] : blocks_) {
      if (is_small_block(block.bytes) == small) {
        runs.emplace_back(static_cast<std::byte*>(address), Arena::round_up(block.bytes));
      }
    }
    return runs;
  }

  void complete(DeviceStats& stats) const override {
    const DeviceStats gpu = cache_.getDeviceStats(gpu_.index());
    stats.reserved_bytes = gpu.reserved_bytes;
    stats.segment = gpu.segment;
    stats.inactive_split = gpu.inactive_split;
    stats.inactive_split_bytes = gpu.inactive_split_bytes;
    stats.num_alloc_retries = gpu.num_alloc_retries;
    stats.num_device_alloc = gpu.num_device_alloc;
    stats.num_device_free = gpu.num_device_free;
  }

  void reset_peaks() override { cache_.resetPeakStats(gpu_.index()); }
  void reset_totals() override { cache_.resetAccumulatedStats(gpu_.index()); }
  size_t room() const override { return cache_.getMemoryInfo(gpu_.index()).first; }

  std::string shortage() const override {
    const auto [free, total] = cache_.getMemoryInfo(gpu_.index());
    return c10::str("The chip has room for this, but GPU ", int{gpu_.index()},
                    ", where its memory lives, does not. It has ", format_size(free), " free of ", format_size(total),
                    ".");
  }

 private:
  struct Block {
    c10::DataPtr data;
    size_t bytes;
  };

  c10::DeviceIndex index_;
  c10::Device gpu_;
  c10::DeviceAllocator& cache_ = *c10::getDeviceAllocator(c10::kCUDA);
  ska::flat_hash_map<void*, Block> blocks_;
};

}  // namespace

std::unique_ptr<Heap> make_heap(c10::DeviceIndex index, size_t /*capacity*/) {
  return std::make_unique<GpuHeap>(index);
}

// The size is only in the text, as "20.00 GiB", "512 bytes" or "more than 1EB memory".
void translate_shortage(const c10::OutOfMemoryError& error, c10::DeviceIndex index) {
  constexpr std::string_view kOpening = "CUDA out of memory. Tried to allocate ";
  if (!error.msg().starts_with(kOpening)) {
    return;
  }
  std::istringstream text(error.msg().substr(kOpening.size()));
  text.imbue(std::locale::classic());
  double amount = 0;
  char unit = 0;
  if (!(text >> amount >> unit)) {
    caching_allocator().refuse(index, size_t{1} << 60U);
  }
  const size_t power = std::string_view("KMGT").find(unit) + 1;  // 0 for bytes
  caching_allocator().refuse(index, static_cast<size_t>(std::ldexp(amount, 10 * static_cast<int>(power))));
}

}  // namespace torch_npu::cuda

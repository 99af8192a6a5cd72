// Where the blocks of one device come from. The allocator keeps the accounts.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <limits>
#include <string>

#include "runtime/arena.h"

namespace torch_npu {

// The chip's allocator has a pool for blocks up to 1 MiB, and one for the rest.
constexpr bool is_small_block(size_t bytes) { return bytes <= size_t{1} << 20U; }

// Every member but `contains` and `copy` is called with the allocator's lock held.
class Heap {
 public:
  struct Reserved {
    size_t bytes;
    size_t segments;
  };

  virtual ~Heap() = default;

  // Null if the engine has no room.
  virtual void* allocate(size_t bytes) = 0;
  virtual void free(void* block, size_t bytes) = 0;
  virtual void empty_cache() = 0;

  // Whether the block is in an address range of the heap's own, if it has any.
  virtual bool contains(const void* block) const = 0;

  virtual Reserved reserved(bool small) const = 0;
  virtual std::vector<std::span<std::byte>> segments(bool small) const = 0;

  // For the error after `allocate` has failed: a sentence that says what ran out.
  virtual std::string shortage() const = 0;

  virtual void copy(void* to, const void* from, size_t bytes) const { std::memcpy(to, from, bytes); }

  // The rest is for a heap that draws on the engine's own allocator, as the engine's kernels do.

  // Makes a block of the heap from memory that a kernel has allocated.
  virtual bool can_take(const c10::DataPtr& /*data*/) const { return false; }
  virtual void take(c10::DataPtr&& /*data*/, size_t /*bytes*/) {}

  // As Allocator::hold, with the engine's stream.
  virtual void hold(void* /*block*/, c10::Stream /*queue*/) {}

  // Fills in the statistics that only that allocator has, and resets them.
  virtual void complete(c10::CachingDeviceAllocator::DeviceStats& /*stats*/) const {}
  virtual void reset_peaks() {}
  virtual void reset_totals() {}

  // The most that the engine could still supply.
  virtual size_t room() const { return std::numeric_limits<size_t>::max(); }
};

// Small blocks have an arena of their own, or a long-lived scalar would split the holes that large tensors reuse.
class ArenaHeap : public Heap {
 public:
  // The large arena has spare addresses for holes and workspace.
  ArenaHeap(size_t capacity, Arena::Backing backing) : small_(capacity, backing), large_(2 * capacity, backing) {}

  void* allocate(size_t bytes) override { return (is_small_block(bytes) ? small_ : large_).allocate(bytes); }
  void free(void* block, size_t bytes) override { (is_small_block(bytes) ? small_ : large_).free(block, bytes); }
  bool contains(const void* block) const override { return small_.contains(block) || large_.contains(block); }

  void empty_cache() override {
    small_.empty_cache();
    large_.empty_cache();
  }

  Reserved reserved(bool small) const override { return {arena(small).mapped_bytes(), arena(small).segment_count()}; }
  std::vector<std::span<std::byte>> segments(bool small) const override { return arena(small).segments(); }

 private:
  const Arena& arena(bool small) const { return small ? small_ : large_; }

  Arena small_;
  Arena large_;
};

}  // namespace torch_npu

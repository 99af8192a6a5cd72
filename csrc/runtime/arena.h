// A caching heap over one reserved range of host addresses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <vector>

namespace torch_npu {

// Blocks are found by best fit, split off the front of a free range and merged with their neighbours when freed.
// The range is contiguous, so any two neighbours merge and no segment boundary strands memory. Memory is mapped a
// huge page at a time and kept, which spares each large tensor its page faults. Not thread-safe.
class Arena {
 public:
  static constexpr size_t kPage = size_t{2} << 20;
  static constexpr size_t kAlignment = 512;  // the chip's allocator rounds to this too

  static constexpr size_t round_up(size_t bytes, size_t multiple = kAlignment) {
    return (bytes + multiple - 1) / multiple * multiple;
  }

  // Without host memory behind it, an arena hands out addresses that must not be touched, and keeps the same accounts.
  enum class Backing : int8_t { kHost, kNone };

  // Reserves up to `bytes` of address space, and less where the process is limited.
  explicit Arena(size_t bytes, Backing backing = Backing::kHost);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Null if the address range or the host's memory is exhausted.
  void* allocate(size_t bytes);
  void free(void* block, size_t bytes);

  // Unmaps all free pages, and forgets the peak that entitled the arena to keep them.
  void empty_cache();

  size_t mapped_bytes() const { return mapped_pages_ * kPage; }

  // The unbroken runs of mapped pages, by address.
  std::vector<std::span<std::byte>> segments() const;
  size_t segment_count() const { return segment_count_; }

  // Needs no lock.
  bool contains(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(base_) < size_;
  }

 private:
  using FreeRange = std::map<size_t, size_t>::iterator;

  static constexpr size_t kMaxSpares = 16;

  // Unmaps free pages, highest first, until at most `keep_bytes` are mapped or none is left.
  void trim(size_t keep_bytes);

  void merge(void* block, size_t bytes);
  void poison(void* address, size_t bytes) const;
  void unpoison(void* address, size_t bytes) const;
  bool map_pages(size_t begin, size_t end);
  void set_mapped(size_t page, bool mapped);
  void reshape(FreeRange range, size_t offset, size_t size);
  void erase(FreeRange range);

  bool backed_;
  std::byte* base_ = nullptr;
  size_t size_ = 0;
  std::map<size_t, size_t> free_by_offset_;           // offset -> size
  std::set<std::pair<size_t, size_t>> free_by_size_;  // (size, offset)
  std::vector<void*> spares_;  // freed blocks of the smallest size, which scalars reuse without a search
  std::vector<bool> mapped_;
  size_t mapped_pages_ = 0;
  size_t segment_count_ = 0;
  size_t used_ = 0;
  size_t peak_used_ = 0;
};

}  // namespace torch_npu

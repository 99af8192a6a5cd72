#include "runtime/arena.h"

#include <sys/mman.h>

#include <algorithm>

#include "runtime/host_memory.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace torch_npu {

// Reused memory would hide overruns from AddressSanitizer, so sanitized builds leave a gap after each block and
// poison every byte that was not asked for.
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kRedZone = Arena::kAlignment;
void Arena::poison(void* address, size_t bytes) const { ASAN_POISON_MEMORY_REGION(address, backed_ ? bytes : 0); }
void Arena::unpoison(void* address, size_t bytes) const { ASAN_UNPOISON_MEMORY_REGION(address, backed_ ? bytes : 0); }
#else
constexpr size_t kRedZone = 0;
void Arena::poison(void* /*address*/, size_t /*bytes*/) const {}
void Arena::unpoison(void* /*address*/, size_t /*bytes*/) const {}
#endif

Arena::Arena(size_t bytes, Backing backing) : backed_(backing == Backing::kHost) {
  for (size_t pages = round_up(bytes, kPage) / kPage; pages > 0; pages /= 2) {
    // The spare page leaves room to align the range, which huge pages need.
    const size_t space = (pages + 1) * kPage;
    void* start = mmap(nullptr, space, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start != MAP_FAILED) {
      size_ = pages * kPage;
      base_ = static_cast<std::byte*>(start) + (kPage - reinterpret_cast<uintptr_t>(start) % kPage) % kPage;
      madvise(base_, size_, MADV_HUGEPAGE);
      mapped_.resize(pages);
      free_by_offset_.emplace(0, size_);
      free_by_size_.emplace(size_, 0);
      return;
    }
  }
}

void* Arena::allocate(size_t bytes) {
  if (bytes <= kAlignment && !spares_.empty()) {
    void* block = spares_.back();
    spares_.pop_back();
    unpoison(block, bytes);
    return block;
  }
  const size_t size = round_up(bytes) + kRedZone;
  const auto fit = free_by_size_.lower_bound({size, 0});
  if (fit == free_by_size_.end()) {
    return nullptr;
  }
  const auto [available, offset] = *fit;
  const size_t pages_before = mapped_pages_;
  if (!map_pages(offset, offset + size)) {
    return nullptr;
  }
  const auto range = free_by_offset_.find(offset);
  if (available == size) {
    erase(range);
  } else {
    reshape(range, offset + size, available - size);
  }
  used_ += size;
  peak_used_ = std::max(peak_used_, used_);
  // Holes that fit nothing are given back once the cache outgrows the peak by a third. A few pages of slack keep
  // small programs from mapping and unmapping in a loop.
  if (mapped_pages_ > pages_before) {
    trim(peak_used_ + peak_used_ / 3 + 4 * kPage);
  }
  unpoison(base_ + offset, bytes);
  return base_ + offset;
}

void Arena::free(void* block, size_t bytes) {
  if (bytes <= kAlignment && spares_.size() < kMaxSpares) {
    poison(block, kAlignment);
    spares_.push_back(block);
  } else {
    merge(block, bytes);
  }
}

void Arena::merge(void* block, size_t bytes) {
  const size_t offset = static_cast<std::byte*>(block) - base_;
  const size_t size = round_up(bytes) + kRedZone;
  poison(block, size);
  used_ -= size;

  const auto none = free_by_offset_.end();
  const auto next = free_by_offset_.lower_bound(offset);
  const auto previous = next == free_by_offset_.begin() ? none : std::prev(next);
  const size_t following = next != none && next->first == offset + size ? next->second : 0;
  if (previous != none && previous->first + previous->second == offset) {
    if (following > 0) {
      erase(next);
    }
    reshape(previous, previous->first, previous->second + size + following);
  } else if (following > 0) {
    reshape(next, offset, size + following);
  } else {
    free_by_offset_.emplace_hint(next, offset, size);
    free_by_size_.emplace(size, offset);
  }
}

void Arena::empty_cache() {
  trim(0);
  peak_used_ = used_;
}

void Arena::trim(size_t keep_bytes) {
  for (; !spares_.empty(); spares_.pop_back()) {
    merge(spares_.back(), kAlignment);
  }
  for (auto range = free_by_offset_.rbegin(); range != free_by_offset_.rend() && mapped_bytes() > keep_bytes; ++range) {
    const size_t first = round_up(range->first, kPage) / kPage;
    for (size_t end = (range->first + range->second) / kPage; end > first && mapped_bytes() > keep_bytes; --end) {
      if (const size_t page = end - 1; mapped_[page]) {
        set_mapped(page, false);
        if (backed_) {
          madvise(base_ + page * kPage, kPage, MADV_DONTNEED);
          release_host_memory(kPage);
        }
      }
    }
  }
}

bool Arena::map_pages(size_t begin, size_t end) {
  const size_t first = begin / kPage;
  const size_t last = round_up(end, kPage) / kPage;
  const size_t missing = std::count(mapped_.begin() + first, mapped_.begin() + last, false);
  if (missing == 0) {
    return true;
  }
  if (backed_ && !try_claim_host_memory(missing * kPage)) {
    return false;
  }
  if (backed_ && mprotect(base_ + first * kPage, (last - first) * kPage, PROT_READ | PROT_WRITE) != 0) {
    release_host_memory(missing * kPage);
    return false;
  }
  for (size_t page = first; page < last; ++page) {
    if (!mapped_[page]) {
      poison(base_ + page * kPage, kPage);
      set_mapped(page, true);
    }
  }
  return true;
}

// A page starts, extends or joins segments as it has none, one or two mapped neighbours.
void Arena::set_mapped(size_t page, bool mapped) {
  const size_t neighbours =
      (page > 0 && mapped_[page - 1] ? 1 : 0) + (page + 1 < mapped_.size() && mapped_[page + 1] ? 1 : 0);
  mapped_[page] = mapped;
  mapped_pages_ = mapped ? mapped_pages_ + 1 : mapped_pages_ - 1;
  segment_count_ = mapped ? segment_count_ + 1 - neighbours : segment_count_ + neighbours - 1;
}

std::vector<std::span<std::byte>> Arena::segments() const {
  std::vector<std::span<std::byte>> runs;
  for (auto end = mapped_.begin(); runs.size() < segment_count_;) {
    const auto begin = std::find(end, mapped_.end(), true);
    end = std::find(begin, mapped_.end(), false);
    runs.emplace_back(base_ + (begin - mapped_.begin()) * kPage, (end - begin) * kPage);
  }
  return runs;
}

// Reuses the tree nodes: splitting and merging are on the path of every small operator.
void Arena::reshape(FreeRange range, size_t offset, size_t size) {
  auto by_size = free_by_size_.extract({range->second, range->first});
  by_size.value() = {size, offset};
  free_by_size_.insert(std::move(by_size));
  const auto successor = std::next(range);
  auto by_offset = free_by_offset_.extract(range);
  by_offset.key() = offset;
  by_offset.mapped() = size;
  free_by_offset_.insert(successor, std::move(by_offset));
}

void Arena::erase(FreeRange range) {
  free_by_size_.erase({range->second, range->first});
  free_by_offset_.erase(range);
}

}  // namespace torch_npu

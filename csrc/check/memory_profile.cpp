#include "check/memory_profile.h"

#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <array>

#include "runtime/arena.h"
#include "runtime/device.h"
#include "runtime/engine.h"
#include "runtime/fork_safe.h"
#include "runtime/stream_listener.h"

namespace torch_npu::check {
namespace {

// About a moment for each two pixels of a chart. A holding that is left out has under 1/64 of its moment's bytes.
constexpr size_t kMostMoments = 512;
constexpr size_t kMostHoldings = 64;

struct OriginHash {
  size_t operator()(const Origin& origin) const {
    return c10::get_hash(origin.site.code, origin.site.offset, origin.library.code, origin.library.offset);
  }
};

// The accounts of one device.
//
// While memory grows, every allocation is a new peak, so a peak copies nothing and is only a mark. An account saves its
// balance when it first changes after a mark. One that has not changed since still has the balance that it had then.
class Ledger {
 public:
  size_t account_of(const Origin& origin) {
    const auto [entry, is_new] = numbers_.emplace(origin, accounts_.size());
    if (is_new) {
      accounts_.push_back({origin, {entry->second, 0, 0}, {}});
    }
    return entry->second;
  }

  void allocate(size_t account, int64_t bytes) {
    change(accounts_[account], bytes, 1);
    ++allocations_;
    for (Mark& mark : marks_) {
      if (bytes_ > mark.bytes) {
        mark = {allocations_, bytes_};
      }
    }
    if (allocations_ % stretch_ == 0) {
      end_stretch();
    }
  }

  void free(size_t account, int64_t bytes) { change(accounts_[account], -bytes, -1); }

  void run_out(const Origin& origin, size_t requested, size_t available, double fraction) {
    const int64_t count = shortage_ ? shortage_->count + 1 : 1;
    MemoryMoment now{allocations_, bytes_, holdings([](const Account& account) { return account.balance; })};
    shortage_ = {std::move(now), account_of(origin), requested, available, fraction, count};
  }

  MemoryProfile profile() const {
    MemoryProfile profile{{}, allocations_, moment_at(kRun), shortage_, timeline_, stretch_};
    profile.origins.reserve(accounts_.size());
    for (const Account& account : accounts_) {
      profile.origins.push_back(account.origin);
    }
    if (allocations_ % stretch_ != 0) {
      profile.timeline.push_back(top_of_stretch());
    }
    return profile;
  }

 private:
  // The highest moment of the run, and of the stretch that is under way.
  enum Span : uint8_t { kRun, kStretch, kSpans };

  struct Mark {
    int64_t allocation = 0;
    int64_t bytes = 0;
  };

  struct Saved {
    int64_t allocation = 0;  // of the mark
    Holding balance{};
  };

  struct Account {
    Origin origin;
    Holding balance;
    std::array<Saved, kSpans> saved;
  };

  void change(Account& account, int64_t bytes, int64_t blocks) {
    for (const Span span : {kRun, kStretch}) {
      if (account.saved[span].allocation != marks_[span].allocation) {
        account.saved[span] = {marks_[span].allocation, account.balance};
      }
    }
    account.balance.bytes += bytes;
    account.balance.blocks += blocks;
    bytes_ += bytes;
  }

  std::vector<Holding> holdings(c10::function_ref<Holding(const Account&)> balance_of) const {
    std::vector<Holding> found;
    for (const Account& account : accounts_) {
      if (const Holding balance = balance_of(account); balance.blocks > 0) {
        found.push_back(balance);
      }
    }
    return found;
  }

  MemoryMoment moment_at(Span span) const {
    const Mark& mark = marks_[span];
    const auto balance_then = [&](const Account& account) {
      return account.saved[span].allocation == mark.allocation ? account.saved[span].balance : account.balance;
    };
    return {mark.allocation, mark.bytes, holdings(balance_then)};
  }

  MemoryMoment top_of_stretch() const {
    MemoryMoment top = moment_at(kStretch);
    if (top.holdings.size() > kMostHoldings) {
      std::ranges::nth_element(top.holdings, top.holdings.begin() + kMostHoldings, std::greater(), &Holding::bytes);
      top.holdings.resize(kMostHoldings);
      top.holdings.shrink_to_fit();
    }
    return top;
  }

  // A full timeline keeps the higher of each two moments, and the earlier of equals, as the marks do.
  void end_stretch() {
    timeline_.push_back(top_of_stretch());
    marks_[kStretch].bytes = 0;
    if (timeline_.size() == kMostMoments) {
      for (size_t i = 0; i < kMostMoments; i += 2) {
        std::swap(timeline_[i / 2], timeline_[timeline_[i + 1].bytes > timeline_[i].bytes ? i + 1 : i]);
      }
      timeline_.resize(kMostMoments / 2);
      stretch_ *= 2;
    }
  }

  ska::flat_hash_map<Origin, size_t, OriginHash> numbers_;
  std::vector<Account> accounts_;
  int64_t allocations_ = 0;
  int64_t bytes_ = 0;
  std::array<Mark, kSpans> marks_;
  std::vector<MemoryMoment> timeline_;
  int64_t stretch_ = 1;
  std::optional<Shortage> shortage_;
};

// Stands in front of another listener, and passes everything on.
class Profiler final : public StreamListener {
 public:
  Profiler(StreamListener& next, Site (*library_site)()) : next_(next), library_site_(library_site) {}

  void allocated(const void* block, size_t bytes, c10::DeviceIndex index) override {
    next_.allocated(block, bytes, index);
    const Origin origin = current_origin();
    const std::scoped_lock lock(mutex_);
    Ledger& ledger = ledgers_.at(index);
    const Block entry{&ledger, ledger.account_of(origin), static_cast<int64_t>(Arena::round_up(bytes))};
    if (blocks_.emplace(block, entry).second) {
      ledger.allocate(entry.account, entry.bytes);
    }
  }

  void freed(const void* block) override {
    next_.freed(block);
    const std::scoped_lock lock(mutex_);
    // A kernel's workspace is freed too, but was never allocated.
    if (const auto entry = blocks_.find(block); entry != blocks_.end()) {
      entry->second.ledger->free(entry->second.account, entry->second.bytes);
      blocks_.erase(entry);
    }
  }

  void out_of_memory(size_t bytes, size_t available, c10::DeviceIndex index) override {
    next_.out_of_memory(bytes, available, index);
    const Origin origin = current_origin();
    const double fraction = engine().allocator().fraction(index);
    const std::scoped_lock lock(mutex_);
    ledgers_.at(index).run_out(origin, bytes, available, fraction);
  }

  void event_recorded(c10::Stream stream, Progress& event) override { next_.event_recorded(stream, event); }
  void stream_waits(c10::Stream stream, const Progress& event) override { next_.stream_waits(stream, event); }
  void host_waits_for_event(const Progress& event) override { next_.host_waits_for_event(event); }
  void host_waits_for_stream(c10::Stream stream) override { next_.host_waits_for_stream(stream); }
  void host_waits_for_device(c10::DeviceIndex index) override { next_.host_waits_for_device(index); }
  void pinned_freed(const void* block, size_t bytes) override { next_.pinned_freed(block, bytes); }
  void backward_starts() override { next_.backward_starts(); }

  void held_for_stream(const void* block, c10::Stream stream, bool held) override {
    next_.held_for_stream(block, stream, held);
  }

  MemoryProfile profile(c10::DeviceIndex index) const {
    const std::scoped_lock lock(mutex_);
    return ledgers_.at(index).profile();
  }

 private:
  struct Block {
    Ledger* ledger;
    size_t account;
    int64_t bytes;
  };

  // It may wait for the interpreter, whose holder may be freeing a tensor, so it comes before the lock.
  Origin current_origin() const { return {current_site(), library_site_(), is_in_backward()}; }

  StreamListener& next_;
  Site (*library_site_)();
  std::mutex& mutex_ = fork_safe_mutex<Profiler>();
  std::array<Ledger, kMaxDevices> ledgers_;
  ska::flat_hash_map<const void*, Block> blocks_;
};

Profiler* profiler = nullptr;

}  // namespace

void start_memory_profile(Site (*library_site)()) {
  profiler = new Profiler(*stream_listener(), library_site);
  stream_listener() = profiler;
}

MemoryProfile memory_profile(c10::DeviceIndex index) {
  return profiler != nullptr ? profiler->profile(index) : MemoryProfile();
}

}  // namespace torch_npu::check

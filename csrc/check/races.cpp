#include "check/races.h"

#include <c10/util/flat_hash_map.h>

#include "check/access_history.h"
#include "formats/storage.h"
#include "runtime/engine.h"
#include "runtime/fork_safe.h"

namespace torch_npu::check {
namespace {

using Timeline = StreamOrder::Timeline;

enum RaceRule : int8_t { kStreams, kReuse, kHost };

struct Block {
  AccessHistory history;
  std::optional<Timeline> owner;  // the stream that it was allocated on, unless that is its device's default one
  c10::SmallVector<Timeline, 2> holders;
  c10::DeviceIndex device = 0;
  size_t bytes = 0;
  bool raced = false;
};

// Memory that the chip's allocator would hand out again while other streams may still be using it.
struct Freed {
  Timeline owner;
  size_t bytes;
  std::vector<Access> accesses;
};

struct Race {
  RaceRule rule;
  Access earlier;
  c10::Stream earlier_stream;
  const Use* later;
};

// The chip's allocator hands out multiples of 512 bytes, from one pool up to 1 MiB and another above.
bool fits(size_t bytes, size_t freed_bytes) {
  constexpr size_t kGrain = 512;
  constexpr size_t kSmall = size_t{1} << 20;
  return (bytes <= kSmall) == (freed_bytes <= kSmall) && (bytes - 1) / kGrain <= (freed_bytes - 1) / kGrain;
}

int64_t address_of(const void* pointer) { return reinterpret_cast<int64_t>(pointer); }
const void* memory_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().data_ptr().get();
}

// Device memory is followed by block, so that of others, which is never reported freed, is left out.
bool is_followed(const at::Tensor& tensor) {
  static const c10::DeleterFnPtr ours = engine().allocator().raw_deleter();
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return impl.key_set().has(c10::DispatchKey::Dense) && impl.numel() > 0 && impl.unsafe_storage() &&
         !impl._is_zerotensor() && (impl.is_cpu() || impl.unsafe_storage().data_ptr().get_deleter() == ours);
}

Access access_of(const Call& call, const Use& use, StreamOrder::Moment moment) {
  const int64_t base = use.tensor->is_cpu() ? address_of(memory_of(*use.tensor)) : 0;
  return {
      Footprint::of(*use.tensor->unsafeGetTensorImpl(), base), moment, call, use.position, use.written, use.partial};
}

// False unless the use is of a whole storage of ours.
bool try_stamp(const Call& call, const Use& use, uint64_t epoch) {
  const c10::TensorImpl& impl = *use.tensor->unsafeGetTensorImpl();
  c10::StorageImpl* memory = impl.unsafe_storage().unsafeGetStorageImpl();
  NpuStorage* storage = memory != nullptr && !use.partial ? as_npu_storage(*memory) : nullptr;
  if (storage == nullptr || !impl.key_set().has(c10::DispatchKey::Dense) || !impl.is_non_overlapping_and_dense() ||
      impl.numel() * impl.itemsize() != storage->nbytes()) {
    return false;
  }
  constexpr auto kRelaxed = std::memory_order_relaxed;
  Stamp& stamp = use.written ? storage->last_write : storage->last_read;
  stamp.schema.store(call.schema, kRelaxed);
  stamp.code.store(call.site.code, kRelaxed);
  stamp.offset.store(call.site.offset, kRelaxed);
  stamp.position.store(use.position, kRelaxed);
  stamp.epoch.store(epoch, std::memory_order_release);
  if (use.written) {
    storage->last_read.epoch.store(0, kRelaxed);
  }
  return true;
}

class Detector final : public StreamListener {
 public:
  // Most programs have one stream, and most uses are of whole storages. Those cannot race yet, and are only noted in
  // the storage, with no lock or lookup, for the day that a second stream comes.
  bool try_stamp_all(const Call& call, c10::Stream stream, std::span<const Use> uses) const {
    const uint64_t epoch = order_.sole_epoch(stream);
    return epoch != 0 && std::ranges::all_of(uses, [&](const Use& use) { return try_stamp(call, use, epoch); });
  }

  // Unless `despite_races`, a race stops it before anything is remembered.
  [[gnu::noinline]] std::unique_ptr<Race> use(const Call& call, c10::Stream stream, std::span<const Use> uses,
                                              bool despite_races) {
    const std::scoped_lock lock(mutex_);
    const Timeline timeline = order_.timeline_of(stream);
    // With one stream so far, everything is in order.
    if (!despite_races && order_.has_several_streams()) {
      std::ranges::for_each(uses, [&](const Use& use) { take_stamps(*use.tensor); });
      if (std::unique_ptr<Race> race = find_race(call, uses, timeline)) {
        return race;
      }
    }
    const StreamOrder::Moment now = order_.now(timeline);
    for (const Use& use : uses) {
      if (is_followed(*use.tensor)) {
        history_of(*use.tensor).add(access_of(call, use, now), order_);
      }
    }
    return nullptr;
  }

  std::unique_ptr<Race> use_on_host(const Call& call, std::span<const Use> uses) {
    const std::scoped_lock lock(mutex_);
    for (const Use& use : uses) {
      const auto pending = [&](const Access& earlier) { return !order_.is_complete(earlier.moment); };
      if (is_followed(*use.tensor)) {
        if (const Access* earlier = copies_.find_conflict(access_of(call, use, {}), pending)) {
          return race_with(*earlier, kHost, use);
        }
      }
    }
    return nullptr;
  }

  bool is_being_copied(const void* memory, size_t bytes) {
    const std::scoped_lock lock(mutex_);
    return std::ranges::any_of(copies_.accesses, [&](const Access& copy) {
      return !order_.is_complete(copy.moment) && range_of(memory, bytes).overlaps(copy.footprint);
    });
  }

  void event_recorded(c10::Stream stream, Progress& event) override {
    const std::scoped_lock lock(mutex_);
    order_.record(order_.timeline_of(stream), event);
  }

  void stream_waits(c10::Stream stream, const Progress& event) override {
    const std::scoped_lock lock(mutex_);
    order_.wait(order_.timeline_of(stream), event);
  }

  void host_waits_for_event(const Progress& event) override {
    const std::scoped_lock lock(mutex_);
    order_.host_wait(event);
  }

  void host_waits_for_stream(c10::Stream stream) override {
    const std::scoped_lock lock(mutex_);
    order_.host_wait(order_.timeline_of(stream));
  }

  void host_waits_for_device(c10::DeviceIndex index) override {
    const std::scoped_lock lock(mutex_);
    order_.host_wait_for_device(index);
  }

  // The new block takes over the unfinished accesses of the first freed one that it fits in, wherever it really lies.
  void allocated(const void* memory, size_t bytes, c10::DeviceIndex index) override {
    const c10::StreamId id = current_stream_id(index);
    if (id == 0 && !any_freed_.load(std::memory_order_relaxed)) {
      return;
    }
    const std::scoped_lock lock(mutex_);
    Block& block = block_at(memory);
    const Timeline owner = block.owner.emplace(order_.timeline_of(find_stream(index, id)));
    block.bytes = bytes;
    std::erase_if(freed_, [&](Freed& freed) {
      std::erase_if(freed.accesses, [&](const Access& access) { return order_.precedes(access.moment, freed.owner); });
      return freed.accesses.empty();
    });
    const auto reused = std::ranges::find_if(
        freed_, [&](const Freed& freed) { return freed.owner == owner && fits(bytes, freed.bytes); });
    if (reused != freed_.end()) {
      for (Access& access : reused->accesses) {
        access.footprint = Footprint::range(0, static_cast<int64_t>(bytes));
        access.partial = false;
        access.inherited = true;
      }
      block.history.accesses = std::move(reused->accesses);
      freed_.erase(reused);
    }
    any_freed_ = !freed_.empty();
  }

  void freed(const void* memory) override {
    if (!any_blocks_.load(std::memory_order_relaxed)) {
      return;
    }
    const std::scoped_lock lock(mutex_);
    const auto entry = blocks_.find(memory);
    if (entry == blocks_.end()) {
      return;
    }
    Block& block = *spare_.emplace_back(std::move(entry->second));
    blocks_.erase(entry);
    any_blocks_.store(!blocks_.empty(), std::memory_order_relaxed);
    // A block whose race has been reported would only repeat that.
    if (order_.has_several_streams() && !block.raced) {
      keep_unfinished(block);
    }
    block.history.accesses.clear();
    block.holders.clear();
    block.owner.reset();
    block.raced = false;
  }

  // The chip's allocator of pinned memory waits for a block's copies before it reuses it.
  void pinned_freed(const void* memory, size_t bytes) override {
    const std::scoped_lock lock(mutex_);
    std::erase_if(copies_.accesses,
                  [&](const Access& copy) { return range_of(memory, bytes).overlaps(copy.footprint); });
  }

  void held_for_stream(const void* memory, c10::Stream stream, bool held) override {
    const std::scoped_lock lock(mutex_);
    const Timeline timeline = order_.timeline_of(stream);
    auto& holders = block_at(memory).holders;
    holders.erase(std::remove(holders.begin(), holders.end(), timeline), holders.end());
    if (held) {
      holders.push_back(timeline);
    }
  }

  void backward_starts() override { note_backward_call(); }

 private:
  static Footprint range_of(const void* memory, size_t bytes) {
    return Footprint::range(address_of(memory), address_of(memory) + static_cast<int64_t>(bytes));
  }

  Block& block_at(const void* memory) {
    std::unique_ptr<Block>& block = blocks_[memory];
    any_blocks_.store(true, std::memory_order_relaxed);
    if (block == nullptr && spare_.empty()) {
      block = std::make_unique<Block>();
    } else if (block == nullptr) {
      block = std::move(spare_.back());
      spare_.pop_back();
    }
    return *block;
  }

  AccessHistory& history_of(const at::Tensor& tensor) {
    if (tensor.is_cpu()) {
      return copies_;
    }
    Block& block = block_at(memory_of(tensor));
    block.device = tensor.device().index();
    block.bytes = tensor.unsafeGetTensorImpl()->unsafe_storage().nbytes();
    return block.history;
  }

  void take_stamps(const at::Tensor& tensor) {
    NpuStorage* storage = is_followed(tensor) ? as_npu_storage(*tensor.storage().unsafeGetStorageImpl()) : nullptr;
    if (storage == nullptr) {
      return;
    }
    for (Stamp* stamp : {&storage->last_read, &storage->last_write}) {
      if (const uint64_t epoch = stamp->epoch.exchange(0); epoch != 0) {
        const Call call{stamp->schema, {stamp->code, stamp->offset}};
        const auto whole = Footprint::range(0, static_cast<int64_t>(storage->nbytes()));
        // It may be older than the accesses that are there, so it replaces none.
        std::vector<Access>& accesses = history_of(tensor).accesses;
        accesses.insert(accesses.begin(),
                        {whole, {0, epoch}, call, stamp->position, stamp == &storage->last_write, false});
      }
    }
  }

  std::unique_ptr<Race> find_race(const Call& call, std::span<const Use> uses, Timeline timeline) {
    const auto unordered = [&](const Access& earlier) { return !order_.precedes(earlier.moment, timeline); };
    for (const Use& use : uses) {
      const auto entry = use.judged || !is_followed(*use.tensor) ? blocks_.end() : blocks_.find(memory_of(*use.tensor));
      const bool on_host = use.tensor->is_cpu() && is_followed(*use.tensor);
      if (entry == blocks_.end() && !on_host) {
        continue;
      }
      const AccessHistory& history = on_host ? copies_ : entry->second->history;
      if (std::ranges::none_of(history.accesses, unordered)) {
        continue;
      }
      if (const Access* earlier = history.find_conflict(access_of(call, use, {}), unordered)) {
        if (!on_host) {
          entry->second->raced = true;
        }
        return race_with(*earlier, earlier->inherited ? kReuse : kStreams, use);
      }
    }
    return nullptr;
  }

  std::unique_ptr<Race> race_with(const Access& earlier, RaceRule rule, const Use& later) const {
    return std::make_unique<Race>(Race{rule, earlier, order_.stream_of(earlier.moment.timeline), &later});
  }

  void keep_unfinished(const Block& block) {
    constexpr size_t kMostFreed = 256;
    if (block.history.accesses.empty()) {
      return;
    }
    Freed freed{block.owner ? *block.owner : order_.timeline_of(find_stream(block.device, 0)), block.bytes, {}};
    std::ranges::copy_if(block.history.accesses, std::back_inserter(freed.accesses), [&](const Access& access) {
      return !order_.precedes(access.moment, freed.owner) &&
             std::ranges::count(block.holders, access.moment.timeline) == 0;
    });
    if (!freed.accesses.empty() && freed_.size() < kMostFreed) {
      freed_.push_back(std::move(freed));
      any_freed_ = true;
    }
  }

  std::mutex& mutex_ = fork_safe_mutex<Detector>();
  StreamOrder order_;
  ska::flat_hash_map<const void*, std::unique_ptr<Block>> blocks_;
  std::vector<std::unique_ptr<Block>> spare_;
  std::vector<Freed> freed_;
  std::atomic<bool> any_blocks_{false};  // these two spare most calls the lock
  std::atomic<bool> any_freed_{false};
  AccessHistory copies_;  // of all pinned memory, by address
};

Detector& detector() {
  static auto* const instance = new Detector();
  return *instance;
}

std::string name_of(c10::Stream stream) {
  const std::string name = stream.id() == 0 ? "the default stream" : "stream " + std::to_string(stream.id());
  return c10::str(name, " of ", stream.device());
}

[[gnu::cold]] void report_race(const Call& call, const Race& race, const std::string& actor) {
  const Access& earlier = race.earlier;
  const auto describe = [&] {
    const auto argument_name = [](const Call& of, int position) {
      return position < 0 || position >= std::ssize(of.schema->arguments()) ? ""
                                                                            : of.schema->arguments()[position].name();
    };
    const std::string object = race.later->position < 0 ? "its result" : "it";
    const std::string other = argument_name(earlier.call, earlier.position);
    const Place place = place_of(earlier.call.site);
    return Details{argument_name(call, race.later->position),
                   c10::str(actor, race.later->written ? " writes " : " reads ", object,
                            race.rule == kReuse ? ", in memory that was freed without record_stream," : "",
                            " with no wait for the ", earlier.written ? "write" : "read", " by ",
                            earlier.call.schema->name(), other.empty() ? "" : " (argument '" + other + "')", " on ",
                            name_of(race.earlier_stream), " at ", place.text()),
                   place};
  };
  const std::optional<std::string> error = report(race_rules()[race.rule], call.schema->name(), call.site, describe);
  TORCH_CHECK(!error, error.value_or(""));
}

Rule race_rule(const char* id, const char* remedy) {
  return built_in_rule(Kind::kRace, "PyTorch's semantics of streams, which Ascend/pytorch follows", id, remedy);
}

}  // namespace

StreamListener& race_listener() { return detector(); }

std::span<const Rule> race_rules() {
  static const auto* const rules = new std::array{
      race_rule("stream-race", "Make this stream wait for the other first, with wait_stream or wait_event."),
      race_rule("stream-reuse",
                "Call record_stream on the freed tensor with the stream that used it, or wait for that stream."),
      race_rule("host-race", "Synchronize the stream, or an event recorded after the non_blocking copy, first."),
  };
  return *rules;
}

[[gnu::noinline]] void use_on_stream(const Call& call, c10::Stream stream, std::span<const Use> uses) {
  if (detector().try_stamp_all(call, stream, uses)) {
    return;
  }
  if (const std::unique_ptr<Race> race = detector().use(call, stream, uses, /*despite_races=*/false)) {
    report_race(call, *race, name_of(stream));
    detector().use(call, stream, uses, /*despite_races=*/true);
  }
}

void use_on_host(const Call& call, std::span<const Use> uses) {
  if (const std::unique_ptr<Race> race = detector().use_on_host(call, uses)) {
    report_race(call, *race, "the host");
  }
}

bool is_being_copied(const c10::Storage& host) {
  return detector().is_being_copied(host.data_ptr().get(), host.nbytes());
}

void order_both_ways(c10::Stream a, c10::Stream b) {
  Progress event;
  for (const auto& [from, to] : {std::pair(a, b), std::pair(b, a)}) {
    detector().event_recorded(from, event);
    detector().stream_waits(to, event);
  }
}

}  // namespace torch_npu::check

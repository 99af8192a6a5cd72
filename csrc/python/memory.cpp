// The allocators' limits, snapshots and host statistics, in the shapes that PyTorch's tools read.
#include <torch/csrc/profiler/combined_traceback.h>

#include "python/bind.h"
#include "runtime/allocator_settings.h"
#include "runtime/device.h"
#include "runtime/engine.h"
#include "runtime/host_memory.h"
#include "runtime/pinned_allocator.h"

namespace torch_npu {
namespace {

using namespace py::literals;

// Lists of frames, which are filled in together at the end: symbols are looked up much faster in bulk.
class FrameLists {
 public:
  py::list add(const MemoryContext& context) { return context == nullptr ? py::list() : lists_[context]; }

  void fill() {
    std::vector<torch::CapturedTraceback*> stacks;
    stacks.reserve(lists_.size());
    for (const auto& entry : lists_) {
      stacks.push_back(static_cast<torch::CapturedTraceback*>(entry.first.get()));
    }
    const torch::SymbolizedTracebacks symbols = torch::symbolize(stacks);
    std::vector<py::dict> frames;
    frames.reserve(symbols.all_frames.size());
    for (const auto& frame : symbols.all_frames) {
      frames.emplace_back("filename"_a = frame.filename, "name"_a = frame.funcname, "line"_a = frame.lineno);
    }
    auto stack = symbols.tracebacks.begin();
    for (auto& entry : lists_) {
      for (const uint64_t frame : *stack++) {
        entry.second.append(frames.at(frame));
      }
    }
  }

 private:
  std::unordered_map<MemoryContext, py::list> lists_;
};

py::dict describe(const MemorySegment& segment, int device, FrameLists& frames) {
  py::list blocks;
  uintptr_t next = segment.address;
  const auto add = [&](const MemoryBlock& block, const char* state) {
    if (block.bytes > 0) {
      blocks.append(py::dict("address"_a = block.address, "size"_a = block.bytes, "state"_a = state,
                             "requested_size"_a = block.requested_bytes, "frames"_a = frames.add(block.context)));
      next += block.bytes;
    }
  };
  size_t allocated = 0;
  size_t requested = 0;
  for (const MemoryBlock& block : segment.blocks) {
    add({next, block.address - next, 0, nullptr}, "inactive");
    add(block, "active_allocated");
    allocated += block.bytes;
    requested += block.requested_bytes;
  }
  add({next, segment.address + segment.bytes - next, 0, nullptr}, "inactive");
  return py::dict("device"_a = device, "address"_a = segment.address, "total_size"_a = segment.bytes,
                  "allocated_size"_a = allocated, "active_size"_a = allocated, "requested_size"_a = requested,
                  "stream"_a = 0, "segment_type"_a = segment.small ? "small" : "large", "is_expandable"_a = true,
                  "segment_pool_id"_a = py::make_tuple(0, 0), "frames"_a = py::list(), "blocks"_a = blocks);
}

void append_event(py::list& trace, const MemoryEvent& event, FrameLists& frames) {
  const auto add = [&](const char* action, const char* place) {
    trace.append(py::dict("action"_a = action, py::arg(place) = event.address, "size"_a = event.bytes,
                          "stream"_a = event.stream, "time_us"_a = event.microseconds,
                          "frames"_a = frames.add(event.context)));
  };
  switch (event.action) {
    case MemoryEvent::Action::kAllocate:
      add("alloc", "addr");
      break;
    case MemoryEvent::Action::kFree:
      add("free_requested", "addr");
      add("free_completed", "addr");
      break;
    case MemoryEvent::Action::kOutOfMemory:
      add("oom", "device_free");
      break;
  }
}

py::dict memory_snapshot() {
  FrameLists frames;
  py::list segments;
  py::list traces;
  for (c10::DeviceIndex index = 0; index < fixed_device_count(); ++index) {
    const MemorySnapshot snapshot = engine().allocator().snapshot(index);
    for (const MemorySegment& segment : snapshot.segments) {
      segments.append(describe(segment, index, frames));
    }
    py::list trace;
    for (const MemoryEvent& event : snapshot.events) {
      append_event(trace, event, frames);
    }
    traces.append(trace);
  }
  frames.fill();
  return py::dict("segments"_a = segments, "device_traces"_a = traces);
}

template <bool kWithCpp>
MemoryContext gather_stack() {
  return torch::CapturedTraceback::gather(/*python=*/true, /*script=*/true, kWithCpp);
}

py::dict host_memory_stats() {
  const auto count = [](const c10::CachingAllocator::Stat& stat) {
    return py::dict("current"_a = stat.current, "peak"_a = stat.peak, "allocated"_a = stat.allocated,
                    "freed"_a = stat.freed);
  };
  const auto duration = [](const c10::CachingAllocator::DurationStat& stat) {
    return py::dict("total"_a = stat.total, "max"_a = stat.max, "min"_a = stat.min, "count"_a = stat.count,
                    "avg"_a = stat.count == 0 ? 0 : stat.total / stat.count);
  };
  const at::HostStats stats = pinned_allocator().get_stats();
  return py::dict("active_requests"_a = count(stats.active_requests), "active_bytes"_a = count(stats.active_bytes),
                  "allocations"_a = count(stats.allocations), "allocated_bytes"_a = count(stats.allocated_bytes),
                  "host_alloc_time"_a = duration(stats.host_alloc_time), "num_host_alloc"_a = stats.num_host_alloc,
                  "host_free_time"_a = duration(stats.host_free_time), "num_host_free"_a = stats.num_host_free);
}

}  // namespace

void bind_memory(py::module_& m) {
  bind(m, "_highest_allocated",
       [](int64_t index) { return engine().allocator().highest_allocated(resolve_device(index)); });
  bind(m, "_memory_fraction", [](int64_t index) { return engine().allocator().fraction(resolve_device(index)); });
  bind(m, "_set_memory_fraction",
       [](int64_t index, double fraction) { engine().allocator().set_fraction(resolve_device(index), fraction); });
  bind(m, "_set_allocator_settings", [](const std::string& text) {
    if (const auto fraction = parse_allocator_settings("_set_allocator_settings", text).memory_fraction) {
      for (c10::DeviceIndex index = 0; index < fixed_device_count(); ++index) {
        engine().allocator().set_fraction(index, *fraction);
      }
    }
  });
  bind(m, "_record_memory_history", [](size_t max_events, int stacks, bool with_cpp) {
    engine().allocator().record_history({max_events, static_cast<HistorySettings::Stacks>(stacks),
                                         with_cpp ? &gather_stack<true> : &gather_stack<false>});
  });
  bind(m, "_memory_snapshot", [] { return memory_snapshot(); });

  bind(m, "_available_host_memory", [](const std::string& root) { return available_host_memory(root); });
  bind(m, "_host_memory_stats", [] { return host_memory_stats(); });
  bind(m, "_empty_host_cache", [] { pinned_allocator().empty_cache(); });
  bind(m, "_reset_accumulated_host_memory_stats", [] { pinned_allocator().reset_accumulated_stats(); });
  bind(m, "_reset_peak_host_memory_stats", [] { pinned_allocator().reset_peak_stats(); });
}

}  // namespace torch_npu

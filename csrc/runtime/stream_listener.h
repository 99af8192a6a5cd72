// Tells one listener of everything that would order a chip's streams, or hand memory from one use to the next.
#pragma once

#include <c10/core/Stream.h>

#include <vector>

namespace torch_npu {

// What the listener keeps in an event: how far each stream had got.
using Progress = std::vector<uint64_t>;

// It is called from any thread, with no lock of the runtime held. This base ignores everything.
// check/memory_profile.cpp passes each call on, so a new one belongs there too.
class StreamListener {
 public:
  virtual ~StreamListener() = default;

  virtual void event_recorded(c10::Stream /*stream*/, Progress& /*event*/) {}
  virtual void stream_waits(c10::Stream /*stream*/, const Progress& /*event*/) {}
  virtual void host_waits_for_event(const Progress& /*event*/) {}
  virtual void host_waits_for_stream(c10::Stream /*stream*/) {}
  virtual void host_waits_for_device(c10::DeviceIndex /*index*/) {}  // -1 stands for all

  virtual void allocated(const void* /*block*/, size_t /*bytes*/, c10::DeviceIndex /*index*/) {}
  virtual void freed(const void* /*block*/) {}
  // Before the error is thrown. If `bytes` are within `available`, the engine ran out and the chip would not have.
  virtual void out_of_memory(size_t /*bytes*/, size_t /*available*/, c10::DeviceIndex /*index*/) {}
  virtual void pinned_freed(const void* /*block*/, size_t /*bytes*/) {}

  // record_stream, or erase_stream for false.
  virtual void held_for_stream(const void* /*block*/, c10::Stream /*stream*/, bool /*held*/) {}

  // On the thread that calls backward(), before any of its work.
  virtual void backward_starts() {}
};

// Set it before the device starts. It must never be destroyed.
inline StreamListener*& stream_listener() {
  static auto* listener = new StreamListener();
  return listener;
}

}  // namespace torch_npu

// Happens-before between the streams of all devices and the host, by vector clocks.
#pragma once

#include <array>
#include <atomic>

#include "runtime/device.h"
#include "runtime/stream.h"

namespace torch_npu::check {

// A stream's work is divided into epochs by the points that others can wait for. clock(s)[t] is the last epoch of t
// that s has waited for. The host's threads share one clock: their own ordering is invisible here, and any work that is
// launched comes after all that the host has waited for. It takes no lock.
class StreamOrder {
 public:
  using Timeline = int16_t;

  struct Moment {
    Timeline timeline = 0;
    uint64_t epoch = 0;

    bool operator==(const Moment&) const = default;
  };

  Timeline timeline_of(c10::Stream stream) {
    Timeline& number = numbers_.at(stream.device_index()).at(stream.id());
    if (number == 0) {
      streams_.push_back(stream);
      number = static_cast<Timeline>(streams_.size());
      clocks_.emplace_back(number).back() = 1;
      if (number == 1) {
        sole_stream_ = stream.hash();
      }
      sole_epoch_ = number == 1 ? 1 : 0;
    }
    return static_cast<Timeline>(number - 1);
  }

  c10::Stream stream_of(Timeline timeline) const { return streams_[timeline]; }
  bool has_several_streams() const { return streams_.size() > 1; }
  Moment now(Timeline timeline) const { return {timeline, clocks_[timeline][timeline]}; }

  // The epoch of `stream` if it is the only one so far, whose timeline is 0; else 0. This alone is safe without a lock.
  uint64_t sole_epoch(c10::Stream stream) const {
    const uint64_t epoch = sole_epoch_;
    return stream.hash() == sole_stream_ ? epoch : 0;
  }

  bool is_complete(Moment past) const { return has_seen(host_, past); }
  bool precedes(Moment past, Timeline later) const {
    return past.timeline == later || has_seen(clocks_[later], past) || is_complete(past);
  }

  void record(Timeline timeline, Progress& event) {
    event = clocks_[timeline];
    tick(timeline);
  }

  void wait(Timeline timeline, const Progress& event) { join(clocks_[timeline], event); }
  void host_wait(const Progress& event) { join(host_, event); }

  void host_wait(Timeline timeline) {
    host_wait(clocks_[timeline]);
    tick(timeline);
  }

  void host_wait_for_device(c10::DeviceIndex index) {
    for (size_t i = 0; i < streams_.size(); ++i) {
      if (index < 0 || streams_[i].device_index() == index) {
        host_wait(static_cast<Timeline>(i));
      }
    }
  }

 private:
  void tick(Timeline timeline) {
    const uint64_t epoch = ++clocks_[timeline][timeline];
    sole_epoch_ = has_several_streams() ? 0 : epoch;
  }

  static bool has_seen(const Progress& clock, Moment past) {
    return past.timeline < std::ssize(clock) && past.epoch <= clock[past.timeline];
  }

  static void join(Progress& clock, const Progress& other) {
    clock.resize(std::max(clock.size(), other.size()));
    for (size_t i = 0; i < other.size(); ++i) {
      clock[i] = std::max(clock[i], other[i]);
    }
  }

  std::array<std::array<Timeline, kStreamIds>, kMaxDevices> numbers_{};  // from 1, in the order of first use
  std::vector<c10::Stream> streams_;
  std::vector<Progress> clocks_;
  Progress host_;
  std::atomic<uint64_t> sole_stream_ = 0;
  std::atomic<uint64_t> sole_epoch_ = 0;
};

}  // namespace torch_npu::check

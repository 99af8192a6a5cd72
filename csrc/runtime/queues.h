// The engine's side of streams and events. An engine that has finished each operator when it returns has no queues, and
// then nothing here waits. All streams are npu ones, and the listener is not told.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <memory>
#include <optional>

namespace torch_npu {

// A point in the queued work of a stream. Until it is recorded, it has been reached.
class QueueEvent {
 public:
  explicit QueueEvent(c10::EventFlag flag = c10::EventFlag::PYTORCH_DEFAULT) : flag_(flag) {}
  QueueEvent(const QueueEvent&) = delete;
  QueueEvent& operator=(const QueueEvent&) = delete;
  ~QueueEvent() { reset(); }

  void record(c10::Stream stream);
  void block(c10::Stream stream) const;
  bool query() const;
  void synchronize() const;

  // Between two that have been reached. Nothing unless one device of the engine has timed both.
  std::optional<double> milliseconds_until(const QueueEvent& end) const;

 private:
  c10::Device device() const { return {event_->device_type(), event_->device_index()}; }
  void reset() noexcept;

  c10::EventFlag flag_;
  std::unique_ptr<c10::Event> event_;
};

bool query_queue(c10::Stream stream);
void synchronize_queue(c10::Stream stream);
void synchronize_queues(c10::DeviceIndex index);

// For an operator on npu:`index` that uses memory of other devices, which are the bits of `others`. As on the chip, it
// follows the work of their current streams, and after `finish` they follow it. Needs a WorkspaceScope.
class QueueMeeting {
 public:
  QueueMeeting(c10::DeviceIndex index, uint64_t others);
  void finish() const;

 private:
  c10::Stream own_;
  std::vector<c10::Stream> others_;
  std::optional<c10::MultiStreamGuard> current_elsewhere_;
};

}  // namespace torch_npu

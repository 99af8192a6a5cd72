// Each call makes the queue's device current first. PyTorch's would end by switching back to the thread's device in a
// way that starts it, and every rank of a job would then hold memory on the first GPU.
#include "runtime/queues.h"

#include <c10/core/DeviceGuard.h>

#include "runtime/device.h"
#include "runtime/engine.h"
#include "runtime/stream.h"

namespace torch_npu {
namespace {

std::optional<c10::Stream> queue_of(c10::Stream stream) {
  return engine_state() == EngineState::kRunning ? engine().queue_of(stream) : std::nullopt;
}

void order(c10::Stream first, c10::Stream second) {
  if (queue_of(first) != queue_of(second)) {
    QueueEvent event;
    event.record(first);
    event.block(second);
  }
}

}  // namespace

void QueueEvent::record(c10::Stream stream) {
  if (const auto queue = queue_of(stream)) {
    if (event_ && device() != queue->device()) {
      reset();
    }
    const c10::DeviceGuard guard(queue->device());
    auto event = event_ ? std::move(event_) : std::make_unique<c10::Event>(queue->device_type(), flag_);
    event->record(*queue);
    event_ = std::move(event);
  }
}

void QueueEvent::block(c10::Stream stream) const {
  if (const auto queue = event_ ? queue_of(stream) : std::nullopt) {
    const c10::DeviceGuard guard(queue->device());
    event_->block(*queue);
  }
}

bool QueueEvent::query() const {
  if (!event_) {
    return true;
  }
  const c10::DeviceGuard guard(device());
  return event_->query();
}

void QueueEvent::synchronize() const {
  if (event_) {
    const c10::DeviceGuard guard(device());
    event_->synchronize();
  }
}

std::optional<double> QueueEvent::milliseconds_until(const QueueEvent& end) const {
  if (!event_ || !end.event_ || device() != end.device()) {
    return std::nullopt;
  }
  const c10::DeviceGuard guard(device());
  return event_->elapsedTime(*end.event_);
}

// The event is abandoned where its device cannot be reached: in a forked child, and late in the exit of the process.
void QueueEvent::reset() noexcept {
  c10::Event* event = event_.release();
  if (event != nullptr && engine_state() == EngineState::kRunning) {
    try {
      const c10::DeviceGuard guard(c10::Device(event->device_type(), event->device_index()));
      delete event;
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }
}

bool query_queue(c10::Stream stream) {
  const auto queue = queue_of(stream);
  return !queue || queue->query();
}

void synchronize_queue(c10::Stream stream) {
  if (const auto queue = queue_of(stream)) {
    queue->synchronize();
  }
}

void synchronize_queues(c10::DeviceIndex index) {
  if (const auto queue = queue_of(current_stream(index))) {
    const c10::DeviceGuard guard(queue->device());
    c10::impl::getDeviceGuardImpl(queue->device_type())->synchronizeDevice(queue->device_index());
  }
}

QueueMeeting::QueueMeeting(c10::DeviceIndex index, uint64_t others) : own_(current_stream(index)) {
  std::vector<c10::Stream> elsewhere;
  for (c10::DeviceIndex other = 0; other < fixed_device_count(); ++other) {
    const bool used = (others >> static_cast<unsigned>(other) & 1U) != 0;
    if (const auto queue = used ? queue_of(current_stream(other)) : std::nullopt) {
      order(others_.emplace_back(current_stream(other)), own_);
      if (queue->device() != engine().device(index)) {
        elsewhere.push_back(*queue);
      }
    }
  }
  if (!elsewhere.empty()) {
    current_elsewhere_.emplace(elsewhere);
  }
}

void QueueMeeting::finish() const {
  for (const c10::Stream other : others_) {
    order(own_, other);
  }
}

}  // namespace torch_npu

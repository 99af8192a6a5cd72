// PyTorch's view of devices, streams and events. Work runs at once and in program order, so a stream is only a
// name and an event only a time.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <chrono>

#include "runtime/device.h"

namespace torch_npu {
namespace {

using Clock = std::chrono::steady_clock;

constexpr c10::StreamId kDefaultStream = 0;
thread_local std::array<c10::StreamId, kMaxDevices> current_streams{};
std::atomic<c10::StreamId> next_stream{kDefaultStream + 1};

c10::Stream make_stream(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {kNpu, resolve_device(device.index())}, id);
}

class NpuGuard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kNpu; }
  c10::Device getDevice() const override { return {kNpu, current_device()}; }
  void setDevice(c10::Device device) const override { set_current_device(resolve_device(device.index())); }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) {
      set_current_device(device.index());
    }
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::DeviceIndex deviceCount() const noexcept override {
    try {
      return fixed_device_count();
    } catch (const c10::Error&) {
      return 0;  // a bad setting is reported when the device is used, and must not stop CPU programs
    }
  }

  c10::Stream getStream(c10::Device device) const override {
    return make_stream(device, current_streams.at(resolve_device(device.index())));
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return make_stream(device, kDefaultStream); }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return make_stream(device, next_stream++);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return getNewStream(device, 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::StreamId& current = current_streams.at(resolve_device(stream.device_index()));
    return make_stream(stream.device(), std::exchange(current, stream.id()));
  }

  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) {
      *event = new Clock::time_point();
    }
    *static_cast<Clock::time_point*>(*event) = Clock::now();
  }

  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    TORCH_CHECK(start != nullptr && end != nullptr, "Both events must be recorded before calculating elapsed time");
    const auto elapsed = *static_cast<Clock::time_point*>(end) - *static_cast<Clock::time_point*>(start);
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  bool queryEvent(void* /*event*/) const override { return true; }
  bool queryStream(const c10::Stream& /*stream*/) const override { return true; }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  void synchronizeEvent(void* /*event*/) const override {}
  void synchronizeStream(const c10::Stream& /*stream*/) const override {}
  void synchronizeDevice(c10::DeviceIndex index) const override { resolve_device(index); }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, NpuGuard);

}  // namespace
}  // namespace torch_npu

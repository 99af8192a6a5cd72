#include "runtime/stream.h"

#include <array>
#include <atomic>

#include "runtime/device.h"
#include "runtime/engine.h"

namespace torch_npu {
namespace {

constexpr int64_t kSlots = 32;
constexpr std::array<int64_t, 5> kPoolSizes = {1, 0, 4, kSlots, kSlots};

bool is_stream_id(c10::StreamId id) {
  return id >= 0 && id / kSlots < std::ssize(kPoolSizes) && id % kSlots < kPoolSizes.at(id / kSlots);
}

}  // namespace

c10::Stream find_stream(int64_t index, c10::StreamId id) {
  TORCH_CHECK(is_stream_id(id), "Unrecognized stream: expected the id of an npu stream, but got ", id);
  return c10::Stream(c10::Stream::UNSAFE, {kNpu, resolve_device(index)}, id);
}

c10::Stream next_stream(c10::DeviceIndex index, StreamPool pool) {
  static std::array<std::array<std::atomic<uint32_t>, kPoolSizes.size()>, kMaxDevices> taken{};
  const auto number = static_cast<int64_t>(pool);
  return find_stream(index, number * kSlots + taken.at(resolve_device(index)).at(number)++ % kPoolSizes.at(number));
}

c10::StreamId& current_stream_id(c10::DeviceIndex resolved) {
  thread_local std::array<c10::StreamId, kMaxDevices> current{};
  return current.at(resolved);
}

c10::Stream current_stream(c10::DeviceIndex resolved) { return find_stream(resolved, current_stream_id(resolved)); }

bool is_high_priority(c10::Stream stream) {
  return stream.id() / kSlots == static_cast<int64_t>(StreamPool::kHighPriority);
}

uintptr_t stream_handle(c10::Stream stream) { return (stream.device_index() + 1) * kStreamIds + stream.id(); }

c10::Stream stream_with_handle(uintptr_t handle) {
  const auto index = static_cast<int64_t>(handle / kStreamIds) - 1;
  const auto id = static_cast<c10::StreamId>(handle % kStreamIds);
  TORCH_CHECK(index >= 0 && index < fixed_device_count() && is_stream_id(id),
              "Unrecognized stream: expected the npu_stream of a stream of this process, but got ", handle);
  return find_stream(index, id);
}

void set_held_for_stream(const c10::DataPtr& data, c10::Stream stream, bool held) {
  TORCH_CHECK(stream.device_type() == kNpu, "record_stream: expected an npu stream, but got one on ", stream.device());
  if (data && data.get_deleter() == engine().allocator().raw_deleter()) {
    stream_listener()->held_for_stream(data.get(), find_stream(stream.device_index(), stream.id()), held);
    if (held) {
      engine().allocator().hold(data, stream);
    }
  }
}

}  // namespace torch_npu

#include "runtime/device.h"

#include <atomic>
#include <charconv>
#include <cstdlib>
#include <set>

#include "runtime/settings.h"

namespace torch_npu {
namespace {

constexpr int kNotFixed = -1;
std::atomic<int> fixed_count{kNotFixed};
thread_local c10::DeviceIndex current = 0;

std::optional<int> count_setting(const char* name) {
  const auto text = read_setting(name);
  if (!text) {
    return std::nullopt;
  }
  int count = 0;
  const char* last = text->data() + text->size();
  const auto [end, error] = std::from_chars(text->data(), last, count);
  TORCH_CHECK_VALUE(error == std::errc() && end == last && count >= 0 && count <= kMaxDevices, name,
                    ": expected a whole number from 0 to ", int{kMaxDevices}, ", but got '", *text, "'");
  return count;
}

// As on the chip, ids are read up to the first character that does not belong, and an empty list hides all.
std::optional<int> count_visible_devices() {
  const char* raw = std::getenv("ASCEND_RT_VISIBLE_DEVICES");
  if (raw == nullptr) {
    return std::nullopt;
  }
  const std::string text = fold_setting(raw);
  std::set<unsigned> ids;
  for (const char *next = text.data(), *last = next + text.size(); next < last;) {
    unsigned id = 0;
    const auto [end, error] = std::from_chars(next, last, id);
    if (error != std::errc() || id >= kMaxDevices || !ids.insert(id).second || *end != ',') {
      break;
    }
    next = end + 1;
  }
  return static_cast<int>(ids.size());
}

int count_from_environment() {
  if (const auto count = count_setting("TORCH_NPU_DEVICE_COUNT")) {
    return *count;
  }
  if (const auto count = count_visible_devices()) {
    return *count;
  }
  return count_setting("LOCAL_WORLD_SIZE").value_or(1);
}

}  // namespace

c10::DeviceIndex device_count() {
  const int count = fixed_count.load(std::memory_order_relaxed);
  return static_cast<c10::DeviceIndex>(count == kNotFixed ? count_from_environment() : count);
}

c10::DeviceIndex fixed_device_count() {
  if (int count = fixed_count.load(std::memory_order_relaxed); count == kNotFixed) {
    fixed_count.compare_exchange_strong(count, count_from_environment());
  }
  return device_count();
}

c10::DeviceIndex resolve_device(int64_t index) {
  const int64_t resolved = index == -1 ? current : index;
  const c10::DeviceIndex count = fixed_device_count();
  TORCH_CHECK(resolved >= 0 && resolved < count, "Invalid device id: expected an npu index below the device count of ",
              int{count}, ", but got ", resolved, ". TORCH_NPU_DEVICE_COUNT sets the count.");
  return static_cast<c10::DeviceIndex>(resolved);
}

c10::DeviceIndex current_device() noexcept { return current; }

void set_current_device(c10::DeviceIndex resolved) noexcept { current = resolved; }

}  // namespace torch_npu

#include "bridge/sync_debug.h"

#include <array>
#include <atomic>

#include "bridge/observer.h"
#include "runtime/warning.h"

namespace torch_npu {
namespace {

constexpr int64_t kRaise = 2;
std::atomic<int64_t> current_mode{0};

// Their results, or the shapes of those, are values on the device.
constexpr std::array<std::string_view, 9> kReadValues = {
    "aten::_local_scalar_dense", "aten::_unique", "aten::_unique2",           "aten::bincount",  "aten::equal",
    "aten::masked_select",       "aten::nonzero", "aten::unique_consecutive", "aten::unique_dim"};

class SyncObserver final : public Observer {
 public:
  void before(const c10::OperatorHandle& op, const Plan& /*plan*/, c10::ArrayRef<c10::IValue> arguments) override {
    const std::string& name = op.operator_name().name;
    const bool blocking_copy = name == "aten::copy_" && arguments[2].isBool() && !arguments[2].toBool() &&
                               arguments[0].toTensor().is_cpu() != arguments[1].toTensor().is_cpu();
    if (blocking_copy || std::ranges::count(kReadValues, name) > 0) {
      const std::string message = "called a synchronizing NPU operation: " + name;
      TORCH_CHECK(current_mode != kRaise, message);
      warn(message.c_str());
    }
  }

  void after(const c10::OperatorHandle& /*op*/, const Plan& /*plan*/, c10::ArrayRef<c10::IValue> /*results*/) override {
  }
};

}  // namespace

void set_sync_debug_mode(int64_t mode) {
  TORCH_CHECK(mode >= 0 && mode <= kRaise, "invalid value of debug_mode, expected one of 0,1,2, but got ", mode);
  static const auto observer = std::make_shared<SyncObserver>();
  const int64_t previous = current_mode.exchange(mode);
  if (previous == 0 && mode != 0) {
    add_observer(observer);
  } else if (previous != 0 && mode == 0) {
    remove_observer(observer.get());
  }
}

int64_t sync_debug_mode() { return current_mode; }

}  // namespace torch_npu

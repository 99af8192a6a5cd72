#pragma once

#include <mutex>

#include "bridge/observer.h"

namespace torch_npu {

// The simplest observer, for tests and debugging: it lists the calls that it sees, and can refuse one operator.
class OperatorLog final : public Observer {
 public:
  using Event = std::pair<std::string, std::string>;  // "before" or "after", and the operator

  explicit OperatorLog(std::string refuse) : refuse_(std::move(refuse)) {}

  void before(const c10::OperatorHandle& op, const Plan& /*plan*/, c10::ArrayRef<c10::IValue> /*arguments*/) override {
    record("before", op);
    TORCH_CHECK(op.operator_name().name != refuse_, refuse_, ": refused by an observer");
  }

  void after(const c10::OperatorHandle& op, const Plan& /*plan*/, c10::ArrayRef<c10::IValue> /*results*/) override {
    record("after", op);
  }

  std::vector<Event> events() {
    const std::scoped_lock lock(mutex_);
    return events_;
  }

 private:
  void record(const char* when, const c10::OperatorHandle& op) {
    const std::scoped_lock lock(mutex_);
    events_.emplace_back(when, op.operator_name().name);
  }

  std::string refuse_;
  std::mutex mutex_;
  std::vector<Event> events_;
};

}  // namespace torch_npu

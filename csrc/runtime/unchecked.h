#pragma once

namespace torch_npu {

// While one lives, this thread's operators are steps of something that the chip does in one go, so the chip's limits on
// those operators do not apply.
class UncheckedScope {
 public:
  UncheckedScope() { ++depth_; }
  UncheckedScope(const UncheckedScope&) = delete;
  UncheckedScope& operator=(const UncheckedScope&) = delete;
  ~UncheckedScope() { --depth_; }

  static bool active() { return depth_ > 0; }

 private:
  static inline thread_local int depth_ = 0;
};

}  // namespace torch_npu

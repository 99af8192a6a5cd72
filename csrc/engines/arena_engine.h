// What the CPU and meta engines share: their workspace is already in the allocator's arenas, and they draw on the host.
#pragma once

#include <utility>

#include "runtime/caching_allocator.h"
#include "runtime/engine.h"
#include "runtime/generator.h"

namespace torch_npu {

class ArenaEngine : public Engine {
 public:
  // The device of this thread's WorkspaceScope, or -1.
  static c10::DeviceIndex serving() noexcept { return serving_; }

  Allocator& allocator() final { return caching_allocator(); }

  c10::DeviceIndex exchange_workspace_device(c10::DeviceIndex index) noexcept final {
    return std::exchange(serving_, index);
  }

  c10::DeviceIndex workspace_device() const noexcept final { return serving_; }

  bool try_adopt(c10::DataPtr& data, size_t /*bytes*/, c10::DeviceIndex index) final {
    return caching_allocator().try_adopt(data, index);
  }

  at::Generator generator(c10::DeviceIndex /*index*/, uint64_t seed, uint64_t offset) const final {
    return cpu_generator(seed, offset);
  }

 private:
  static inline thread_local c10::DeviceIndex serving_ = -1;
};

}  // namespace torch_npu

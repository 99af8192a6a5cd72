#include "bridge/hooks.h"

#include <ATen/Context.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "bridge/engine_memory.h"
#include "bridge/serialization.h"
#include "formats/storage.h"
#include "runtime/device.h"
#include "runtime/generator.h"
#include "runtime/pinned_allocator.h"
#include "runtime/stream_listener.h"

namespace torch_npu {
namespace {

class NpuHooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  void init() const override { engine(); }

  // Autograd asks as it takes note of the caller's streams, which is the only sign that it gives of a backward pass.
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override {
    stream_listener()->backward_starts();
    return true;
  }

  c10::DeviceIndex deviceCount() const override { return device_count(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  void setCurrentDevice(c10::DeviceIndex index) const override { set_current_device(resolve_device(index)); }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override { return exchangeDevice(index); }

  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    const c10::DeviceIndex previous = current_device();
    setCurrentDevice(index);
    return previous;
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(resolve_device(index));
  }

  at::Generator getNewGenerator(c10::DeviceIndex index) const override { return new_generator(resolve_device(index)); }

  // Beside a GPU, `pin_memory=True` gives CUDA's pinned memory whatever the accelerator.
  bool isPinnedPtr(const void* address) const override {
    return is_pinned(address) ||
           (engine_state() != EngineState::kForked && at::globalContext().isPinnedPtr(address, c10::kCUDA));
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

// Stands in until the engine starts and installs its own: torch.accelerator asks the allocator whether it has.
class UnstartedAllocator final : public c10::DeviceAllocator {
 public:
  bool initialized() override { return false; }
  c10::DataPtr allocate(size_t bytes) override { return started().allocate(bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override { started().copy_data(to, from, bytes); }
  void emptyCache(c10::MempoolId_t pool) override { started().emptyCache(pool); }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override { started().recordStream(data, stream); }
  void resetAccumulatedStats(c10::DeviceIndex index) override { started().resetAccumulatedStats(index); }
  void resetPeakStats(c10::DeviceIndex index) override { started().resetPeakStats(index); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override { return started().getMemoryInfo(index); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    return started().getDeviceStats(index);
  }

 private:
  static c10::DeviceAllocator& started() { return engine().allocator(); }
};

c10::intrusive_ptr<c10::StorageImpl> create_storage(c10::StorageImpl::use_byte_size_t tag, c10::SymInt bytes,
                                                    c10::DataPtr data, c10::Allocator* allocator, bool resizable) {
  if (!data && allocator != nullptr) {
    data = allocator->allocate(bytes.expect_int());
  }
  return c10::make_intrusive<NpuStorage>(tag, std::move(bytes), std::move(data), allocator, resizable);
}

}  // namespace

void register_hooks() {
  at::RegisterPrivateUse1HooksInterface(new NpuHooks());
  c10::SetStorageImplCreate(kNpu, &create_storage);
  c10::SetAllocator(kNpu, new UnstartedAllocator());
  at::setHostAllocator(kNpu, &pinned_allocator());
  register_serialization();
}

}  // namespace torch_npu

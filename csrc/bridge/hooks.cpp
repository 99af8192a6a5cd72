#include "bridge/hooks.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "bridge/engine_memory.h"
#include "formats/storage.h"
#include "runtime/chip.h"
#include "runtime/device.h"
#include "runtime/generator.h"
#include "runtime/pinned_allocator.h"

namespace torch_npu {
namespace {

class NpuHooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  void init() const override { initialize_device(); }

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

  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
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
}

void initialize_device() {
  chip();
  fixed_device_count();
  c10::SetAllocator(kNpu, &engine().allocator());
}

}  // namespace torch_npu

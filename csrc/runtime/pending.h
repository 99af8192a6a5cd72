// Work that other threads are still doing on device memory. Only communication is; operators run at once.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/util/FunctionRef.h>

#include <memory>

namespace torch_npu {

class PendingWork {
 public:
  virtual ~PendingWork() = default;

  virtual c10::DeviceIndex device() const = 0;
  virtual bool uses(const c10::StorageImpl& storage) const = 0;

  // Waits for it, and raises its error.
  virtual void finish() = 0;
};

void add_pending(std::shared_ptr<PendingWork> work);
void remove_pending(const PendingWork* work);

void finish_pending_on(c10::DeviceIndex index);

// Before the storage gives up its memory.
void finish_pending_with(const c10::StorageImpl& storage);

// A thread that frees a tensor may need the interpreter's lock, so it must not be waited for with that lock held. The
// bindings provide these.
struct InterpreterLock {
  bool (*is_held)();
  void (*run_without)(c10::function_ref<void()> call);
};

void set_interpreter_lock(const InterpreterLock& lock);
bool holds_interpreter_lock();
void without_interpreter_lock(c10::function_ref<void()> call);

}  // namespace torch_npu

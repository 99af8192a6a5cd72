#include "runtime/pending.h"

#include <algorithm>
#include <vector>

#include "runtime/engine.h"
#include "runtime/fork_safe.h"

namespace torch_npu {
namespace {

using Works = std::vector<std::shared_ptr<PendingWork>>;

InterpreterLock interpreter_lock;

Works& pending() {
  static auto* const works = new Works();
  return *works;
}

// A forked child has no threads to finish anything.
Works pending_now() {
  const std::scoped_lock lock(fork_safe_mutex<PendingWork>());
  return engine_state() == EngineState::kForked ? Works() : pending();
}

}  // namespace

void add_pending(std::shared_ptr<PendingWork> work) {
  const std::scoped_lock lock(fork_safe_mutex<PendingWork>());
  pending().push_back(std::move(work));
}

void remove_pending(const PendingWork* work) {
  const std::scoped_lock lock(fork_safe_mutex<PendingWork>());
  std::erase_if(pending(), [&](const auto& each) { return each.get() == work; });
}

void finish_pending_on(c10::DeviceIndex index) {
  for (const auto& work : pending_now()) {
    if (work->device() == index) {
      work->finish();
    }
  }
}

void finish_pending_with(const c10::StorageImpl& storage) {
  for (const auto& work : pending_now()) {
    if (work->uses(storage)) {
      work->finish();
    }
  }
}

void set_interpreter_lock(const InterpreterLock& lock) { interpreter_lock = lock; }

bool holds_interpreter_lock() { return interpreter_lock.is_held(); }

void without_interpreter_lock(c10::function_ref<void()> call) {
  holds_interpreter_lock() ? interpreter_lock.run_without(call) : call();
}

}  // namespace torch_npu

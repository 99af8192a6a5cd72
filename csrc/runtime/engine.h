// The engine seam: where npu memory lives and whose kernels run on it. Nothing above may ask which engine it is.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/util/FunctionRef.h>

#include "runtime/allocator.h"

namespace at {
struct HostAllocator;
}  // namespace at

namespace c10 {
struct IValue;
class OperatorHandle;
}  // namespace c10

namespace torch_npu {

struct Plan;

// One operator, with aliases for arguments. `kernel` replaces those on a stack by the results of the backend `key`.
struct EngineCall {
  const c10::OperatorHandle& op;
  const Plan& plan;
  std::vector<c10::IValue>& stack;
  c10::function_ref<void(std::vector<c10::IValue>& stack, c10::DispatchKey key)> kernel;
};

class Engine {
 public:
  virtual ~Engine() = default;

  virtual const char* name() const = 0;

  // The dispatch key and the device of the aliases that stand for tensors on npu:`index`.
  virtual c10::DispatchKey dispatch_key() const = 0;
  virtual c10::Device device(c10::DeviceIndex index) const = 0;

  // Serves npu storages, and keeps the statistics.
  virtual Allocator& allocator() = 0;

  // Makes this thread's engine allocations workspace of npu:`index`, or ordinary ones again for -1.
  // Its kernels then join that device's current stream. Returns the previous setting, and going back cannot fail.
  virtual c10::DeviceIndex exchange_workspace_device(c10::DeviceIndex index) = 0;
  virtual c10::DeviceIndex workspace_device() const noexcept = 0;

  // Turns `bytes` of engine memory into allocated memory of npu:`index` without a copy, if it is workspace there.
  virtual bool try_adopt(c10::DataPtr& data, size_t bytes, c10::DeviceIndex index) = 0;

  // An engine generator for npu:`index`, whose samples are a function of `seed` and `offset` alone.
  virtual at::Generator generator(c10::DeviceIndex index, uint64_t seed, uint64_t offset) const = 0;

  // Needs a WorkspaceScope.
  virtual void run(const EngineCall& call) { call.kernel(call.stack, dispatch_key()); }

  // The engine's stream behind an npu stream. None if the work of an operator is done when it returns.
  virtual std::optional<c10::Stream> queue_of(c10::Stream /*stream*/) { return std::nullopt; }

  // Sparse, quantized and nested ones.
  virtual bool has_compound_tensors() const { return true; }

  // For an engine whose copies need pinned memory of their own.
  virtual at::HostAllocator* pinned_allocator() const { return nullptr; }
  virtual bool is_pinned(const void* /*address*/) const { return false; }
};

// The bindings set this when they load. It makes the engine that the settings name, or throws.
void set_engine_factory(Engine* (*make)());

// The engine named by TORCH_NPU_ENGINE. The first call that succeeds starts the device, and fixes all settings.
Engine& engine();

// As on the chip, a child forked from a running device cannot use it.
enum class EngineState : int8_t { kNotStarted, kRunning, kForked };
EngineState engine_state() noexcept;
void check_not_forked();

// Whether this thread is running the engine's kernels for an npu operator.
bool is_inside_engine();

// While it lives, the engine's kernels allocate from the memory of npu:`index`.
class WorkspaceScope {
 public:
  explicit WorkspaceScope(c10::DeviceIndex index) : previous_(engine_.exchange_workspace_device(index)) {}
  WorkspaceScope(const WorkspaceScope&) = delete;
  WorkspaceScope& operator=(const WorkspaceScope&) = delete;
  ~WorkspaceScope() { engine_.exchange_workspace_device(previous_); }

 private:
  Engine& engine_ = engine();
  c10::DeviceIndex previous_;
};

}  // namespace torch_npu

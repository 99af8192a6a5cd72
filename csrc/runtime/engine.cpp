#include "runtime/engine.h"

#include <ATen/core/CachingHostAllocator.h>
#include <pthread.h>

#include <atomic>

#include "runtime/allocator_settings.h"
#include "runtime/chip.h"
#include "runtime/device.h"

namespace torch_npu {
namespace {

std::atomic<EngineState> state{EngineState::kNotStarted};
Engine* (*make_engine)() = nullptr;

// Every setting is read before anything is made, so that a bad one can be corrected.
Engine* start_engine() {
  chip();
  allocator_settings();
  fixed_device_count();
  Engine* started = make_engine();
  c10::SetAllocator(kNpu, &started->allocator());
  if (at::HostAllocator* pinned = started->pinned_allocator()) {
    at::setHostAllocator(kNpu, pinned);
  }
  state = EngineState::kRunning;
  pthread_atfork(nullptr, nullptr, [] { state = EngineState::kForked; });
  return started;
}

}  // namespace

void set_engine_factory(Engine* (*make)()) { make_engine = make; }

Engine& engine() {
  // Never destroyed: tensors are still freed while the process exits.
  static Engine* const instance = start_engine();
  return *instance;
}

EngineState engine_state() noexcept { return state.load(std::memory_order_relaxed); }

bool is_inside_engine() { return engine_state() == EngineState::kRunning && engine().workspace_device() >= 0; }

void check_not_forked() {
  TORCH_CHECK(engine_state() != EngineState::kForked,
              "Cannot re-initialize NPU in forked subprocess. With multiprocessing, choose the 'spawn' start method.");
}

}  // namespace torch_npu

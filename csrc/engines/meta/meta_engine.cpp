// Accounts for npu memory as the CPU engine does, at addresses with nothing behind them, and computes only shapes.
#include "engines/arena_engine.h"
#include "engines/engines.h"
#include "engines/meta/contents.h"
#include "engines/meta/shapes.h"
#include "engines/meta/values.h"
#include "runtime/caching_allocator.h"

namespace torch_npu::meta {
namespace {

class AddressHeap final : public ArenaHeap {
 public:
  explicit AddressHeap(size_t capacity) : ArenaHeap(capacity, Arena::Backing::kNone) {}

  void free(void* block, size_t bytes) override {
    forget_contents(block);
    ArenaHeap::free(block, bytes);
  }

  std::string shortage() const override {
    return "The chip has room for this, but this process has run out of addresses. Is `ulimit -v` set?";
  }
};

class MetaEngine final : public ArenaEngine {
 public:
  MetaEngine() {
    start_caching_allocator({[](c10::DeviceIndex, size_t capacity) -> std::unique_ptr<Heap> {
                               return std::make_unique<AddressHeap>(capacity);
                             },
                             [](c10::DeviceIndex) { return c10::Device(c10::kMeta); }});
  }

  const char* name() const override { return "meta"; }
  c10::DispatchKey dispatch_key() const override { return c10::DispatchKey::Meta; }
  c10::Device device(c10::DeviceIndex /*index*/) const override { return c10::kMeta; }

  bool has_compound_tensors() const override { return false; }

  void run(const EngineCall& engine_call) override {
    const Call call(engine_call);
    Stack results;
    if (call.name().starts_with("hccl::")) {
      run_collective(call);
    } else if (reads_values(call)) {
      results = read_values(call);
    } else {
      results = allocate(call, *infer(call));
      follow_values(call, results);
    }
    std::ranges::move(results, std::back_inserter(engine_call.stack));
  }
};

}  // namespace
}  // namespace torch_npu::meta

namespace torch_npu {

Engine* make_meta_engine() { return new meta::MetaEngine(); }

}  // namespace torch_npu

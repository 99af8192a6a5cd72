// Keeps the memory of npu:i on GPU i % count, and queues CUDA kernels there. It reaches CUDA only through PyTorch's
// device-independent interfaces, so it compiles against any build of PyTorch.
#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <bitset>

#include "bridge/plan.h"
#include "engines/cuda/heap.h"
#include "engines/cuda/host_copies.h"
#include "engines/cuda/host_fallback.h"
#include "engines/engines.h"
#include "kernels/cuda_support.h"
#include "profiler/kineto.h"
#include "runtime/caching_allocator.h"
#include "runtime/device.h"
#include "runtime/precision.h"
#include "runtime/scramble.h"
#include "runtime/stream.h"

namespace torch_npu::cuda {
namespace {

// A thread's WorkspaceScope, and what was current in CUDA outside it.
struct Thread {
  c10::DeviceIndex serving = -1;
  c10::Device outer_gpu = c10::kCUDA;
  c10::SmallVector<c10::Stream, 2> outer_streams;  // of the GPUs that it has used since
  std::bitset<kMaxDevices> has_context;
};

thread_local Thread this_thread;

// PyTorch's switches for TF32 mean nothing to the chip, so they follow the chip's for HF32. Convolutions allow that by
// default, but keep their precision here until matrix products allow it too. cuDNN has no switch for one thread.
class PrecisionScope {
 public:
  explicit PrecisionScope(const std::string& op) {
    at::Context& context = at::globalContext();
    const auto uses_tf32 = [&](at::Float32Op kind) {
      return context.float32Precision(at::Float32Backend::CUDA, kind) == at::Float32Precision::TF32;
    };
    const bool in_matmul = matmul_allows_hf32.load(std::memory_order_relaxed);
    if (!in_matmul) {
      exact_.emplace();
    } else if (!uses_tf32(at::Float32Op::MATMUL)) {
      context.setAllowTF32CuBLAS(true);
    }
    if (op.starts_with("aten::convolution") || op == "aten::_convolution") {
      if (const bool allowed = in_matmul && convolution_allows_hf32; uses_tf32(at::Float32Op::CONV) != allowed) {
        context.setAllowTF32CuDNN(allowed);
      }
    }
  }

 private:
  std::optional<at::NoTF32Guard> exact_;
};

// Any argument may be a host tensor without dimensions, which only some of ATen's operators would take beside CUDA
// tensors. A seed is meant to stay there.
void bring_host_scalars(const EngineCall& call, c10::Device gpu) {
  for (const Plan::Argument& argument : call.plan.arguments) {
    if (!argument.any_device && call.op.schema().arguments()[argument.position].name() != "seed") {
      map_tensors(torch::jit::peek(call.stack, argument.position, call.plan.argument_count),
                  [&](at::Tensor tensor) { return tensor.is_cpu() ? tensor.to(gpu) : std::move(tensor); });
    }
  }
}

class CudaEngine final : public Engine {
 public:
  CudaEngine() {
    at::Context& context = at::globalContext();
    context.lazyInitDevice(c10::kCUDA);
    context.setAllowTF32CuDNN(false);
    // The chip sums half products in fp32 and rounds once.
    context.setAllowFP16ReductionCuBLAS(false);
    context.setAllowBF16ReductionCuBLAS(false);
    profiler::engine_is_traced = hooks_.hasCUDART();
    start_caching_allocator({&make_heap, [](c10::DeviceIndex index) { return engine().device(index); }});
  }

  const char* name() const override { return "cuda"; }
  c10::DispatchKey dispatch_key() const override { return c10::DispatchKey::CUDA; }
  Allocator& allocator() override { return caching_allocator(); }

  c10::Device device(c10::DeviceIndex index) const override {
    return {c10::kCUDA, static_cast<c10::DeviceIndex>(index % gpu_count_)};
  }

  c10::DeviceIndex exchange_workspace_device(c10::DeviceIndex index) override {
    Thread& thread = this_thread;
    index >= 0 ? enter(thread, index) : leave(thread);
    return std::exchange(thread.serving, index);
  }

  c10::DeviceIndex workspace_device() const noexcept override { return this_thread.serving; }

  bool try_adopt(c10::DataPtr& data, size_t bytes, c10::DeviceIndex index) override {
    return caching_allocator().try_take(data, bytes, index);
  }

  // A kernel advances Philox's offset by an amount that depends on its size and on the GPU. Each offset of the chip's
  // therefore gets a key of its own, with the whole counter to itself.
  at::Generator generator(c10::DeviceIndex index, uint64_t seed, uint64_t offset) const override {
    at::Generator generator = hooks_.getNewGenerator(device(index).index());
    generator.set_current_seed(scramble(seed, offset));
    return generator;
  }

  void run(const EngineCall& call) override {
    const std::string& op = call.op.operator_name().name;
    if (op == "aten::copy_") {
      prepare_copy(call);
    } else if (!op.starts_with("aten::") || call.plan.replacement) {
      bring_host_scalars(call, device(workspace_device()));
    }
    const PrecisionScope precision(op);
    try {
      run_with_fallback(call);
    } catch (const c10::OutOfMemoryError& error) {
      translate_shortage(error, workspace_device());
      throw;
    }
  }

  std::optional<c10::Stream> queue_of(c10::Stream stream) override { return queue(stream); }
  at::HostAllocator* pinned_allocator() const override { return at::getHostAllocator(c10::kCUDA); }
  bool is_pinned(const void* address) const override { return hooks_.isPinnedPtr(address); }

 private:
  struct Queue {
    std::once_flag chosen;
    c10::StreamId id = 0;
  };

  // PyTorch's pools hand out their streams in rotation too, so two of ours may share one, which only adds order.
  c10::Stream queue(c10::Stream stream) {
    const c10::Device gpu = device(stream.device_index());
    Queue& queue = queues_.at(stream.device_index() * kStreamIds + stream.id());
    std::call_once(queue.chosen, [&] {
      queue.id = stream.id() == 0 ? guard_.getDefaultStream(gpu).id()
                                  : guard_.getStreamFromGlobalPool(gpu, is_high_priority(stream)).id();
    });
    return c10::Stream(c10::Stream::UNSAFE, gpu, queue.id);
  }

  void enter(Thread& thread, c10::DeviceIndex index) {
    check_not_forked();
    const c10::Stream stream = queue(current_stream(index));
    if (thread.serving < 0) {
      // cuBLAS expects the thread to have made some call on the GPU, which an allocation from the cache is not.
      if (!thread.has_context.test(index)) {
        guard_.queryStream(stream);
        thread.has_context.set(index);
      }
      thread.outer_gpu = guard_.exchangeDevice(stream.device());
    } else if (thread.serving != index) {
      guard_.uncheckedSetDevice(stream.device());
    }
    const c10::Stream outer = guard_.exchangeStream(stream);
    if (std::ranges::count(thread.outer_streams, outer.device(), &c10::Stream::device) == 0) {
      thread.outer_streams.push_back(outer);
    }
  }

  void leave(Thread& thread) const {
    for (const c10::Stream stream : thread.outer_streams) {
      guard_.exchangeStream(stream);
    }
    thread.outer_streams.clear();
    if (thread.serving >= 0 && thread.outer_gpu != device(thread.serving)) {
      guard_.uncheckedSetDevice(thread.outer_gpu);
    }
  }

  const at::CUDAHooksInterface& hooks_ = at::detail::getCUDAHooks();
  const c10::impl::DeviceGuardImplInterface& guard_ = *c10::impl::getDeviceGuardImpl(c10::kCUDA);
  c10::DeviceIndex gpu_count_ = guard_.deviceCount();
  std::vector<Queue> queues_ = std::vector<Queue>(fixed_device_count() * kStreamIds);
};

}  // namespace
}  // namespace torch_npu::cuda

namespace torch_npu {

Engine* make_cuda_engine() {
  constexpr const char* kOtherwise = " To run on the CPU, unset TORCH_NPU_ENGINE.";
  TORCH_CHECK(c10::Dispatcher::singleton()
                  .findSchemaOrThrow("aten::empty", "memory_format")
                  .hasKernelForDispatchKey(c10::DispatchKey::CUDA),
              "TORCH_NPU_ENGINE=cuda needs a CUDA build of PyTorch, but this one has no CUDA. Install one, and then "
              "rebuild torch_npu with `make build CUDA=1`.",
              kOtherwise);
  TORCH_CHECK(kernels::has_cuda_kernels(),
              "TORCH_NPU_ENGINE=cuda needs the CUDA engine, but this torch_npu was built without it. Rebuild it with "
              "`make build CUDA=1`, or with pip's `--config-settings=cmake.define.NPU_CUDA=ON`.",
              kOtherwise);
  TORCH_CHECK(
      at::detail::getCUDAHooks().hasCUDA(),
      "TORCH_NPU_ENGINE=cuda needs an NVIDIA GPU, but CUDA finds none. Check `nvidia-smi`, CUDA_VISIBLE_DEVICES, "
      "and that the driver is new enough for PyTorch's CUDA.",
      kOtherwise);
  return new cuda::CudaEngine();
}

}  // namespace torch_npu

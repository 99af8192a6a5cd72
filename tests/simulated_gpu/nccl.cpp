// A stand-in for NCCL over Gloo, as `_simulated_gpu.Nccl`. Like NCCL it takes only CUDA tensors and works on a stream
// of its own, and waiting for it makes only the current stream wait.
#include "distributed/c10d.h"

// c10d.h comes first.
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/utils/pybind.h>

namespace torch_npu::simulated_gpu {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

const c10::impl::DeviceGuardImplInterface& cuda() { return *c10::impl::getDeviceGuardImpl(c10::kCUDA); }

struct QueuedWork final : c10d::Work {
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    const c10::DeviceGuard guard(c10::Device(c10::kCUDA, end.device_index()));
    end.block(cuda().getStream(guard.current_device()));
    return true;
  }

  c10::Event end{c10::kCUDA};
};

class Nccl final : public c10d::Backend {
 public:
  explicit Nccl(c10::intrusive_ptr<c10d::Backend> gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

  const std::string getBackendName() const override { return "nccl"; }
  void setTimeout(std::chrono::milliseconds timeout) override { gloo_->setTimeout(timeout); }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    using Op = c10d::ReduceOp;
    const Op::RedOpType op = options.reduceOp;
    TORCH_CHECK_VALUE(op != Op::BAND && op != Op::BOR && op != Op::BXOR, "Cannot use bitwise reductions with NCCL");
    return queue(tensors, true, [&](Tensors& host) { return gloo_->allreduce(host, options); });
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return queue(tensors, options.rootRank != rank_, [&](Tensors& host) { return gloo_->broadcast(host, options); });
  }

  WorkPtr _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& /*options*/) override {
    return queue({output, input}, true, [&](Tensors& host) { return gloo_->_allgather_base(host[0], host[1]); });
  }

  WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& to, std::vector<int64_t>& from,
                        const c10d::AllToAllOptions& /*options*/) override {
    return queue({output, input}, true,
                 [&](Tensors& host) { return gloo_->alltoall_base(host[0], host[1], to, from); });
  }

  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    return queue(tensors, false, [&](Tensors& host) { return gloo_->send(host, peer, tag); });
  }

  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    return queue(tensors, true, [&](Tensors& host) { return gloo_->recv(host, peer, tag); });
  }

 private:
  // The copies are non-blocking, so the host does not count as having waited. They are done at once all the same.
  WorkPtr queue(const Tensors& tensors, bool writes_first, c10::function_ref<WorkPtr(Tensors&)> transfer) {
    const std::unique_lock alone(busy_, std::try_to_lock);
    TORCH_CHECK(alone, "NCCL was called from two threads at once");
    const c10::Device gpu = tensors[0].device();
    for (const Tensor& tensor : tensors) {
      TORCH_CHECK_VALUE(tensor.is_cuda() && tensor.device() == gpu && tensor.is_non_overlapping_and_dense(),
                        "Tensors must be CUDA and dense");
    }
    const c10::Stream stream = *(stream_ = stream_ ? stream_ : cuda().getStreamFromGlobalPool(gpu));
    TORCH_CHECK(stream.device() == gpu, "A communicator for ", stream.device(), " was given a tensor on ", gpu);
    const c10::Stream caller = cuda().getStream(gpu);
    const c10::StreamGuard guard(stream);
    auto work = c10::make_intrusive<QueuedWork>();
    work->end.record(caller);
    work->end.block(stream);

    Tensors host;
    host.reserve(tensors.size());
    for (const Tensor& tensor : tensors) {
      host.push_back(at::empty_like(tensor, c10::Device(c10::kCPU)).copy_(tensor, /*non_blocking=*/true));
    }
    transfer(host)->wait();
    if (writes_first) {
      tensors[0].copy_(host[0], /*non_blocking=*/true);
    }
    work->end.record(stream);
    return work;
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::optional<c10::Stream> stream_;
  std::mutex busy_;
};

[[maybe_unused]] const bool installed = [] {
  const py::gil_scoped_acquire gil;
  auto module = py::reinterpret_borrow<py::module_>(PyImport_AddModule("_simulated_gpu"));
  py::class_<Nccl, c10d::Backend, c10::intrusive_ptr<Nccl>>(module, "Nccl")
      .def(py::init<c10::intrusive_ptr<c10d::Backend>>());
  return true;
}();

}  // namespace
}  // namespace torch_npu::simulated_gpu

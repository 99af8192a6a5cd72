// What a collective returns.
#pragma once

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <future>

#include "distributed/c10d.h"
#include "distributed/group.h"

namespace torch_npu::distributed {

// One call, or several that were coalesced.
class HcclWork final : public c10d::Work {
 public:
  HcclWork(int rank, c10d::OpType type, std::vector<Launched> parts, std::vector<at::Tensor> results, uint64_t sequence)
      : Work(rank, type), parts_(std::move(parts)), results_(std::move(results)), sequence_(sequence) {}

  // The chip runs a batch as one, so waiting for any of its calls waits for them all.
  static c10::intrusive_ptr<HcclWork> coalesce(int rank, const std::vector<c10::intrusive_ptr<HcclWork>>& batch,
                                               uint64_t sequence) {
    std::vector<Launched> parts;
    std::vector<at::Tensor> results;
    for (const auto& work : batch) {
      parts.insert(parts.end(), work->parts_.begin(), work->parts_.end());
      results.insert(results.end(), work->results_.begin(), work->results_.end());
    }
    for (const auto& work : batch) {
      work->parts_ = parts;
    }
    return c10::make_intrusive<HcclWork>(rank, c10d::OpType::COALESCED, std::move(parts), std::move(results), sequence);
  }

  // The chip's makes only the current stream wait, so that is all that the checker is told. Ours blocks the host too,
  // until the job is done.
  bool wait(std::chrono::milliseconds timeout) override {
    for (const Launched& part : parts_) {
      TORCH_CHECK_WITH(DistBackendError, part.job->wait_for(timeout), "HCCL ", c10d::opTypeToString(opType_),
                       " timed out on rank ", rank_, " after ", timeout.count(), " ms");
      const c10::impl::VirtualGuardImpl device(part.stream.device_type());
      part.block(device.getStream(part.stream.device()));
      if (opType_ == c10d::OpType::BARRIER) {
        device.synchronizeDevice(part.stream.device_index());
      }
    }
    return true;
  }

  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }

  bool isCompleted() override {
    return std::ranges::all_of(parts_, [](const Launched& part) {
      return part.job->is_done() && part.job->end().query() && part.end->query();
    });
  }

  bool isSuccess() const override { return !exception(); }

  std::exception_ptr exception() const override {
    const auto failed = std::ranges::find_if(parts_, [](const Launched& part) { return part.job->error() != nullptr; });
    return failed != parts_.end() ? failed->job->error() : nullptr;
  }

  std::vector<at::Tensor> result() override { return results_; }
  uint64_t getSequencenumber() const override { return sequence_; }

  // The chip's future is complete at once, so its callbacks run in program order, and Python's rely on that to start
  // further collectives in the same order on all ranks. They therefore wait here. DDP's own does not, and overlaps with
  // backward.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    std::call_once(future_made_, [this] { make_future(); });
    if (holds_interpreter_lock() && !c10d::isP2POp(opType_)) {
      without_interpreter_lock([this] {
        std::promise<void> completed;
        future_->addCallback([&](c10::ivalue::Future&) { completed.set_value(); }, /*uses_future=*/false);
        completed.get_future().wait();
      });
    }
    return future_;
  }

 private:
  void make_future() {
    std::vector<c10::Device> devices;
    std::ranges::transform(parts_, std::back_inserter(devices),
                           [](const Launched& part) { return part.stream.device(); });
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
    const auto left = std::make_shared<std::atomic<size_t>>(parts_.size() + 1);
    const auto one_done = [left, self = c10::intrusive_ptr<HcclWork>::reclaim_copy(this)] {
      if (--*left == 0) {
        self->complete_future();
      }
    };
    for (const Launched& part : parts_) {
      part.job->when_done(one_done);
    }
    one_done();
  }

  // The future takes its events from the current stream.
  void complete_future() {
    if (const std::exception_ptr error = exception()) {
      future_->setError(error);
      return;
    }
    const c10::OptionalStreamGuard on_its_stream(parts_.empty() ? std::nullopt : std::optional(parts_[0].stream));
    for (const Launched& part : parts_) {
      part.block(parts_[0].stream);
    }
    future_->markCompleted(results_);
  }

  std::vector<Launched> parts_;
  std::vector<at::Tensor> results_;
  uint64_t sequence_;
  std::once_flag future_made_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace torch_npu::distributed

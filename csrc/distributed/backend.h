// The `hccl` backend of torch.distributed: checks each call's arguments and states it in the communicator's terms.
#pragma once

#include <variant>

#include "distributed/c10d.h"
#include "distributed/work.h"

namespace torch_npu::distributed {

class ProcessGroupHCCL final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Lists = std::vector<Tensors>;
  using Sizes = std::vector<int64_t>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  struct Options : Backend::Options {
    Options() : Backend::Options("hccl") {}

    std::chrono::milliseconds op_timeout{0};
    bool is_high_priority_stream = false;
    std::unordered_map<std::string, std::variant<int64_t, std::string>> hccl_config;
    std::string group_id;
  };

  ProcessGroupHCCL(std::shared_ptr<Group> group, c10::intrusive_ptr<Options> options);

  const std::string getBackendName() const override { return "hccl"; }
  c10::intrusive_ptr<Backend::Options> getBackendOptions() override { return options_; }
  c10::intrusive_ptr<Options> options() const { return options_; }
  std::shared_ptr<Group> group() const;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return sequence_; }
  void shutdown() override;
  void abort() override { take_group(); }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;

  WorkPtr allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_uneven(const at::Tensor& output, const at::Tensor& input, const Sizes& rows);

  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_uneven(const at::Tensor& output, const at::Tensor& input, const Sizes& rows,
                                const c10d::ReduceScatterOptions& options);

  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, Sizes& output_rows, Sizes& input_rows,
                        const c10d::AllToAllOptions& options) override;

  // As on the chip, tags are ignored, and transfers between two ranks match in order.
  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

 private:
  WorkPtr launch(c10d::OpType type, std::vector<Request> requests, bool asynchronous);
  std::shared_ptr<Group> take_group();
  int checked_rank(const char* op, int64_t rank) const;
  Tensors one_for_each_rank(const char* op, const Tensors& list) const;

  c10::intrusive_ptr<Options> options_;
  mutable std::mutex mutex_;
  std::shared_ptr<Group> group_;  // null once it is shut down
  std::atomic<uint64_t> sequence_ = 0;
  int coalescing_depth_ = 0;
  std::vector<c10::intrusive_ptr<HcclWork>> batch_;
};

}  // namespace torch_npu::distributed

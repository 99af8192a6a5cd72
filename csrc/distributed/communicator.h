// Collectives on engine tensors of any dtype and strides, which return once they are done or queued on the current
// stream. Every rank of the group must make the same calls in the same order, one at a time.
#pragma once

#include <memory>

#include "distributed/transport.h"

namespace torch_npu::distributed {

struct Reduce {
  Reduction reduction = Reduction::kSum;
  bool averages = false;
  at::Tensor factor = {};  // if defined, each rank's values are multiplied by it first
};

std::string name_of(const Reduce& reduce);

class Communicator {
 public:
  using Tensors = c10::ArrayRef<at::Tensor>;

  // With `verifies`, ranks compare their calls first: the transport answers a mismatch with a hang, garbage or an
  // abort.
  Communicator(std::unique_ptr<Transport> transport, bool verifies)
      : transport_(std::move(transport)), verifies_(verifies) {}

  int rank() const { return transport_->rank(); }
  int size() const { return transport_->size(); }
  void set_timeout(std::chrono::milliseconds timeout) { transport_->set_timeout(timeout); }
  void shut_down() { transport_->shut_down(); }

  // `op` names the user's call in errors. Lists have a tensor for each rank. They may differ in size, and only a
  // tensor's number of elements matters, not its shape. Half types are reduced in fp32 and rounded once.
  void barrier(const char* op);
  void broadcast(const char* op, const at::Tensor& tensor, int root);
  void all_reduce(const char* op, const at::Tensor& tensor, const Reduce& reduce, int root = kEveryRank);
  void all_gather(const char* op, Tensors outputs, const at::Tensor& input);
  void reduce_scatter(const char* op, const at::Tensor& output, Tensors inputs, const Reduce& reduce);

  // An undefined tensor stands for no elements, which makes this a gather and a scatter too.
  void all_to_all(const char* op, Tensors outputs, Tensors inputs, int root = kEveryRank);

  // These two may run beside the others, as the transport's may.
  void send(const at::Tensor& tensor, int peer);
  void receive(const char* op, const at::Tensor& tensor, int peer);

  static constexpr int kEveryRank = -1;

 private:
  void verify(std::string call, const at::Tensor& example, std::vector<int64_t> sends, std::vector<int64_t> expects);
  void reduce_parts(const at::Tensor& output, Tensors inputs, const Reduce& reduce);
  void gather_parts(Tensors outputs, const at::Tensor& input);

  std::unique_ptr<Transport> transport_;
  bool verifies_;
};

}  // namespace torch_npu::distributed

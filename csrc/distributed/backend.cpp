#include "distributed/backend.h"

namespace torch_npu::distributed {
namespace {

using at::Tensor;
using c10d::OpType;
using Aliased = Communicator::Tensors;
using Tensors = ProcessGroupHCCL::Tensors;
using Sizes = ProcessGroupHCCL::Sizes;
using WorkPtr = ProcessGroupHCCL::WorkPtr;

template <class Item>
const Item& only(const char* op, const std::vector<Item>& items) {
  TORCH_CHECK_VALUE(items.size() == 1, op, ": expected one tensor or list, for the one device of a process, but got ",
                    items.size());
  return items[0];
}

void check_pairs(const char* op, size_t outputs, size_t inputs) {
  TORCH_CHECK_VALUE(outputs == inputs, op, ": expected as many outputs as inputs, but got ", outputs, " and ", inputs);
}

Reduce parse_reduction(const char* op, const c10d::ReduceOp& wanted, const Tensor& tensor) {
  using Op = c10d::ReduceOp;
  const bool whole_numbers = c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
  switch (wanted.op_) {
    case Op::SUM:
      return {Reduction::kSum};
    case Op::AVG:
      TORCH_CHECK_TYPE(tensor.scalar_type() != at::kBool, op, ": Cannot use ReduceOp.AVG with boolean inputs");
      return {Reduction::kSum, /*averages=*/true};
    case Op::PRODUCT:
      return {Reduction::kProduct};
    case Op::MIN:
      return {Reduction::kMin};
    case Op::MAX:
      return {Reduction::kMax};
    case Op::BAND:
    case Op::BOR:
    case Op::BXOR:
      TORCH_CHECK_TYPE(whole_numbers, op, ": expected integers for a bitwise reduction, but got ", tensor.dtype());
      return {wanted.op_ == Op::BAND ? Reduction::kAnd : wanted.op_ == Op::BOR ? Reduction::kOr : Reduction::kXor};
    default:
      break;
  }
  const auto* factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(wanted.supplement_.get());
  TORCH_CHECK_VALUE(wanted.op_ == Op::PREMUL_SUM && factor != nullptr, op, ": Unhandled ReduceOp ", int{wanted.op_});
  TORCH_CHECK_TYPE(!whole_numbers, op, ": PreMulSum Data type must be half, float, bfloat16 or double, but got ",
                   tensor.dtype());
  const double value = factor->tensor_factor.defined() ? factor->tensor_factor.item<double>() : factor->double_factor;
  return {Reduction::kSum, false, at::scalar_tensor(value, at::kDouble)};
}

// The rows of the first dimension that go with each rank. None stands for equal shares.
Sizes rows_of(const char* op, const Tensor& tensor, const Sizes& rows, int64_t ranks) {
  TORCH_CHECK(tensor.dim() > 0, op, ": Scalar tensors (0-dim tensors) are not supported");
  if (rows.empty()) {
    TORCH_CHECK(tensor.size(0) % ranks == 0, op, ": Tensor's dim 0 does not divide equally across group size: got ",
                tensor.size(0), " for ", ranks, " ranks");
    return Sizes(ranks, tensor.size(0) / ranks);
  }
  TORCH_CHECK(std::ssize(rows) == ranks, op, ": Number of tensor splits not equal to group size: got ", rows.size(),
              " for ", ranks, " ranks");
  const bool in_range = std::ranges::all_of(rows, [&](int64_t count) { return count >= 0 && count <= tensor.size(0); });
  TORCH_CHECK(in_range && c10::sum_integers(rows) == tensor.size(0), "Split sizes doesn't match total dim 0 size in ",
              op, ": got ", c10::IntArrayRef(rows), " for ", tensor.size(0));
  return rows;
}

void check_own_part(const char* op, int64_t elements, const Tensor& own) {
  TORCH_CHECK(elements == own.numel(), op, ": expected this rank's own part to have the ", own.numel(),
              " elements of shape ", own.sizes(), ", but it has ", elements);
}

int64_t elements_in(const Tensor& tensor, int64_t rows) {
  return rows == 0 ? 0 : tensor.numel() / tensor.size(0) * rows;
}

Request all_reduce_request(const char* name, const Tensor& tensor, const c10d::ReduceOp& wanted, int root,
                           bool written) {
  const Reduce reduce = parse_reduction(name, wanted, tensor);
  const auto run = [reduce, root](Communicator& all, const char* op, Aliased outputs, Aliased inputs) {
    all.all_reduce(op, outputs.empty() ? inputs[0] : outputs[0], reduce, root);
  };
  return {name, written ? Tensors{tensor} : Tensors(), written ? Tensors() : Tensors{tensor}, run, name_of(reduce)};
}

Request all_gather_request(const Tensors& outputs, const Tensor& input, int rank) {
  check_own_part("all_gather", outputs[rank].numel(), input);
  return {"all_gather", outputs, {input}, [](Communicator& all, const char* op, Aliased to, Aliased from) {
            all.all_gather(op, to, from[0]);
          }};
}

// The output may be the parts stacked or concatenated, or any other shape of that size.
Request all_gather_into_tensor_request(const Tensor& output, const Tensor& input, int64_t ranks) {
  TORCH_CHECK(
      output.numel() == ranks * input.numel(),
      "all_gather_into_tensor: output tensor size must be equal to world_size times input tensor size, but got ",
      output.sizes(), " and ", input.sizes(), " for ", ranks, " ranks");
  return {"all_gather_into_tensor", {output}, {input}, [](Communicator& all, const char* op, Aliased to, Aliased from) {
            const Tensor dense = to[0].contiguous();
            all.all_gather(op, dense.view({all.size(), from[0].numel()}).unbind(), from[0]);
            to[0].copy_(dense);
          }};
}

Request reduce_scatter_tensor_request(const Tensor& output, const Tensor& input, const c10d::ReduceOp& wanted,
                                      int64_t ranks) {
  const char* name = "reduce_scatter_tensor";
  TORCH_CHECK(input.numel() == ranks * output.numel(), name,
              ": input tensor must be the same size as output size times world size, but got ", input.sizes(), " and ",
              output.sizes(), " for ", ranks, " ranks");
  const Reduce reduce = parse_reduction(name, wanted, input);
  const auto run = [reduce](Communicator& all, const char* op, Aliased to, Aliased from) {
    all.reduce_scatter(op, to[0], from[0].reshape({all.size(), to[0].numel()}).unbind(), reduce);
  };
  return {name, {output}, {input}, run, name_of(reduce)};
}

// As on the chip, tensors of one shape are read as one run of elements, which is cut short or padded with zeros.
Tensors cut_anew(Aliased parts, int64_t ranks, int64_t share) {
  const Tensor joined = at::stack(parts).flatten();
  const Tensor fitted = joined.new_zeros({ranks * share});
  const int64_t kept = std::min(joined.numel(), fitted.numel());
  fitted.narrow(0, 0, kept).copy_(joined.narrow(0, 0, kept));
  return fitted.view({ranks, share}).unbind();
}

// A list in which only `root` has a tensor.
Tensors only_at(int root, const Tensor& tensor, int ranks) {
  Tensors list(ranks);
  list[root] = tensor;
  return list;
}

}  // namespace

ProcessGroupHCCL::ProcessGroupHCCL(std::shared_ptr<Group> group, c10::intrusive_ptr<Options> options)
    : Backend(group->rank(), group->size()), options_(std::move(options)), group_(std::move(group)) {}

std::shared_ptr<Group> ProcessGroupHCCL::group() const {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK_WITH(DistBackendError, group_ != nullptr, "This HCCL process group has been destroyed");
  return group_;
}

void ProcessGroupHCCL::setTimeout(std::chrono::milliseconds timeout) {
  group()->set_timeout(options_->timeout = timeout);
}

std::shared_ptr<Group> ProcessGroupHCCL::take_group() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(group_, nullptr);
}

void ProcessGroupHCCL::shutdown() {
  if (const std::shared_ptr<Group> last = take_group()) {
    last->shut_down();
  }
}

int ProcessGroupHCCL::checked_rank(const char* op, int64_t rank) const {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size_, op, ": expected a rank of the group of ", size_, ", but got ", rank);
  return static_cast<int>(rank);
}

Tensors ProcessGroupHCCL::one_for_each_rank(const char* op, const Tensors& list) const {
  TORCH_CHECK_VALUE(std::ssize(list) == size_, op, ": expected a tensor for each of ", size_, " ranks, but got ",
                    list.size());
  return list;
}

WorkPtr ProcessGroupHCCL::launch(OpType type, std::vector<Request> requests, bool asynchronous) {
  std::unique_lock lock(mutex_);
  const bool coalescing = coalescing_depth_ > 0;
  lock.unlock();
  std::vector<Launched> parts;
  Tensors results;
  for (Request& request : requests) {
    // A rank that only gives, as the root of a broadcast, has its input as its result.
    const Tensors& own = request.outputs.empty() ? request.inputs : request.outputs;
    results.insert(results.end(), own.begin(), own.end());
    parts.push_back(group()->launch(std::move(request), /*caller_waits=*/!asynchronous && !coalescing));
  }
  const uint64_t sequence = c10d::isP2POp(type) ? sequence_.load() : ++sequence_;
  auto work = c10::make_intrusive<HcclWork>(rank_, type, std::move(parts), std::move(results), sequence);
  if (coalescing) {
    lock.lock();
    batch_.push_back(work);
  } else if (!asynchronous) {
    work->wait(kNoTimeout);  // the chip runs such a call on the current stream, so callers need not wait for it
  }
  return work;
}

void ProcessGroupHCCL::startCoalescing() {
  const std::scoped_lock lock(mutex_);
  ++coalescing_depth_;
}

WorkPtr ProcessGroupHCCL::endCoalescing() {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(coalescing_depth_ > 0, "Did you call end_coalescing before start_coalescing?");
  --coalescing_depth_;
  return HcclWork::coalesce(rank_, std::exchange(batch_, {}), sequence_);
}

WorkPtr ProcessGroupHCCL::barrier(const c10d::BarrierOptions& options) {
  const auto run = [](Communicator& all, const char* op, Aliased, Aliased) { all.barrier(op); };
  return launch(OpType::BARRIER, {{"barrier", {}, {}, run}}, options.asyncOp);
}

WorkPtr ProcessGroupHCCL::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const int root = checked_rank("broadcast", options.rootRank);
  const auto run = [root](Communicator& all, const char* op, Aliased to, Aliased from) {
    all.broadcast(op, to.empty() ? from[0] : to[0], root);
  };
  const Tensors one = {only("broadcast", tensors)};
  return launch(OpType::BROADCAST,
                {{"broadcast", root == rank_ ? Tensors() : one, root == rank_ ? one : Tensors(), run}},
                options.asyncOp);
}

WorkPtr ProcessGroupHCCL::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const Request request =
      all_reduce_request("all_reduce", only("all_reduce", tensors), options.reduceOp, Communicator::kEveryRank, true);
  return launch(OpType::ALLREDUCE, {request}, options.asyncOp);
}

WorkPtr ProcessGroupHCCL::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) {
  std::vector<Request> requests;
  for (const Tensor& tensor : tensors) {
    requests.push_back(all_reduce_request("all_reduce", tensor, options.reduceOp, Communicator::kEveryRank, true));
  }
  return launch(OpType::ALLREDUCE_COALESCED, std::move(requests), options.asyncOp);
}

WorkPtr ProcessGroupHCCL::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const int root = checked_rank("reduce", options.rootRank);
  return launch(OpType::REDUCE,
                {all_reduce_request("reduce", only("reduce", tensors), options.reduceOp, root, root == rank_)},
                options.asyncOp);
}

WorkPtr ProcessGroupHCCL::allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  const char* op = "all_gather";
  return launch(OpType::ALLGATHER,
                {all_gather_request(one_for_each_rank(op, only(op, outputs)), only(op, inputs), rank_)},
                options.asyncOp);
}

// outputs[rank][i] gets that rank's inputs[i].
WorkPtr ProcessGroupHCCL::allgather_coalesced(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  const char* op = "all_gather_coalesced";
  std::vector<Request> requests;
  for (size_t i = 0; i < inputs.size(); ++i) {
    Tensors column;
    for (const Tensors& row : outputs) {
      check_pairs(op, row.size(), inputs.size());
      column.push_back(row[i]);
    }
    requests.push_back(all_gather_request(one_for_each_rank(op, column), inputs[i], rank_));
  }
  return launch(OpType::ALLGATHER_COALESCED, std::move(requests), options.asyncOp);
}

WorkPtr ProcessGroupHCCL::_allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) {
  return launch(OpType::_ALLGATHER_BASE, {all_gather_into_tensor_request(output, input, size_)}, options.asyncOp);
}

WorkPtr ProcessGroupHCCL::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                          const c10d::AllgatherOptions& options) {
  check_pairs("all_gather_into_tensor", outputs.size(), inputs.size());
  std::vector<Request> requests;
  requests.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    requests.push_back(all_gather_into_tensor_request(outputs[i], inputs[i], size_));
  }
  return launch(OpType::COALESCED, std::move(requests), options.asyncOp);
}

WorkPtr ProcessGroupHCCL::allgather_uneven(const Tensor& output, const Tensor& input, const Sizes& rows) {
  const char* name = "all_gather_into_tensor";
  const Sizes shares = rows_of(name, output, rows, size_);
  check_own_part(name, elements_in(output, shares[rank_]), input);
  const auto run = [shares](Communicator& all, const char* op, Aliased to, Aliased from) {
    all.all_gather(op, to[0].split_with_sizes(shares), from[0]);
  };
  return launch(OpType::_ALLGATHER_BASE, {{name, {output}, {input}, run}}, /*asynchronous=*/true);
}

WorkPtr ProcessGroupHCCL::reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& options) {
  const char* name = "reduce_scatter";
  const Tensors& parts = only(name, inputs);
  const Reduce reduce = parse_reduction(name, options.reduceOp, only(name, outputs));
  const bool alike = !parts.empty() &&
                     std::ranges::all_of(parts, [&](const Tensor& part) { return part.sizes() == parts[0].sizes(); });
  const bool recut = alike && (std::ssize(parts) != size_ || parts[0].numel() != outputs[0].numel());
  if (!recut) {
    check_own_part(name, one_for_each_rank(name, parts)[rank_].numel(), outputs[0]);
  }
  const auto run = [reduce, recut](Communicator& all, const char* op, Aliased to, Aliased from) {
    all.reduce_scatter(op, to[0], recut ? cut_anew(from, all.size(), to[0].numel()) : from.vec(), reduce);
  };
  return launch(OpType::REDUCE_SCATTER, {{name, outputs, parts, run, name_of(reduce)}}, options.asyncOp);
}

WorkPtr ProcessGroupHCCL::_reduce_scatter_base(Tensor& output, Tensor& input,
                                               const c10d::ReduceScatterOptions& options) {
  return launch(OpType::_REDUCE_SCATTER_BASE, {reduce_scatter_tensor_request(output, input, options.reduceOp, size_)},
                options.asyncOp);
}

WorkPtr ProcessGroupHCCL::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                          const c10d::ReduceScatterOptions& options) {
  check_pairs("reduce_scatter_tensor", outputs.size(), inputs.size());
  std::vector<Request> requests;
  requests.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    requests.push_back(reduce_scatter_tensor_request(outputs[i], inputs[i], options.reduceOp, size_));
  }
  return launch(OpType::COALESCED, std::move(requests), options.asyncOp);
}

WorkPtr ProcessGroupHCCL::reduce_scatter_uneven(const Tensor& output, const Tensor& input, const Sizes& rows,
                                                const c10d::ReduceScatterOptions& options) {
  const char* name = "reduce_scatter_tensor";
  const Sizes shares = rows_of(name, input, rows, size_);
  check_own_part(name, elements_in(input, shares[rank_]), output);
  const Reduce reduce = parse_reduction(name, options.reduceOp, input);
  const auto run = [shares, reduce](Communicator& all, const char* op, Aliased to, Aliased from) {
    all.reduce_scatter(op, to[0], from[0].split_with_sizes(shares), reduce);
  };
  return launch(OpType::_REDUCE_SCATTER_BASE, {{name, {output}, {input}, run, name_of(reduce)}}, /*asynchronous=*/true);
}

WorkPtr ProcessGroupHCCL::gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  const char* name = "gather";
  const int root = checked_rank(name, options.rootRank);
  const Tensor& input = only(name, inputs);
  const Tensors parts = root == rank_ ? one_for_each_rank(name, only(name, outputs)) : Tensors();
  check_own_part(name, (root == rank_ ? parts[rank_] : input).numel(), input);
  const auto run = [root](Communicator& all, const char* op, Aliased to, Aliased from) {
    all.all_to_all(op, to.empty() ? Tensors(all.size()) : to.vec(), only_at(root, from[0], all.size()), root);
  };
  return launch(OpType::GATHER, {{name, parts, {input}, run}}, options.asyncOp);
}

WorkPtr ProcessGroupHCCL::scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) {
  const char* name = "scatter";
  const int root = checked_rank(name, options.rootRank);
  const Tensor& output = only(name, outputs);
  const Tensors parts = root == rank_ ? one_for_each_rank(name, only(name, inputs)) : Tensors();
  check_own_part(name, (root == rank_ ? parts[rank_] : output).numel(), output);
  const auto run = [root](Communicator& all, const char* op, Aliased to, Aliased from) {
    all.all_to_all(op, only_at(root, to[0], all.size()), from.empty() ? Tensors(all.size()) : from.vec(), root);
  };
  return launch(OpType::SCATTER, {{name, {output}, parts, run}}, options.asyncOp);
}

WorkPtr ProcessGroupHCCL::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  const char* name = "all_to_all";
  check_own_part(name, one_for_each_rank(name, outputs)[rank_].numel(), one_for_each_rank(name, inputs)[rank_]);
  const auto run = [](Communicator& all, const char* op, Aliased to, Aliased from) { all.all_to_all(op, to, from); };
  return launch(OpType::ALLTOALL, {{name, outputs, inputs, run}}, options.asyncOp);
}

WorkPtr ProcessGroupHCCL::alltoall_base(Tensor& output, Tensor& input, Sizes& output_rows, Sizes& input_rows,
                                        const c10d::AllToAllOptions& options) {
  const char* name = "all_to_all_single";
  const Sizes received = rows_of(name, output, output_rows, size_);
  const Sizes sent = rows_of(name, input, input_rows, size_);
  TORCH_CHECK(elements_in(output, received[rank_]) == elements_in(input, sent[rank_]), name,
              ": Tensors are not equal in size: this rank keeps ", sent[rank_], " rows of ", input.sizes(), " in ",
              received[rank_], " of ", output.sizes());
  const auto run = [received, sent](Communicator& all, const char* op, Aliased to, Aliased from) {
    all.all_to_all(op, to[0].split_with_sizes(received), from[0].split_with_sizes(sent));
  };
  return launch(OpType::ALLTOALL_BASE, {{name, {output}, {input}, run}}, options.asyncOp);
}

WorkPtr ProcessGroupHCCL::send(Tensors& tensors, int peer, int /*tag*/) {
  checked_rank("send", peer);
  const auto run = [peer](Communicator& all, const char*, Aliased, Aliased from) { all.send(from[0], peer); };
  return launch(OpType::SEND, {{"send", {}, {only("send", tensors)}, run, "", peer}}, /*asynchronous=*/true);
}

WorkPtr ProcessGroupHCCL::recv(Tensors& tensors, int peer, int /*tag*/) {
  checked_rank("recv", peer);
  const auto run = [peer](Communicator& all, const char* op, Aliased to, Aliased) { all.receive(op, to[0], peer); };
  return launch(OpType::RECV, {{"recv", {only("recv", tensors)}, {}, run, "", peer}}, /*asynchronous=*/true);
}

WorkPtr ProcessGroupHCCL::recvAnysource(Tensors& /*tensors*/, int /*tag*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false,
                              "ProcessGroupHCCL does not support recv from any source: name the sender with src");
}

}  // namespace torch_npu::distributed

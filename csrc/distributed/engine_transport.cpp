#include "distributed/engine_transport.h"

#include <array>
#include <deque>

namespace torch_npu::distributed {
namespace {

using at::Tensor;

// Gloo lacks several dtypes even for plain copies.
Tensor bytes_of(const Tensor& tensor) { return tensor.as_strided({tensor.numel()}, {1}).view(at::kByte); }

std::vector<int64_t> in_bytes(c10::IntArrayRef counts, const Tensor& tensor) {
  std::vector<int64_t> bytes = counts.vec();
  std::ranges::for_each(bytes, [&](int64_t& count) { count *= tensor.element_size(); });
  return bytes;
}

// Gloo has no connection from a rank to itself.
class Mailbox {
 public:
  void put(Tensor message) {
    const std::scoped_lock lock(mutex_);
    messages_.push_back(std::move(message));
    arrived_.notify_one();
  }

  Tensor take(std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    if (!arrived_.wait_for(lock, timeout, [&] { return !messages_.empty(); })) {
      throw std::runtime_error("This rank sent nothing to itself.");
    }
    Tensor message = std::move(messages_.front());
    messages_.pop_front();
    return message;
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<Tensor> messages_;
};

class EngineTransport final : public Transport {
 public:
  EngineTransport(c10::intrusive_ptr<c10d::Backend> backend, std::chrono::milliseconds timeout)
      : backend_(std::move(backend)), timeout_(timeout) {}

  int rank() const override { return backend_->getRank(); }
  int size() const override { return backend_->getSize(); }

  void set_timeout(std::chrono::milliseconds timeout) override { backend_->setTimeout(timeout_ = timeout); }

  // Gloo has the half types too, but rounds after each rank.
  bool reduces(at::ScalarType dtype) const override {
    return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kInt || dtype == at::kLong;
  }

  void all_reduce(const Tensor& tensor, Reduction reduction) override {
    using Op = c10d::ReduceOp;
    constexpr std::array kOps = {Op::SUM, Op::PRODUCT, Op::MIN, Op::MAX, Op::BAND, Op::BOR, Op::BXOR};
    std::vector tensors = {tensor};
    c10d::AllreduceOptions options;
    options.reduceOp = kOps.at(static_cast<size_t>(reduction));
    if (tensor.numel() > 0) {
      backend_->allreduce(tensors, options)->wait();
    }
  }

  void broadcast(const Tensor& tensor, int root) override {
    if (tensor.numel() > 0) {
      std::vector tensors = {bytes_of(tensor)};
      backend_->broadcast(tensors, {.rootRank = root})->wait();
    }
  }

  // Gloo's own all-gather goes through a temporary of the output's size, so each rank broadcasts a large part instead.
  void all_gather(const Tensor& output, const Tensor& input) override {
    constexpr size_t kLargeBytes = size_t{1} << 18;
    if (input.numel() == 0) {
      return;
    }
    Tensor to = bytes_of(output);
    Tensor from = bytes_of(input);
    if (input.nbytes() < kLargeBytes) {
      backend_->_allgather_base(to, from)->wait();
      return;
    }
    const std::vector<Tensor> parts = to.chunk(size());
    if (parts[rank()].const_data_ptr() != from.const_data_ptr()) {
      parts[rank()].copy_(from);
    }
    for (int root = 0; root < size(); ++root) {
      broadcast(parts[root], root);
    }
  }

  void all_to_all(const Tensor& output, const Tensor& input, c10::IntArrayRef output_counts,
                  c10::IntArrayRef input_counts) override {
    Tensor to = bytes_of(output);
    Tensor from = bytes_of(input);
    std::vector<int64_t> to_counts = in_bytes(output_counts, output);
    std::vector<int64_t> from_counts = in_bytes(input_counts, input);
    backend_->alltoall_base(to, from, to_counts, from_counts)->wait();
  }

  void send(const Tensor& tensor, int peer) override {
    if (peer == rank()) {
      to_self_.put(bytes_of(tensor).clone());
      return;
    }
    std::vector tensors = {bytes_of(tensor)};
    backend_->send(tensors, peer, /*tag=*/0)->wait();
  }

  void receive(const Tensor& tensor, int peer) override {
    if (peer == rank()) {
      const Tensor sent = to_self_.take(timeout_);
      TORCH_CHECK(sent.nbytes() == tensor.nbytes(), "recv: expected ", tensor.nbytes(),
                  " bytes from this rank itself, but it sent ", sent.nbytes());
      bytes_of(tensor).copy_(sent);
      return;
    }
    std::vector tensors = {bytes_of(tensor)};
    backend_->recv(tensors, peer, /*tag=*/0)->wait();
  }

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
  std::atomic<std::chrono::milliseconds> timeout_;
  Mailbox to_self_;
};

}  // namespace

std::unique_ptr<Transport> make_transport(c10::intrusive_ptr<c10d::Backend> backend,
                                          std::chrono::milliseconds timeout) {
  return std::make_unique<EngineTransport>(std::move(backend), timeout);
}

}  // namespace torch_npu::distributed

#include "distributed/engine_transport.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <deque>
#include <map>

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
    if (input.nbytes() < kLargeBytes || !input.is_cpu()) {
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

// A transport, and the device on which it takes tensors. Those from elsewhere go through copies.
struct Route {
  Transport& transport;
  c10::Device device;

  Tensor with(const Tensor& input) const { return input.to(device); }

  // Calls `transfer` with a tensor on the device that stands for `output`, and has its values if they are `needed`.
  template <class Transfer>
  void into(const Tensor& output, bool needed, Transfer transfer) const {
    if (output.device() == device) {
      return transfer(output);
    }
    const Tensor staged = needed ? with(output) : at::empty_like(output, output.options().device(device));
    transfer(staged);
    output.copy_(staged);
  }
};

// Links are made at their first use, since programs choose their device after they have joined the group.
//
// NCCL takes calls from one thread at a time, and runs both directions between two ranks on one stream, where a send
// would wait behind a receive. So each direction has a link of its own, and only one lane uses it. Its two ends first
// meet on the host: a kernel that waited on the GPU for its peer would hold up all that synchronizes that GPU.
class LinkingTransport final : public Transport {
 public:
  LinkingTransport(c10::intrusive_ptr<c10d::Backend> host, MakeLink make_link, std::chrono::milliseconds timeout)
      : host_backend_(host), host_(std::move(host), timeout), make_link_(std::move(make_link)), timeout_(timeout) {}

  int rank() const override { return host_.rank(); }
  int size() const override { return host_.size(); }
  bool reduces(at::ScalarType dtype) const override { return host_.reduces(dtype); }

  void set_timeout(std::chrono::milliseconds timeout) override {
    host_.set_timeout(timeout_ = timeout);
    for (const auto& backend : linked_backends()) {
      backend->setTimeout(timeout);
    }
  }

  // In the same order on all ranks.
  void shut_down() override {
    for (const auto& backend : linked_backends()) {
      backend->shutdown();
    }
  }

  // NCCL has no bitwise reductions.
  void all_reduce(const Tensor& tensor, Reduction reduction) override {
    const bool bitwise = reduction == Reduction::kAnd || reduction == Reduction::kOr || reduction == Reduction::kXor;
    const Route route = bitwise ? through_host() : route_of(tensor, kAllRanks);
    route.into(tensor, /*needed=*/true, [&](const Tensor& staged) { route.transport.all_reduce(staged, reduction); });
  }

  void broadcast(const Tensor& tensor, int root) override {
    const Route route = route_of(tensor, kAllRanks);
    const auto transfer = [&](const Tensor& staged) { route.transport.broadcast(staged, root); };
    root == rank() ? transfer(route.with(tensor)) : route.into(tensor, /*needed=*/false, transfer);
  }

  void all_gather(const Tensor& output, const Tensor& input) override {
    const Route route = route_of(output, kAllRanks);
    route.into(output, /*needed=*/false,
               [&](const Tensor& staged) { route.transport.all_gather(staged, route.with(input)); });
  }

  void all_to_all(const Tensor& output, const Tensor& input, c10::IntArrayRef output_counts,
                  c10::IntArrayRef input_counts) override {
    const Route route = route_of(output, kAllRanks);
    route.into(output, /*needed=*/false, [&](const Tensor& staged) {
      route.transport.all_to_all(staged, route.with(input), output_counts, input_counts);
    });
  }

  void send(const Tensor& tensor, int peer) override {
    const Route route = route_of(tensor, {rank(), peer});
    route.transport.send(route.with(tensor), &route.transport == &host_ ? peer : kReceiver);
  }

  void receive(const Tensor& tensor, int peer) override {
    const Route route = route_of(tensor, {peer, rank()});
    route.into(tensor, /*needed=*/false, [&](const Tensor& staged) {
      route.transport.receive(staged, &route.transport == &host_ ? peer : kSender);
    });
  }

 private:
  using Ends = std::pair<int, int>;  // sender and receiver

  static constexpr Ends kAllRanks = {-1, -1};
  static constexpr int kSender = 0;  // the ranks within a link between two
  static constexpr int kReceiver = 1;

  struct Link {
    c10::intrusive_ptr<c10d::Backend> backend;  // null if there can be none
    std::unique_ptr<Transport> transport;
    c10::Device device;
  };

  Route through_host() { return {host_, c10::kCPU}; }

  Route route_of(const Tensor& tensor, Ends ends) {
    const bool is_pair = ends != kAllRanks;
    if (tensor.is_cpu() || (is_pair && (ends.first == ends.second || tensor.numel() == 0))) {
      return through_host();
    }
    const Link* link = find_link(ends);
    if (is_pair && (link == nullptr || link->backend)) {
      meet(ends);
    }
    link = link != nullptr ? link : &add_link(ends, tensor.device());
    return link->backend ? Route{*link->transport, link->device} : through_host();
  }

  // Gloo's send returns only once the receive has been posted.
  void meet(Ends ends) {
    constexpr int kTag = 1;
    std::vector token = {at::zeros({1}, at::kByte)};
    (ends.first == rank() ? host_backend_->send(token, ends.second, kTag)
                          : host_backend_->recv(token, ends.first, kTag))
        ->wait();
  }

  const Link* find_link(Ends ends) {
    const std::scoped_lock lock(mutex_);
    const auto entry = links_.find(ends);
    return entry != links_.end() ? &entry->second : nullptr;
  }

  const Link& add_link(Ends ends, c10::Device device) {
    const auto backend = ends == kAllRanks
                             ? make_link_("all", rank(), size(), device, timeout_)
                             : make_link_(c10::str(ends.first, " to ", ends.second),
                                          ends.first == rank() ? kSender : kReceiver, 2, device, timeout_);
    const std::scoped_lock lock(mutex_);
    return links_.emplace(ends, Link{backend, backend ? make_transport(backend, timeout_) : nullptr, device})
        .first->second;
  }

  std::vector<c10::intrusive_ptr<c10d::Backend>> linked_backends() {
    const std::scoped_lock lock(mutex_);
    std::vector<c10::intrusive_ptr<c10d::Backend>> backends;
    for (const auto& [ends, link] : links_) {
      if (link.backend) {
        backends.push_back(link.backend);
      }
    }
    return backends;
  }

  c10::intrusive_ptr<c10d::Backend> host_backend_;
  EngineTransport host_;
  MakeLink make_link_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::mutex mutex_;
  std::map<Ends, Link> links_;
};

}  // namespace

std::unique_ptr<Transport> make_transport(c10::intrusive_ptr<c10d::Backend> backend,
                                          std::chrono::milliseconds timeout) {
  return std::make_unique<EngineTransport>(std::move(backend), timeout);
}

std::unique_ptr<Transport> make_linking_transport(c10::intrusive_ptr<c10d::Backend> host, MakeLink make_link,
                                                  std::chrono::milliseconds timeout) {
  return std::make_unique<LinkingTransport>(std::move(host), std::move(make_link), timeout);
}

}  // namespace torch_npu::distributed

// The few transfers that everything else is made of, on contiguous engine or host tensors. When one returns it is done,
// or queued on the engine's current stream.
#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>

namespace torch_npu::distributed {

enum class Reduction : int8_t { kSum, kProduct, kMin, kMax, kAnd, kOr, kXor };

// Only all_reduce looks at dtypes; the others move bytes.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual void set_timeout(std::chrono::milliseconds timeout) = 0;

  // After the last transfer of a group that ends in good order. It may wait for the other ranks.
  virtual void shut_down() {}

  virtual bool reduces(at::ScalarType dtype) const = 0;
  virtual void all_reduce(const at::Tensor& tensor, Reduction reduction) = 0;
  virtual void broadcast(const at::Tensor& tensor, int root) = 0;
  virtual void all_gather(const at::Tensor& output, const at::Tensor& input) = 0;

  // The counts are of elements, for each rank in turn.
  virtual void all_to_all(const at::Tensor& output, const at::Tensor& input, c10::IntArrayRef output_counts,
                          c10::IntArrayRef input_counts) = 0;

  // Safe beside the others, and beside each other for different peers or directions.
  virtual void send(const at::Tensor& tensor, int peer) = 0;
  virtual void receive(const at::Tensor& tensor, int peer) = 0;
};

}  // namespace torch_npu::distributed

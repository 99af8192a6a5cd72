// The engine tensors that stand for the npu tensors of one operator call.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "bridge/pair_list.h"

namespace torch_npu {

// Each call has aliases of its own: relabelling the caller's tensors would break under exceptions and threads.
// Arguments that share a storage, or are one tensor, still do as aliases, so PyTorch's overlap checks hold.
// A compound tensor is aliased part by part. Needs an EngineScope.
class Aliases {
 public:
  explicit Aliases(c10::DeviceIndex index) : index_(index) {}
  Aliases(const Aliases&) = delete;
  Aliases& operator=(const Aliases&) = delete;
  ~Aliases();

  // Copy-on-write memory moves when first written, so ask for the written arguments first.
  at::Tensor alias(at::Tensor npu, bool written);

  // Carries new sizes, grown memory and writes to unpacked copies back to the npu tensors.
  void write_back();

  // An operator's result as an npu tensor, with no copy if nothing else holds its memory. Call after write_back.
  at::Tensor adopt(at::Tensor result);

  // Whether `tensor` is, or is a view of, one of the aliases.
  bool stands_for_npu(const at::Tensor& tensor) const;

 private:
  struct StoragePair {
    c10::Storage npu;
    c10::Storage engine;
    bool written;
    uint64_t packings;  // of a private format: its packing_count when it was unpacked
  };

  struct TensorPair {
    at::Tensor npu;
    at::Tensor engine;
    bool written;
  };

  at::Tensor make_alias(const at::Tensor& npu, bool written);
  at::Tensor alias_compound(at::Tensor npu, bool written);
  void write_back(StoragePair& pair);

  // Makes `target`, or a new tensor if it is undefined, the npu form of the compound engine tensor `source`.
  at::Tensor adopt_compound(at::Tensor source, at::Tensor target);

  c10::DeviceIndex index_;
  PairList<StoragePair> storages_;
  PairList<TensorPair> tensors_;  // dense ones, the parts of compounds among them
  std::vector<TensorPair> compounds_;
};

}  // namespace torch_npu

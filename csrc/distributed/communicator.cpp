#include "distributed/communicator.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <ATen/ops/tensor.h>

#include <array>
#include <numeric>

#include "distributed/agreement.h"
#include "runtime/device.h"
#include "runtime/stream.h"

namespace torch_npu::distributed {
namespace {

using at::Tensor;
using Tensors = Communicator::Tensors;
using Counts = std::vector<int64_t>;

Counts counts_of(Tensors tensors) {
  Counts counts;
  for (const Tensor& tensor : tensors) {
    counts.push_back(tensor.defined() ? tensor.numel() : 0);
  }
  return counts;
}

int64_t total(const Counts& counts) { return std::accumulate(counts.begin(), counts.end(), int64_t{0}); }

bool is_plain(const Tensor& tensor) { return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg(); }

// One flat view of them all if they lie one after the other in memory, as the chunks of a tensor do; else undefined.
Tensor joined_in_place(Tensors parts) {
  Tensor first;
  int64_t count = 0;
  for (const Tensor& part : parts) {
    if (!part.defined() || part.numel() == 0) {
      continue;
    }
    first = first.defined() ? first : part;
    if (!is_plain(part) || !part.is_alias_of(first) || part.storage_offset() != first.storage_offset() + count) {
      return {};
    }
    count += part.numel();
  }
  return first.defined() ? first.as_strided({count}, {1}) : first;
}

// The elements of some tensors as one flat tensor, which is a copy only where it must be.
class Packed {
 public:
  Packed(Tensors parts, const Tensor& like)
      : parts_(parts.vec()), flat_(joined_in_place(parts)), copied_(!flat_.defined()) {
    if (copied_) {
      flat_ = at::empty({total(counts_of(parts))}, like.options());
    }
  }

  const Tensor& flat() const { return flat_; }

  const Tensor& load() const {
    for_each_copy([](const Tensor& part, const Tensor& copy) { copy.copy_(part); });
    return flat_;
  }

  void store() const {
    for_each_copy([](const Tensor& part, const Tensor& copy) { part.copy_(copy); });
  }

 private:
  template <class Visit>
  void for_each_copy(Visit visit) const {
    int64_t offset = 0;
    for (const Tensor& part : parts_) {
      if (copied_ && part.defined()) {
        visit(part, flat_.narrow(0, offset, part.numel()).view(part.sizes()));
        offset += part.numel();
      }
    }
  }

  std::vector<Tensor> parts_;
  Tensor flat_;
  bool copied_;
};

Tensor apart_from(const Tensor& input, const Tensor& output) {
  return input.is_alias_of(output) ? input.clone() : input;
}

at::ScalarType accumulator_of(at::ScalarType dtype) {
  return c10::isReducedFloatingType(dtype) ? at::kFloat : c10::isIntegralType(dtype, true) ? at::kLong : dtype;
}

void combine(Tensor& sum, const Tensor& next, Reduction reduction) {
  switch (reduction) {
    case Reduction::kSum:
      sum.add_(next);
      break;
    case Reduction::kProduct:
      sum.mul_(next);
      break;
    case Reduction::kMin:
      at::minimum_out(sum, sum, next);
      break;
    case Reduction::kMax:
      at::maximum_out(sum, sum, next);
      break;
    case Reduction::kAnd:
      sum.bitwise_and_(next);
      break;
    case Reduction::kOr:
      sum.bitwise_or_(next);
      break;
    case Reduction::kXor:
      sum.bitwise_xor_(next);
      break;
  }
}

void average(const Tensor& sum, int64_t count) {
  c10::isIntegralType(sum.scalar_type(), true) ? sum.div_(count, "trunc") : sum.div_(count);
}

// Reduces the rows of [ranks, n] into the flat `output`, a piece at a time: one that fits the host's cache, or is worth
// a kernel launch elsewhere.
void reduce_rows(const Tensor& rows, const Tensor& output, const Reduce& reduce) {
  const int64_t most = rows.is_cpu() ? 1 << 15 : 1 << 22;
  const at::ScalarType wide = accumulator_of(rows.scalar_type());
  // As int64, unsigned values compare rightly once their top bit is flipped.
  const bool flips =
      rows.scalar_type() == at::kUInt64 && (reduce.reduction == Reduction::kMin || reduce.reduction == Reduction::kMax);
  constexpr int64_t kTopBit = std::numeric_limits<int64_t>::min();
  for (int64_t first = 0; first < output.numel(); first += most) {
    const int64_t count = std::min(most, output.numel() - first);
    const Tensor piece = rows.narrow(1, first, count).to(wide);
    if (flips) {
      piece.bitwise_xor_(kTopBit);
    }
    Tensor sum = piece[0];
    for (int64_t row = 1; row < piece.size(0); ++row) {
      combine(sum, piece[row], reduce.reduction);
    }
    if (flips) {
      sum.bitwise_xor_(kTopBit);
    }
    if (reduce.averages) {
      average(sum, piece.size(0));
    }
    output.narrow(0, first, count).copy_(sum);
  }
}

std::string with_root(const std::string& call, int root) {
  return root == Communicator::kEveryRank ? call : c10::str(call, " with root ", root);
}

}  // namespace

std::string name_of(const Reduce& reduce) {
  constexpr std::array kNames = {"SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"};
  return reduce.averages           ? "AVG"
         : reduce.factor.defined() ? "PREMUL_SUM"
                                   : kNames.at(static_cast<size_t>(reduce.reduction));
}

void Communicator::verify(std::string call, const Tensor& example, Counts sends, Counts expects) {
  if (verifies_ && size() > 1) {
    call.append(" of ").append(c10::getDtypeNames(example.scalar_type()).first);
    agree(*transport_, {std::move(call), c10::str(" ", example.sizes()), std::move(sends), std::move(expects)});
  }
}

void Communicator::barrier(const char* op) {
  const Counts nothing(size());
  synchronize_queue(current_stream(current_device()));
  agree(*transport_, {op, "", nothing, nothing});
}

void Communicator::broadcast(const char* op, const Tensor& tensor, int root) {
  verify(with_root(op, root), tensor, Counts(size(), tensor.numel()), Counts(size(), tensor.numel()));
  const Packed packed(tensor, tensor);
  transport_->broadcast(rank() == root ? packed.load() : packed.flat(), root);
  if (rank() != root) {
    packed.store();
  }
}

void Communicator::all_reduce(const char* op, const Tensor& tensor, const Reduce& reduce, int root) {
  const Counts counts(size(), tensor.numel());
  verify(with_root(c10::str(op, " ", name_of(reduce)), root), tensor, counts, counts);
  const Packed packed(root == kEveryRank || root == rank() ? tensor : tensor.clone(), tensor);
  const Tensor& flat = packed.load();
  // A transport rounds half types after each rank, which for a sum of two is once too.
  const bool one_addition =
      size() == 2 && reduce.reduction == Reduction::kSum && !reduce.averages && !reduce.factor.defined();
  if (transport_->reduces(flat.scalar_type()) ||
      (one_addition && (flat.scalar_type() == at::kHalf || flat.scalar_type() == at::kBFloat16))) {
    transport_->all_reduce(reduce.factor.defined() ? flat.mul_(reduce.factor) : flat, reduce.reduction);
    if (reduce.averages) {
      average(flat, size());
    }
  } else {
    const std::vector<Tensor> parts = flat.tensor_split(size());
    reduce_parts(parts[rank()], parts, reduce);
    gather_parts(parts, parts[rank()]);
  }
  packed.store();
}

void Communicator::all_gather(const char* op, Tensors outputs, const Tensor& input) {
  verify(op, input, Counts(size(), input.numel()), counts_of(outputs));
  gather_parts(outputs, input);
}

void Communicator::reduce_scatter(const char* op, const Tensor& output, Tensors inputs, const Reduce& reduce) {
  verify(c10::str(op, " ", name_of(reduce)), output, counts_of(inputs), Counts(size(), output.numel()));
  reduce_parts(output, inputs, reduce);
}

void Communicator::all_to_all(const char* op, Tensors outputs, Tensors inputs, int root) {
  const auto defined = [](const Tensor& tensor) { return tensor.defined(); };
  const Tensor& example = *std::ranges::find_if(std::ranges::any_of(inputs, defined) ? inputs : outputs, defined);
  verify(with_root(op, root), example, counts_of(inputs), counts_of(outputs));
  const Packed sent(inputs, example);
  const Packed received(outputs, example);
  transport_->all_to_all(received.flat(), apart_from(sent.load(), received.flat()), counts_of(outputs),
                         counts_of(inputs));
  received.store();
}

void Communicator::gather_parts(Tensors outputs, const Tensor& input) {
  const Counts counts = counts_of(outputs);
  const Packed sent(input, input);
  const Packed received(outputs, input);
  if (std::ranges::count(counts, input.numel()) == size()) {
    // The transport copes with an input that is this rank's own part of the output, but with no other overlap.
    const Tensor& own = sent.load();
    const bool in_place = own.storage_offset() == received.flat().storage_offset() + rank() * own.numel();
    transport_->all_gather(received.flat(), in_place ? own : apart_from(own, received.flat()));
  } else {
    const std::vector<Tensor> parts = received.flat().split_with_sizes(counts);
    parts[rank()].copy_(apart_from(sent.load(), received.flat()));
    for (int root = 0; root < size(); ++root) {
      transport_->broadcast(parts[root], root);
    }
  }
  received.store();
}

// Each rank reduces its own part, which moves half of what an all-reduce would.
void Communicator::reduce_parts(const Tensor& output, Tensors inputs, const Reduce& reduce) {
  const Packed sent(inputs, output);
  const Tensor rows = at::empty({size(), output.numel()}, output.options());
  transport_->all_to_all(rows, reduce.factor.defined() ? sent.load().mul(reduce.factor) : sent.load(),
                         Counts(size(), output.numel()), counts_of(inputs));
  const Packed result(output, output);
  reduce_rows(rows, result.flat(), reduce);
  result.store();
}

// A header of dtype and size goes first.
void Communicator::send(const Tensor& tensor, int peer) {
  if (verifies_) {
    const std::array header = {static_cast<int64_t>(tensor.scalar_type()), tensor.numel()};
    transport_->send(at::tensor(header, at::kLong), peer);
  }
  transport_->send(Packed(tensor, tensor).load(), peer);
}

void Communicator::receive(const char* op, const Tensor& tensor, int peer) {
  if (verifies_) {
    const Tensor header = at::empty({2}, at::kLong);
    transport_->receive(header, peer);
    const auto dtype = static_cast<at::ScalarType>(header[0].item<int64_t>());
    const auto count = header[1].item<int64_t>();
    if (dtype != tensor.scalar_type() || count != tensor.numel()) {
      transport_->receive(at::empty({count}, tensor.options().dtype(dtype)), peer);  // which lets the sender go on
      TORCH_CHECK(false, "Detected a mismatch: rank ", rank(), " called ", op, " for ", tensor.numel(), " elements of ",
                  c10::getDtypeNames(tensor.scalar_type()).first, ", but rank ", peer, " sent ", count, " of ",
                  c10::getDtypeNames(dtype).first);
    }
  }
  const Packed packed(tensor, tensor);
  transport_->receive(packed.flat(), peer);
  packed.store();
}

}  // namespace torch_npu::distributed

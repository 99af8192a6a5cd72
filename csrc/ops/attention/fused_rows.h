// Moves some sequences' rows between the core's [B, heads, positions, size] and the form that a fused kernel takes:
// [sequences, heads, length, size] if they have one length, and otherwise packed as [1, heads, all rows, size]. That
// is a view where the rows are evenly spaced, and otherwise one gather or scatter on the device.
#pragma once

#include <ATen/ops/arange.h>

#include <algorithm>

#include "ops/attention/core_parts.h"
#include "ops/attention/fused.h"
#include "ops/indices.h"

namespace torch_npu::ops::attention::fused {

class Rows {
 public:
  struct Range {
    int64_t entry;  // of the batch
    int64_t first;
    int64_t count;
  };

  // There is at least one range, and entries ascend.
  Rows(std::vector<Range> ranges, bool packed) : ranges_(std::move(ranges)), packed_(packed) {
    const Range& front = ranges_.front();
    for (const Range& range : ranges_) {
      level_ = level_ && range.first == front.first && range.entry == front.entry + std::ssize(starts_) - 1;
      adjoining_ = adjoining_ && range.first == front.first + total();
      starts_.push_back(total() + range.count);
    }
  }

  int64_t total() const { return starts_.back(); }

  Packing packing(const Tensor& like) const {
    return packed_ ? Packing{index_tensor(starts_, like, at::kInt), std::ranges::max(ranges_, {}, &Range::count).count}
                   : Packing{};
  }

  Tensor read(const Tensor& tensor) {
    const Tensor rows = view(tensor);
    return rows.defined() ? rows : from_tokens(indexed(tensor).index(indices(tensor)));
  }

  // `cache` is [pages, heads, page size, size].
  Tensor read_pages(const Tensor& cache, const Tensor& pages) {
    locate(cache);
    const int64_t size = cache.size(2);
    const Tensor page = pages.index({entries_, positions_.div(size, "floor")}).to(at::kLong);
    return from_tokens(cache.transpose(1, 2).index({page, positions_.remainder(size)}));
  }

  // The positions may be broadcast too.
  Tensor read_factors(const Tensor& given, int64_t positions) {
    const Tensor factors = with_four_dimensions(given);
    return factors.size(0) == 1 && factors.size(2) == 1
               ? factors
               : read(factors.size(2) == 1 ? factors.expand({-1, -1, positions, -1}) : factors);
  }

  void write(const Tensor& tensor, const Tensor& values) {
    if (const Tensor rows = view(tensor); rows.defined()) {
      rows.copy_(values);
    } else {
      indexed(tensor).index_put_(indices(tensor), values.to(tensor.scalar_type()).transpose(1, 2).flatten(0, 1));
    }
  }

  void clear(const Tensor& tensor) { write(tensor, tensor.new_zeros({1, 1, 1, 1})); }

 private:
  static bool is_shared(const Tensor& tensor) { return tensor.size(0) == 1 || tensor.stride(0) == 0; }

  // From [all rows, heads, size].
  Tensor from_tokens(const Tensor& tokens) const {
    return tokens.unflatten(0, {packed_ ? 1 : std::ssize(ranges_), -1}).transpose(1, 2);
  }

  Tensor view(const Tensor& tensor) const {
    const Range& front = ranges_.front();
    if (is_shared(tensor) && adjoining_) {
      return from_tokens(indexed(tensor).narrow(0, front.first, total()));
    }
    return level_ && !packed_ ? part(tensor, 0, front.entry, std::ssize(ranges_)).narrow(2, front.first, front.count)
                              : Tensor();
  }

  // The tensor with the dimensions that `indices` selects from in front.
  static Tensor indexed(const Tensor& tensor) {
    return is_shared(tensor) ? tensor[0].transpose(0, 1) : tensor.transpose(1, 2);
  }

  c10::List<OptionalTensor> indices(const Tensor& tensor) {
    locate(tensor);
    return is_shared(tensor) ? c10::List<OptionalTensor>{positions_} : c10::List<OptionalTensor>{entries_, positions_};
  }

  // The host sends three numbers for each sequence, and the device spells out the rows.
  void locate(const Tensor& like) {
    if (entries_.defined()) {
      return;
    }
    Indices numbers;
    for (size_t i = 0; i < ranges_.size(); ++i) {
      numbers.insert(numbers.end(), {ranges_[i].count, ranges_[i].entry, ranges_[i].first - starts_[i]});
    }
    const Tensor table = index_tensor(numbers, like).view({-1, 3}).t();
    const Tensor each = table.slice(0, 1).repeat_interleave(table[0], 1, total());
    entries_ = each[0];
    positions_ = each[1] + at::arange(total(), each.options());
  }

  std::vector<Range> ranges_;
  bool packed_;
  Indices starts_{0};
  bool level_ = true;      // the entries are neighbours, and have the same first row
  bool adjoining_ = true;  // each range begins where the last one ended
  Tensor entries_;
  Tensor positions_;
};

}  // namespace torch_npu::ops::attention::fused

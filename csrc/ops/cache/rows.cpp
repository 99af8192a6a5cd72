#include "ops/cache/rows.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/Parallel.h>
#include <ATen/ops/tensor.h>

#include <cstring>

namespace torch_npu::ops::cache {
namespace {

// Waking a thread takes about as long as copying this much.
constexpr int64_t kGrainBytes = 65536;

// The first of the trailing dimensions, from `limit` on, that are contiguous together.
int64_t contiguous_from(const Tensor& tensor, int64_t limit) {
  int64_t dim = tensor.dim();
  for (int64_t run = 1; dim > limit && (tensor.size(dim - 1) == 1 || tensor.stride(dim - 1) == run); --dim) {
    run *= tensor.size(dim - 1);
  }
  return dim;
}

// Where the bytes of a table's rows lie. A row is one or more contiguous runs.
class RowMap {
 public:
  explicit RowMap(const Table& table)
      : sizes_(table.tensor.sizes()),
        strides_(table.tensor.strides()),
        itemsize_(table.tensor.element_size()),
        depth_(table.depth) {
    const int64_t first = contiguous_from(table.tensor, depth_);
    run_bytes_ = c10::multiply_integers(sizes_.slice(first)) * itemsize_;
    runs_.resize(c10::multiply_integers(sizes_.slice(depth_, first - depth_)));
    for (size_t i = 0; i < runs_.size(); ++i) {
      runs_[i] = offset(static_cast<int64_t>(i), depth_, first);
    }
  }

  // Calls copy(offset in the table, offset in a contiguous row, bytes) for each run of a row.
  template <class Copy>
  void for_each_run(int64_t number, const Copy& copy) const {
    const int64_t start = offset(number, 0, depth_);
    for (size_t i = 0; i < runs_.size(); ++i) {
      copy(start + runs_[i], static_cast<int64_t>(i) * run_bytes_, run_bytes_);
    }
  }

 private:
  // In bytes, of the element that is numbered through dimensions [begin, end).
  int64_t offset(int64_t number, int64_t begin, int64_t end) const {
    int64_t elements = 0;
    for (int64_t dim = end - 1; dim > begin; --dim) {
      elements += number % sizes_[dim] * strides_[dim];
      number /= sizes_[dim];
    }
    return (elements + (begin < end ? number * strides_[begin] : 0)) * itemsize_;
  }

  c10::IntArrayRef sizes_;
  c10::IntArrayRef strides_;
  int64_t itemsize_;
  int64_t depth_;
  int64_t run_bytes_;
  Indices runs_;
};

// Whether each slice is one run that copying to or from the table cannot overlap.
bool has_separate_slices(const Tensor& tensor, const Table& table) {
  return contiguous_from(tensor, 1) == 1 && !tensor.is_alias_of(table.tensor);
}

// Indexing lacks the wider unsigned types.
Tensor indexable(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kUInt16:
      return tensor.view(at::kShort);
    case at::kUInt32:
      return tensor.view(at::kInt);
    case at::kUInt64:
      return tensor.view(at::kLong);
    default:
      return tensor;
  }
}

Tensor on_device_of(const Table& table, c10::IntArrayRef numbers) {
  return at::tensor(numbers, table.tensor.options().dtype(at::kLong));
}

// One index tensor for each of the table's leading dimensions.
c10::List<OptionalTensor> coordinates(const Table& table, const Tensor& numbers) {
  c10::List<OptionalTensor> list;
  for (int64_t dim = 0; dim < table.depth; ++dim) {
    const int64_t inner = c10::multiply_integers(table.tensor.sizes().slice(dim + 1, table.depth - dim - 1));
    list.push_back(numbers.div(inner, "floor").remainder(table.tensor.size(dim)));
  }
  return list;
}

}  // namespace

void check_writable(const char* op, const char* name, const Tensor& tensor) {
  TORCH_CHECK(at::has_internal_overlap(tensor) != at::MemOverlap::Yes, op, ": expected the elements of ", name,
              " not to share memory, but got strides ", tensor.sym_strides(), " for shape ", tensor.sym_sizes());
}

void check_index(const char* op, const char* name, int64_t value, int64_t first, int64_t last) {
  TORCH_CHECK_INDEX(value >= first && value <= last, op, ": expected an element of ", name, " to be in [", first, ", ",
                    last, "], but got ", value);
}

void check_slots(const char* op, const char* name, c10::IntArrayRef slots, const Table& table) {
  const int64_t rows = table.rows();
  for (size_t i = 0; i < slots.size(); ++i) {
    TORCH_CHECK_INDEX(slots[i] < rows, op, ": expected ", name, " to stay below the cache's ", rows, " slots, but got ",
                      slots[i], " at position ", i);
  }
}

void PlainRows::write(const Table& table, c10::IntArrayRef numbers, const Tensor& values) {
  if (table.tensor.numel() == 0) {
    return;
  }
  const Tensor all = on_device_of(table, numbers);
  const Tensor kept = all.ge(0).nonzero().squeeze(1);
  c10::DimVector shape(table.tensor.sizes().slice(table.depth - 1));
  shape[0] = kept.size(0);
  indexable(table.tensor)
      .index_put_(coordinates(table, all.index_select(0, kept)),
                  indexable(values).index_select(0, kept).reshape(shape));
}

void PlainRows::read(const Table& table, c10::IntArrayRef numbers, const Tensor& out) {
  if (out.numel() > 0) {
    const Tensor rows = indexable(table.tensor).index(coordinates(table, on_device_of(table, numbers)));
    indexable(out).copy_(rows.reshape(out.sizes()));
  }
}

void CopiedRows::write(const Table& table, c10::IntArrayRef numbers, const Tensor& values) {
  if (values.numel() == 0 || table.tensor.numel() == 0) {
    return;
  }
  const RowMap map(table);
  const Tensor slices = has_separate_slices(values, table) ? values : values.clone(at::MemoryFormat::Contiguous);
  const auto* from = static_cast<const std::byte*>(slices.const_data_ptr());
  const int64_t stride = slices.stride(0) * slices.element_size();
  auto* to = static_cast<std::byte*>(table.tensor.mutable_data_ptr());

  // Threads share out the destinations, in turns of a few rows, so that repeated numbers cannot race.
  constexpr int64_t kTurn = 16;
  const int64_t threads = std::clamp<int64_t>(slices.nbytes() / kGrainBytes, 1, at::get_num_threads());
  at::parallel_for(0, threads, 1, [&](int64_t begin, int64_t end) {
    for (size_t i = 0; i < numbers.size(); ++i) {
      const int64_t owner = numbers[i] / kTurn % threads;
      if (numbers[i] >= 0 && owner >= begin && owner < end) {
        map.for_each_run(numbers[i], [&](int64_t in_table, int64_t in_row, int64_t bytes) {
          std::memcpy(to + in_table, from + static_cast<int64_t>(i) * stride + in_row, bytes);
        });
      }
    }
  });
}

void CopiedRows::read(const Table& table, c10::IntArrayRef numbers, const Tensor& out) {
  if (out.numel() == 0) {
    return;
  }
  const RowMap map(table);
  const Tensor slices = has_separate_slices(out, table) ? out : new_output(out, out.sym_sizes());
  const auto* from = static_cast<const std::byte*>(table.tensor.const_data_ptr());
  const int64_t stride = slices.stride(0) * slices.element_size();
  auto* to = static_cast<std::byte*>(slices.mutable_data_ptr());
  const auto row_bytes = static_cast<int64_t>(out.nbytes()) / out.size(0);
  at::parallel_for(0, out.size(0), kGrainBytes / row_bytes + 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      map.for_each_run(numbers[i], [&](int64_t in_table, int64_t in_row, int64_t bytes) {
        std::memcpy(to + i * stride + in_row, from + in_table, bytes);
      });
    }
  });
  if (!slices.is_same(out)) {
    out.copy_(slices);
  }
}

}  // namespace torch_npu::ops::cache

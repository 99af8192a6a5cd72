#include "ops/cache/rows.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/Parallel.h>
#include <ATen/ops/tensor.h>

#include <cstring>
#include <unordered_set>

#include "kernels/cache.h"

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

Tensor as_separate_slices(const Tensor& values, const Table& table) {
  return has_separate_slices(values, table) ? values : values.clone(at::MemoryFormat::Contiguous);
}

// Adds dimensions [begin, end) on the outside, merged where their strides allow. False if they are too many.
bool extend(kernels::ByteLayout& layout, const Tensor& tensor, int64_t begin, int64_t end) {
  for (int64_t dim = end - 1; dim >= begin; --dim) {
    const int64_t size = tensor.size(dim);
    const int64_t stride = tensor.stride(dim) * tensor.element_size();
    if (size == 1) {
      continue;
    }
    if (const int last = layout.rank - 1; last >= 0 && stride == layout.sizes[last] * layout.strides[last]) {
      layout.sizes[last] *= size;
    } else if (layout.rank == kernels::ByteLayout::kMaxRank) {
      return false;
    } else {
      layout.sizes[layout.rank] = size;
      layout.strides[layout.rank++] = stride;
    }
  }
  layout.rank = std::max(layout.rank, 1);
  return true;
}

// A table as the GPU's kernels see it.
class GpuTable {
 public:
  explicit GpuTable(const Table& table) : table_(table), bytes_{1, {table.tensor.element_size()}, {1}} {
    const Tensor& tensor = table.tensor;
    suits_kernels_ = tensor.numel() > 0 && extend(rows_, tensor, 0, table.depth) &&
                     extend(bytes_, tensor, table.depth, tensor.dim());
  }

  bool suits_kernels() const { return suits_kernels_; }

  void write(Launcher& launcher, const kernels::Survey& survey, const Tensor& values) const {
    const Tensor slices = as_separate_slices(values, table_);
    void* to = table_.tensor.mutable_data_ptr();
    launcher.launch_on_gpu(kernels::ScatterRows{copy(slices, slices.const_data_ptr(), to), survey});
  }

  void read(c10::IntArrayRef numbers, const Tensor& slices) const {
    Launcher launcher(slices);
    void* to = slices.mutable_data_ptr();
    launcher.launch_on_gpu(
        kernels::GatherRows{copy(slices, table_.tensor.const_data_ptr(), to), launcher.table(numbers)});
  }

 private:
  kernels::RowCopy copy(const Tensor& slices, const void* from, void* to) const {
    return {rows_, bytes_, slices.size(0), slices.stride(0) * slices.element_size(), from, to};
  }

  const Table& table_;
  kernels::ByteLayout rows_{0, {1}, {0}};
  kernels::ByteLayout bytes_;
  bool suits_kernels_;
};

void read_on_cpu(const Table& table, c10::IntArrayRef numbers, const Tensor& slices) {
  const RowMap map(table);
  const auto* from = static_cast<const std::byte*>(table.tensor.const_data_ptr());
  const int64_t stride = slices.stride(0) * slices.element_size();
  auto* to = static_cast<std::byte*>(slices.mutable_data_ptr());
  const auto row_bytes = static_cast<int64_t>(slices.nbytes()) / slices.size(0);
  at::parallel_for(0, slices.size(0), kGrainBytes / row_bytes + 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      map.for_each_run(numbers[i], [&](int64_t in_table, int64_t in_row, int64_t bytes) {
        std::memcpy(to + i * stride + in_row, from + in_table, bytes);
      });
    }
  });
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
  // index_put_ leaves open which of two writes wins.
  Indices last_writes;
  std::unordered_set<int64_t> written;
  for (int64_t i = std::ssize(numbers) - 1; i >= 0; --i) {
    if (numbers[i] >= 0 && written.insert(numbers[i]).second) {
      last_writes.push_back(i);
    }
  }
  const Tensor all = on_device_of(table, numbers);
  const Tensor kept = on_device_of(table, last_writes);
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
  if (table.tensor.is_cuda()) {
    const GpuTable on_gpu(table);
    if (!on_gpu.suits_kernels()) {
      return PlainRows::write(table, numbers, values);
    }
    Launcher launcher(values);
    return launcher.survey_repeats(numbers,
                                   [&](const kernels::Survey& survey) { on_gpu.write(launcher, survey, values); });
  }
  const RowMap map(table);
  const Tensor slices = as_separate_slices(values, table);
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
  const Tensor slices = has_separate_slices(out, table) ? out : new_output(out, out.sym_sizes());
  if (!table.tensor.is_cuda()) {
    read_on_cpu(table, numbers, slices);
  } else if (const GpuTable on_gpu(table); on_gpu.suits_kernels()) {
    on_gpu.read(numbers, slices);
  } else {
    PlainRows::read(table, numbers, slices);
  }
  if (!slices.is_same(out)) {
    out.copy_(slices);
  }
}

bool try_write_on_gpu(const Tensor& slots, c10::ArrayRef<Write> writes) {
  if (slots.numel() == 0 ||
      !std::ranges::all_of(writes, [](const Write& write) { return GpuTable(write.table).suits_kernels(); })) {
    return false;
  }
  Launcher launcher(slots);
  const auto write_all = [&](const kernels::Survey& survey) {
    for (const Write& write : writes) {
      GpuTable(write.table).write(launcher, survey, write.values);
    }
  };
  const int64_t rows = writes.front().table.rows();
  return launcher.survey(slots, {INT64_MIN, rows - 1, rows, /*finds_repeats=*/true}, write_all).refused == 0;
}

}  // namespace torch_npu::ops::cache

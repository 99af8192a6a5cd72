// Moving rows in and out of a cache by number, which is what all scatter and gather operators come down to.
//
// An operator checks its arguments, turns its index tensors into validated row numbers, and only then moves anything.
#pragma once

#include "ops/indices.h"
#include "ops/launcher.h"
#include "ops/operator.h"

namespace torch_npu::ops::cache {

// Refuses a destination whose elements share memory.
void check_writable(const char* op, const char* name, const Tensor& tensor);

// Raises IndexError unless `value`, an element of the named argument, is in [first, last].
void check_index(const char* op, const char* name, int64_t value, int64_t first, int64_t last);

// Rows are numbered through the first `depth` dimensions of `tensor`, which may have any strides.
struct Table {
  int64_t rows() const { return c10::multiply_integers(tensor.sizes().slice(0, depth)); }

  Tensor tensor;
  int64_t depth;
};

// Refuses slots past the end of the table. Negative ones are padding.
void check_slots(const char* op, const char* name, c10::IntArrayRef slots, const Table& table);

// `values` and `out` have the table's dtype and one slice for each number, of as many elements as a row. Writing skips
// negative numbers, and of two writes to one row, the later wins.
struct PlainRows {
  static void write(const Table& table, c10::IntArrayRef numbers, const Tensor& values);
  static void read(const Table& table, c10::IntArrayRef numbers, const Tensor& out);
};

// The same by memcpy on the CPU, and by a kernel on a GPU.
struct CopiedRows {
  static void write(const Table& table, c10::IntArrayRef numbers, const Tensor& values);
  static void read(const Table& table, c10::IntArrayRef numbers, const Tensor& out);
};

struct Write {
  Table table;
  Tensor values;
};

// Writes to tables of as many rows at the same `slots`, without bringing those to the host. Returns false, having
// written nothing, if check_slots would refuse them or the kernel cannot follow the strides.
bool try_write_on_gpu(const Tensor& slots, c10::ArrayRef<Write> writes);

// Leaves only the checks of shapes and dtypes, which makes a shape function.
struct NoRows {};

template <class Rows>
constexpr bool kMoves = !std::is_same_v<Rows, NoRows>;

// Registers an operator that is a template over the three.
template <auto kShapes, auto kPlain, auto kCopied>
bool define(const std::string& schema) {
  return Operator(schema)
      .shapes<kShapes>()
      .template plain<kPlain>()
      .template cpu<kCopied>()
      .template cuda<on_gpu<kCopied>>()
      .done();
}

}  // namespace torch_npu::ops::cache

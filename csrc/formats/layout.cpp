#include "formats/layout.h"

#include <c10/util/accumulate.h>
#include <c10/util/safe_numerics.h>

#include <limits>

namespace torch_npu {
namespace {

constexpr int64_t kBlock = 16;

// Every private format is the same recipe: view the data as three dimensions or four, split some of them into
// (outer, inner) blocks, and store the resulting axes in another order.
struct Blocking {
  c10::DimVector sizes;
  c10::DimVector blocks;  // the inner size of each dimension; 1 where it is not split
  c10::DimVector order;   // slowest first; dimension d has the axes 2d (outer) and 2d + 1 (inner)

  int64_t outer(size_t dim) const { return sizes[dim] / blocks[dim] + (sizes[dim] % blocks[dim] != 0 ? 1 : 0); }
  int64_t axis_size(int64_t axis) const { return axis % 2 == 0 ? outer(axis / 2) : blocks[axis / 2]; }
};

Blocking blocking(const Layout& layout) {
  const c10::IntArrayRef sizes = layout.sizes;
  const size_t rank = sizes.size();
  const auto product = [&](size_t first, size_t last) {
    return c10::multiply_integers(sizes.begin() + first, sizes.begin() + last);
  };
  if (layout.format == Format::kFractalNZ) {  // batch, rows, columns -> batch, C1, R1, R0, C0
    const int64_t width = layout.itemsize == 1 ? 2 * kBlock : kBlock;
    return {{product(0, rank - 2), sizes[rank - 2], sizes[rank - 1]}, {1, kBlock, width}, {0, 1, 4, 2, 3, 5}};
  }
  if (base_format(layout.format) == Format::kNCHW) {  // below rank 4 the first dimension is C
    const c10::DimVector nchw =
        rank < 4 ? c10::DimVector{1, sizes[0], product(1, rank)} : c10::DimVector{sizes[0], sizes[1], product(2, rank)};
    return layout.format == Format::kNC1HWC0
               ? Blocking{nchw, {1, kBlock, 1}, {0, 1, 2, 4, 5, 3}}        // N C1 HW C0
               : Blocking{nchw, {kBlock, kBlock, 1}, {2, 4, 5, 0, 1, 3}};  // C1 HW N1 N0 C0
  }
  const c10::DimVector ncdhw{sizes[0], sizes[1], sizes[2], product(3, rank)};
  return layout.format == Format::kNDC1HWC0
             ? Blocking{ncdhw, {1, kBlock, 1, 1}, {0, 1, 4, 5, 2, 6, 7, 3}}        // N D C1 HW C0
             : Blocking{ncdhw, {kBlock, kBlock, 1, 1}, {4, 5, 2, 6, 7, 0, 1, 3}};  // D C1 HW N1 N0 C0
}

size_t checked_bytes(c10::IntArrayRef sizes, size_t itemsize) {
  uint64_t bytes = 0;
  const bool overflowed =
      c10::safe_multiplies_u64(sizes, &bytes) || c10::mul_overflows(bytes, uint64_t{itemsize}, &bytes);
  TORCH_CHECK(!overflowed && bytes <= std::numeric_limits<int64_t>::max(),
              "Storage size calculation overflowed with sizes=", sizes);
  return bytes;
}

// Elements move as bit patterns, so one path serves every dtype of a size.
at::Tensor as_words(const at::Tensor& bytes, size_t count, size_t itemsize) {
  const at::ScalarType word = itemsize == 1   ? at::kByte
                              : itemsize == 2 ? at::kShort
                              : itemsize == 4 ? at::kInt
                              : itemsize == 8 ? at::kLong
                                              : at::kComplexDouble;
  return bytes.narrow(0, 0, static_cast<int64_t>(count)).view(word);
}

// Calls `visit` with matching strided views of both orders. A dimension that does not fill its last block is
// visited as two parts, so no padded copy is ever made.
template <class Visit>
void for_each_part(const Layout& layout, const at::Tensor& dense, const at::Tensor& blocked, Visit visit) {
  if (layout.dense_bytes() == 0) {
    return;
  }
  const Blocking plan = blocking(layout);
  const size_t rank = plan.sizes.size();
  const at::Tensor dense_words = as_words(dense, layout.dense_bytes(), layout.itemsize);
  const at::Tensor blocked_words = as_words(blocked, layout.stored_bytes(), layout.itemsize);

  c10::DimVector dense_strides(2 * rank);
  c10::DimVector blocked_strides(2 * rank);
  for (int64_t dim = static_cast<int64_t>(rank) - 1, stride = 1; dim >= 0; stride *= plan.sizes[dim--]) {
    dense_strides[2 * dim] = stride * plan.blocks[dim];
    dense_strides[2 * dim + 1] = stride;
  }
  for (int64_t i = static_cast<int64_t>(2 * rank) - 1, stride = 1; i >= 0; stride *= plan.axis_size(plan.order[i--])) {
    blocked_strides[plan.order[i]] = stride;
  }

  // Bit d of `part` picks the last, partial block of dimension d rather than the whole ones.
  for (unsigned part = 0; part < 1U << rank; ++part) {
    c10::DimVector sizes;
    int64_t dense_offset = 0;
    int64_t blocked_offset = 0;
    for (size_t dim = 0; dim < rank; ++dim) {
      const int64_t whole = plan.sizes[dim] / plan.blocks[dim];
      if ((part >> dim & 1U) == 0) {
        sizes.append({whole, plan.blocks[dim]});
      } else {
        sizes.append({1, plan.sizes[dim] % plan.blocks[dim]});
        dense_offset += whole * dense_strides[2 * dim];
        blocked_offset += whole * blocked_strides[2 * dim];
      }
    }
    if (c10::multiply_integers(sizes) > 0) {
      visit(dense_words.as_strided(sizes, dense_strides, dense_offset),
            blocked_words.as_strided(sizes, blocked_strides, blocked_offset));
    }
  }
}

}  // namespace

size_t Layout::dense_bytes() const { return checked_bytes(sizes, itemsize); }

size_t Layout::stored_bytes() const {
  const size_t dense = dense_bytes();
  if (!is_private(format) || dense == 0) {
    return dense;
  }
  const Blocking plan = blocking(*this);
  c10::DimVector stored;
  for (const int64_t axis : plan.order) {
    stored.push_back(plan.axis_size(axis));
  }
  return checked_bytes(stored, itemsize);
}

// FRACTAL_NZ matrices one block wide and without padding are dense. That is the shape of a paged KV cache.
bool Layout::is_dense_order() const {
  return !is_private(format) ||
         (format == Format::kFractalNZ && blocking(*this).outer(2) == 1 && stored_bytes() == dense_bytes());
}

void pack(const Layout& layout, const at::Tensor& dense, const at::Tensor& blocked) {
  for_each_part(layout, dense, blocked, [](const at::Tensor& from, const at::Tensor& to) { to.copy_(from); });
}

void unpack(const Layout& layout, const at::Tensor& blocked, const at::Tensor& dense) {
  for_each_part(layout, dense, blocked, [](const at::Tensor& to, const at::Tensor& from) { to.copy_(from); });
}

}  // namespace torch_npu

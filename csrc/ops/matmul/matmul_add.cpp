// Accumulates a weight's gradient without rounding it to a half type: C += x.T @ weight.
// x is [k, m], weight is [k, n] and C is [m, n], or all three have a batch dimension in front.
#include <ATen/MemoryOverlap.h>

#include "ops/matmul/groups.h"
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

constexpr const char* kOp = "_npu_matmul_add_fp32";

void check(const Tensor& x, const Tensor& weight, const Tensor& c) {
  check_floating(kOp, "x", x);
  TORCH_CHECK(weight.scalar_type() == x.scalar_type() && c.scalar_type() == compute_dtype(x), kOp,
              ": expected weight to be ", x.scalar_type(), " like x, and C to be ", compute_dtype(x), ", but got ",
              weight.scalar_type(), " and ", c.scalar_type());
  const int64_t rank = x.dim();
  TORCH_CHECK((rank == 2 || rank == 3) && weight.dim() == rank &&
                  weight.sym_sizes().slice(0, rank - 1) == x.sym_sizes().slice(0, rank - 1),
              kOp, ": expected x and weight to be [k, m] and [k, n], or batches of those, but got shapes ",
              x.sym_sizes(), " and ", weight.sym_sizes());
  c10::SymDimVector shape(weight.sym_sizes());
  shape[rank - 2] = x.sym_size(-1);
  check_shape(kOp, "C", c, shape);
  TORCH_CHECK(at::has_internal_overlap(c) != at::MemOverlap::Yes, kOp,
              ": expected the elements of C not to share memory, but got strides ", c.sym_strides());
}

template <Path kPath>
void accumulate(const Tensor& x, const Tensor& weight, const Tensor& c) {
  check(x, weight, c);
  if (x.numel() == 0 || weight.numel() == 0) {
    return;
  }
  const bool in_place = c.is_contiguous() && !c.is_alias_of(x) && !c.is_alias_of(weight);
  const Tensor sums = in_place ? c : c.clone(at::MemoryFormat::Contiguous);
  std::vector<Product> products;
  for (int64_t i = 0; i < (x.dim() == 3 ? x.size(0) : 1); ++i) {
    const auto matrix = [i](const Tensor& tensor) { return tensor.dim() == 3 ? tensor[i] : tensor; };
    products.push_back({matrix(x).t(), matrix(weight), {}, matrix(sums)});
  }
  multiply_groups(kPath, products, /*accumulate=*/true);
  if (!in_place) {
    c.copy_(sums);
  }
}

const bool registered = Operator("atb::_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor(a!) C) -> ()")
                            .shapes<check>()
                            .plain<accumulate<Path::kPlain>>()
                            .cpu<accumulate<Path::kTuned>>()
                            .cuda<accumulate<Path::kTuned>>()
                            .done();

}  // namespace
}  // namespace torch_npu::ops::this_file

// With aten::_int_mm, whose CPU kernel is a scalar loop on processors without AVX-512 VNNI, and whose CUDA
// kernel takes only some sizes and strides.
#include "ops/quant/product.h"

#include <ATen/ops/_int_mm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include "kernels/quant_gemm.h"
#include "kernels/vnni.h"
#include "ops/matmul/cublas.h"
#include "ops/operator.h"

namespace torch_npu::ops {
namespace {

using Element = kernels::Epilogue::Element;

void plain_epilogue(Tensor sums, const Epilogue& epilogue, const Tensor& out) {
  if (epilogue.bias.defined()) {
    sums = sums + epilogue.bias.to(sums.scalar_type());
  }
  if (out.scalar_type() == at::kInt) {
    out.copy_(sums);
    return;
  }
  const at::ScalarType wide = out.scalar_type() == at::kDouble ? at::kDouble : compute_dtype(sums);
  sums = sums.to(wide);
  if (epilogue.scale.defined()) {
    sums = sums * epilogue.scale.to(wide);
  }
  if (epilogue.row_scale.defined()) {
    sums = sums * epilogue.row_scale.to(wide).unsqueeze(-1);
  }
  if (epilogue.offset.defined()) {
    sums = sums + epilogue.offset.to(wide);
  }
  out.copy_(out.is_floating_point() ? sums : round_to(sums, out.scalar_type()));
}

bool has_kernel(Path path, const Tensor& a, const Tensor& out) {
  return path == Path::kTuned && a.numel() > 0 && out.numel() > 0 && a.scalar_type() != at::kDouble &&
         out.scalar_type() != at::kDouble;
}

Element element_of(const Tensor& out) {
  switch (out.scalar_type()) {
    case at::kHalf:
      return Element::kHalf;
    case at::kBFloat16:
      return Element::kBFloat16;
    case at::kChar:
      return Element::kInt8;
    case at::kInt:
      return Element::kInt32;
    default:
      TORCH_INTERNAL_ASSERT(out.scalar_type() == at::kFloat);
      return Element::kFloat;
  }
}

// Calls launch(task, a) for each matrix of b, with a contiguous. The batches of a that share one are further rows.
template <class Launch>
void for_each_matrix(const Tensor& a, const Tensor& b, bool transposed, const Epilogue& epilogue, const Tensor& out,
                     const Launch& launch) {
  const auto batched = [](const Tensor& tensor) { return tensor.defined() && tensor.dim() > 2; };
  if (batched(b) || batched(epilogue.bias) || batched(epilogue.offset)) {
    for (int64_t i = 0; i < out.size(0); ++i) {
      const auto part = [&](const Tensor& tensor, int64_t rank) {
        return tensor.defined() && tensor.dim() == rank ? tensor.select(0, tensor.size(0) == 1 ? 0 : i) : tensor;
      };
      const int64_t rank = out.dim();
      for_each_matrix(
          part(a, rank), part(b, rank), transposed,
          {part(epilogue.bias, rank), epilogue.scale, part(epilogue.row_scale, rank - 1), part(epilogue.offset, rank)},
          out.select(0, i), launch);
    }
    return;
  }
  const int64_t n = out.size(-1);
  const int64_t m = out.numel() / n;
  const Tensor bias = kernel_vector(epilogue.bias, n, a.is_floating_point() ? at::kFloat : at::kInt);
  const Tensor scale = kernel_vector(epilogue.scale, n);
  const Tensor offset = kernel_vector(epilogue.offset, n);
  const bool repeated = epilogue.row_scale.defined() && epilogue.row_scale.numel() != m;
  const Tensor row_scale =
      kernel_vector(repeated ? epilogue.row_scale.expand(out.sizes().slice(0, out.dim() - 1)) : epilogue.row_scale, m);
  const int64_t inner = transposed ? 0 : 1;
  const Tensor lines = b.stride(inner) == 1 ? b : transposed ? b.t().contiguous().t() : b.contiguous();
  launch(kernels::QuantGemm{m,
                            n,
                            a.size(-1),
                            {data_or_null<int8_t>(lines), transposed, lines.stride(1 - inner) * lines.element_size()},
                            {data_or_null<void>(bias), data_or_null(scale), data_or_null(row_scale),
                             data_or_null(offset), element_of(out), out.mutable_data_ptr()}},
         a.contiguous());
}

// A single column is read as one long line.
bool is_stored_by_columns(const Tensor& b) { return b.stride(-2) == 1 && (b.stride(-1) != 1 || b.size(-1) == 1); }

// [groups, n] in float, with the neighbouring columns that a weight stored by rows needs.
Tensor kernel_groups(const Tensor& values, int64_t groups, int64_t n, bool transposed) {
  const Tensor expanded = values.to(at::kFloat).expand({groups, n});
  return transposed || expanded.stride(1) == 1 ? expanded : expanded.contiguous();
}

// The sums of a @ b, from those of a product of two matrices. The batches of a that share a matrix are further rows.
template <class Multiply>
Tensor batched_sums(const Tensor& a, const Tensor& b, const Multiply& multiply) {
  if (b.dim() == 2) {
    return multiply(a.flatten(0, -2), b).unflatten(0, a.sizes().slice(0, a.dim() - 1));
  }
  const int64_t rank = std::max(a.dim(), b.dim());
  const auto count = [&](const Tensor& tensor) { return tensor.dim() == rank ? tensor.size(0) : 1; };
  std::vector<Tensor> parts(std::max(count(a), count(b)));
  for (int64_t i = 0; i < std::ssize(parts); ++i) {
    const auto part = [&](const Tensor& tensor) { return tensor.dim() == rank ? tensor[i % tensor.size(0)] : tensor; };
    parts[i] = batched_sums(part(a), part(b), multiply);
  }
  return at::stack(parts);
}

// A half type holds int8 values exactly, but not their products with a scale. So each group of k is multiplied as it
// is, and scaled afterwards:  (a @ values + rowsum(a) * offset) * scale
Tensor scaled_sums(const Tensor& a, const Tensor& values, const QuantizedWeight& b, int64_t group) {
  constexpr int64_t kMostSums = 0x4000000;  // held at once
  const int64_t m = a.size(0);
  const int64_t n = values.size(1);
  const int64_t groups = (a.size(1) + group - 1) / group;
  const int64_t spare = groups * group - a.size(1);
  const Tensor left =
      (spare == 0 ? a : at::constant_pad_nd(a, {0, spare})).unflatten(1, {groups, group}).transpose(0, 1);
  const Tensor right =
      (spare == 0 ? values : at::constant_pad_nd(values, {0, 0, 0, spare})).unflatten(0, {groups, group});
  const int64_t step = std::max<int64_t>(kMostSums / (m * n), 1);
  Tensor total;
  for (int64_t first = 0; first < groups; first += step) {
    const auto some = [&](const Tensor& all) { return all.slice(0, first, first + step); };
    const auto factors = [&](const Tensor& all) { return some(all.expand({groups, n})).to(at::kFloat).unsqueeze(1); };
    const Tensor sums = cublas::wide_product(some(left), some(right).to(a.scalar_type()));
    if (b.offset.defined()) {
      sums.addcmul_(some(left).sum(2, /*keepdim=*/true, at::kFloat), factors(b.offset));
    }
    sums.mul_(factors(b.scale));
    const Tensor term = sums.size(0) == 1 ? sums[0] : sums.sum(0);
    total = total.defined() ? total.add_(term) : term;
  }
  return total;
}

Tensor int_mm(const Tensor& a, const Tensor& b) {
  if (a.dim() != 2 || b.dim() != 2 || a.size(1) != b.size(0) || a.scalar_type() != at::kChar ||
      b.scalar_type() != at::kChar) {
    return at::_ops::_int_mm::call(a, b);
  }
  Tensor out = at::empty({a.size(0), b.size(1)}, a.options().dtype(at::kInt));
  int8_product(Path::kTuned, a, b, {}, out);
  return out;
}

const bool registered = Operator(c10::str("_npu_aten::", at::_ops::_int_mm::schema_str))
                            .shapes<at::_ops::_int_mm::call>()
                            .plain<at::_ops::_int_mm::call>()
                            .cpu<int_mm>()
                            .cuda<int_mm>()
                            .done();

}  // namespace

void int8_product(Path path, const Tensor& a, const Tensor& b, const Epilogue& epilogue, const Tensor& out) {
  if (!has_kernel(path, a, out)) {
    // Exact in double, for which every engine has a fast product.
    plain_epilogue(a.to(at::kDouble).matmul(b.to(at::kDouble)).to(at::kLong).to(at::kInt), epilogue, out);
    return;
  }
  if (a.is_cuda()) {
    return plain_epilogue(batched_sums(a, b, cublas::int8_product), epilogue, out);
  }
  for_each_matrix(a, b, is_stored_by_columns(b), epilogue, out, [](const kernels::QuantGemm& task, const Tensor& left) {
    kernels::launch(kernels::Int8Gemm{task, left.const_data_ptr<int8_t>(), kernels::has_vnni()});
  });
}

void dequantized_product(Path path, const Tensor& a, const QuantizedWeight& b, const Epilogue& epilogue,
                         const Tensor& out) {
  constexpr int64_t kUnit = kernels::DequantGemm::kGroupUnit;
  const int64_t k = a.size(-1);
  const int64_t n = out.size(-1);
  const int64_t group = b.group > 0 && b.group < k ? b.group : (k / kUnit + 1) * kUnit;
  const int64_t groups = (k + group - 1) / group;
  if (has_kernel(path, a, out) && a.is_cuda() && a.scalar_type() != at::kFloat) {
    const auto multiply = [&](const Tensor& rows, const Tensor& values) {
      return scaled_sums(rows, values, b, std::min(group, k));
    };
    return plain_epilogue(batched_sums(a, unpack_weight(b.values, k), multiply), epilogue, out);
  }
  if (!has_kernel(path, a, out) || a.is_cuda() || group % kUnit != 0) {
    const at::ScalarType wide = compute_dtype(a);
    const auto each_row = [&](const Tensor& values) {
      return groups > 1 ? values.to(wide).expand({groups, n}).repeat_interleave(group, 0).narrow(0, 0, k)
                        : values.to(wide);
    };
    const Tensor values = unpack_weight(b.values, k).to(wide);
    const Tensor weight = (b.offset.defined() ? values + each_row(b.offset) : values) * each_row(b.scale);
    plain_epilogue(a.to(wide).matmul(weight), epilogue, out);
    return;
  }
  const bool int4 = b.values.scalar_type() == at::kInt;
  const bool transposed = int4 ? b.values.size(-2) != k : is_stored_by_columns(b.values);
  const Tensor scale = kernel_groups(b.scale, groups, n, transposed);
  const Tensor offset =
      kernel_groups(b.offset.defined() ? b.offset : at::zeros({n}, scale.options()), groups, n, transposed);
  const auto describe = [](const Tensor& values) {
    return kernels::GroupValues{values.const_data_ptr<float>(), values.stride(0), values.stride(1)};
  };
  for_each_matrix(
      widen(a), b.values, transposed, epilogue, out, [&](const kernels::QuantGemm& task, const Tensor& left) {
        kernels::launch(
            kernels::DequantGemm{task, left.const_data_ptr<float>(), int4, group, describe(scale), describe(offset)});
      });
}

}  // namespace torch_npu::ops

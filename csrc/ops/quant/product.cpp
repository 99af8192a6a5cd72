// With aten::_int_mm, whose CPU kernel is a scalar loop on processors without AVX-512 VNNI.
#include "ops/quant/product.h"

#include <ATen/ops/_int_mm.h>
#include <ATen/ops/zeros.h>

#include "kernels/quant_gemm.h"
#include "kernels/vnni.h"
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

Tensor int_mm(const Tensor& a, const Tensor& b) {
  if (a.dim() != 2 || b.dim() != 2 || a.size(1) != b.size(0) || a.scalar_type() != at::kChar ||
      b.scalar_type() != at::kChar) {
    return at::_ops::_int_mm::call(a, b);
  }
  Tensor out = at::empty({a.size(0), b.size(1)}, a.options().dtype(at::kInt));
  int8_product(Path::kTuned, a, b, {}, out);
  return out;
}

const bool registered = tune_aten<at::_ops::_int_mm, int_mm>();

}  // namespace

void int8_product(Path path, const Tensor& a, const Tensor& b, const Epilogue& epilogue, const Tensor& out) {
  if (!has_kernel(path, a, out)) {
    // Exact in double, for which every engine has a fast product.
    plain_epilogue(a.to(at::kDouble).matmul(b.to(at::kDouble)).to(at::kLong).to(at::kInt), epilogue, out);
    return;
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
  if (!has_kernel(path, a, out) || group % kUnit != 0) {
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

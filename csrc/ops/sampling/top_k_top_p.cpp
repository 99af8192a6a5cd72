// Sets the logits [rows, vocabulary] that sampling must not pick to -inf. Each row has its own k and p.
// First go those below the k-th largest, so ties with it stay. Of the rest, in stable ascending order, go as many as
// have a probability of at most 1 - p together. The largest always stays.
#include "kernels/top_k_top_p.h"

#include "ops/common.h"
#include "ops/indices.h"
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

constexpr const char* kOp = "npu_top_k_top_p";

Tensor output(const Tensor& logits, const OptionalTensor& p, const OptionalTensor& k) {
  check_floating(kOp, "logits", logits);
  TORCH_CHECK(logits.dim() == 2, kOp, ": expected logits to be [rows, vocabulary], but got shape ", logits.sym_sizes());
  TORCH_CHECK(p || k, kOp, ": expected p, k or both, but got neither");
  if (p) {
    check_floating(kOp, "p", *p);
    check_shape(kOp, "p", *p, {logits.sym_size(0)});
  }
  if (k) {
    check_indices(kOp, "k", *k);
    check_shape(kOp, "k", *k, {logits.sym_size(0)});
  }
  return new_output(logits, logits.sym_sizes());
}

// A validated contiguous copy, or undefined.
Tensor within(const char* name, const OptionalTensor& given, at::ScalarType dtype, int64_t low, int64_t high) {
  if (!given) {
    return {};
  }
  Tensor values = given->to(dtype, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
  const Tensor outside = values.ne(values.clamp(low, high));
  TORCH_CHECK(!outside.any().item<bool>(), kOp, ": expected ", name, " to be in [", low, ", ", high, "], but got ",
              values.masked_select(outside)[0].item());
  return values;
}

struct Limits {
  Limits(const Tensor& logits, const OptionalTensor& p, const OptionalTensor& k)
      : p(within("p", p, compute_dtype(logits), 0, 1)), k(within("k", k, at::kLong, 1, logits.size(1))) {}

  Tensor p;
  Tensor k;
};

Tensor plain(const Tensor& logits, const OptionalTensor& p, const OptionalTensor& k) {
  Tensor out = output(logits, p, k);
  if (out.numel() == 0) {
    return out;
  }
  const Limits limits(logits, p, k);
  auto [sorted, order] = logits.sort(/*stable=*/std::optional(true), /*dim=*/1);
  if (limits.k.defined()) {
    sorted.masked_fill_(sorted < sorted.gather(1, (logits.size(1) - limits.k).unsqueeze(1)), -INFINITY);
  }
  if (limits.p.defined()) {
    const Tensor dropped = widen(sorted).softmax(1).cumsum(1) <= (1 - limits.p).unsqueeze(1);
    dropped.select(1, -1).fill_(false);
    sorted.masked_fill_(dropped, -INFINITY);
  }
  return out.scatter_(1, order, sorted);
}

Tensor tuned(const Tensor& logits, const OptionalTensor& p, const OptionalTensor& k) {
  const auto dtype = kernel_dtype(logits);
  if (!dtype || logits.numel() == 0) {
    return plain(logits, p, k);
  }
  Tensor out = output(logits, p, k);
  const Limits limits(logits, p, k);
  const Tensor rows = logits.contiguous();
  kernels::launch(kernels::TopKTopP{*dtype, rows.size(0), rows.size(1), rows.const_data_ptr(),
                                    limits.k.defined() ? limits.k.const_data_ptr<int64_t>() : nullptr,
                                    limits.p.defined() ? limits.p.const_data_ptr<float>() : nullptr,
                                    out.mutable_data_ptr()});
  return out;
}

const bool registered = Operator("npu::npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor")
                            .shapes<output>()
                            .plain<plain>()
                            .cpu<tuned>()
                            .done();

}  // namespace
}  // namespace torch_npu::ops::this_file

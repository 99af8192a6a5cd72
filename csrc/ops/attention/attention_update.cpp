// Merges attentions of the same queries over disjoint sets of keys:
//   lse = log(sum_i exp(lse_i)),  out = sum_i exp(lse_i - lse) * out_i
// An lse of either infinity marks a row that saw no key. Where no part saw one, out is 0 and lse is plus infinity.
#include <ATen/ops/stack.h>

#include "ops/common.h"
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

constexpr const char* kOp = "npu_attention_update";

std::tuple<Tensor, Tensor> outputs(at::TensorList lse, at::TensorList local_out, int64_t update_type) {
  TORCH_CHECK(update_type == 0 || update_type == 1, kOp, ": expected update_type to be 0 or 1, but got ", update_type);
  TORCH_CHECK(!lse.empty() && lse.size() == local_out.size(), kOp,
              ": expected lse and local_out to hold the same number of tensors, at least one, but got ", lse.size(),
              " and ", local_out.size());
  const Tensor& first = local_out.front();
  check_floating(kOp, "local_out", first);
  TORCH_CHECK(first.dim() > 0, kOp, ": expected local_out to have shape [rows, head size], but got a scalar");
  const c10::SymIntArrayRef rows = first.sym_sizes().slice(0, first.dim() - 1);
  for (size_t i = 0; i < lse.size(); ++i) {
    check_gradient(kOp, "local_out", local_out[i], first);
    check_floating(kOp, "lse", lse[i]);
    check_shape(kOp, "lse", lse[i], rows);
  }
  return {new_output(first, first.sym_sizes()), update_type == 1 ? new_output(lse.front(), rows) : Tensor()};
}

std::tuple<Tensor, Tensor> plain(at::TensorList lse, at::TensorList local_out, int64_t update_type) {
  auto [out, merged] = outputs(lse, local_out, update_type);
  const Tensor parts = at::stack(lse).to(compute_dtype(out));
  const Tensor unseen = parts.isinf();
  const Tensor scores = parts.masked_fill(unseen, -INFINITY);
  const Tensor weights = scores.softmax(0).masked_fill_(unseen, 0).unsqueeze(-1);
  const Tensor sum = local_out.front() * weights[0];
  for (int64_t i = 1; i < weights.size(0); ++i) {
    sum.addcmul_(local_out[i], weights[i]);
  }
  if (merged.defined()) {
    merged.copy_(scores.logsumexp(0).masked_fill_(unseen.all(0), INFINITY));
  }
  return {out.copy_(sum), merged};
}

const bool registered =
    Operator("npu::npu_attention_update(Tensor[] lse, Tensor[] local_out, int update_type) -> (Tensor, Tensor)")
        .shapes<outputs>()
        .plain<plain>()
        .done();

}  // namespace
}  // namespace torch_npu::ops::this_file

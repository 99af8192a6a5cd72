// The attention behind scaled_dot_product_attention:
//   out = dropout(softmax(scale * query @ key^T + bias)) @ value
// Tensors are [batch, heads, positions, size], and several query heads may share a key head. A query that may attend
// to nothing gives zeros. Dropout's mask is a function of `seed`, an int64 scalar, so backward can make it again.
// PyTorch's CUDA kernels each have a function of their own, and are given the tensors where they lie.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

#include <limits>

#include "ops/attention/core.h"
#include "ops/attention/fused.h"
#include "ops/matmul/gemm.h"
#include "ops/operator.h"

namespace torch_npu::ops::attention::this_file {
namespace {

constexpr const char* kOp = "scaled_dot_product_attention";
constexpr double kInfinity = std::numeric_limits<double>::infinity();

const std::string kInputs =
    "Tensor query, Tensor key, Tensor value, Tensor? bias, bool causal, float scale, float dropout, Tensor? seed";

struct Inputs {
  const Tensor& query;
  const Tensor& key;
  const Tensor& value;
  Tensor bias;  // may be undefined
  bool causal;
  double scale;
  double dropout;
  Tensor seed;  // likewise, without dropout

  c10::SymDimVector shape_by_query(const c10::SymInt& last) const {
    return {query.sym_size(0), query.sym_size(1), query.sym_size(2), last};
  }
};

void check(const Inputs& in) {
  check_floating(kOp, "query", in.query);
  for (const Tensor* each : {&in.query, &in.key, &in.value}) {
    TORCH_CHECK(each->dim() == 4 && each->scalar_type() == in.query.scalar_type(), kOp,
                ": expected query, key and value of four dimensions and one dtype, but got ", each->scalar_type(), " ",
                each->sym_sizes());
  }
  const c10::SymIntArrayRef key = in.key.sym_sizes();
  check_shape(kOp, "key", in.key, {in.query.sym_size(0), key[1], key[2], in.query.sym_size(3)});
  check_shape(kOp, "value", in.value, {key[0], key[1], key[2], in.value.sym_size(3)});
  TORCH_CHECK(key[1] > 0 && in.query.sym_size(1) % key[1] == 0, kOp, ": expected the key's ", key[1],
              " heads to divide the query's ", in.query.sym_size(1));
  if (in.bias.defined()) {
    check_floating(kOp, "attn_mask", in.bias);
    const c10::SymDimVector scores = in.shape_by_query(key[2]);
    TORCH_CHECK(at::is_expandable_to(in.bias.sym_sizes(), scores), kOp, ": expected attn_mask to broadcast to ",
                c10::SymIntArrayRef(scores), ", but got ", in.bias.sym_sizes());
  }
  TORCH_CHECK(in.dropout >= 0 && in.dropout <= 1, kOp, ": expected dropout_p from 0 to 1, but got ", in.dropout);
  TORCH_CHECK(in.dropout == 0 || (in.seed.defined() && in.seed.dim() == 0 && in.seed.dtype() == at::kLong), kOp,
              ": expected an int64 scalar as the seed of dropout");
}

// Stored as [batch, positions, heads, size], like the projections on either side of attention.
Tensor new_heads(const Tensor& like, c10::SymIntArrayRef shape) {
  return new_output(like, {shape[0], shape[2], shape[1], shape[3]}).transpose(1, 2);
}

// A CUDA kernel's result as new_heads would lay it out. Traced code and DTensor take views by those strides.
Tensor as_new_heads(const Tensor& heads, at::ScalarType dtype) {
  const bool fits = heads.scalar_type() == dtype && heads.transpose(1, 2).is_contiguous();
  return fits ? heads : new_output(heads, heads.transpose(1, 2).sym_sizes(), dtype).transpose(1, 2).copy_(heads);
}

Problem problem_of(const Inputs& in) {
  const Sequence whole{
      .queries = in.query.size(2), .keys = in.key.size(2), .highest_diagonal = in.causal ? 0 : Sequence::kUnbounded};
  return {.op = kOp,
          .query = in.query,
          .key = {in.key},
          .value = {in.value},
          .sequences = std::vector(in.query.size(0), whole),
          .scale = in.scale,
          .bias = in.bias,
          .dropout = {1 - in.dropout, in.dropout > 0 ? static_cast<uint64_t>(in.seed.item<int64_t>()) : 0}};
}

Tensor with_rows(const Tensor& tensor) { return tensor.stride(-1) == 1 ? tensor : tensor.contiguous(); }

bool is_empty(const Inputs& in) { return in.query.numel() == 0 || in.value.numel() == 0; }

// PyTorch's kernel has float64, and uses instructions made for a half type, from which a few rows gain nothing.
bool prefers_stock(const Inputs& in) {
  const at::ScalarType dtype = in.query.scalar_type();
  const bool better =
      dtype == at::kDouble || (has_native_products(dtype) && in.query.size(2) > kernels::ThinGemm::kMaxRows);
  return better && !is_empty(in) && in.dropout == 0 && in.key.size(3) == in.value.size(3) &&
         (!in.bias.defined() || in.bias.scalar_type() == dtype);
}

OptionalTensor stock_bias(const Inputs& in) {
  return in.bias.defined() ? OptionalTensor(in.bias.expand_symint(in.shape_by_query(in.key.size(2)))) : std::nullopt;
}

// With dropout, the choice must not depend on settings that could change before backward.
std::optional<fused::Call> cuda_call(const Inputs& in) {
  if (in.dropout == 1 || !fused::takes(in.query, in.value, in.scale)) {
    return std::nullopt;
  }
  const bool wide_bias = in.bias.defined() && in.bias.scalar_type() != in.query.scalar_type();
  const at::ScalarType dtype = wide_bias ? at::kFloat : in.query.scalar_type();
  const bool flash = !in.bias.defined() && (!in.causal || in.query.size(2) == in.key.size(2)) &&
                     fused::flash_takes(dtype, in.key.size(3), in.value.size(3), in.dropout > 0);
  fused::Call call{.kernel = flash ? fused::Kernel::kFlash : fused::Kernel::kEfficient,
                   .query = in.query.to(dtype),
                   .key = in.key.to(dtype),
                   .value = in.value.to(dtype),
                   .scale = in.scale,
                   .window = {.right = in.causal ? 0 : fused::Window::kAll, .from_top_left = true},
                   .bias = in.bias.defined() ? in.bias.to(dtype) : Tensor(),
                   .dropout = in.dropout,
                   .seed = in.dropout > 0 ? in.seed.item<int64_t>() : 0};
  if (flash && fused::prefers_cudnn(call)) {
    call.kernel = fused::Kernel::kCudnn;
  }
  return call;
}

namespace forward {

using Results = std::tuple<Tensor, Tensor>;

Results outputs(const Inputs& in) {
  check(in);
  return {new_heads(in.query, in.shape_by_query(in.value.sym_size(3))),
          new_output(in.query, in.query.sym_sizes().slice(0, 3), compute_dtype(in.query))};
}

template <auto kCore>
Results on_core(const Inputs& in) {
  const auto [out, logsumexp] = outputs(in);
  const Tensor sum = new_output(logsumexp, logsumexp.sym_sizes());
  kCore(problem_of(in), {out, logsumexp.unsqueeze(3), sum.unsqueeze(3)});
  return {out, logsumexp.add_(sum.log()).nan_to_num_(std::numeric_limits<double>::quiet_NaN(), kInfinity, 0)};
}

Results tuned(const Inputs& in) {
  check(in);
  if (!prefers_stock(in)) {
    return on_core<forward_tuned>(in);
  }
  const auto [out, logsumexp] = outputs(in);
  const auto [stock_out, stock_logsumexp] = at::_scaled_dot_product_flash_attention_for_cpu(
      with_rows(in.query), with_rows(in.key), with_rows(in.value), 0, in.causal, stock_bias(in), in.scale);
  return {out.copy_(stock_out), logsumexp.copy_(stock_logsumexp)};
}

Results cuda(const Inputs& in) {
  check(in);
  const auto call = cuda_call(in);
  if (!call) {
    return on_core<forward_plain>(in);
  }
  const auto [out, logsumexp] = fused::forward(*call);
  return {as_new_heads(out, in.query.scalar_type()), logsumexp};
}

template <Results (*kFunction)(const Inputs&)>
Results entry(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& bias, bool causal,
              double scale, double dropout, const OptionalTensor& seed) {
  return kFunction({query, key, value, bias.value_or(Tensor()), causal, scale, dropout, seed.value_or(Tensor())});
}

const bool registered = Operator("npu::_npu_attention(" + kInputs + ") -> (Tensor, Tensor)")
                            .shapes<entry<outputs>>()
                            .plain<entry<on_core<forward_plain>>>()
                            .cpu<entry<tuned>>()
                            .cuda<entry<cuda>>()
                            .done();

}  // namespace forward

namespace backward {

using Results = std::tuple<Tensor, Tensor, Tensor>;

struct Saved {
  const Tensor& grad;
  const Tensor& out;
  const Tensor& logsumexp;
};

void check_saved(const Inputs& in, const Saved& saved) {
  check(in);
  check_gradient(kOp, "grad", saved.grad, saved.out);
  check_shape(kOp, "out", saved.out, in.shape_by_query(in.value.sym_size(3)));
  check_shape(kOp, "logsumexp", saved.logsumexp, in.query.sym_sizes().slice(0, 3));
  TORCH_CHECK(saved.out.scalar_type() == in.query.scalar_type(), kOp, ": expected out to be ", in.query.scalar_type(),
              ", but got ", saved.out.scalar_type());
}

Results outputs(const Inputs& in, const Saved& saved) {
  check_saved(in, saved);
  return {new_heads(in.query, in.query.sym_sizes()), new_heads(in.key, in.key.sym_sizes()),
          new_heads(in.value, in.value.sym_sizes())};
}

template <auto kCore>
Results on_core(const Inputs& in, const Saved& saved) {
  const auto [dquery, dkey, dvalue] = outputs(in, saved);
  const Tensor logsumexp = saved.logsumexp.to(compute_dtype(in.query)).unsqueeze(3);
  kCore(problem_of(in), {saved.out, logsumexp}, saved.grad, {dquery, dkey, dvalue});
  return {dquery, dkey, dvalue};
}

Results tuned(const Inputs& in, const Saved& saved) {
  check(in);
  if (!prefers_stock(in)) {
    return on_core<backward_tuned>(in, saved);
  }
  const auto [dquery, dkey, dvalue] = outputs(in, saved);
  const auto [dq, dk, dv] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      with_rows(saved.grad), with_rows(in.query), with_rows(in.key), with_rows(in.value), with_rows(saved.out),
      saved.logsumexp.to(compute_dtype(in.query)).contiguous(), 0, in.causal, stock_bias(in), in.scale);
  return {dquery.copy_(dq), dkey.copy_(dk), dvalue.copy_(dv)};
}

Results cuda(const Inputs& in, const Saved& saved) {
  check_saved(in, saved);
  const auto call = cuda_call(in);
  if (!call) {
    return on_core<backward_plain>(in, saved);
  }
  const at::ScalarType wide = call->query.scalar_type();
  const at::ScalarType dtype = in.query.scalar_type();
  const auto [dquery, dkey, dvalue] =
      fused::backward(*call, {saved.out.to(wide), saved.logsumexp.to(at::kFloat)}, saved.grad.to(wide));
  return {as_new_heads(dquery, dtype), as_new_heads(dkey, dtype), as_new_heads(dvalue, dtype)};
}

template <Results (*kFunction)(const Inputs&, const Saved&)>
Results entry(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& bias, bool causal,
              double scale, double dropout, const OptionalTensor& seed, const Tensor& grad, const Tensor& out,
              const Tensor& logsumexp) {
  return kFunction({query, key, value, bias.value_or(Tensor()), causal, scale, dropout, seed.value_or(Tensor())},
                   {grad, out, logsumexp});
}

const bool registered = Operator("npu::_npu_attention_backward(" + kInputs +
                                 ", Tensor grad, Tensor out, Tensor logsumexp) -> (Tensor, Tensor, Tensor)")
                            .shapes<entry<outputs>>()
                            .plain<entry<on_core<backward_plain>>>()
                            .cpu<entry<tuned>>()
                            .cuda<entry<cuda>>()
                            .done();

}  // namespace backward

}  // namespace
}  // namespace torch_npu::ops::attention::this_file

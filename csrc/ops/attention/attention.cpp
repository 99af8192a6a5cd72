// The attention behind scaled_dot_product_attention:
//   out = dropout(softmax(scale * query @ key^T + bias)) @ value
// Tensors are [batch, heads, positions, size], and several query heads may share a key head. A query that may attend
// to nothing gives zeros. Dropout's mask is a function of `seed`, an int64 scalar, so backward can make it again.
#include "kernels/attention.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/arange.h>

#include <limits>

#include "ops/matmul/gemm.h"
#include "ops/operator.h"

namespace torch_npu::ops {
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

// The kernel's hash, on 32 bits held in int64.
Tensor mix(Tensor x) {
  constexpr int64_t kMask = 0xffffffff;
  x = x.bitwise_and(kMask);
  x = x.bitwise_xor(x.bitwise_right_shift(16)).mul(0x7feb352d).bitwise_and(kMask);
  x = x.bitwise_xor(x.bitwise_right_shift(15)).mul(int64_t{0x846ca68b} - kMask - 1).bitwise_and(kMask);
  return x.bitwise_xor(x.bitwise_right_shift(16));
}

Tensor drop(const Inputs& in, const Tensor& weights) {
  if (in.dropout == 0) {
    return weights;
  }
  const Tensor& seed = in.seed;
  const c10::IntArrayRef shape = weights.sizes();
  const auto options = weights.options().dtype(at::kLong);
  const Tensor row = at::arange(shape[0] * shape[1] * shape[2], options).view({shape[0], shape[1], shape[2], 1});
  const Tensor first = mix(mix(row).bitwise_xor(seed));
  const Tensor second = mix(first.bitwise_xor(row.bitwise_xor(seed).bitwise_right_shift(32)));
  const Tensor hash = mix(mix(at::arange(shape[3], options).bitwise_xor(first)).bitwise_xor(second));
  const auto threshold = static_cast<int64_t>(static_cast<float>(in.dropout) * 0x1p24F);
  return weights * hash.bitwise_right_shift(8).ge(threshold) * (in.dropout < 1 ? 1 / (1 - in.dropout) : 0);
}

Tensor for_each_query_head(const Inputs& in, const Tensor& shared) {
  return widen(shared).repeat_interleave(in.query.size(1) / in.key.size(1), 1);
}

Tensor scores(const Inputs& in) {
  Tensor result = widen(in.query).matmul(for_each_query_head(in, in.key).mT()) * in.scale;
  if (in.bias.defined()) {
    result = result + in.bias.to(result.scalar_type());
  }
  if (in.causal) {
    const Tensor later = result.new_ones(result.sizes().slice(2), at::kBool).triu(1);
    result = result.masked_fill(later, -kInfinity);
  }
  return result;
}

Tensor with_rows(const Tensor& tensor) { return tensor.stride(-1) == 1 ? tensor : tensor.contiguous(); }

template <class Void = const void>
kernels::Heads<Void> heads(const Tensor& tensor) {
  if constexpr (std::is_const_v<Void>) {
    return {tensor.const_data_ptr(), tensor.stride(0), tensor.stride(1), tensor.stride(2)};
  } else {
    return {tensor.mutable_data_ptr(), tensor.stride(0), tensor.stride(1), tensor.stride(2)};
  }
}

// The inputs as the kernels read them, with the tensors that own the memory.
class KernelInputs {
 public:
  KernelInputs(const Inputs& in, kernels::Dtype dtype)
      : in_(in), dtype_(dtype), query_(with_rows(in.query)), key_(with_rows(in.key)), value_(with_rows(in.value)) {
    if (in.bias.defined()) {
      const Tensor& given = in.bias;
      c10::DimVector rows(given.dim() == 0 ? c10::IntArrayRef{} : given.sizes().slice(0, given.dim() - 1));
      rows.push_back(key_.size(2));
      bias_ = with_rows((given.scalar_type() == query_.scalar_type() ? given : given.to(at::kFloat)).expand(rows))
                  .expand_symint(in.shape_by_query(key_.size(2)));
    }
  }

  kernels::AttentionInputs get() const {
    return {.dtype = dtype_,
            .batch = query_.size(0),
            .kv_heads = key_.size(1),
            .group = query_.size(1) / key_.size(1),
            .queries = query_.size(2),
            .keys = key_.size(2),
            .key_size = key_.size(3),
            .value_size = value_.size(3),
            .query = heads(query_),
            .key = heads(key_),
            .value = heads(value_),
            .bias = bias_.defined() ? heads(bias_) : kernels::Heads<const void>{},
            .float_bias = bias_.defined() && bias_.scalar_type() == at::kFloat,
            .causal = in_.causal,
            .scale = static_cast<float>(in_.scale),
            .dropout = static_cast<float>(in_.dropout),
            .seed = in_.dropout > 0 ? static_cast<uint64_t>(in_.seed.item<int64_t>()) : 0};
  }

 private:
  const Inputs& in_;
  kernels::Dtype dtype_;
  Tensor query_;
  Tensor key_;
  Tensor value_;
  Tensor bias_;
};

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

namespace forward {

using Results = std::tuple<Tensor, Tensor>;

Results outputs(const Inputs& in) {
  check(in);
  return {new_heads(in.query, in.shape_by_query(in.value.sym_size(3))),
          new_output(in.query, in.query.sym_sizes().slice(0, 3), compute_dtype(in.query))};
}

Results plain(const Inputs& in) {
  const auto [out, logsumexp] = outputs(in);
  const Tensor all = scores(in);
  const Tensor sums = all.logsumexp(-1);
  return {out.copy_(drop(in, at::_safe_softmax(all, -1)).matmul(for_each_query_head(in, in.value))),
          logsumexp.copy_(sums.masked_fill(sums == -kInfinity, 0))};
}

Results tuned(const Inputs& in) {
  const auto [out, logsumexp] = outputs(in);
  if (prefers_stock(in)) {
    const auto [stock_out, stock_logsumexp] = at::_scaled_dot_product_flash_attention_for_cpu(
        with_rows(in.query), with_rows(in.key), with_rows(in.value), 0, in.causal, stock_bias(in), in.scale);
    return {out.copy_(stock_out), logsumexp.copy_(stock_logsumexp)};
  }
  const auto dtype = kernel_dtype(in.query);
  if (is_empty(in) || !dtype) {
    return plain(in);
  }
  const KernelInputs inputs(in, *dtype);
  kernels::launch(kernels::Attention{inputs.get(), heads<void>(out), logsumexp.mutable_data_ptr<float>()});
  return {out, logsumexp};
}

template <Results (*kFunction)(const Inputs&)>
Results entry(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& bias, bool causal,
              double scale, double dropout, const OptionalTensor& seed) {
  return kFunction({query, key, value, bias.value_or(Tensor()), causal, scale, dropout, seed.value_or(Tensor())});
}

const bool registered = Operator("npu::_npu_attention(" + kInputs + ") -> (Tensor, Tensor)")
                            .shapes<entry<outputs>>()
                            .plain<entry<plain>>()
                            .cpu<entry<tuned>>()
                            .done();

}  // namespace forward

namespace backward {

using Results = std::tuple<Tensor, Tensor, Tensor>;

struct Saved {
  const Tensor& grad;
  const Tensor& out;
  const Tensor& logsumexp;
};

Results outputs(const Inputs& in, const Saved& saved) {
  check(in);
  check_gradient(kOp, "grad", saved.grad, saved.out);
  check_shape(kOp, "out", saved.out, in.shape_by_query(in.value.sym_size(3)));
  check_shape(kOp, "logsumexp", saved.logsumexp, in.query.sym_sizes().slice(0, 3));
  TORCH_CHECK(saved.out.scalar_type() == in.query.scalar_type(), kOp, ": expected out to be ", in.query.scalar_type(),
              ", but got ", saved.out.scalar_type());
  return {new_heads(in.query, in.query.sym_sizes()), new_heads(in.key, in.key.sym_sizes()),
          new_heads(in.value, in.value.sym_sizes())};
}

Results plain(const Inputs& in, const Saved& saved) {
  const auto [dquery, dkey, dvalue] = outputs(in, saved);
  const auto sum_groups = [&](const Tensor& by_query_head) {
    return by_query_head.unflatten(1, {in.key.size(1), in.query.size(1) / in.key.size(1)}).sum(2);
  };
  const Tensor grad = widen(saved.grad);
  const Tensor weights = (scores(in) - saved.logsumexp.unsqueeze(-1)).exp();
  const Tensor kept = drop(in, weights);
  const Tensor slopes = in.scale * (kept * grad.matmul(for_each_query_head(in, in.value).mT()) -
                                    weights * (grad * widen(saved.out)).sum(-1, /*keepdim=*/true));
  return {dquery.copy_(slopes.matmul(for_each_query_head(in, in.key))),
          dkey.copy_(sum_groups(slopes.mT().matmul(widen(in.query)))),
          dvalue.copy_(sum_groups(kept.mT().matmul(grad)))};
}

Results tuned(const Inputs& in, const Saved& saved) {
  const auto [dquery, dkey, dvalue] = outputs(in, saved);
  const Tensor grad = with_rows(saved.grad);
  const Tensor out = with_rows(saved.out);
  const Tensor logsumexp = saved.logsumexp.to(compute_dtype(in.query)).contiguous();
  if (prefers_stock(in)) {
    const auto [dq, dk, dv] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        grad, with_rows(in.query), with_rows(in.key), with_rows(in.value), out, logsumexp, 0, in.causal, stock_bias(in),
        in.scale);
    return {dquery.copy_(dq), dkey.copy_(dk), dvalue.copy_(dv)};
  }
  const auto dtype = kernel_dtype(in.query);
  if (is_empty(in) || !dtype) {
    return plain(in, saved);
  }
  const KernelInputs inputs(in, *dtype);
  kernels::launch(kernels::AttentionBackward{inputs.get(), heads(out), logsumexp.const_data_ptr<float>(), heads(grad),
                                             heads<void>(dquery), heads<void>(dkey), heads<void>(dvalue)});
  return {dquery, dkey, dvalue};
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
                            .plain<entry<plain>>()
                            .cpu<entry<tuned>>()
                            .done();

}  // namespace backward

}  // namespace
}  // namespace torch_npu::ops

// Sorting tokens by expert, and back. With k experts a token, slot t * k + j is token t's j-th choice, and
// sorted_indices gives each slot's place in a stable sort by expert:
//   permute:    permuted[sorted_indices[t * k + j]] = tokens[t]
//   unpermute:  tokens[t] = the sum over j of probs[t, j] * permuted[sorted_indices[t * k + j]]
// `permuted` may be cut short, which drops the slots past its end.
#include <ATen/ops/arange.h>

#include "kernels/moe.h"
#include "ops/launcher.h"
#include "ops/moe/rows.h"
#include "ops/operator.h"

namespace torch_npu::ops::moe::this_file {
namespace {

using c10::SymInt;
using Pair = std::tuple<Tensor, Tensor>;
using RestoreShape = at::OptionalSymIntArrayRef;  // only padded mode would read it
using OptionalSymInt = std::optional<SymInt>;

void check_unpadded(const char* op, bool padded_mode) {
  TORCH_CHECK_NOT_IMPLEMENTED(!padded_mode, op, ": padded_mode=True is not implemented, here or on the chip");
}

void check_rows(const char* op, const char* name, const Tensor& rows) {
  check_rank(op, name, rows, 2);
  check_floating(op, name, rows);
  check_count(op, "the number of rows", rows.sym_size(0));
}

// Checks the expert ids of the tokens, and returns k.
SymInt choices(const char* op, const Tensor& tokens, const Tensor& indices) {
  check_rank(op, "tokens", tokens, 2);
  check_rank(op, "indices", indices, 1, 2);
  check_indices(op, "indices", indices);
  TORCH_CHECK(indices.sym_size(0) == tokens.sym_size(0), op, ": expected indices to have a row for each of ",
              tokens.sym_size(0), " tokens, but got shape ", indices.sym_sizes());
  return indices.dim() == 1 ? 1 : indices.sym_size(1);
}

// Checks the slots that unpermuting reads, and returns the number of tokens.
SymInt token_count(const char* op, const Tensor& sorted_indices, const Tensor& probs) {
  check_rank(op, "sorted_indices", sorted_indices, 1);
  check_indices(op, "sorted_indices", sorted_indices);
  if (!probs.defined()) {
    return sorted_indices.sym_size(0);
  }
  check_rank(op, "probs", probs, 2);
  check_floating(op, "probs", probs);
  check_shape(op, "sorted_indices", sorted_indices, {probs.sym_numel()});
  return probs.sym_size(0);
}

ListedRoutes routes_of(const char* op, const Tensor& sorted_indices, const Tensor& probs, int64_t rows) {
  const bool weighted = probs.defined();
  return {op, (weighted ? probs : sorted_indices).size(0), weighted ? probs.size(1) : 1, sorted_indices, rows};
}

// Stands in, without memory, for a tensor of which a backward operator reads only the shape and the dtype.
Tensor stand_in(const Tensor& like, c10::SymIntArrayRef sizes) { return new_output(like, {}).expand_symint(sizes); }

// The plain definitions read the indices, so they cannot be traced. The gradients are made of these two instead.
Tensor call_unpermute(const Tensor& permuted, const Tensor& sorted_indices, const OptionalTensor& probs) {
  using Signature = Tensor(const Tensor&, const Tensor&, const OptionalTensor&, bool, RestoreShape);
  static const auto op = find_operator<Signature>("npu::npu_moe_token_unpermute");
  return op.call(permuted, sorted_indices, probs, false, std::nullopt);
}

Pair call_unpermute_grad(const Tensor& permuted, const Tensor& grad, const Tensor& sorted_indices,
                         const OptionalTensor& probs) {
  using Signature = Pair(const Tensor&, const Tensor&, const Tensor&, const OptionalTensor&, bool, RestoreShape);
  static const auto op = find_operator<Signature>("npu::npu_moe_token_unpermute_grad");
  return op.call(permuted, grad, sorted_indices, probs, false, std::nullopt);
}

// The backward operators have two spellings: the first takes the forward's tensors, and the second only their sizes.
namespace permute_grad {

constexpr const char* kOp = "npu_moe_token_permute_grad";
constexpr const char* kOpV2 = "npu_moe_token_permute_grad_v2";

void check_slots(const char* op, const Tensor& grad, const Tensor& sorted_indices, const SymInt& tokens,
                 const SymInt& k, bool padded_mode) {
  check_unpadded(op, padded_mode);
  check_rows(op, "grad_permuted_tokens", grad);
  check_indices(op, "sorted_indices", sorted_indices);
  check_count(op, "the number of tokens", tokens);
  check_count(op, "the number of experts for a token", k);
  check_shape(op, "sorted_indices", sorted_indices, {tokens * k});
  check_output_size(op, {tokens, grad.sym_size(1)});
}

SymInt check(const Tensor& tokens, const Tensor& grad, const Tensor& indices, const Tensor& sorted_indices,
             bool padded_mode) {
  SymInt k = choices(kOp, tokens, indices);
  check_floating(kOp, "tokens", tokens);
  check_slots(kOp, grad, sorted_indices, tokens.sym_size(0), k, padded_mode);
  check_shape(kOp, "grad_permuted_tokens", grad, {grad.sym_size(0), tokens.sym_size(1)});
  return k;
}

Tensor output(const Tensor& tokens, const Tensor& grad, const Tensor& indices, const Tensor& sorted_indices,
              bool padded_mode) {
  check(tokens, grad, indices, sorted_indices, padded_mode);
  return new_output(tokens, tokens.sym_sizes());
}

template <Path kPath>
Tensor compute(const Tensor& tokens, const Tensor& grad, const Tensor& indices, const Tensor& sorted_indices,
               bool padded_mode) {
  const int64_t k = check(tokens, grad, indices, sorted_indices, padded_mode).expect_int();
  const ListedRoutes routes{kOp, tokens.size(0), k, sorted_indices, grad.size(0)};
  return combine_rows(kPath, grad, routes).to(tokens.scalar_type());
}

Tensor output_v2(const Tensor& grad, const Tensor& sorted_indices, SymInt tokens, at::ScalarType dtype, SymInt k,
                 bool padded_mode) {
  check_slots(kOpV2, grad, sorted_indices, tokens, k, padded_mode);
  return new_output(grad, {tokens, grad.sym_size(1)}, dtype);
}

template <Path kPath>
Tensor compute_v2(const Tensor& grad, const Tensor& sorted_indices, SymInt tokens, at::ScalarType dtype, SymInt k,
                  bool padded_mode) {
  check_slots(kOpV2, grad, sorted_indices, tokens, k, padded_mode);
  const ListedRoutes routes{kOpV2, tokens.expect_int(), k.expect_int(), sorted_indices, grad.size(0)};
  return combine_rows(kPath, grad, routes).to(dtype);
}

// The operator is unpermuting with probs of 1. `rows` and `sorted_indices` are its arguments.
Tensor gradient_of_rows(const Tensor& grad, const Tensor& rows, const Tensor& sorted_indices, const SymInt& k) {
  const Tensor ones = grad.new_ones_symint({grad.sym_size(0), k}, rows.scalar_type());
  return std::get<0>(call_unpermute_grad(rows.detach(), grad.to(rows.scalar_type()), sorted_indices, ones));
}

std::vector<Tensor> gradient(const Backward& saved) {
  const auto& a = saved.arguments;
  const SymInt k = choices(kOp, a[0].toTensor(), a[2].toTensor());
  return {gradient_of_rows(saved.grads[0], a[1].toTensor(), a[3].toTensor(), k)};
}

std::vector<Tensor> gradient_v2(const Backward& saved) {
  const auto& a = saved.arguments;
  return {gradient_of_rows(saved.grads[0], a[0].toTensor(), a[1].toTensor(), a[4].toSymInt())};
}

const bool registered = Operator(
                            "npu::npu_moe_token_permute_grad(Tensor tokens, Tensor grad_permuted_tokens, "
                            "Tensor indices, Tensor sorted_indices, bool padded_mode=False) -> Tensor")
                            .shapes<output>()
                            .plain<compute<Path::kPlain>>()
                            .cpu<compute<Path::kTuned>>()
                            .cuda<on_gpu<compute<Path::kTuned>>>()
                            .done({.arguments = {1}, .formula = gradient});

const bool registered_v2 =
    Operator(
        "npu::npu_moe_token_permute_grad_v2(Tensor grad_permuted_tokens, Tensor sorted_indices, SymInt tokens_size_0, "
        "ScalarType tokens_dtype, SymInt num_topK, bool padded_mode=False) -> Tensor")
        .shapes<output_v2>()
        .plain<compute_v2<Path::kPlain>>()
        .cpu<compute_v2<Path::kTuned>>()
        .cuda<on_gpu<compute_v2<Path::kTuned>>>()
        .done({.arguments = {0}, .formula = gradient_v2});

}  // namespace permute_grad

namespace permute {

constexpr const char* kOp = "npu_moe_token_permute";

// A positive num_out_tokens is the most rows to keep, and a negative one the number to drop.
SymInt row_count(const Tensor& tokens, const Tensor& indices, const OptionalSymInt& num_out_tokens, bool padded_mode) {
  check_unpadded(kOp, padded_mode);
  choices(kOp, tokens, indices);
  const SymInt slots = indices.sym_numel();
  const SymInt limit = num_out_tokens.value_or(0);
  TORCH_CHECK(limit >= -INT32_MAX && (limit >= 0 || slots + limit >= 0), kOp,
              ": expected num_out_tokens to drop at most ", slots, " rows, but got ", limit);
  SymInt rows = limit > 0 ? slots.min(limit) : slots + limit;
  check_output_size(kOp, {rows, tokens.sym_size(1)});
  return rows;
}

Pair outputs(const Tensor& tokens, const Tensor& indices, OptionalSymInt num_out_tokens, bool padded_mode) {
  const SymInt rows = row_count(tokens, indices, num_out_tokens, padded_mode);
  return {new_output(tokens, {rows, tokens.sym_size(1)}), new_output(tokens, {indices.sym_numel()}, at::kInt)};
}

// The ids are only compared, so any value will do.
template <Path kPath>
Pair compute(const Tensor& tokens, const Tensor& indices, OptionalSymInt num_out_tokens, bool padded_mode) {
  const int64_t rows = row_count(tokens, indices, num_out_tokens, padded_mode).expect_int();
  Indices ranks = stable_ranks(read_indices(indices));
  const Tensor sorted_indices = index_tensor(ranks, tokens, at::kInt);
  const Routes routes(tokens.size(0), indices.dim() == 1 ? 1 : indices.size(1), std::move(ranks), rows);
  return {spread_rows(kPath, tokens, routes), sorted_indices};
}

// There is nothing to validate, so the ids never leave the GPU.
Pair compute_on_gpu(const Tensor& tokens, const Tensor& indices, OptionalSymInt num_out_tokens, bool padded_mode) {
  const int64_t rows = row_count(tokens, indices, num_out_tokens, padded_mode).expect_int();
  const int64_t slots = indices.numel();
  const Tensor ranks = new_output(indices, {slots}, at::kInt);
  const Tensor by_token = new_output(indices, {tokens.size(0), indices.dim() == 1 ? 1 : indices.size(1)}, at::kLong);
  if (slots > kernels::StableRanks::kMostIds) {
    const Tensor order = indices.flatten().argsort(/*stable=*/true, /*dim=*/0);
    ranks.copy_(by_token.view(-1).scatter_(0, order, at::arange(slots, order.options())));
  } else if (slots > 0) {
    const Tensor ids = indices.contiguous();
    Launcher(ids).launch_on_gpu(kernels::StableRanks{ids.const_data_ptr(), ids.scalar_type() == at::kLong, slots,
                                                     ranks.mutable_data_ptr<int32_t>(),
                                                     by_token.mutable_data_ptr<int64_t>()});
  }
  return {spread_rows_on_gpu(tokens, by_token, rows), ranks};
}

// Sorting the ids again costs next to nothing, and unlike a saved result it leaves this formula differentiable.
std::vector<Tensor> gradient(const Backward& saved) {
  static const auto forward = find_operator<decltype(outputs)>("npu::npu_moe_token_permute");
  static const auto backward = find_operator<decltype(permute_grad::output)>("npu::npu_moe_token_permute_grad");
  const Tensor& grad = saved.grads[0];
  const Tensor& indices = saved.arguments[1].toTensor();
  const Tensor tokens = stand_in(grad, saved.arguments[0].toSymIntVector());
  const Tensor sorted_indices = std::get<1>(forward.call(tokens.narrow(1, 0, 0), indices, std::nullopt, false));
  return {backward.call(tokens, grad, indices, sorted_indices, false)};
}

const bool registered = Operator(
                            "npu::npu_moe_token_permute(Tensor tokens, Tensor indices, SymInt? num_out_tokens=None, "
                            "bool padded_mode=False) -> (Tensor, Tensor)")
                            .shapes<outputs>()
                            .plain<compute<Path::kPlain>>()
                            .cpu<compute<Path::kTuned>>()
                            .cuda<on_gpu<compute_on_gpu>>()
                            .done({.arguments = {0}, .formula = gradient, .sizes_only = {0}});

}  // namespace permute

namespace unpermute_grad {

struct Problem {
  const char* op;
  Tensor grad;
  Tensor sorted_indices;
  Tensor probs;     // may be undefined
  Tensor permuted;  // likewise, if probs is
  SymInt rows;
  at::ScalarType dtype;
  bool padded_mode;

  void check() const {
    check_unpadded(op, padded_mode);
    check_rows(op, "grad_unpermuted_tokens", grad);
    check_shape(op, "grad_unpermuted_tokens", grad, {token_count(op, sorted_indices, probs), grad.sym_size(1)});
    check_count(op, "the number of permuted tokens", rows);
    check_output_size(op, {rows, grad.sym_size(1)});
    TORCH_CHECK(permuted.defined() || !probs.defined(), op, ": expected permuted_tokens beside probs, but got None");
    if (permuted.defined()) {
      check_shape(op, "permuted_tokens", permuted, {rows, grad.sym_size(1)});
      TORCH_CHECK(permuted.scalar_type() == grad.scalar_type(), op, ": expected permuted_tokens to be ",
                  grad.scalar_type(), " like the gradient, but got ", permuted.scalar_type());
    }
  }

  // Without probs, the second is a scalar.
  Pair outputs() const {
    check();
    return {new_output(grad, {rows, grad.sym_size(1)}, dtype),
            probs.defined() ? new_output(probs, probs.sym_sizes()) : new_output(grad, {})};
  }

  template <Path kPath>
  Pair compute() const {
    check();
    const ListedRoutes routes = routes_of(op, sorted_indices, probs, rows.expect_int());
    const auto [dpermuted, dprobs] = combine_rows_backward(kPath, grad, routes, permuted, probs);
    return {dpermuted.to(dtype), probs.defined() ? dprobs : grad.new_zeros({})};
  }
};

template <auto kMember>
Pair from_tensors(const Tensor& permuted, const Tensor& grad, const Tensor& sorted_indices, const OptionalTensor& probs,
                  bool padded_mode, RestoreShape /*restore_shape*/) {
  constexpr const char* kOp = "npu_moe_token_unpermute_grad";
  check_rank(kOp, "permuted_tokens", permuted, 2);
  const Problem problem{kOp,
                        grad,
                        sorted_indices,
                        probs.value_or(Tensor()),
                        permuted,
                        permuted.sym_size(0),
                        permuted.scalar_type(),
                        padded_mode};
  return (problem.*kMember)();
}

template <auto kMember>
Pair from_sizes(const Tensor& grad, const Tensor& sorted_indices, SymInt rows, at::ScalarType dtype,
                const OptionalTensor& probs, bool padded_mode, RestoreShape /*restore_shape*/,
                const OptionalTensor& permuted) {
  constexpr const char* kOp = "npu_moe_token_unpermute_grad_v2";
  const Problem problem{
      kOp,   grad,       sorted_indices, probs.value_or(Tensor()), permuted.value_or(Tensor()), std::move(rows),
      dtype, padded_mode};
  return (problem.*kMember)();
}

// With s a slot's row, drows[s] = probs * grad[t] and dprobs = permuted[s] . grad[t], so each result is bilinear.
// Returns the gradients of permuted, grad and probs, whose positions among the arguments are given.
template <size_t kPermuted, size_t kGrad, size_t kIndices, size_t kProbs>
std::vector<Tensor> gradient(const Backward& saved) {
  const Tensor& grad = saved.arguments[kGrad].toTensor();
  const Tensor& sorted_indices = saved.arguments[kIndices].toTensor();
  const auto probs = saved.arguments[kProbs].toOptional<Tensor>();
  std::vector<Tensor> found(3);
  if (saved.grads[0].defined()) {
    const Tensor of_rows = saved.grads[0].to(grad.scalar_type());
    found[1] = call_unpermute(of_rows, sorted_indices, probs);
    found[2] = probs ? std::get<1>(call_unpermute_grad(of_rows, grad, sorted_indices, probs)) : Tensor();
  }
  if (const Tensor& of_probs = saved.grads[1]; probs && of_probs.defined()) {
    const Tensor& permuted = saved.arguments[kPermuted].toTensor();
    const Tensor term = call_unpermute(permuted, sorted_indices, of_probs);
    found[0] = std::get<0>(call_unpermute_grad(permuted, grad, sorted_indices, of_probs));
    found[1] = found[1].defined() ? found[1] + term : term;
  }
  return found;
}

const bool registered =
    Operator(
        "npu::npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens, "
        "Tensor sorted_indices, Tensor? probs=None, bool padded_mode=False, SymInt[]? restore_shape=None) "
        "-> (Tensor, Tensor)")
        .shapes<from_tensors<&Problem::outputs>>()
        .plain<from_tensors<&Problem::compute<Path::kPlain>>>()
        .cpu<from_tensors<&Problem::compute<Path::kTuned>>>()
        .cuda<on_gpu<from_tensors<&Problem::compute<Path::kTuned>>>>()
        .done({.arguments = {0, 1, 3}, .results = {0, 1}, .formula = gradient<0, 1, 2, 3>});

const bool registered_v2 =
    Operator(
        "npu::npu_moe_token_unpermute_grad_v2(Tensor grad_unpermuted_tokens, Tensor sorted_indices, "
        "SymInt permuted_tokens_size_0, ScalarType permuted_tokens_dtype, Tensor? probs=None, bool padded_mode=False, "
        "SymInt[]? restore_shape=None, Tensor? permuted_tokens=None) -> (Tensor, Tensor)")
        .shapes<from_sizes<&Problem::outputs>>()
        .plain<from_sizes<&Problem::compute<Path::kPlain>>>()
        .cpu<from_sizes<&Problem::compute<Path::kTuned>>>()
        .cuda<on_gpu<from_sizes<&Problem::compute<Path::kTuned>>>>()
        .done({.arguments = {7, 0, 4}, .results = {0, 1}, .formula = gradient<7, 0, 1, 4>});

}  // namespace unpermute_grad

namespace unpermute {

constexpr const char* kOp = "npu_moe_token_unpermute";

SymInt check(const Tensor& permuted, const Tensor& sorted_indices, const Tensor& probs, bool padded_mode) {
  check_unpadded(kOp, padded_mode);
  check_rows(kOp, "permuted_tokens", permuted);
  SymInt tokens = token_count(kOp, sorted_indices, probs);
  check_output_size(kOp, {tokens, permuted.sym_size(1)});
  return tokens;
}

Tensor output(const Tensor& permuted, const Tensor& sorted_indices, const OptionalTensor& probs, bool padded_mode,
              RestoreShape /*restore_shape*/) {
  const SymInt tokens = check(permuted, sorted_indices, probs.value_or(Tensor()), padded_mode);
  return new_output(permuted, {tokens, permuted.sym_size(1)});
}

template <Path kPath>
Tensor compute(const Tensor& permuted, const Tensor& sorted_indices, const OptionalTensor& probs, bool padded_mode,
               RestoreShape /*restore_shape*/) {
  const Tensor weights = probs.value_or(Tensor());
  check(permuted, sorted_indices, weights, padded_mode);
  return combine_rows(kPath, permuted, routes_of(kOp, sorted_indices, weights, permuted.size(0)), weights);
}

std::vector<Tensor> gradient(const Backward& saved) {
  const auto probs = saved.arguments[2].toOptional<Tensor>();
  const Tensor& grad = saved.grads[0];
  const c10::IValue& rows = saved.arguments[0];
  const Tensor permuted = rows.isTensor() ? rows.toTensor() : stand_in(grad, rows.toSymIntVector());
  const auto [dpermuted, dprobs] = call_unpermute_grad(permuted, grad, saved.arguments[1].toTensor(), probs);
  return {dpermuted, probs ? dprobs : Tensor()};
}

// The rows, a layer's largest activation, are kept only for the gradient of probs.
const Gradient& choose_gradient(c10::ArrayRef<c10::IValue> arguments) {
  static const Gradient weighted{.arguments = {0, 2}, .formula = gradient};
  static const Gradient unweighted{.arguments = {0, 2}, .formula = gradient, .sizes_only = {0}};
  return arguments[2].isNone() ? unweighted : weighted;
}

const bool registered =
    Operator(
        "npu::npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, "
        "bool padded_mode=False, SymInt[]? restore_shape=None) -> Tensor")
        .shapes<output>()
        .plain<compute<Path::kPlain>>()
        .cpu<compute<Path::kTuned>>()
        .cuda<on_gpu<compute<Path::kTuned>>>()
        .done_choosing(choose_gradient);

}  // namespace unpermute

}  // namespace
}  // namespace torch_npu::ops::moe::this_file

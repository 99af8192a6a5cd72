// Attention for training. For each head, with scores s = scale * (q k^T + pse) and -inf where a key is hidden:
//   max = rowmax(s),  sum = rowsum(exp(s - max)),  out = dropout(exp(s - max) / sum) v
// A head's sink is one more score in every row, whose value is 0. A row that sees nothing gives out = 0, with the
// lowest float as max and the largest as sum. The definitions here hold all the scores of a segment at once.
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/PhiloxRNGEngine.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/from_blob.h>

#include <cfloat>

#include "ops/attention/fusion_attention_problem.h"
#include "ops/operator.h"

namespace torch_npu::ops::attention {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Tensor given(const OptionalTensor& tensor) { return tensor.value_or(Tensor()); }
at::IntArrayRef given(at::OptionalIntArrayRef list) { return list.value_or(at::IntArrayRef()); }

// A segment's keys or values in the compute dtype, with a copy for each query head of a group.
Tensor per_query_head(const Problem& problem, const Tensor& tensor, const Segment& segment) {
  const Tensor rows = widen(problem.key_rows(tensor, segment));
  return rows.unsqueeze(2).expand({-1, -1, problem.head_num / rows.size(1), -1, -1}).flatten(1, 2);
}

// True where a key is hidden from a query. It broadcasts to [B, N, queries, keys].
Tensor hidden(const Problem& problem, const Segment& segment) {
  const at::TensorOptions indices = problem.query.options().dtype(at::kLong);
  const Tensor key = at::arange(segment.keys, indices);
  const Tensor query = at::arange(segment.queries, indices).unsqueeze(1);
  Tensor outside = (key < query + segment.lowest_diagonal) | (key > query + segment.highest_diagonal);
  if (!segment.prefix.empty()) {
    std::vector<int64_t> lengths = segment.prefix.vec();
    const Tensor prefix = at::from_blob(lengths.data(), {std::ssize(lengths), 1, 1, 1}, at::kLong);
    outside = outside & (key >= prefix.to(key.device()));
  }
  const Tensor mask = problem.atten_mask.slice(-2, 0, segment.queries).slice(-1, 0, segment.keys).to(at::kBool);
  if (!problem.has_compressed_mask()) {
    return outside | mask;
  }
  const int64_t rows = std::min(mask.size(0), problem.atten_mask.size(1));  // a prefix mask has a second part below
  TORCH_CHECK(mask.slice(0, 0, rows).equal(key.slice(0, 0, mask.size(1)) > query.slice(0, 0, rows)), problem.op(),
              ": expected the compressed atten_mask of sparse_mode ", problem.sparse_mode,
              " to be True above its diagonal and False elsewhere, but got other values");
  return outside;
}

Tensor scores(const Problem& problem, const Segment& segment, const Tensor& query, const Tensor& key) {
  check_output_size(problem.op(), {query.size(0), query.size(1), segment.queries, segment.keys});
  Tensor result = query.matmul(key.mT());
  if (problem.pse.defined()) {
    result.add_(problem.pse);
  }
  result.mul_(problem.scale);
  return problem.atten_mask.defined() ? result.masked_fill_(hidden(problem, segment), -kInfinity) : result;
}

Tensor sink_scores(const Problem& problem) { return problem.sink.to(compute_dtype(problem.query)).reshape({-1, 1, 1}); }

struct Softmax {
  Tensor max;  // [B, N, queries, 1]
  Tensor sum;
  Tensor weights;
};

Softmax softmax(const Problem& problem, const Tensor& scores) {
  const double largest = scores.scalar_type() == at::kDouble ? DBL_MAX : FLT_MAX;
  // The weights do not depend on the value subtracted, so it needs no gradient.
  Tensor max = scores.size(3) > 0 ? scores.detach().amax(3, /*keepdim=*/true).clamp_min(-largest)
                                  : scores.new_full({scores.size(0), scores.size(1), scores.size(2), 1}, -largest);
  if (problem.sink.defined()) {
    max = max.maximum(sink_scores(problem).detach());
  }
  const Tensor exponentials = (scores - max).exp_();
  Tensor sum = exponentials.sum(3, /*keepdim=*/true);
  if (problem.sink.defined()) {
    sum = sum + (sink_scores(problem) - max).exp();
  }
  sum = sum.masked_fill(sum == 0, largest);
  return {max, sum, exponentials / sum};
}

// 1 / keep_prob for the scores that dropout keeps and 0 for the others. Score i of the call takes word i of the Philox
// stream that the seed and offset name, so any part of the mask can be made again by itself.
Tensor dropout_factors(const Problem& problem, const Segment& segment, const Tensor& like) {
  constexpr int64_t kWordsPerStep = 4;
  constexpr int64_t kGrain = 32768;
  const Tensor kept = at::empty(like.sizes(), at::kBool);
  bool* const flags = kept.mutable_data_ptr<bool>();
  const double threshold = problem.keep_prob * 0x1p32;
  at::parallel_for(0, kept.numel(), kGrain, [&](int64_t begin, int64_t end) {
    const int64_t first = segment.first_score + begin;
    at::Philox4_32 next_word(problem.seed, /*subsequence=*/problem.offset, first / kWordsPerStep);
    for (int64_t skipped = 0; skipped < first % kWordsPerStep; ++skipped) {
      next_word();
    }
    std::generate(flags + begin, flags + end, [&] { return next_word() < threshold; });
  });
  return kept.to(like.options()).div_(problem.keep_prob);
}

namespace backward {

constexpr const char* kOp = "npu_fusion_attention_grad";

using Results = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

// What the forward pass gave. Ring attention passes the values of the whole ring, so these are not recomputed.
struct Saved {
  Tensor softmax_max;
  Tensor softmax_sum;
  Tensor attention_in;
};

Results outputs(const Problem& problem, const Tensor& dy, const Saved& saved) {
  const auto check = [](const char* name, const Tensor& tensor, c10::SymIntArrayRef shape) {
    TORCH_CHECK(tensor.defined(), kOp, ": expected ", name, " from the forward pass, but got None");
    check_floating(kOp, name, tensor);
    check_shape(kOp, name, tensor, shape);
  };
  check("dy", dy, problem.output_shape());
  check("attention_in", saved.attention_in, problem.output_shape());
  check("softmax_max", saved.softmax_max, problem.statistics_shape());
  check("softmax_sum", saved.softmax_sum, problem.statistics_shape());
  const auto like = [](const Tensor& tensor) {
    return tensor.defined() ? new_output(tensor, tensor.sym_sizes()) : Tensor();
  };
  return {like(problem.query), like(problem.key), like(problem.value), like(problem.pse),
          problem.sink.defined() ? like(problem.sink) : new_output(dy, {0}, at::kFloat)};
}

// With weights p, dropout factors f and delta = rowsum(dy * out):  ds = scale * p * (f * (dy v^T) - delta)
Results plain(const Problem& problem, const Tensor& dy, const Saved& saved) {
  const auto [dq, dk, dv, dpse, dsink] = outputs(problem, dy, saved);
  for (const Tensor& gradient : {dq, dk, dv, dpse}) {
    if (gradient.defined()) {
      gradient.zero_();
    }
  }
  const at::ScalarType dtype = compute_dtype(problem.query);
  const Tensor sink_total = dsink.new_zeros(dsink.sizes(), dtype);
  const auto sum_groups = [&](const Tensor& heads) {
    const int64_t groups = problem.key_heads().expect_int();
    return heads.unflatten(1, {groups, problem.head_num / groups}).sum(2);
  };
  for (const Segment& segment : problem.segments()) {
    const Tensor q = widen(problem.query_rows(problem.query, segment));
    const Tensor k = per_query_head(problem, problem.key, segment);
    const Tensor v = per_query_head(problem, problem.value, segment);
    const Tensor grad = problem.query_rows(dy, segment).to(dtype);
    const Tensor max = problem.statistics_rows(saved.softmax_max, segment).narrow(3, 0, 1).to(dtype);
    const Tensor sum = problem.statistics_rows(saved.softmax_sum, segment).narrow(3, 0, 1).to(dtype);
    const Tensor delta = (grad * problem.query_rows(saved.attention_in, segment).to(dtype)).sum(3, /*keepdim=*/true);

    const Tensor weights = scores(problem, segment, q, k).sub_(max).exp_().div_(sum);
    Tensor kept = weights;
    Tensor ds = grad.matmul(v.mT());
    if (problem.keep_prob < 1) {
      const Tensor factors = dropout_factors(problem, segment, weights);
      kept = weights * factors;
      ds.mul_(factors);
    }
    ds.sub_(delta).mul_(weights).mul_(problem.scale);

    problem.query_rows(dq, segment).copy_(ds.matmul(k));
    problem.key_rows(dk, segment).copy_(sum_groups(ds.mT().matmul(q)));
    problem.key_rows(dv, segment).copy_(sum_groups(kept.mT().matmul(grad)));
    if (dpse.defined()) {
      dpse.copy_(ds.sum_to_size(dpse.sizes()));
    }
    if (problem.sink.defined()) {
      sink_total.sub_(((sink_scores(problem) - max).exp() / sum * delta).sum({0, 2, 3}));
    }
  }
  return {dq, dk, dv, dpse, dsink.copy_(sink_total)};
}

template <Results (*kRun)(const Problem&, const Tensor&, const Saved&)>
Results call(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& dy, int64_t head_num,
             std::string_view input_layout, const OptionalTensor& pse, const OptionalTensor& padding_mask,
             const OptionalTensor& atten_mask, const OptionalTensor& softmax_max, const OptionalTensor& softmax_sum,
             const OptionalTensor& softmax_in, const OptionalTensor& attention_in, double scale_value, double keep_prob,
             int64_t pre_tockens, int64_t next_tockens, int64_t /*inner_precise*/, int64_t seed, int64_t offset,
             int64_t /*numels*/, at::OptionalIntArrayRef prefix, at::OptionalIntArrayRef actual_seq_qlen,
             at::OptionalIntArrayRef actual_seq_kvlen, int64_t sparse_mode, bool /*gen_mask_parallel*/, bool /*sync*/,
             std::string_view softmax_layout, const OptionalTensor& sink) {
  TORCH_CHECK_NOT_IMPLEMENTED(!given(softmax_in).defined() || given(softmax_in).sym_numel() == 0, kOp,
                              ": a softmax_in that is not empty is not implemented, as on the chip");
  const Problem problem(kOp, {query,
                              key,
                              value,
                              head_num,
                              input_layout,
                              given(pse),
                              given(padding_mask),
                              given(atten_mask),
                              scale_value,
                              keep_prob,
                              pre_tockens,
                              next_tockens,
                              given(prefix),
                              given(actual_seq_qlen),
                              given(actual_seq_kvlen),
                              sparse_mode,
                              softmax_layout,
                              given(sink),
                              seed,
                              offset});
  return kRun(problem, dy, {given(softmax_max), given(softmax_sum), given(attention_in)});
}

const bool registered =
    Operator(
        "npu::npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, "
        "str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, "
        "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None, "
        "float scale_value=1., float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, "
        "int inner_precise=0, int seed=0, int offset=0, int numels=0, int[]? prefix=None, int[]? actual_seq_qlen=None, "
        "int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, "
        "str softmax_layout=\"\", Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
        .shapes<call<outputs>>()
        .plain<call<plain>>()
        .done();

}  // namespace backward

namespace forward {

constexpr const char* kOp = "npu_fusion_attention";

// Positions in the schema.
constexpr size_t kQuery = 0, kKey = 1, kValue = 2, kPse = 5, kScale = 8, kKeepProb = 9, kSink = 20, kSeed = 22,
                 kOffset = 23;
constexpr size_t kOut = 0, kMax = 1, kSum = 2, kUsedSeed = 4, kUsedOffset = 5;

using Results = std::tuple<Tensor, Tensor, Tensor, Tensor, int64_t, int64_t, int64_t>;

Results outputs(const Problem& problem) {
  const Tensor& query = problem.query;
  const auto statistics = [&] { return new_output(query, problem.statistics_shape(), compute_dtype(query)); };
  return {new_output(query, problem.output_shape()),
          statistics(),
          statistics(),
          new_output(query, {0}),
          problem.seed,
          problem.offset,
          problem.score_count()};
}

Results plain(const Problem& problem) {
  Results results = outputs(problem);
  // Packed tokens may belong to no sequence.
  const Tensor& out = std::get<kOut>(results).zero_();
  const Tensor& softmax_max = std::get<kMax>(results).zero_();
  const Tensor& softmax_sum = std::get<kSum>(results).zero_();
  for (const Segment& segment : problem.segments()) {
    const Tensor q = widen(problem.query_rows(problem.query, segment));
    const Tensor k = per_query_head(problem, problem.key, segment);
    const auto [max, sum, weights] = softmax(problem, scores(problem, segment, q, k));
    const Tensor kept = problem.keep_prob < 1 ? weights * dropout_factors(problem, segment, weights) : weights;
    problem.query_rows(out, segment).copy_(kept.matmul(per_query_head(problem, problem.value, segment)));
    problem.statistics_rows(softmax_max, segment).copy_(max);
    problem.statistics_rows(softmax_sum, segment).copy_(sum.detach());
  }
  return results;
}

template <Results (*kRun)(const Problem&)>
Results call(const Tensor& query, const Tensor& key, const Tensor& value, int64_t head_num,
             std::string_view input_layout, const OptionalTensor& pse, const OptionalTensor& padding_mask,
             const OptionalTensor& atten_mask, double scale, double keep_prob, int64_t pre_tockens,
             int64_t next_tockens, int64_t /*inner_precise*/, at::OptionalIntArrayRef prefix,
             at::OptionalIntArrayRef actual_seq_qlen, at::OptionalIntArrayRef actual_seq_kvlen, int64_t sparse_mode,
             bool /*gen_mask_parallel*/, bool /*sync*/, std::string_view softmax_layout, const OptionalTensor& sink,
             const OptionalTensor& dropout_mask, int64_t seed, int64_t offset) {
  TORCH_CHECK_NOT_IMPLEMENTED(!given(dropout_mask).defined(), kOp,
                              ": dropout_mask is not implemented; pass seed and offset alone to repeat a mask");
  return kRun(Problem(kOp, {query,
                            key,
                            value,
                            head_num,
                            input_layout,
                            given(pse),
                            given(padding_mask),
                            given(atten_mask),
                            scale,
                            keep_prob,
                            pre_tockens,
                            next_tockens,
                            given(prefix),
                            given(actual_seq_qlen),
                            given(actual_seq_kvlen),
                            sparse_mode,
                            softmax_layout,
                            given(sink),
                            seed,
                            offset}));
}

// Replaces a seed of 0 by one from the device's generator. It runs before the bridge, which hides the device.
void seed_dropout(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  constexpr uint64_t kOffsetStep = 12;  // what the chip's call advances by
  c10::IValue* const arguments = stack->data() + (stack->size() - op.schema().arguments().size());
  const c10::Device device = arguments[kQuery].toTensor().device();
  if (arguments[kKeepProb].toDouble() < 1 && arguments[kSeed].toInt() == 0 && !device.is_meta()) {
    if (device.is_cpu()) {  // its generator has no offset
      arguments[kSeed] = at::empty({}, at::kLong).random_().item<int64_t>();
    } else {
      at::Generator generator = at::globalContext().defaultGenerator(device);
      const std::scoped_lock lock(generator.mutex());
      arguments[kSeed] = static_cast<int64_t>(generator.current_seed());
      arguments[kOffset] = static_cast<int64_t>(generator.get_offset());
      generator.set_offset(generator.get_offset() + kOffsetStep);
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect),
                     stack);
}

// The gradient operator takes the forward pass's arguments by the same names, but for these.
std::vector<Tensor> gradient(const Backward& saved) {
  static const auto forward_op = c10::Dispatcher::singleton().findSchemaOrThrow("npu::npu_fusion_attention", "");
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("npu::npu_fusion_attention_grad", "");
  std::unordered_map<std::string, c10::IValue> named = {{"dy", saved.grads[0]},
                                                        {"attention_in", saved.results[kOut]},
                                                        {"softmax_max", saved.results[kMax]},
                                                        {"softmax_sum", saved.results[kSum]},
                                                        {"softmax_in", {}},
                                                        {"scale_value", saved.arguments[kScale]},
                                                        {"numels", 0}};
  for (size_t i = 0; i < saved.arguments.size(); ++i) {
    named.emplace(forward_op.schema().arguments()[i].name(), saved.arguments[i]);
  }
  torch::jit::Stack stack;
  for (const c10::Argument& argument : op.schema().arguments()) {
    stack.push_back(named.at(argument.name()));
  }
  op.callBoxed(stack);
  return c10::fmap(stack, [](const c10::IValue& result) { return result.isNone() ? Tensor() : result.toTensor(); });
}

const bool registered =
    Operator(
        "npu::npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, "
        "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1., "
        "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None, "
        "int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, "
        "bool sync=False, str softmax_layout=\"\", Tensor? sink=None, Tensor? dropout_mask=None, int seed=0, "
        "int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)")
        .shapes<call<outputs>>()
        .plain<call<plain>>()
        .done({.arguments = {kQuery, kKey, kValue, kPse, kSink},
               .formula = gradient,
               .saved_results = {kOut, kMax, kSum},
               .resolved_arguments = {{kSeed, kUsedSeed}, {kOffset, kUsedOffset}}});

TORCH_LIBRARY_IMPL(npu, BackendSelect, m) { m.impl(kOp, torch::CppFunction::makeFromBoxedFunction<&seed_dropout>()); }

}  // namespace forward

}  // namespace
}  // namespace torch_npu::ops::attention

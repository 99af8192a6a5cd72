// The chip hides a key by giving it the lowest float as its score, so that is the max of a row that sees nothing.
// Where it looks for such rows, their output is 0 and their sum the largest float. Elsewhere they weigh all keys alike.
#include "ops/attention/fusion_attention.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>

#include <cfloat>

#include "ops/attention/fusion_attention_pse.h"
#include "runtime/scramble.h"

namespace torch_npu::ops::fusion_attention {
namespace {

constexpr int64_t kFindEmptyRows = 2;  // an inner_precise

double largest(const Tensor& statistics) { return statistics.scalar_type() == at::kDouble ? DBL_MAX : FLT_MAX; }

// All but the bias.
attention::Problem core_problem(const Problem& problem) {
  Tensor query = problem.query_heads(problem.query);
  Tensor key = problem.key_heads(problem.key);
  if (problem.query_rope.defined()) {
    query = at::cat({query, problem.query_heads(problem.query_rope)}, 3);
    key = at::cat({key, problem.key_heads(problem.key_rope)}, 3);
  }
  attention::Problem core{.op = problem.op(),
                          .query = problem.per_sequence(query),
                          .key = {problem.per_sequence(key)},
                          .value = {problem.per_sequence(problem.key_heads(problem.value))},
                          .sequences = problem.sequences(),
                          .scale = problem.scale};
  core.hidden = problem.hidden(core.sequences);
  core.sinks = problem.sink.defined() ? problem.sink.to(compute_dtype(query)) : Tensor();
  core.dropout = seeded_dropout(problem.keep_prob, problem.seed, problem.offset);
  core.dropout.bits = problem.dropout_mask.defined() ? problem.dropout_mask.flatten().contiguous() : Tensor();
  return core;
}

// The chip looks for empty rows when it is asked to, and when a band leaves one. With TND it allows no others.
bool averages_empty_rows(const Problem& problem, const attention::Problem& core) {
  const auto leaves_one = [](const Sequence& sequence) {
    return sequence.keys == 0 || sequence.lowest_diagonal > sequence.highest_diagonal ||
           (sequence.highest_diagonal < 0 && sequence.prefix == 0) ||
           sequence.queries + sequence.lowest_diagonal > sequence.keys;
  };
  return core.hidden.defined() && !core.sinks.defined() && problem.inner_precise != kFindEmptyRows &&
         !problem.packed() && std::ranges::none_of(core.sequences, leaves_one);
}

// Zeroes the tokens of [1, heads, T, D] that come after TND's last sequence, which the core does not write.
void clear_unused(const Tensor& heads, const std::vector<Sequence>& sequences, bool of_keys) {
  const Sequence last = sequences.empty() ? Sequence{} : sequences.back();
  const int64_t used = of_keys ? last.first_key + last.keys : last.first_query + last.queries;
  if (used < heads.size(2)) {
    heads.slice(2, used).zero_();
  }
}

// One value for each query: [B, N, S, 1], or [1, N, T, 1].
Tensor new_rows(const Problem& problem) {
  const c10::SymInt batch = problem.packed() ? 1 : problem.batch();
  return new_output(problem.query, {batch, problem.head_num, problem.tokens(problem.query), 1},
                    compute_dtype(problem.query));
}

// Visits matching parts of softmax_max or softmax_sum and of such rows.
void for_each_part(const Problem& problem, const std::vector<Sequence>& sequences, const Tensor& statistics,
                   const Tensor& rows, void (*visit)(const Tensor&, const Tensor&)) {
  if (!problem.packed() || problem.softmax_layout == "TND") {
    visit(problem.packed() ? problem.query_heads(statistics) : statistics, rows);
    return;
  }
  // Whatever the shape says, each sequence's part is ordered by head and then by token.
  for (const Sequence& sequence : sequences) {
    visit(statistics.narrow(0, sequence.first_query, sequence.queries)
              .reshape({1, problem.head_num, sequence.queries, statistics.size(2)}),
          rows.narrow(2, sequence.first_query, sequence.queries));
  }
}

void store_rows(const Problem& problem, const std::vector<Sequence>& sequences, const Tensor& rows,
                const Tensor& statistics) {
  for_each_part(problem, sequences, statistics, rows, [](const Tensor& to, const Tensor& from) { to.copy_(from); });
  if (problem.packed()) {
    clear_unused(problem.query_heads(statistics), sequences, /*of_keys=*/false);
  }
}

Tensor load_rows(const Problem& problem, const std::vector<Sequence>& sequences, const Tensor& statistics) {
  Tensor rows = new_rows(problem);
  for_each_part(problem, sequences, statistics, rows,
                [](const Tensor& from, const Tensor& to) { to.copy_(from.narrow(3, 0, 1)); });
  return rows;
}

Gradients new_gradients(const Problem& problem, const Results& saved, const Tensor& dy) {
  const auto check = [&](const char* name, const Tensor& tensor, c10::SymIntArrayRef shape) {
    TORCH_CHECK(tensor.defined(), problem.op(), ": expected ", name, " from the forward pass, but got None");
    check_floating(problem.op(), name, tensor);
    check_shape(problem.op(), name, tensor, shape);
  };
  check("dy", dy, problem.output_shape());
  check("attention_in", saved.out, problem.output_shape());
  check("softmax_max", saved.softmax_max, problem.statistics_shape());
  check("softmax_sum", saved.softmax_sum, problem.statistics_shape());
  const auto like = [](const Tensor& tensor) {
    return tensor.defined() ? new_output(tensor, tensor.sym_sizes()) : Tensor();
  };
  return {.query = like(problem.query),
          .key = like(problem.key),
          .value = like(problem.value),
          .pse = {},
          .query_rope = like(problem.query_rope),
          .key_rope = like(problem.key_rope),
          .sink = like(problem.sink)};
}

// The mean of the values depends on nothing else, so only their gradient gains from the rows that took it.
void add_averaged_rows(const attention::Outputs& saved, const Tensor& grad, const Tensor& dvalue) {
  const Tensor averaged = (saved.max == -largest(saved.max)) & (saved.sum < largest(saved.sum));
  if (averaged.any().item<bool>()) {
    const Tensor shares = at::where(averaged, grad / saved.sum, 0).sum(2, /*keepdim=*/true);
    dvalue.add_(shares.unflatten(1, {dvalue.size(1), -1}).sum(2));
  }
}

}  // namespace

attention::Dropout seeded_dropout(double keep, int64_t seed, int64_t offset) {
  return {.keep = keep, .seed = scramble(seed, offset)};
}

Results forward(const Problem& problem, Path path) {
  const at::ScalarType dtype = compute_dtype(problem.query);
  Results results{new_output(problem.query, problem.output_shape()),
                  new_output(problem.query, problem.statistics_shape(), dtype),
                  new_output(problem.query, problem.statistics_shape(), dtype)};
  if (path == Path::kShapes) {
    return results;
  }
  attention::Problem core = core_problem(problem);
  if (problem.pse.defined()) {
    Pse(problem, core.sequences).add_to(core);
  }
  if (problem.tokens(problem.key) == 0) {  // the chip only clears its outputs
    return {results.out.zero_(), results.softmax_max.zero_(), results.softmax_sum.zero_()};
  }
  const Tensor out = problem.query_heads(results.out);
  const Tensor max = new_rows(problem).zero_();
  const Tensor sum = new_rows(problem).zero_();
  clear_unused(out, core.sequences, /*of_keys=*/false);
  (path == Path::kTuned ? attention::forward_tuned : attention::forward_plain)(
      core, {problem.per_sequence(out), problem.per_sequence(max), problem.per_sequence(sum)});

  const Tensor empty = sum == 0;
  const bool averages = averages_empty_rows(problem, core) && empty.any().item<bool>();
  if (averages) {
    const Tensor mean = widen(core.value.data).mean(2, /*keepdim=*/true);
    out.copy_(at::where(empty, mean.repeat_interleave(problem.head_num / mean.size(1), 1), out));
  }
  const double empty_sum = averages ? static_cast<double>(core.key.data.size(2)) : largest(sum);
  store_rows(problem, core.sequences, max.detach().masked_fill(empty, -largest(max)), results.softmax_max);
  store_rows(problem, core.sequences, sum.detach().masked_fill(empty, empty_sum), results.softmax_sum);
  return results;
}

Gradients backward(const Problem& problem, const Results& saved, const Tensor& dy, bool of_pse, Path path) {
  Gradients gradients = new_gradients(problem, saved, dy);
  of_pse = of_pse && problem.pse.defined();
  if (of_pse) {
    check_output_size(problem.op(), problem.pse.sym_sizes());
  }
  if (path == Path::kShapes) {
    gradients.pse = of_pse ? new_output(problem.pse, problem.pse.sym_sizes()) : Tensor();
    return gradients;
  }
  attention::Problem core = core_problem(problem);
  std::optional<Pse> pse;
  if (problem.pse.defined()) {
    pse.emplace(problem, core.sequences).add_to(core);
  }
  const auto new_sums = [&](at::IntArrayRef sizes) {
    check_output_size(problem.op(), c10::fromIntArrayRefSlow(sizes));
    return dy.new_zeros(sizes, compute_dtype(problem.query));
  };
  // With ropes the core writes wider heads, which are split afterwards.
  const auto destination = [&](const Tensor& heads, const Tensor& operand) {
    return problem.query_rope.defined()
               ? heads.new_empty({heads.size(0), heads.size(1), heads.size(2), operand.size(3)})
               : heads;
  };
  const Tensor dquery = destination(problem.query_heads(gradients.query), core.query);
  const Tensor dkey = destination(problem.key_heads(gradients.key), core.key.data);
  const Tensor dvalue = problem.key_heads(gradients.value);
  clear_unused(dquery, core.sequences, /*of_keys=*/false);
  clear_unused(dkey, core.sequences, /*of_keys=*/true);
  clear_unused(dvalue, core.sequences, /*of_keys=*/true);
  const attention::Gradients written{
      problem.per_sequence(dquery), problem.per_sequence(dkey), problem.per_sequence(dvalue),
      of_pse ? new_sums({core.query.size(0), problem.head_num, core.bias.size(2), core.bias.size(3)}) : Tensor(),
      problem.sink.defined() ? new_sums(problem.sink.sizes()) : Tensor()};

  const auto like_query = [&](const Tensor& tensor) {
    return problem.per_sequence(problem.query_heads(tensor.to(problem.query.scalar_type())));
  };
  const Tensor grad = like_query(dy);
  const attention::Outputs outputs{like_query(saved.out),
                                   problem.per_sequence(load_rows(problem, core.sequences, saved.softmax_max)),
                                   problem.per_sequence(load_rows(problem, core.sequences, saved.softmax_sum))};
  (path == Path::kTuned ? attention::backward_tuned : attention::backward_plain)(core, outputs, grad, written);

  if (averages_empty_rows(problem, core)) {
    add_averaged_rows(outputs, grad, dvalue);
  }
  if (problem.query_rope.defined()) {
    const auto split = [](const Tensor& joined, const Tensor& first, const Tensor& second) {
      first.copy_(joined.slice(3, 0, first.size(3)));
      second.copy_(joined.slice(3, first.size(3)));
    };
    split(dquery, problem.query_heads(gradients.query), problem.query_heads(gradients.query_rope));
    split(dkey, problem.key_heads(gradients.key), problem.key_heads(gradients.key_rope));
  }
  if (pse && of_pse) {
    gradients.pse = pse->gradient(written.bias);
  }
  if (problem.sink.defined()) {
    gradients.sink.copy_(written.sinks);
  }
  return gradients;
}

}  // namespace torch_npu::ops::fusion_attention

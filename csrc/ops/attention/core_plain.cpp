// The attention core in ATen operations. It takes a few hundred queries at a time, so its memory is linear too.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <limits>

#include "ops/attention/core_parts.h"

namespace torch_npu::ops::attention {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kQueries = 256;

// The kernel's hash, on 32 bits held in int64.
Tensor mix(Tensor x) {
  constexpr int64_t kMask = 0xffffffff;
  x = x.bitwise_and(kMask);
  x = x.bitwise_xor(x.bitwise_right_shift(16)).mul(0x7feb352d).bitwise_and(kMask);
  x = x.bitwise_xor(x.bitwise_right_shift(15)).mul(int64_t{0x846ca68b} - kMask - 1).bitwise_and(kMask);
  return x.bitwise_xor(x.bitwise_right_shift(16));
}

// True for the scores, given by their numbers, that dropout keeps.
Tensor is_kept(const Dropout& dropout, const Tensor& scores) {
  if (dropout.bits.defined()) {
    const Tensor bytes = dropout.bits.take(scores.bitwise_right_shift(3)).to(at::kLong);
    return bytes.bitwise_right_shift(scores.bitwise_and(7)).bitwise_and(1).to(at::kBool);
  }
  const Tensor seed = scores.new_full({}, static_cast<int64_t>(dropout.seed));
  const Tensor first_key = mix(seed);
  const Tensor second_key = mix(seed.bitwise_right_shift(32).bitwise_xor(first_key));
  const Tensor hash = mix(mix(scores.bitwise_xor(first_key)).bitwise_xor(scores.bitwise_right_shift(32) + second_key));
  return hash.bitwise_right_shift(8).lt(static_cast<int64_t>(static_cast<float>(dropout.keep) * 0x1p24F));
}

// Some queries of one sequence, with all its keys. Tensors here are [heads, rows, columns].
struct Tile {
  const Problem& problem;
  int64_t batch;
  const Sequence& sequence;
  int64_t first_score;  // of the sequence
  int64_t first = 0;    // counted within the sequence
  int64_t count = 0;

  at::ScalarType dtype() const { return compute_dtype(problem.query); }
  Tensor indices(int64_t size) const { return at::arange(size, problem.query.options().dtype(at::kLong)); }
  Tensor query_indices() const { return indices(count).unsqueeze(1) + first; }
  Tensor entry(const Tensor& tensor) const { return part(with_four_dimensions(tensor), 0, batch, 1)[0]; }
  Tensor query_rows(const Tensor& tensor) const { return tensor[batch].narrow(1, sequence.first_query + first, count); }
  Tensor key_rows(const Tensor& tensor) const { return tensor[batch].narrow(1, sequence.first_key, sequence.keys); }

  Tensor corner(const Tensor& tensor) const {
    return part(part(entry(tensor), 1, sequence.mask_row + first, count), 2, sequence.mask_column, sequence.keys);
  }

  Tensor diagonals() const { return indices(sequence.keys) - query_indices() + (sequence.queries - 1); }

  Tensor read(const Cache& cache) const {
    Tensor rows;
    if (problem.pages.defined() && sequence.keys > 0) {
      const Tensor positions = indices(sequence.keys) + sequence.first_key;
      const int64_t size = cache.data.size(2);
      const Tensor pages = problem.pages[batch].to(positions.options()).take(positions.div(size, "floor"));
      rows = cache.data.transpose(1, 2).index({pages, positions.remainder(size)}).transpose(0, 1).to(dtype());
    } else if (sequence.keys > 0) {
      rows = key_rows(cache.data).to(dtype());
    } else {
      return cache.data.new_empty({cache.data.size(1), 0, cache.data.size(3)}, dtype());
    }
    const auto factors = [&](const Tensor& all) {
      return part(part(entry(all), 1, sequence.first_key, sequence.keys), 2, 0, rows.size(2)).to(dtype());
    };
    rows = cache.offset.defined() ? rows + factors(cache.offset) : rows;
    return cache.scale.defined() ? rows * factors(cache.scale) : rows;
  }

  // [N, count, x] as [key heads, group * count, x], and back.
  Tensor grouped(const Tensor& rows) const {
    const int64_t heads = problem.key.data.size(1);
    return rows.reshape({heads, rows.size(0) / heads * count, rows.size(2)});
  }
  Tensor ungrouped(const Tensor& rows) const { return rows.view({problem.query.size(1), count, rows.size(2)}); }

  Tensor scores(const Tensor& key) const {
    Tensor result = ungrouped(grouped(query_rows(problem.query).to(dtype())).matmul(key.mT())) * problem.scale;
    if (sequence.keys == 0) {
      return result;
    }
    if (problem.bias.defined()) {
      const bool spread = problem.bias_by_diagonal && entry(problem.bias).size(2) > 1;
      const Tensor bias =
          spread ? entry(problem.bias).select(1, 0).index({std::nullopt, diagonals()}) : corner(problem.bias);
      result = result + bias.to(dtype()) * problem.bias_scale;
    }
    const Tensor keys = indices(sequence.keys);
    const Tensor diagonal = keys - query_indices();
    const Tensor outside =
        (diagonal < sequence.lowest_diagonal) | ((diagonal > sequence.highest_diagonal) & (keys >= sequence.prefix));
    return result.masked_fill(problem.hidden.defined() ? outside | (corner(problem.hidden) != 0) : outside, -kInfinity);
  }

  Tensor drop(const Tensor& weights) const {
    const double keep = problem.dropout.keep;
    if (keep == 1 && !problem.dropout.bits.defined()) {
      return weights;
    }
    const Tensor rows = indices(weights.size(0)).view({weights.size(0), 1, 1}) * sequence.queries + query_indices();
    const Tensor kept = is_kept(problem.dropout, rows * sequence.keys + indices(sequence.keys) + first_score);
    return weights * kept * (keep > 0 ? 1 / keep : 0);
  }

  bool advance() {
    first += count;
    count = std::min(kQueries, sequence.queries - first);
    return count > 0;
  }
};

template <class Body>
void for_each_sequence(const Problem& problem, const Body& body) {
  int64_t first_score = 0;
  for (int64_t batch = 0; batch < std::ssize(problem.sequences); ++batch) {
    const Sequence& sequence = problem.sequences[batch];
    body(Tile{problem, batch, sequence, first_score});
    first_score += problem.query.size(1) * sequence.queries * sequence.keys;
  }
}

Tensor sink_scores(const Problem& problem) {
  return problem.sinks.to(compute_dtype(problem.query)).unsqueeze(1).unsqueeze(1);
}

// exp(scores - max) / sum, and 0 in a row that sees nothing.
Tensor normalize(const Tensor& scores, const Tensor& max, const Tensor& sum) {
  const Tensor weights = (scores - max.masked_fill(max == -kInfinity, 0)).exp();
  return sum.defined() ? weights / sum.masked_fill(sum == 0, kInfinity) : weights;
}

Tensor rows_if_defined(const Tile& tile, const Tensor& tensor) {
  return tensor.defined() ? tile.query_rows(tensor) : Tensor();
}

void add_bias_gradient(const Tile& tile, const Tensor& slopes, const Tensor& gradient) {
  if (tile.problem.bias_by_diagonal && gradient.size(3) > 1) {
    gradient[tile.batch].select(1, 0).index_add_(1, tile.diagonals().flatten(), slopes.flatten(1));
  } else {
    const Tensor corner = tile.corner(gradient);
    corner.add_(slopes.sum_to_size(corner.sizes()));
  }
}

}  // namespace

void forward_plain(const Problem& problem, const Outputs& outputs) {
  check_forward(problem, outputs);
  if (problem.query.is_meta()) {
    return;
  }
  for_each_sequence(problem, [&](Tile tile) {
    if (tile.sequence.queries == 0) {
      return;
    }
    const Tensor head = tile.read(problem.key);
    const Tensor key = problem.key_tail.defined() ? at::cat({head, tile.read({problem.key_tail})}, 2) : head;
    const Tensor value = tile.read(problem.value);
    while (tile.advance()) {
      const Tensor scores = tile.scores(key);
      const Tensor floor = problem.sinks.defined() ? sink_scores(problem) : scores.new_full({1, 1, 1}, -kInfinity);
      const Tensor all = at::cat({scores, floor.expand({scores.size(0), tile.count, 1})}, 2);
      const Tensor max = all.detach().amax(2, /*keepdim=*/true);  // the weights do not depend on it
      const Tensor sum = normalize(all, max, {}).sum(2, /*keepdim=*/true);
      const Tensor weights = tile.drop(normalize(scores, max, sum));
      tile.query_rows(outputs.out).copy_(tile.ungrouped(tile.grouped(weights).matmul(value)));
      if (outputs.max.defined()) {
        tile.query_rows(outputs.max).copy_(max);
      }
      if (outputs.sum.defined()) {
        tile.query_rows(outputs.sum).copy_(sum.detach());
      }
    }
  });
}

// With weights p and delta = rowsum(grad * out):  ds = p * (dropout(grad @ value^T) - delta)
void backward_plain(const Problem& problem, const Outputs& saved, const Tensor& grad, const Gradients& gradients) {
  check_backward(problem, saved, grad, gradients);
  if (problem.query.is_meta()) {
    return;
  }
  for_each_sequence(problem, [&](Tile tile) {
    const Tensor key = tile.read(problem.key);
    const Tensor value = tile.read(problem.value);
    Tensor dkey = key.new_zeros(key.sizes());
    Tensor dvalue = value.new_zeros(value.sizes());
    while (tile.advance()) {
      const Tensor dout = tile.query_rows(grad).to(tile.dtype());
      const Tensor delta = (dout * tile.query_rows(saved.out)).sum(2, /*keepdim=*/true);
      const Tensor weights = normalize(tile.scores(key), tile.query_rows(saved.max), rows_if_defined(tile, saved.sum));
      const Tensor slopes = weights * (tile.drop(tile.ungrouped(tile.grouped(dout).matmul(value.mT()))) - delta);
      const Tensor scaled = tile.grouped(slopes * problem.scale);
      tile.query_rows(gradients.query).copy_(tile.ungrouped(scaled.matmul(key)));
      dkey = dkey + scaled.mT().matmul(tile.grouped(tile.query_rows(problem.query).to(tile.dtype())));
      dvalue = dvalue + tile.grouped(tile.drop(weights)).mT().matmul(tile.grouped(dout));
      if (gradients.bias.defined() && tile.sequence.keys > 0) {
        add_bias_gradient(tile, slopes * problem.bias_scale, gradients.bias);
      }
    }
    tile.key_rows(gradients.key).copy_(dkey);
    tile.key_rows(gradients.value).copy_(dvalue);
  });
  add_sink_gradient(problem, saved, grad, gradients.sinks);
}

void add_sink_gradient(const Problem& problem, const Outputs& saved, const Tensor& grad, const Tensor& gradient) {
  if (!gradient.defined()) {
    return;
  }
  for_each_sequence(problem, [&](Tile tile) {
    while (tile.advance()) {
      const Tensor delta = tile.query_rows(grad).to(tile.dtype()) * tile.query_rows(saved.out);
      const Tensor weights =
          normalize(sink_scores(problem), tile.query_rows(saved.max), rows_if_defined(tile, saved.sum));
      gradient.sub_((weights * delta).sum(c10::IntArrayRef{1, 2}));
    }
  });
}

void dropout_bits_plain(const Dropout& dropout, const Tensor& bits) {
  constexpr int64_t kBytes = 65536;
  const at::TensorOptions indices = bits.options().dtype(at::kLong);
  for (const Tensor& piece : bits.flatten().split(kBytes)) {
    const int64_t first = piece.storage_offset() - bits.storage_offset();
    const Tensor scores = at::arange(8 * first, 8 * (first + piece.numel()), indices).view({piece.numel(), 8});
    piece.copy_(is_kept(dropout, scores).to(at::kLong).bitwise_left_shift(scores.bitwise_and(7)).sum(1));
  }
}

}  // namespace torch_npu::ops::attention

#include "ops/attention/core_parts.h"

namespace torch_npu::ops::attention {
namespace {

bool is_inside(int64_t first, int64_t count, int64_t size) {
  return first >= 0 && count >= 0 && first <= size && count <= size - first;
}

void check_tensor(const char* op, const char* name, const Tensor& tensor, c10::IntArrayRef shape,
                  at::ScalarType dtype) {
  TORCH_CHECK(tensor.sizes() == shape && tensor.scalar_type() == dtype, op, ": expected ", name, " to be ", dtype,
              " with batch, heads, positions and size ", shape, ", but got ", tensor.scalar_type(), " ",
              tensor.sizes());
}

// The positions that a sequence can have.
int64_t capacity(const Problem& problem) {
  return problem.key.data.size(2) * (problem.pages.defined() ? problem.pages.size(1) : 1);
}

void check_cache(const Problem& problem, const char* name, const Cache& cache) {
  const char* op = problem.op;
  const Tensor& key = problem.key.data;
  const int64_t batch = problem.pages.defined() ? key.size(0) : problem.query.size(0);
  check_tensor(op, name, cache.data, {batch, key.size(1), key.size(2), cache.data.size(3)},
               cache.scale.defined() ? at::kChar : problem.query.scalar_type());
  TORCH_CHECK(cache.scale.defined() || !cache.offset.defined(), op, ": expected a scale with the offset of ", name);
}

void check_operands(const Problem& problem) {
  const char* op = problem.op;
  const Tensor& query = problem.query;
  const Tensor& key = problem.key.data;
  TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && problem.value.data.dim() == 4, op,
              ": expected query, key and value with batch, heads, positions and size, but got ", query.sizes(), ", ",
              key.sizes(), " and ", problem.value.data.sizes());
  check_floating(op, "query", query);
  TORCH_CHECK(key.size(1) > 0 && query.size(1) % key.size(1) == 0, op, ": expected the key's ", key.size(1),
              " heads to divide the query's ", query.size(1));
  check_cache(problem, "key", problem.key);
  check_cache(problem, "value", problem.value);
  int64_t size = key.size(3);
  if (const Tensor& tail = problem.key_tail; tail.defined()) {
    check_tensor(op, "the key's rotary part", tail, {key.size(0), key.size(1), key.size(2), tail.size(-1)},
                 query.scalar_type());
    size += tail.size(3);
  }
  TORCH_CHECK(query.size(3) == size, op, ": expected the query's head size to be the key's ", size, ", but got ",
              query.size(3));
  if (const Tensor& pages = problem.pages; pages.defined()) {
    TORCH_CHECK(pages.dim() == 2 && pages.size(0) >= query.size(0) &&
                    (pages.scalar_type() == at::kInt || pages.scalar_type() == at::kLong),
                op, ": expected an int32 or int64 block table with a row for each of ", query.size(0),
                " sequences, but got ", pages.scalar_type(), " ", pages.sizes());
  }
  if (problem.sinks.defined()) {
    check_floating(op, "sink", problem.sinks);
    check_shape(op, "sink", problem.sinks, {query.size(1)});
  }
}

void check_sequences(const Problem& problem) {
  const char* op = problem.op;
  TORCH_CHECK(std::ssize(problem.sequences) == problem.query.size(0), op, ": expected ", problem.query.size(0),
              " sequences, but got ", problem.sequences.size());
  for (const Sequence& each : problem.sequences) {
    TORCH_CHECK(is_inside(each.first_query, each.queries, problem.query.size(2)), op,
                ": expected each sequence to lie within the ", problem.query.size(2), " queries, but got ",
                each.queries, " from position ", each.first_query);
    TORCH_CHECK(is_inside(each.first_key, each.keys, capacity(problem)), op,
                ": expected each sequence to lie within the ", capacity(problem),
                " keys that it has room for, but got ", each.keys, " from position ", each.first_key);
  }
}

// Its first two sizes are 1 or full. Each of the last two is 1, or covers what every sequence reads.
template <class Reads>
void check_covers(const Problem& problem, const char* name, const Tensor& tensor, int64_t heads, const Reads& reads) {
  if (!tensor.defined()) {
    return;
  }
  const char* op = problem.op;
  TORCH_CHECK(tensor.dim() <= 4, op, ": expected ", name, " of at most four dimensions, but got ", tensor.sizes());
  const auto size = [&](int64_t from_end) { return from_end <= tensor.dim() ? tensor.size(-from_end) : 1; };
  TORCH_CHECK((size(4) == 1 || size(4) == problem.query.size(0)) && (size(3) == 1 || size(3) == heads), op,
              ": expected ", name, " to broadcast to a batch of ", problem.query.size(0), " and ", heads,
              " heads, but got ", tensor.sizes());
  for (const Sequence& each : problem.sequences) {
    const auto [row, rows, column, columns] = reads(each);
    TORCH_CHECK(each.queries == 0 || each.keys == 0 ||
                    (row >= 0 && column >= 0 && (size(2) == 1 || is_inside(row, rows, size(2))) &&
                     (size(1) == 1 || is_inside(column, columns, size(1)))),
                op, ": expected ", name, " to have ", rows, " rows from ", row, " and ", columns, " columns from ",
                column, ", but got ", tensor.sizes());
  }
}

void check_factors(const Problem& problem, const Cache& cache) {
  const auto reads = [&](const Sequence& each) {
    return std::array{each.first_key, each.keys, int64_t{0}, cache.data.size(3)};
  };
  for (const Tensor* factors : {&cache.scale, &cache.offset}) {
    if (factors->defined()) {
      check_floating(problem.op, "the cache's scale and offset", *factors);
      check_covers(problem, "the cache's scale and offset", *factors, cache.data.size(1), reads);
    }
  }
}

void check_scores(const Problem& problem) {
  const char* op = problem.op;
  const int64_t heads = problem.query.size(1);
  const auto corner = [](const Sequence& each) {
    return std::array{each.mask_row, each.queries, each.mask_column, each.keys};
  };
  const auto diagonals = [](const Sequence& each) {
    return std::array<int64_t, 4>{0, 1, 0, each.queries + each.keys - 1};
  };
  if (const Tensor& hidden = problem.hidden; hidden.defined()) {
    TORCH_CHECK(hidden.element_size() == 1 && c10::isIntegralType(hidden.scalar_type(), /*includeBool=*/true), op,
                ": expected a mask of bool, uint8 or int8, but got ", hidden.scalar_type());
    check_covers(problem, "the mask", hidden, heads, corner);
  }
  if (problem.bias.defined()) {
    check_floating(op, "the bias", problem.bias);
    problem.bias_by_diagonal ? check_covers(problem, "the bias", problem.bias, heads, diagonals)
                             : check_covers(problem, "the bias", problem.bias, heads, corner);
  }
  const auto& [keep, seed, bits] = problem.dropout;
  TORCH_CHECK(keep >= 0 && keep <= 1, op, ": expected a probability of keeping from 0 to 1, but got ", keep);
  if (bits.defined()) {
    double scores = 0;
    for (const Sequence& each : problem.sequences) {
      scores += static_cast<double>(heads * each.queries) * static_cast<double>(each.keys);
    }
    TORCH_CHECK(bits.scalar_type() == at::kByte && 8 * static_cast<double>(bits.numel()) >= scores, op,
                ": expected a uint8 dropout mask with a bit for each of ", static_cast<int64_t>(scores),
                " scores, but got ", bits.scalar_type(), " ", bits.sizes());
  }
}

template <class Integer>
void check_pages(const Problem& problem, const Tensor& table) {
  const int64_t pages = problem.key.data.size(0);
  const int64_t page_size = problem.key.data.size(2);
  const Integer* row = table.const_data_ptr<Integer>();
  for (const Sequence& each : problem.sequences) {
    if (each.queries > 0 && each.keys > 0) {
      for (int64_t i = each.first_key / page_size; i <= (each.first_key + each.keys - 1) / page_size; ++i) {
        TORCH_CHECK(row[i] >= 0 && row[i] < pages, problem.op, ": expected the block table to name blocks from 0 to ",
                    pages - 1, ", but got ", row[i], " at [", &each - problem.sequences.data(), ", ", i, "]");
      }
    }
    row += table.size(1);
  }
}

void check_problem(const Problem& problem, const Outputs& outputs) {
  check_operands(problem);
  check_sequences(problem);
  check_factors(problem, problem.key);
  check_factors(problem, problem.value);
  check_scores(problem);
  const Tensor& query = problem.query;
  const at::ScalarType wide = compute_dtype(query);
  check_tensor(problem.op, "the output", outputs.out,
               {query.size(0), query.size(1), query.size(2), problem.value.data.size(3)},
               outputs.out.scalar_type() == wide ? wide : query.scalar_type());
  for (const Tensor* statistic : {&outputs.max, &outputs.sum}) {
    if (statistic->defined()) {
      check_tensor(problem.op, "softmax_max and softmax_sum", *statistic,
                   {query.size(0), query.size(1), query.size(2), 1}, wide);
    }
  }
}

}  // namespace

Tensor check_forward(const Problem& problem, const Outputs& outputs) {
  check_problem(problem, outputs);
  const Tensor& pages = problem.pages;
  if (!pages.defined()) {
    return {};
  }
  Tensor table = (pages.is_cpu() ? pages : pages.cpu()).contiguous();
  if (table.scalar_type() == at::kInt) {
    check_pages<int32_t>(problem, table);
    return table;
  }
  check_pages<int64_t>(problem, table);
  return table.to(at::kInt);
}

void check_backward(const Problem& problem, const Outputs& saved, const Tensor& grad, const Gradients& gradients) {
  TORCH_INTERNAL_ASSERT(!problem.pages.defined() && !problem.key_tail.defined() && !problem.key.scale.defined() &&
                        !problem.value.scale.defined() && saved.max.defined());
  check_problem(problem, saved);
  const char* op = problem.op;
  const Tensor& query = problem.query;
  check_floating(op, "the output's gradient", grad);
  check_tensor(op, "the output's gradient", grad, saved.out.sizes(), grad.scalar_type());
  check_tensor(op, "the query's gradient", gradients.query, query.sizes(), query.scalar_type());
  check_tensor(op, "the key's gradient", gradients.key, problem.key.data.sizes(), query.scalar_type());
  check_tensor(op, "the value's gradient", gradients.value, problem.value.data.sizes(), query.scalar_type());
  if (gradients.bias.defined()) {
    const Tensor bias = with_four_dimensions(problem.bias);
    check_tensor(op, "the bias's gradient", gradients.bias, {query.size(0), query.size(1), bias.size(2), bias.size(3)},
                 compute_dtype(query));
  }
  if (gradients.sinks.defined()) {
    check_tensor(op, "the sink's gradient", gradients.sinks, problem.sinks.sizes(), compute_dtype(query));
  }
}

}  // namespace torch_npu::ops::attention

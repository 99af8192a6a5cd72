// The two attentions of the ATB library that a serving loop calls: _npu_flash_attention on packed prompts, and
// _npu_paged_attention for one new token of each sequence. Tokens are [T, N, D] or [T, N * D]. Both write the rows of
// `out` that belong to a sequence, and leave any padding after them.
#include <ATen/MemoryOverlap.h>

#include <algorithm>

#include "ops/attention/axes.h"
#include "ops/attention/core.h"
#include "ops/indices.h"
#include "ops/operator.h"

namespace torch_npu::ops::attention::this_file {
namespace {

using Forward = void (*)(const Problem&, const Outputs&);

Axes token_axes(const Tensor& tensor) { return {tensor.dim() == 2 ? "TH" : "TND"}; }

void check_heads(const char* op, int64_t heads, int64_t kv_heads) {
  TORCH_CHECK(heads > 0 && kv_heads > 0 && heads % kv_heads == 0, op,
              ": expected num_heads to be a positive multiple of num_kv_heads, but got ", heads, " and ", kv_heads);
}

// ATB reads 0 as "no groups".
int64_t resolve_kv_heads(int64_t heads, int64_t kv_heads) { return kv_heads == 0 ? heads : kv_heads; }

void check_like_query(const char* op, const char* name, const Tensor& tensor, const Tensor& query, const Axes& axes,
                      const Extents& extents) {
  check_shape(op, name, tensor, axes.shape(extents));
  TORCH_CHECK(tensor.scalar_type() == query.scalar_type(), op, ": expected ", name, " to be ", query.scalar_type(),
              ", but got ", tensor.scalar_type());
}

struct Operands {
  const Tensor& query;
  const Tensor& key;
  const Tensor& value;
  const Tensor& out;
  int64_t heads;
  int64_t kv_heads;

  void check(const char* op, const char* key_name, const Axes& key_axes, const char* value_name,
             const Axes& value_axes) const {
    check_heads(op, heads, kv_heads);
    check_floating(op, "query", query);
    const Extents queries = token_axes(query).measure(op, "query", query, heads);
    Extents keys = key_axes.measure(op, key_name, key, kv_heads);
    keys.size = queries.size;
    check_like_query(op, key_name, key, query, key_axes, keys);
    keys.size = value_axes.measure(op, value_name, value, kv_heads).size;
    check_like_query(op, value_name, value, query, value_axes, keys);
    check_like_query(op, "out", out, query, token_axes(out), {1, heads, queries.positions, keys.size});
  }

  void attend(Forward forward, const Problem& problem) const {
    at::assert_no_internal_overlap(out);
    // Callers cut all four from one buffer, or reuse the query's memory.
    const bool shared = out.is_alias_of(query) || out.is_alias_of(key) || out.is_alias_of(value);
    const Tensor target = shared ? out.clone() : out;
    forward(problem, {token_axes(target).view(target, heads, std::ssize(problem.sequences))});
    if (shared) {
      out.copy_(target);
    }
  }
};

namespace paged {

constexpr const char* kOp = "_npu_paged_attention";
constexpr Axes kPages{"BSND"};

void check(const Tensor& query, const Tensor& key_cache, const Tensor& value_cache, int64_t num_kv_heads,
           int64_t num_heads, double /*scale*/, const Tensor& block_table, const Tensor& context_lens, Tensor& out,
           const OptionalTensor& /*workspace*/) {
  Operands{query, key_cache, value_cache, out, num_heads, resolve_kv_heads(num_heads, num_kv_heads)}.check(
      kOp, "key_cache", kPages, "value_cache", kPages);
  check_indices(kOp, "block_table", block_table);
  check_indices(kOp, "context_lens", context_lens);
  TORCH_CHECK(context_lens.dim() == 1 && context_lens.sym_size(0) <= query.sym_size(0), kOp,
              ": expected context_lens to hold a length for each of at most ", query.sym_size(0),
              " tokens, but got shape ", context_lens.sym_sizes());
  TORCH_CHECK(block_table.dim() == 2 && block_table.sym_size(0) >= context_lens.sym_size(0), kOp,
              ": expected block_table to have a row for each of ", context_lens.sym_size(0),
              " sequences, but got shape ", block_table.sym_sizes());
}

template <Forward kForward>
void attend(const Tensor& query, const Tensor& key_cache, const Tensor& value_cache, int64_t num_kv_heads,
            int64_t num_heads, double scale, const Tensor& block_table, const Tensor& context_lens, Tensor& out,
            const OptionalTensor& workspace) {
  check(query, key_cache, value_cache, num_kv_heads, num_heads, scale, block_table, context_lens, out, workspace);
  const int64_t kv_heads = resolve_kv_heads(num_heads, num_kv_heads);
  const int64_t batch = context_lens.size(0);
  const Indices lengths = read_indices(context_lens);
  std::vector<Sequence> sequences(batch);
  for (int64_t b = 0; b < batch; ++b) {
    sequences[b] = {.first_query = b, .queries = 1, .keys = lengths[b]};
  }
  Operands{query, key_cache, value_cache, out, num_heads, kv_heads}.attend(
      kForward, {.op = kOp,
                 .query = token_axes(query).view(query, num_heads, batch),
                 .key = {kPages.view(key_cache, kv_heads)},
                 .value = {kPages.view(value_cache, kv_heads)},
                 .sequences = std::move(sequences),
                 .scale = scale,
                 .pages = block_table.size(0) == batch ? block_table : block_table.narrow(0, 0, batch)});
}

// The kernels take their scratch memory themselves.
Tensor workspace(const Tensor& query, const Tensor& key_cache, const Tensor& value_cache, int64_t num_kv_heads,
                 int64_t num_heads, double scale, const Tensor& block_table, const Tensor& context_lens, Tensor& out) {
  check(query, key_cache, value_cache, num_kv_heads, num_heads, scale, block_table, context_lens, out, {});
  return new_output(query, {0}, at::kByte);
}

constexpr const char* kArguments =
    "(Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads, int num_heads, float scale_value, "
    "Tensor block_table, Tensor context_lens, Tensor(a!) out";

const bool registered =
    Operator(c10::str("atb::_npu_paged_attention", kArguments, ", *, Tensor? workspace=None) -> ()"))
        .shapes<check>()
        .plain<attend<forward_plain>>()
        .cpu<attend<forward_tuned>>()
        .cuda<attend<forward_tuned>>()
        .done() &&
    Operator(c10::str("atb::_npu_paged_attention_get_workspace", kArguments, ") -> Tensor")).plain<workspace>().done();

}  // namespace paged

namespace flash {

constexpr const char* kOp = "_npu_flash_attention";

// The mask is added to the scores. A bfloat16 one is first multiplied by this, so it hides a key with 1.
constexpr double kBFloat16MaskScale = -3e38;

void check(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask, const Tensor& seq_len,
           double /*scale*/, int64_t num_heads, int64_t num_kv_heads, Tensor& out) {
  Operands{query, key, value, out, num_heads, resolve_kv_heads(num_heads, num_kv_heads)}.check(
      kOp, "key", token_axes(key), "value", token_axes(value));
  check_floating(kOp, "mask", mask);
  check_rank(kOp, "mask", mask, 2, 4);
  check_indices(kOp, "seq_len", seq_len);
  TORCH_CHECK(seq_len.dim() == 1 || (seq_len.dim() == 2 && seq_len.sym_size(0) == 2), kOp,
              ": expected seq_len to have shape [batch], or [2, batch] for queries and keys, but got ",
              seq_len.sym_sizes());
}

std::vector<Sequence> read_sequences(const Tensor& seq_len, int64_t query_tokens, int64_t key_tokens,
                                     const Tensor& mask) {
  const Indices lengths = read_indices(seq_len.expand({2, -1}));
  const int64_t batch = seq_len.size(-1);
  std::vector<Sequence> sequences;
  Sequence next;
  for (int64_t b = 0; b < batch; ++b) {
    next.queries = lengths[b];
    next.keys = lengths[batch + b];
    TORCH_CHECK(next.queries >= 0 && next.queries <= query_tokens - next.first_query && next.keys >= 0 &&
                    next.keys <= key_tokens - next.first_key,
                kOp, ": expected seq_len to hold lengths that add up to at most ", query_tokens, " queries and ",
                key_tokens, " keys, but got ", next.queries, " and ", next.keys, " for sequence ", b);
    TORCH_CHECK(next.queries <= mask.size(-2) && next.keys <= mask.size(-1), kOp, ": expected mask to cover ",
                next.queries, " queries and ", next.keys, " keys, but got shape ", mask.sizes());
    sequences.push_back(next);
    next.first_query += next.queries;
    next.first_key += next.keys;
  }
  return sequences;
}

// Whether the sequences' part of the mask is 0 up to the diagonal and hides everything after it. Nearly every caller's
// is, and as a band it needs half the products.
bool is_causal(const Tensor& mask, const std::vector<Sequence>& sequences) {
  if (mask.dim() != 2 || mask.stride(1) != 1 || mask.element_size() != sizeof(uint16_t)) {
    return false;
  }
  int64_t rows = 0;
  int64_t columns = 0;
  for (const Sequence& sequence : sequences) {
    rows = std::max(rows, sequence.queries);
    columns = std::max(columns, sequence.keys);
  }
  if (!mask.is_cpu()) {
    const Tensor corner = mask.slice(0, 0, rows).slice(1, 0, columns);
    return corner.equal(corner.new_full(corner.sizes(), mask.scalar_type() == at::kBFloat16 ? 1 : -INFINITY).triu_(1));
  }
  const uint16_t hides = mask.scalar_type() == at::kBFloat16 ? at::BFloat16(1).x : at::Half(-INFINITY).x;
  for (int64_t i = 0; i < rows && columns > 0; ++i) {
    const uint16_t* row = static_cast<const uint16_t*>(mask.const_data_ptr()) + i * mask.stride(0);
    const int64_t seen = std::min(i + 1, columns);
    if (std::count(row, row + seen, uint16_t{0}) + std::count(row + seen, row + columns, hides) != columns) {
      return false;
    }
  }
  return true;
}

template <Forward kForward>
void attend(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask, const Tensor& seq_len,
            double scale, int64_t num_heads, int64_t num_kv_heads, Tensor& out) {
  check(query, key, value, mask, seq_len, scale, num_heads, num_kv_heads, out);
  const int64_t kv_heads = resolve_kv_heads(num_heads, num_kv_heads);
  const int64_t batch = seq_len.size(-1);
  Problem problem{.op = kOp,
                  .query = token_axes(query).view(query, num_heads, batch),
                  .key = {token_axes(key).view(key, kv_heads, batch)},
                  .value = {token_axes(value).view(value, kv_heads, batch)},
                  .sequences = read_sequences(seq_len, query.size(0), key.size(0), mask),
                  .scale = scale};
  if (is_causal(mask, problem.sequences)) {
    for (Sequence& sequence : problem.sequences) {
      sequence.highest_diagonal = 0;
    }
  } else {
    problem.bias = mask.dim() == 3 ? mask.unsqueeze(1) : mask;
    problem.bias_scale = mask.scalar_type() == at::kBFloat16 ? kBFloat16MaskScale : 1;
  }
  Operands{query, key, value, out, num_heads, kv_heads}.attend(kForward, problem);
}

const bool registered =
    Operator(
        "atb::_npu_flash_attention(Tensor query, Tensor key, Tensor value, Tensor mask, Tensor seq_len, "
        "float scale_value, int num_heads, int num_kv_heads, Tensor(a!) out) -> ()")
        .shapes<check>()
        .plain<attend<forward_plain>>()
        .cpu<attend<forward_tuned>>()
        .cuda<attend<forward_tuned>>()
        .done();

}  // namespace flash

}  // namespace
}  // namespace torch_npu::ops::attention::this_file

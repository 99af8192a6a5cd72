#include "ops/attention/fusion_attention_problem.h"

#include <array>

namespace torch_npu::ops::attention {
namespace {

enum SparseMode : int64_t {
  kDefault,           // a band from the top left corner
  kAllMask,           // the mask alone
  kLeftUpCausal,      // causal from the top left corner
  kRightDownCausal,   // causal from the bottom right corner
  kBand,              // a band from the bottom right corner
  kPrefix,            // kRightDownCausal, and the first keys besides
  kCompressedPrefix,  // the same, with a compressed mask
  kCausalThenBand,    // kRightDownCausal, but kBand for the last sequence
  kBandThenCausal,    // kLeftUpCausal, but kBand for the first sequence
};

constexpr int64_t kCompressedSize = 2048;
constexpr int64_t kCompressedPrefixRows = 3072;
constexpr int64_t kAlibiRows = 1024;
constexpr int64_t kStatisticsCopies = 8;  // the chip writes a 32-byte block for each row

// Longer than any sequence, and short enough to add to one.
constexpr int64_t kUnbounded = uint64_t{1} << 60U;

int64_t start(at::IntArrayRef ends, size_t sequence) { return sequence == 0 ? 0 : ends[sequence - 1]; }
int64_t length(at::IntArrayRef ends, size_t sequence) { return ends[sequence] - start(ends, sequence); }

}  // namespace

// Where each dimension is. TND has no batch, and BSH and SBH merge the heads with their size.
struct Problem::Layout {
  std::string_view name;
  std::optional<int64_t> batch;
  int64_t tokens;
  std::optional<int64_t> heads;
};

const Problem::Layout& Problem::find_layout(const char* op, std::string_view name) {
  static constexpr std::array<Layout, 5> kLayouts = {
      {{"BSH", 0, 1, {}}, {"SBH", 1, 0, {}}, {"BSND", 0, 1, 2}, {"BNSD", 0, 2, 1}, {"TND", {}, 0, 1}}};
  const auto* found = std::ranges::find_if(kLayouts, [&](const Layout& layout) {
    return std::ranges::equal(name, layout.name, {}, [](unsigned char letter) { return std::toupper(letter); });
  });
  TORCH_CHECK(found != kLayouts.end(), op, ": the input_layout should be BSH/SBH/BNSD/BSND/TND, but got '", name, "'");
  return *found;
}

Problem::Problem(const char* op, Arguments arguments)
    : Arguments(std::move(arguments)), op_(op), layout_(&find_layout(op, input_layout)) {
  TORCH_CHECK_NOT_IMPLEMENTED(!padding_mask.defined(), op, ": padding_mask is not implemented, as on the chip");
  TORCH_CHECK(keep_prob > 0 && keep_prob <= 1, op, ": the keep_prob value must be in range of (0, 1], but got ",
              keep_prob);
  TORCH_CHECK(softmax_layout.empty() || (softmax_layout == "TND" && packed()), op,
              ": expected softmax_layout to be empty, or TND with the input_layout TND, but got '", softmax_layout,
              "' with ", input_layout);
  TORCH_CHECK(sparse_mode >= kDefault && (packed() ? sparse_mode <= kBandThenCausal && sparse_mode != kPrefix
                                                   : sparse_mode <= kCompressedPrefix),
              op, ": the sparse_mode value must be in range of ", packed() ? "[0,5) or (5,8]" : "[0,6]", ", but got ",
              sparse_mode);
  check_operands();
  check_sequences();
  check_biases();
  if (atten_mask.defined()) {
    check_mask();
    check_prefix();
  }
}

void Problem::check_operands() {
  check_floating(op_, "query", query);
  for (const auto& [name, tensor] : {std::pair{"query", &query}, {"key", &key}, {"value", &value}}) {
    TORCH_CHECK(tensor->dim() == std::ssize(layout_->name), op_, ": expected ", name, " to have the dimensions ",
                layout_->name, ", but got shape ", tensor->sym_sizes());
    TORCH_CHECK(tensor->scalar_type() == query.scalar_type(), op_, ": expected ", name, " to be ", query.scalar_type(),
                ", but got ", tensor->scalar_type());
  }
  TORCH_CHECK(head_num > 0, op_, ": expected a positive head_num, but got ", head_num);
  const std::optional<int64_t> heads = layout_->heads;
  const c10::SymInt head_size = query.sym_size(-1) / (heads ? 1 : head_num);
  TORCH_CHECK(head_size > 0 && query.sym_sizes() == c10::SymIntArrayRef(shape(tokens(query), head_num, head_size)), op_,
              ": expected query to hold head_num = ", head_num, " heads in the layout ", layout_->name,
              ", but got shape ", query.sym_sizes());
  key_heads_ = heads ? key.sym_size(*heads) : key.sym_size(-1) / head_size;
  TORCH_CHECK(key_heads_ > 0 && head_num % key_heads_ == 0, op_,
              ": expected the heads of key to divide head_num = ", head_num, ", but got ", key_heads_, " in shape ",
              key.sym_sizes());
  value_size_ = heads ? value.sym_size(-1) : value.sym_size(-1) / key_heads_;
  check_shape(op_, "key", key, shape(tokens(key), key_heads_, head_size));
  check_shape(op_, "value", value, shape(tokens(key), key_heads_, value_size_));
}

void Problem::check_sequences() {
  if (!packed()) {
    TORCH_CHECK(actual_seq_qlen.empty() || actual_seq_kvlen.empty(), op_,
                ": expected the input_layout TND with actual_seq_qlen and actual_seq_kvlen, but got ", input_layout);
    return;
  }
  TORCH_CHECK(!actual_seq_qlen.empty() && actual_seq_qlen.size() == actual_seq_kvlen.size(), op_,
              ": the size of actual_seq_qlen and actual_seq_kvlen must be the same and cannot be empty, but got ",
              actual_seq_qlen.size(), " and ", actual_seq_kvlen.size());
  // Zeros at the end mark sequences that take no part.
  sequences_ = actual_seq_qlen.size();
  while (sequences_ > 0 && actual_seq_qlen[sequences_ - 1] == 0 && actual_seq_kvlen[sequences_ - 1] == 0) {
    --sequences_;
  }
  const auto check_ends = [&](const char* name, at::IntArrayRef ends, const c10::SymInt& total) {
    for (size_t i = 0; i < sequences_; ++i) {
      TORCH_CHECK(ends[i] >= start(ends, i) && ends[i] <= total, op_, ": expected ", name,
                  " to hold cumulative lengths of at most ", total, " tokens, but got ", ends[i], " after ",
                  start(ends, i));
    }
  };
  check_ends("actual_seq_qlen", actual_seq_qlen, tokens(query));
  check_ends("actual_seq_kvlen", actual_seq_kvlen, tokens(key));
}

void Problem::check_biases() const {
  if (sink.defined()) {
    check_floating(op_, "sink", sink);
    check_shape(op_, "sink", sink, {head_num});
  }
  if (pse.defined()) {
    check_floating(op_, "pse", pse);
    const bool alibi = pse.dim() == 4 && pse.sym_size(2) == kAlibiRows && tokens(query) > kAlibiRows;
    TORCH_CHECK_NOT_IMPLEMENTED(!packed() && !alibi, op_,
                                ": pse is not implemented for the layout TND or in ALiBi's compressed form");
    check_broadcasts_to_scores("pse", pse);
  }
}

void Problem::check_mask() const {
  TORCH_CHECK(atten_mask.scalar_type() == at::kBool || atten_mask.scalar_type() == at::kByte, op_,
              ": expected atten_mask to be bool or uint8, but got ", atten_mask.scalar_type());
  if (has_compressed_mask()) {
    return;
  }
  if (!packed()) {
    check_broadcasts_to_scores("atten_mask", atten_mask);
    return;
  }
  for (size_t i = 0; i < sequences_; ++i) {
    const int64_t queries = length(actual_seq_qlen, i);
    const int64_t keys = length(actual_seq_kvlen, i);
    TORCH_CHECK(atten_mask.dim() == 2 && atten_mask.sym_size(0) >= queries && atten_mask.sym_size(1) >= keys, op_,
                ": expected atten_mask to be a matrix that covers a sequence of ", queries, " queries and ", keys,
                " keys, but got shape ", atten_mask.sym_sizes());
  }
}

void Problem::check_prefix() const {
  if (sparse_mode == kPrefix || sparse_mode == kCompressedPrefix) {
    const c10::SymInt expected = packed() ? std::ssize(actual_seq_qlen) : batch();
    TORCH_CHECK(std::ssize(prefix) == expected && std::ranges::all_of(prefix, [](int64_t keys) { return keys >= 0; }),
                op_, ": expected prefix to hold a length for each of ", expected, " sequences, but got ", prefix);
  }
}

void Problem::check_broadcasts_to_scores(const char* name, const Tensor& tensor) const {
  const c10::SymDimVector scores = {batch(), head_num, tokens(query), tokens(key)};
  bool fits = tensor.dim() == 2 || tensor.dim() == 4;
  for (int64_t dim = -1; fits && dim >= -tensor.dim(); --dim) {
    fits = tensor.sym_size(dim) == scores.end()[dim] || tensor.sym_size(dim) == 1;
  }
  TORCH_CHECK(fits, op_, ": expected ", name, " to have 2 or 4 dimensions and to broadcast to ",
              c10::SymIntArrayRef(scores), ", but got shape ", tensor.sym_sizes());
}

bool Problem::packed() const { return !layout_->batch; }

c10::SymInt Problem::batch() const {
  const std::optional<int64_t> dim = layout_->batch;
  return dim ? query.sym_size(*dim) : 1;
}

c10::SymInt Problem::tokens(const Tensor& tensor) const { return tensor.sym_size(layout_->tokens); }

c10::SymDimVector Problem::shape(const c10::SymInt& tokens, const c10::SymInt& heads,
                                 const c10::SymInt& head_size) const {
  c10::SymDimVector sizes(query.sym_sizes());
  sizes[layout_->tokens] = tokens;
  sizes.back() = head_size;
  if (const std::optional<int64_t> dim = layout_->heads) {
    sizes[*dim] = heads;
  } else {
    sizes.back() *= heads;
  }
  return sizes;
}

c10::SymDimVector Problem::output_shape() const { return shape(tokens(query), head_num, value_size_); }

c10::SymDimVector Problem::statistics_shape() const {
  if (packed()) {
    return {tokens(query), head_num, kStatisticsCopies};
  }
  return {batch(), head_num, tokens(query), kStatisticsCopies};
}

bool Problem::has_compressed_mask() const {
  const int64_t rows = sparse_mode == kCompressedPrefix ? kCompressedPrefixRows : kCompressedSize;
  return atten_mask.defined() && sparse_mode > kAllMask && sparse_mode != kPrefix && atten_mask.dim() == 2 &&
         atten_mask.sym_size(0) == rows && atten_mask.sym_size(1) == kCompressedSize;
}

int64_t Problem::score_count() const {
  if (!packed()) {
    return (batch() * head_num * tokens(query) * tokens(key)).maybe_as_int().value_or(0);
  }
  int64_t count = 0;
  for (size_t i = 0; i < sequences_; ++i) {
    count += head_num * length(actual_seq_qlen, i) * length(actual_seq_kvlen, i);
  }
  return count;
}

std::vector<Segment> Problem::segments() const {
  std::vector<Segment> all;
  if (!packed()) {
    all.push_back({0, query.size(layout_->tokens), 0, key.size(layout_->tokens), 0, -kUnbounded, kUnbounded, prefix});
  }
  int64_t scores = 0;
  for (size_t i = 0; i < sequences_; ++i) {
    all.push_back({start(actual_seq_qlen, i), length(actual_seq_qlen, i), start(actual_seq_kvlen, i),
                   length(actual_seq_kvlen, i), scores, -kUnbounded, kUnbounded,
                   i < prefix.size() ? prefix.slice(i, 1) : at::IntArrayRef()});
    scores += head_num * all.back().queries * all.back().keys;
  }
  std::erase_if(all, [](const Segment& segment) { return segment.queries == 0; });
  for (Segment& segment : all) {
    place_band(segment, &segment == &all.front(), &segment == &all.back());
  }
  return all;
}

void Problem::place_band(Segment& segment, bool first, bool last) const {
  // Without a mask the chip computes every score, whatever the mode.
  int64_t mode = atten_mask.defined() ? sparse_mode : kAllMask;
  if (mode == kCausalThenBand) {
    mode = last ? kBand : kRightDownCausal;
  } else if (mode == kBandThenCausal) {
    mode = first ? kBand : kLeftUpCausal;
  }
  const int64_t diagonal = mode == kDefault || mode == kLeftUpCausal ? 0 : segment.keys - segment.queries;
  if (mode == kDefault || mode == kBand) {
    segment.lowest_diagonal = diagonal - std::clamp(pre_tockens, -kUnbounded, kUnbounded);
    segment.highest_diagonal = diagonal + std::clamp(next_tockens, -kUnbounded, kUnbounded);
  } else if (mode != kAllMask) {
    segment.highest_diagonal = diagonal;
  }
  if (mode != kPrefix && mode != kCompressedPrefix) {
    segment.prefix = {};
  }
}

Tensor Problem::as_bnsd(const Tensor& tensor, int64_t heads) const {
  const std::optional<int64_t> batch_dim = layout_->batch;
  if (!batch_dim) {
    return tensor.transpose(0, 1).unsqueeze(0);
  }
  const Tensor split = layout_->heads ? tensor : tensor.unflatten(2, {heads, tensor.size(2) / heads});
  return split.permute({*batch_dim, layout_->heads.value_or(2), layout_->tokens, 3});
}

Tensor Problem::query_rows(const Tensor& tensor, const Segment& segment) const {
  return as_bnsd(tensor, head_num).narrow(2, segment.first_query, segment.queries);
}

Tensor Problem::key_rows(const Tensor& tensor, const Segment& segment) const {
  return as_bnsd(tensor, key_heads_.expect_int()).narrow(2, segment.first_key, segment.keys);
}

Tensor Problem::statistics_rows(const Tensor& tensor, const Segment& segment) const {
  if (!packed()) {
    return tensor;
  }
  if (softmax_layout == "TND") {
    return query_rows(tensor, segment);
  }
  // Whatever the shape says, each sequence's part is ordered by head and then by token.
  return tensor.narrow(0, segment.first_query, segment.queries)
      .reshape({1, head_num, segment.queries, kStatisticsCopies});
}

}  // namespace torch_npu::ops::attention

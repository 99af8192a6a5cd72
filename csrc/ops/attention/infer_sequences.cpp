// Lengths, padding and sparse modes of inference attention, as the core's sequences, bias and mask.
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "ops/attention/compressed_mask.h"
#include "ops/attention/infer.h"

namespace torch_npu::ops::attention::infer {
namespace {

enum SparseMode : int64_t {
  kDefault,          // the mask, within a band from the top left corner
  kAllMask,          // the mask alone
  kLeftUpCausal,     // causal from the top left corner
  kRightDownCausal,  // causal from the bottom right corner
  kBand,             // a band from the bottom right corner
  kTree = 9,         // the queries are the last keys, and the mask says which of them see each other
};

// The prompt operator adds this to a mode to ask for float32 sums.
constexpr int64_t kHighPrecision = 10;

struct Range {
  int64_t first;
  int64_t count;
};

bool is_decoding(const Arguments& args, const Geometry& geometry) {
  return args.family != Family::kPrompt && !geometry.packed() && geometry.query.positions == 1;
}

// Sequences that follow each other. The lengths are their ends.
std::vector<Range> packed_ranges(const Arguments& args, const Lengths& ends, int64_t total) {
  TORCH_CHECK(!ends.values.empty(), args.op, ": expected ", *ends.name != 0 ? ends.name : "lengths of the queries",
              " with the input_layout ", args.layout);
  std::vector<Range> ranges;
  int64_t first = 0;
  for (const int64_t end : C10_AS_INTARRAYREF_SLOW(ends.values)) {
    TORCH_CHECK(end >= first && end <= total, args.op, ": expected ", ends.name,
                " to hold cumulative lengths of at most ", total, " tokens, but got ", end, " after ", first);
    ranges.push_back({first, end - first});
    first = end;
  }
  return ranges;
}

// Sequences that each have `room` positions. One length serves them all, and spare ones are ignored.
std::vector<Range> padded_ranges(const Arguments& args, const Lengths& lengths, int64_t batch, int64_t room) {
  std::vector<Range> ranges(batch, {0, room});
  const int64_t given = std::ssize(lengths.values);
  TORCH_CHECK(given <= 1 || given >= batch, args.op, ": expected ", lengths.name, " to hold 1 or at least ", batch,
              " lengths, but got ", given);
  for (int64_t b = 0; b < batch && given > 0; ++b) {
    const int64_t length = lengths.values[given == 1 ? 0 : b].expect_int();
    TORCH_CHECK(length >= 0 && length <= room, args.op, ": expected ", lengths.name, " to hold lengths from 0 to ",
                room, ", but got ", length, " for sequence ", b);
    ranges[b].count = length;
  }
  return ranges;
}

// Moves each range so that `padding` positions follow it. In decoding, one that then starts too early is emptied.
void align_right(const Arguments& args, const Operand& padding, int64_t room, bool decoding,
                 std::vector<Range>& ranges) {
  TORCH_CHECK(padding.numel() == 1 && (padding.scalar_type() == at::kLong || padding.scalar_type() == at::kInt),
              args.op, ": expected ", padding.name, " to hold one integer, but got ", padding.scalar_type(),
              " of shape ", padding.sizes());
  const int64_t after = std::max<int64_t>(padding.item<int64_t>(), 0);
  for (Range& range : ranges) {
    const int64_t first = room - range.count - after;
    TORCH_CHECK(first >= 0 || decoding, args.op, ": expected ", padding.name, " and each length to add up to at most ",
                room, ", but got ", after, " and ", range.count);
    range = first >= 0 ? Range{first, range.count} : Range{0, 0};
  }
}

std::vector<Range> query_ranges(const Arguments& args, const Geometry& geometry) {
  const int64_t room = geometry.query.positions.expect_int();
  if (geometry.packed()) {
    TORCH_CHECK(!args.query_padding.defined(), args.op, ": expected no query_padding_size with a packed layout");
    return packed_ranges(args, args.query_lengths, room);
  }
  const Lengths unused;
  const Lengths& lengths = is_decoding(args, geometry) ? unused : args.query_lengths;
  std::vector<Range> ranges = padded_ranges(args, lengths, geometry.query.batch.expect_int(), room);
  if (args.query_padding.defined() && !lengths.values.empty()) {
    align_right(args, args.query_padding, room, /*decoding=*/false, ranges);
  }
  return ranges;
}

std::vector<Range> paged_ranges(const Arguments& args, int64_t batch, int64_t page_size) {
  const Operand& table = args.block_table;
  TORCH_CHECK((table.scalar_type() == at::kInt || table.scalar_type() == at::kLong) && table.dim() == 2 &&
                  table.size(0) >= batch,
              args.op, ": expected block_table to be a matrix of integers with a row for each of ", batch,
              " sequences, but got ", table.scalar_type(), " of shape ", table.sizes());
  TORCH_CHECK(page_size > 0 && (args.block_size == page_size || args.block_size == 0), args.op,
              ": expected block_size to be positive, and the cache's ", page_size, ", but got ", args.block_size);
  TORCH_CHECK(!args.key_lengths.values.empty(), args.op, ": expected ", args.key_lengths.name, " with a block_table");
  const int64_t width = std::min(table.size(1), Sequence::kUnbounded / page_size);
  return padded_ranges(args, args.key_lengths, batch, width * page_size);
}

std::vector<Range> key_ranges(const Arguments& args, const Geometry& geometry, int64_t batch) {
  const int64_t room = geometry.value.positions.expect_int();
  TORCH_CHECK(!args.key_padding.defined() || !(args.block_table.defined() || geometry.packed()), args.op,
              ": expected no kv_padding_size with a block_table or a packed layout");
  if (args.block_table.defined()) {
    return paged_ranges(args, batch, room);
  }
  if (geometry.packed()) {
    std::vector<Range> ranges = packed_ranges(args, args.key_lengths, room);
    TORCH_CHECK(std::ssize(ranges) == batch, args.op, ": expected ", args.key_lengths.name, " to hold ", batch,
                " lengths like ", args.query_lengths.name, ", but got ", ranges.size());
    return ranges;
  }
  std::vector<Range> ranges = padded_ranges(args, args.key_lengths, batch, room);
  if (args.key_padding.defined() && !args.key_lengths.values.empty()) {
    align_right(args, args.key_padding, room, is_decoding(args, geometry), ranges);
  }
  const int64_t prefix = shared_prefix_length(args, geometry);
  for (Range& range : ranges) {
    range.count += prefix;
  }
  return ranges;
}

bool has_mask(const Arguments& args) { return args.mask.defined() && args.mask.numel() > 0; }

// The mode that takes effect.
int64_t find_mode(const Arguments& args, const Geometry& geometry) {
  const bool precise = args.family == Family::kPrompt && args.sparse_mode >= kHighPrecision;
  const int64_t mode = args.sparse_mode - (precise ? kHighPrecision : 0);
  TORCH_CHECK((mode >= kDefault && mode <= kBand) || (mode == kTree && args.family != Family::kPrompt), args.op,
              ": expected sparse_mode to be from 0 to 4", args.family == Family::kPrompt ? "" : ", or 9", ", but got ",
              args.sparse_mode);
  const bool decoding = is_decoding(args, geometry);
  if (!has_mask(args)) {
    TORCH_CHECK(mode == kDefault || decoding, args.op, ": expected an atten_mask with sparse_mode ", args.sparse_mode);
    return kAllMask;
  }
  const at::ScalarType dtype = args.mask.scalar_type();
  TORCH_CHECK(dtype == at::kBool || dtype == at::kByte || dtype == at::kChar, args.op,
              ": expected atten_mask to be bool, uint8 or int8, but got ", dtype);
  if (mode >= kLeftUpCausal && mode <= kBand) {
    const bool compressed = args.mask.dim() >= 2 && args.mask.numel() == kCompressedSize * kCompressedSize &&
                            args.mask.size(-2) == kCompressedSize && args.mask.size(-1) == kCompressedSize;
    TORCH_CHECK(compressed || decoding, args.op, ": expected atten_mask to have shape [2048, 2048] with sparse_mode ",
                args.sparse_mode, ", but got ", args.mask.sizes());
    return compressed ? mode : kAllMask;
  }
  const bool unbanded = decoding || args.query_padding.defined() || args.key_padding.defined();
  return mode == kDefault && unbanded ? kAllMask : mode;
}

// Though the pages say that decoding ignores pre_tokens, this one kernel keeps that many of the last keys.
bool has_sliding_window(const Arguments& args, const Geometry& geometry) {
  return is_decoding(args, geometry) && args.pre_tokens > 0 && geometry.in.letters == "BSH" &&
         args.block_table.defined() && args.value.dim() == 3 && args.value.is_floating_point() &&
         !args.key_rope.defined() && !args.out_scale.defined();
}

void place_band(const Arguments& args, const Geometry& geometry, int64_t mode, Sequence& sequence) {
  const auto bounded = [](int64_t tokens) { return std::clamp(tokens, -Sequence::kUnbounded, Sequence::kUnbounded); };
  const int64_t diagonal = mode == kRightDownCausal || mode == kBand ? sequence.keys - sequence.queries : 0;
  if (mode == kDefault || mode == kBand) {
    sequence.lowest_diagonal = bounded(diagonal - bounded(args.pre_tokens));
    sequence.highest_diagonal = bounded(diagonal + bounded(args.next_tokens));
  } else if (mode == kLeftUpCausal || mode == kRightDownCausal) {
    sequence.highest_diagonal = diagonal;
  } else if (has_sliding_window(args, geometry)) {
    sequence.lowest_diagonal = sequence.keys - bounded(args.pre_tokens);
  }
}

// A mask or bias as [B or 1, N or 1, rows, columns]. It may be larger than the scores.
Tensor over_scores(const Arguments& args, const Geometry& geometry, const Operand& operand,
                   const std::vector<Sequence>& sequences) {
  TORCH_CHECK(operand.dim() >= 2 && operand.dim() <= 4, args.op, ": expected ", operand.name,
              " to have 2 to 4 dimensions, but got shape ", operand.sizes());
  // A matrix has a row for each query, or in decoding for each sequence.
  Tensor view = operand.dim() == 2 ? operand.unsqueeze(is_decoding(args, geometry) ? 1 : 0) : Tensor(operand);
  view = view.dim() == 3 ? view.unsqueeze(1) : view;
  int64_t rows = 0;
  int64_t columns = 0;
  for (const Sequence& sequence : sequences) {
    rows = std::max(rows, sequence.mask_row + sequence.queries);
    columns = std::max(columns, sequence.mask_column + sequence.keys);
  }
  const int64_t batch = std::ssize(sequences);
  TORCH_CHECK((view.size(0) == 1 || view.size(0) == batch) && (view.size(1) == 1 || view.size(1) == args.heads) &&
                  view.size(2) >= rows && view.size(3) >= columns,
              args.op, ": expected ", operand.name, " to cover scores of shape ",
              at::IntArrayRef({batch, args.heads, rows, columns}), ", but got shape ", operand.sizes());
  return view;
}

// Widens each sequence's square to all its keys. The squares are [B, S, S], or if packed one after another.
Tensor tree_mask(const Arguments& args, const Geometry& geometry, const std::vector<Sequence>& sequences) {
  TORCH_CHECK(!args.query_padding.defined() && !args.key_padding.defined(), args.op,
              ": expected no left padding with sparse_mode 9");
  int64_t rows = 0;
  int64_t columns = 0;
  for (const Sequence& sequence : sequences) {
    TORCH_CHECK(sequence.queries <= sequence.keys, args.op,
                ": expected at least as many keys as queries with sparse_mode 9, but got ", sequence.keys, " and ",
                sequence.queries);
    rows = std::max(rows, sequence.queries);
    columns = std::max(columns, sequence.keys);
  }
  const std::array<int64_t, 4> shape = {std::ssize(sequences), 1, rows, columns};
  check_output_size(args.op, c10::fromIntArrayRefSlow(shape));
  if (geometry.packed()) {
    int64_t total = 0;
    for (const Sequence& sequence : sequences) {
      total += sequence.queries * sequence.queries;
    }
    check_shape(args.op, "atten_mask", args.mask, {total});
  } else {
    const Extents& query = geometry.query;
    check_shape(args.op, "atten_mask", args.mask, {query.batch, query.positions, query.positions});
  }
  Tensor hidden = at::zeros(shape, args.mask.options());
  int64_t start = 0;
  for (int64_t b = 0; b < shape[0]; ++b) {
    const int64_t count = sequences[b].queries;
    const Tensor square = geometry.packed() ? args.mask.narrow(0, start, count * count).reshape({count, count})
                                            : args.mask[b].narrow(0, 0, count).narrow(1, 0, count);
    hidden[b][0].narrow(0, 0, count).narrow(1, sequences[b].keys - count, count).copy_(square);
    start += count * count;
  }
  return hidden;
}

}  // namespace

int64_t shared_prefix_length(const Arguments& args, const Geometry& geometry) {
  if (!args.key_prefix.defined()) {
    return 0;
  }
  const int64_t room = measure_cache(args, geometry.in, args.key_prefix).positions.expect_int();
  return padded_ranges(args, args.prefix_length, 1, room).front().count;
}

void set_sequences(const Arguments& args, const Geometry& geometry, Problem& problem) {
  const std::vector<Range> queries = query_ranges(args, geometry);
  const std::vector<Range> keys = key_ranges(args, geometry, std::ssize(queries));
  const int64_t mode = find_mode(args, geometry);
  problem.sequences.reserve(queries.size());
  for (size_t b = 0; b < queries.size(); ++b) {
    Sequence sequence{queries[b].first, queries[b].count, keys[b].first, keys[b].count};
    // The mask and the bias span left padding too.
    if (!geometry.packed()) {
      sequence.mask_row = sequence.first_query;
      sequence.mask_column = sequence.first_key;
    }
    place_band(args, geometry, mode, sequence);
    problem.sequences.push_back(sequence);
  }
  if (args.bias.defined()) {
    check_floating(args.op, args.bias.name, args.bias);
    problem.bias = over_scores(args, geometry, args.bias, problem.sequences);
  }
  if (mode == kTree) {
    problem.hidden = tree_mask(args, geometry, problem.sequences);
  } else if (mode <= kAllMask && has_mask(args)) {
    problem.hidden = over_scores(args, geometry, args.mask, problem.sequences);
  } else if (mode > kAllMask) {
    // vllm-ascend has passed masks with the band's lower edge drawn in too, which leaves their first row as it was.
    const Tensor triangle = args.mask.reshape({kCompressedSize, kCompressedSize});
    check_compressed_mask(args.op, args.sparse_mode, mode == kBand ? triangle.narrow(0, 0, 1) : triangle,
                          problem.sequences);
  }
}

}  // namespace torch_npu::ops::attention::infer

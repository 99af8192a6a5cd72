// Hands the attention core's problems to PyTorch's CUDA kernels. Sequences are first cut down to the rows and columns
// that their bands cross. Then all of them are one call if they share a window; masks, biases and other bands become
// a bias of the efficient kernel, a tile of queries at a time.
#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>

#include <cfloat>

#include "ops/attention/fused_rows.h"

namespace torch_npu::ops::attention {
namespace {

using fused::Call;
using fused::Kernel;
using fused::Rows;
using fused::Window;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// A tile's bias has about this many elements, in whole blocks of the kernel's queries. Short tiles skip more
// of what a band hides.
constexpr int64_t kTileElements = 0x2000000;
constexpr int64_t kTileUnit = 128;
constexpr int64_t kMostUnits = 8;

// The kernels give only a row's logsumexp. With its scores times this, that is within log(keys) of the largest.
constexpr double kSharpness = 0x1p24;

// A rectangle of one sequence's scores.
struct Piece : Sequence {
  int64_t entry;
  int64_t first_diagonal;  // where the score of query 0 and key 0 lies in a bias by diagonal

  bool has_left_edge() const { return lowest_diagonal > 1 - queries; }
  bool has_right_edge() const { return highest_diagonal < keys - 1 && prefix < keys; }

  // Those queries, with the keys that they may see, and at least one.
  Piece rows(int64_t first, int64_t end) const {
    const int64_t column = std::clamp<int64_t>(first + lowest_diagonal, 0, keys - 1);
    const int64_t columns = std::clamp(std::max(end + highest_diagonal, prefix), column + 1, keys) - column;
    const int64_t shift = first - column;
    return {{first_query + first, end - first, first_key + column, columns, lowest_diagonal + shift,
             highest_diagonal + shift, prefix - column, mask_row + first, mask_column + column},
            entry,
            first_diagonal - shift};
  }
};

using Pieces = std::vector<Piece>;

// Without the queries that a band leaves no key, nor the keys that it leaves no query.
Pieces trimmed(const std::vector<Sequence>& sequences) {
  Pieces pieces;
  for (int64_t entry = 0; entry < std::ssize(sequences); ++entry) {
    Piece whole{sequences[entry], entry, sequences[entry].queries - 1};
    const int64_t lowest = whole.lowest_diagonal = std::clamp(whole.lowest_diagonal, -whole.queries, whole.keys);
    const int64_t highest = whole.highest_diagonal = std::clamp(whole.highest_diagonal, -whole.queries, whole.keys);
    const int64_t first = whole.prefix > 0 ? 0 : std::max<int64_t>(-highest, 0);
    const int64_t end = std::min(whole.keys - lowest, whole.queries);
    if (whole.keys > 0 && first < end && (lowest <= highest || whole.prefix > 0)) {
      pieces.push_back(whole.rows(first, end));
    }
  }
  return pieces;
}

// Whether they are neighbours in the batch, and differ only in where their rows lie.
bool are_alike(const Pieces& pieces) {
  const auto form = [](const Piece& p) {
    return std::array{p.queries, p.keys,     p.lowest_diagonal, p.highest_diagonal,
                      p.prefix,  p.mask_row, p.mask_column,     p.first_diagonal};
  };
  return pieces.back().entry - pieces.front().entry == std::ssize(pieces) - 1 &&
         std::ranges::all_of(pieces, [&](const Piece& piece) { return form(piece) == form(pieces.front()); });
}

// The one window that gives each piece its band.
std::optional<Window> common_window(const Pieces& pieces) {
  const auto left = [](const Piece& piece) { return piece.keys - piece.queries - piece.lowest_diagonal; };
  const auto right = [](const Piece& piece) { return piece.highest_diagonal - (piece.keys - piece.queries); };
  Window window;
  int64_t most_keys = 0;
  for (const Piece& piece : pieces) {
    if (piece.prefix > 0 && piece.has_right_edge()) {
      return std::nullopt;
    }
    window.left = piece.has_left_edge() ? left(piece) : window.left;
    window.right = piece.has_right_edge() ? right(piece) : window.right;
    most_keys = std::max(most_keys, piece.keys);
  }
  // Flash takes a side of as many keys as there are for no edge, and for one edge alone makes the other that far.
  const int64_t reach = window.left != Window::kAll && window.right == Window::kAll ? most_keys : window.right;
  const auto fits = [&](const Piece& piece) {
    return (piece.has_left_edge() ? window.left == left(piece)
                                  : window.left == Window::kAll || window.left >= piece.keys - 1) &&
           (piece.has_right_edge() ? reach == right(piece) && reach < most_keys
                                   : reach == Window::kAll || reach >= piece.queries - 1);
  };
  return std::ranges::all_of(pieces, fits) ? std::optional(window) : std::nullopt;
}

template <class Each>
Rows rows_of(const std::vector<Each>& all, int64_t Sequence::* first, int64_t Sequence::* count, bool packed) {
  std::vector<Rows::Range> ranges;
  ranges.reserve(all.size());
  for (const Each& each : all) {
    if constexpr (std::is_same_v<Each, Piece>) {
      ranges.push_back({each.entry, each.*first, each.*count});
    } else {
      ranges.push_back({std::ssize(ranges), each.*first, each.*count});
    }
  }
  return {std::move(ranges), packed};
}

// The sequences' queries or keys, if the pieces leave some out.
std::optional<Rows> rows_to_clear(const Problem& problem, const Pieces& pieces, int64_t Sequence::* first,
                                  int64_t Sequence::* count) {
  Rows all = rows_of(problem.sequences, first, count, /*packed=*/true);
  int64_t covered = 0;
  for (const Piece& piece : pieces) {
    covered += piece.*count;
  }
  return covered < all.total() ? std::optional(std::move(all)) : std::nullopt;
}

// [sequences or 1, heads, rows, 1], but for `out`.
struct Attended {
  Tensor out;
  Tensor logsumexp;  // minus infinity in a row that sees nothing
  Tensor max;        // only if it is wanted
};

Attended attend(const Call& call, bool wants_max) {
  const auto [out, rows] = fused::forward(call);
  if (!rows.defined()) {
    return {out, {}, {}};
  }
  Tensor logsumexp = rows.unsqueeze(3);
  if (call.bias.defined()) {
    logsumexp.masked_fill_(call.bias.amax(3, /*keepdim=*/true).to(at::kFloat) < fused::kLowestBias, -kInfinity);
  }
  if (!wants_max) {
    return {out, logsumexp, {}};
  }
  Call sharp = call;
  sharp.scale *= kSharpness;
  sharp.bias = call.bias.defined() ? call.bias * kSharpness : Tensor();
  sharp.value = call.kernel == Kernel::kEfficient ? call.value.slice(3, 0, 8) : call.value;  // its result is unused
  const Tensor max = fused::forward(sharp).logsumexp.unsqueeze(3) / kSharpness;
  // The bounds hold for any row, and take over where the sharp scores overflow.
  return {out, logsumexp, max.fmin(logsumexp).fmax(logsumexp - std::log(static_cast<double>(call.key.size(2))))};
}

// The pieces of one call, or without a window of one for each tile.
class Block {
 public:
  Block(const Problem& problem, at::ScalarType dtype, const Pieces& pieces, Kernel kernel, std::optional<Window> window,
        bool packed)
      : problem_(problem),
        dtype_(dtype),
        pieces_(pieces),
        kernel_(kernel),
        window_(window),
        queries_(rows_of(pieces, &Sequence::first_query, &Sequence::queries, packed)),
        keys_(rows_of(pieces, &Sequence::first_key, &Sequence::keys, packed)) {}

  void forward(const Outputs& outputs) {
    const bool wants_statistics = outputs.max.defined() || outputs.sum.defined();
    const bool wants_max = wants_statistics && !outputs.any_max;
    const Call call = operands(/*in_pages=*/!wants_statistics && can_stay_paged());
    auto [out, logsumexp, max] = window_ ? attend(call, wants_max) : attend_tiles(call, wants_max);
    if (problem_.sinks.defined()) {
      const Tensor sinks = problem_.sinks.to(at::kFloat).view({1, -1, 1, 1});
      const Tensor total = logsumexp.logaddexp(sinks);
      out = out * (logsumexp - total).exp_().nan_to_num_();
      logsumexp = total;
      max = wants_max ? max.maximum(sinks) : max;
    }
    queries_.write(outputs.out, out);
    if (outputs.max.defined()) {
      queries_.write(outputs.max, wants_max ? max : logsumexp);
    }
    if (outputs.sum.defined()) {
      const Tensor empty = logsumexp == -kInfinity;
      queries_.write(outputs.sum, wants_max ? (logsumexp - max).exp_().masked_fill_(empty, 0) : ~empty);
    }
  }

  void backward(const Outputs& saved, const Tensor& grad, const Gradients& gradients) {
    const Call call = operands(/*in_pages=*/false);
    const Tensor max = queries_.read(saved.max);
    const Tensor logsumexp = (saved.sum.defined() ? max + queries_.read(saved.sum).log() : max).squeeze(3);
    const fused::Results results{queries_.read(saved.out).to(dtype_),
                                 logsumexp.masked_fill(logsumexp <= -FLT_MAX, kInfinity)};
    const Tensor dout = queries_.read(grad).to(dtype_);
    const auto [dquery, dkey, dvalue] =
        window_ ? fused::backward(call, results, dout) : differentiate_tiles(call, results, dout);
    queries_.write(gradients.query, dquery);
    keys_.write(gradients.key, dkey);
    keys_.write(gradients.value, dvalue);
  }

 private:
  bool can_stay_paged() const {
    const Tensor& key = problem_.key.data;
    return problem_.pages.defined() && kernel_ == Kernel::kFlash && !problem_.key_tail.defined() &&
           key.size(3) == problem_.value.data.size(3) && fused::reads_pages(key) &&
           fused::reads_pages(problem_.value.data) &&
           std::ranges::all_of(pieces_, [](const Piece& piece) { return piece.first_key == 0; });
  }

  Tensor read(const Cache& cache) {
    const bool paged = problem_.pages.defined();
    Tensor rows = (paged ? keys_.read_pages(cache.data, problem_.pages) : keys_.read(cache.data)).to(dtype_);
    const auto factors = [&](const Tensor& given) {
      const int64_t positions = cache.data.size(2) * (paged ? problem_.pages.size(1) : 1);
      return part(keys_.read_factors(given, positions), 3, 0, rows.size(3)).to(dtype_);
    };
    rows = cache.offset.defined() ? rows + factors(cache.offset) : rows;
    return cache.scale.defined() ? rows * factors(cache.scale) : rows;
  }

  Call operands(bool in_pages) {
    Call call{.kernel = kernel_,
              .query = queries_.read(problem_.query).to(dtype_),
              .key = in_pages ? problem_.key.data : read(problem_.key),
              .value = in_pages ? problem_.value.data : read(problem_.value),
              .scale = problem_.scale,
              .window = window_.value_or(Window{}),
              .queries = queries_.packing(problem_.query),
              .keys = keys_.packing(problem_.query)};
    if (problem_.key_tail.defined()) {
      call.key = at::cat({call.key, read({problem_.key_tail})}, 3);
    }
    if (in_pages) {
      const Tensor entries = index_tensor(c10::fmap(pieces_, [](const Piece& p) { return p.entry; }), call.query);
      call.pages = problem_.pages.index_select(0, entries).to(at::kInt).contiguous();
    }
    return call;
  }

  Tensor bias_of(const Piece& tile) const {
    const auto entries = [&](const Tensor& all) {
      return part(with_four_dimensions(all), 0, tile.entry, std::ssize(pieces_));
    };
    const auto corner = [&](const Tensor& all) {
      return part(part(entries(all), 2, tile.mask_row, tile.queries), 3, tile.mask_column, tile.keys);
    };
    const at::TensorOptions integers = problem_.query.options().dtype(at::kLong);
    Tensor bias = problem_.bias;
    if (!bias.defined()) {
      bias = problem_.query.new_zeros({1, 1, 1, 1}, dtype_);
    } else if (problem_.bias_by_diagonal && entries(bias).size(3) > 1) {
      // Each row starts one place before the row above.
      const Tensor line = entries(bias).select(2, 0);
      bias = line.narrow(2, tile.first_diagonal - (tile.queries - 1), tile.queries + tile.keys - 1)
                 .unfold(2, tile.keys, 1)
                 .flip(2);
    } else {
      bias = corner(bias);
    }
    bias = problem_.bias_scale == 1 ? bias.to(dtype_) : bias.to(dtype_) * problem_.bias_scale;
    if (problem_.hidden.defined()) {
      bias = at::where(corner(problem_.hidden).to(at::kBool), -kInfinity, bias);
    }
    if (tile.has_left_edge() || tile.has_right_edge()) {
      const Tensor keys = at::arange(tile.keys, integers);
      const Tensor queries = at::arange(tile.queries, integers).unsqueeze(1);
      const Tensor ends = (queries + (tile.highest_diagonal + 1)).clamp_min_(tile.prefix);
      bias = at::where((keys < queries + tile.lowest_diagonal) | (keys >= ends), -kInfinity, bias);
    }
    return bias;
  }

  // Calls visit(the tile's call, its first query, its first key).
  template <class Visit>
  void for_each_tile(const Call& whole, const Visit& visit) const {
    const Piece& piece = pieces_.front();
    int64_t planes = 1;
    for (const int64_t dim : {0, 1}) {
      const auto varies = [&](const Tensor& t) { return t.defined() && with_four_dimensions(t).size(dim) > 1; };
      planes *= varies(problem_.bias) || varies(problem_.hidden) ? whole.query.size(dim) : 1;
    }
    const int64_t step =
        std::clamp<int64_t>(kTileElements / planes / piece.keys / kTileUnit, 1, kMostUnits) * kTileUnit;
    for (int64_t first = 0; first < piece.queries; first += step) {
      const Piece tile = piece.rows(first, std::min(first + step, piece.queries));
      const int64_t column = tile.first_key - piece.first_key;
      visit(Call{.kernel = kernel_,
                 .query = whole.query.narrow(2, first, tile.queries),
                 .key = whole.key.narrow(2, column, tile.keys),
                 .value = whole.value.narrow(2, column, tile.keys),
                 .scale = whole.scale,
                 .bias = bias_of(tile)},
            first, column);
    }
  }

  static Tensor joined(const std::vector<Tensor>& tiles) { return tiles.size() == 1 ? tiles[0] : at::cat(tiles, 2); }

  Attended attend_tiles(const Call& whole, bool wants_max) const {
    std::vector<Attended> tiles;
    for_each_tile(whole, [&](const Call& call, int64_t, int64_t) { tiles.push_back(attend(call, wants_max)); });
    const auto all = [&](Tensor Attended::* member) {
      return joined(c10::fmap(tiles, [&](const Attended& tile) { return tile.*member; }));
    };
    return {all(&Attended::out), all(&Attended::logsumexp), wants_max ? all(&Attended::max) : Tensor()};
  }

  fused::Gradients differentiate_tiles(const Call& whole, const fused::Results& saved, const Tensor& grad) const {
    std::vector<Tensor> dqueries;
    const Tensor dkeys = whole.key.new_zeros(whole.key.sizes(), at::kFloat);
    const Tensor dvalues = whole.value.new_zeros(whole.value.sizes(), at::kFloat);
    for_each_tile(whole, [&](const Call& call, int64_t first, int64_t column) {
      const auto rows = [&](const Tensor& tensor) { return tensor.narrow(2, first, call.query.size(2)); };
      const auto [dquery, dkey, dvalue] = fused::backward(call, {rows(saved.out), rows(saved.logsumexp)}, rows(grad));
      dqueries.push_back(dquery);
      dkeys.narrow(2, column, dkey.size(2)).add_(dkey);
      dvalues.narrow(2, column, dvalue.size(2)).add_(dvalue);
    });
    return {joined(dqueries), dkeys, dvalues};
  }

  const Problem& problem_;
  at::ScalarType dtype_;
  const Pieces& pieces_;
  Kernel kernel_;
  std::optional<Window> window_;
  Rows queries_;
  Rows keys_;
};

template <class Visit>
void for_each_block(const Problem& problem, at::ScalarType dtype, const Pieces& pieces, bool backward,
                    const Visit& visit) {
  if (pieces.empty()) {
    return;
  }
  const bool alike = are_alike(pieces);
  const auto window = problem.bias.defined() || problem.hidden.defined() ? std::nullopt : common_window(pieces);
  if (window && fused::flash_takes(dtype, problem.query.size(3), problem.value.data.size(3), /*dropout=*/false)) {
    visit(Block(problem, dtype, pieces, Kernel::kFlash, window, !alike || problem.pages.defined()));
  } else if (window && window->left == Window::kAll && window->right <= 0 && (alike || !backward)) {
    visit(Block(problem, dtype, pieces, Kernel::kEfficient, window, !alike));
  } else if (alike) {
    visit(Block(problem, dtype, pieces, Kernel::kEfficient, std::nullopt, /*packed=*/false));
  } else {
    for (const Piece& piece : pieces) {
      for_each_block(problem, dtype, {piece}, backward, visit);
    }
  }
}

// The kernels have one dtype for their operands, the bias and the output. It is float32 wherever a half type would
// round something that the definition does not, and where a sharpened bias would overflow.
at::ScalarType working_dtype(const Problem& problem, const Outputs& outputs, bool wants_max) {
  const at::ScalarType dtype = problem.query.scalar_type();
  const bool wide_bias = problem.bias.defined() && (problem.bias.scalar_type() != dtype || problem.bias_scale != 1 ||
                                                    (wants_max && dtype == at::kHalf));
  return wide_bias || problem.key.scale.defined() || problem.value.scale.defined() || problem.sinks.defined() ||
                 outputs.out.scalar_type() != dtype
             ? at::kFloat
             : dtype;
}

// The kernels count rows in int32, and cannot be given a dropout mask.
bool suits_kernels(const Problem& problem) {
  int64_t rows = 0;
  for (const Sequence& sequence : problem.sequences) {
    rows += std::min<int64_t>(std::max(sequence.queries * problem.query.size(1), sequence.keys), INT32_MAX);
  }
  return rows < INT32_MAX && problem.dropout.keep == 1 && !problem.dropout.bits.defined() &&
         problem.key.data.numel() > 0 && fused::takes(problem.query, problem.value.data, problem.scale);
}

}  // namespace

void forward_cuda(const Problem& problem, const Outputs& outputs) {
  check_forward(problem, outputs);
  if (!suits_kernels(problem)) {
    return forward_plain(problem, outputs);
  }
  const Pieces pieces = trimmed(problem.sequences);
  if (auto rows = rows_to_clear(problem, pieces, &Sequence::first_query, &Sequence::queries)) {
    const Tensor floor =
        problem.sinks.defined() ? problem.sinks.view({1, -1, 1, 1}) : problem.query.new_full({1, 1, 1, 1}, -kInfinity);
    rows->clear(outputs.out);
    if (outputs.max.defined()) {
      rows->write(outputs.max, floor);
    }
    if (outputs.sum.defined()) {
      rows->write(outputs.sum, floor != -kInfinity);
    }
  }
  const at::ScalarType dtype = working_dtype(problem, outputs, outputs.max.defined() && !outputs.any_max);
  for_each_block(problem, dtype, pieces, /*backward=*/false, [&](Block block) { block.forward(outputs); });
}

void backward_cuda(const Problem& problem, const Outputs& saved, const Tensor& grad, const Gradients& gradients) {
  check_backward(problem, saved, grad, gradients);
  if (!suits_kernels(problem) || gradients.bias.defined()) {
    return backward_plain(problem, saved, grad, gradients);
  }
  const Pieces pieces = trimmed(problem.sequences);
  if (auto rows = rows_to_clear(problem, pieces, &Sequence::first_query, &Sequence::queries)) {
    rows->clear(gradients.query);
  }
  if (auto rows = rows_to_clear(problem, pieces, &Sequence::first_key, &Sequence::keys)) {
    rows->clear(gradients.key);
    rows->clear(gradients.value);
  }
  for_each_block(problem, working_dtype(problem, saved, /*wants_max=*/false), pieces, /*backward=*/true,
                 [&](Block block) { block.backward(saved, grad, gradients); });
  add_sink_gradient(problem, saved, grad, gradients.sinks);
}

}  // namespace torch_npu::ops::attention

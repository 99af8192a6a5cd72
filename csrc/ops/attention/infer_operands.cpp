// Queries, caches and quantisation factors of inference attention, as the core's operands. Float and int8 caches are
// read where they lie. NZ and int4 ones are converted first, and a shared prefix is copied in front of each sequence.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>

#include <algorithm>

#include "ops/attention/infer.h"
#include "ops/quant/encoding.h"

namespace torch_npu::ops::attention::infer {
namespace {

// What a cache's scale and offset vary with.
enum FactorMode : int64_t {
  kPerChannel,       // [key heads * size] in any shape
  kPerToken,         // [B, positions]
  kPerHead,          // [key heads]
  kPerHeadAndToken,  // [B, key heads, positions]
  kPerSlot,          // [pages, page size]
  kPerHeadAndSlot,   // [pages, key heads, page size]
};

constexpr int64_t kQueryPerHeadAndToken = 3;

// NZ pages are [pages, key heads, size / strip, page size, strip].
constexpr int64_t kNzRank = 5;

int64_t kv_heads(const Arguments& args) { return args.kv_heads == 0 ? args.heads : args.kv_heads; }

// Pages have their own layouts, whatever the query's.
Axes cache_axes(const Arguments& args, const Axes& axes, const Tensor& cache) {
  return args.block_table.defined() ? Axes{cache.dim() == 3 ? "BSH" : "BNSD"} : axes;
}

class Translation {
 public:
  Translation(const Arguments& args, const Geometry& geometry, Problem& problem)
      : args_(args), geometry_(geometry), problem_(problem), batch_(std::ssize(problem.sequences)) {}

  void run() {
    const bool int8_query = args_.query.scalar_type() == at::kChar;
    problem_.query = query_view(args_.query);
    if (args_.query_rope.defined()) {
      const Tensor rope = query_view(args_.query_rope);
      problem_.query = at::cat({problem_.query, int8_query ? widen(rope) : rope}, -1);
    }

    const auto converted = [](const Tensor& cache) {
      return cache.defined() && (cache.dim() == kNzRank || cache.scalar_type() == at::kInt);
    };
    gathers_ = args_.block_table.defined() && (converted(args_.key) || converted(args_.value) ||
                                               converted(args_.key_rope) || (int8_query && args_.key_rope.defined()));
    if (args_.block_table.defined()) {
      problem_.pages = gathers_ ? at::arange(pages().numel(), pages().options()).view_as(pages())
                                : args_.block_table.narrow(0, 0, batch_);
    }
    problem_.key.data = cache(args_.key, args_.key_prefix);
    // MLA passes one tensor as both.
    const bool same = gathers_ && args_.value.scalar_type() == args_.key.scalar_type() &&
                      at::native::is_set_to(args_.value, args_.key);
    problem_.value.data = same ? problem_.key.data : cache(args_.value, args_.value_prefix);
    if (args_.key_rope.defined()) {
      problem_.key_tail = cache(args_.key_rope, {});
    }

    if (!int8_query) {
      refuse({&args_.query_scale, &args_.score_scale, &args_.weight_scale, &args_.sum_scale}, "unless query is int8");
      set_cache_factors();
    } else if (args_.family == Family::kFusedV2) {
      set_cache_factors();
      scale_query();
    } else {
      scale_products();
    }
    if (geometry_.packed()) {
      problem_.query = repeated(problem_.query);
    }
    if (geometry_.packed() && !args_.block_table.defined()) {
      for (Tensor* each : {&problem_.key.data, &problem_.value.data, &problem_.key_tail}) {
        *each = each->defined() ? repeated(*each) : Tensor();
      }
    }
  }

 private:
  Tensor query_view(const Tensor& tensor) const { return geometry_.in.view(tensor, args_.heads); }

  Tensor repeated(const Tensor& packed) const { return packed.expand({batch_, -1, -1, -1}); }

  void refuse(std::initializer_list<const Operand*> operands, const char* when) const {
    for (const Operand* operand : operands) {
      TORCH_CHECK(!operand->defined(), args_.op, ": expected no ", operand->name, " ", when);
    }
  }

  // The block table, cut to the longest sequence and checked. Entries that no sequence reaches become page 0.
  const Tensor& pages() {
    if (pages_.defined()) {
      return pages_;
    }
    const int64_t page_size = geometry_.value.positions.expect_int();
    std::vector<int64_t> counts;
    counts.reserve(batch_);
    for (const Sequence& sequence : problem_.sequences) {
      counts.push_back((sequence.keys + page_size - 1) / page_size);
    }
    const int64_t width = std::ranges::max(counts);
    check_output_size(args_.op, {batch_, width, page_size, geometry_.value.heads, geometry_.query.size});
    check_output_size(args_.op, {batch_, width, page_size, geometry_.value.heads, geometry_.value.size});
    const Tensor table = args_.block_table.narrow(0, 0, batch_).narrow(1, 0, width).to(at::kLong);
    const Tensor unused = at::arange(width, table.options()) >= at::tensor(counts, table.options()).unsqueeze(1);
    pages_ = table.masked_fill(unused, 0);
    const int64_t count = geometry_.value.batch.expect_int();
    const Tensor outside = pages_.masked_select(pages_.lt(0).logical_or_(pages_.ge(count)));
    TORCH_CHECK(outside.numel() == 0, args_.op, ": expected block_table to name pages below ", count, ", but got ",
                outside[0].item<int64_t>());
    return pages_;
  }

  Tensor unpacked_view(Tensor data) const {
    data = data.scalar_type() == at::kInt ? unpack_int4(data) : data;
    if (data.dim() == kNzRank) {
      return data.transpose(2, 3).flatten(3);
    }
    return cache_axes(args_, geometry_.in, data).view(data, kv_heads(args_));
  }

  Tensor cache(const Tensor& data, const Tensor& prefix) {
    Tensor view = unpacked_view(gathers_ ? data.index_select(0, pages().flatten()) : data);
    if (!prefix.defined()) {
      return view;
    }
    const int64_t length = shared_prefix_length(args_, geometry_);
    check_output_size(args_.op, {batch_, view.size(1), length + view.size(2), view.size(3)});
    return at::cat({repeated(unpacked_view(prefix).narrow(2, 0, length)), view}, 2);
  }

  // A scale or offset, broadcastable to [B, key heads, positions, size].
  Tensor factor(const char* name, const Tensor& given, int64_t mode, const Tensor& data) {
    check_floating(args_.op, name, given);
    TORCH_CHECK(mode >= kPerChannel, args_.op, ": expected the mode of ", name, " to be from 0 to 5, but got ", mode);
    TORCH_CHECK_NOT_IMPLEMENTED(mode <= kPerHeadAndSlot, args_.op, ": mode ", mode, " of ", name,
                                " is not implemented, as on Atlas A2");
    if (given.numel() == 1) {
      return given.reshape({1, 1, 1, 1});
    }
    if (mode == kPerChannel || mode == kPerHead) {
      const int64_t size = mode == kPerChannel ? data.size(3) : 1;
      TORCH_CHECK(given.numel() == data.size(1) * size, args_.op, ": expected ", name, " to hold 1 or ",
                  data.size(1) * size, " elements in mode ", mode, ", but got shape ", given.sizes());
      return given.reshape({1, data.size(1), 1, size});
    }

    const bool paged = args_.block_table.defined();
    const bool by_slot = mode >= kPerSlot;
    TORCH_CHECK(paged || (!by_slot && !geometry_.packed()), args_.op, ": expected a block_table with ", name,
                " in mode ", mode, " and the input_layout ", args_.layout);
    const int64_t heads = mode == kPerHeadAndToken || mode == kPerHeadAndSlot ? data.size(1) : 1;
    const int64_t entries = by_slot ? geometry_.value.batch.expect_int() : batch_;
    const int64_t positions =
        by_slot || !paged ? data.size(2) : std::ranges::max(problem_.sequences, {}, &Sequence::keys).keys;
    const int64_t given_positions = given.size(-1);
    TORCH_CHECK(given_positions >= positions && given.numel() == entries * heads * given_positions &&
                    (heads == 1 || (given.dim() > 1 && given.size(-2) == heads)),
                args_.op, ": expected ", name, " to have shape [", entries, ", ",
                heads > 1 ? c10::str(heads, ", ") : "", positions, "] in mode ", mode, ", but got ", given.sizes());
    Tensor view = given.reshape({entries, heads, given_positions}).narrow(2, 0, positions);
    if (by_slot) {
      view = view.index_select(0, pages().flatten()).unflatten(0, pages().sizes()).transpose(1, 2).flatten(2);
    }
    return view.unsqueeze(3);
  }

  void set_factors(Cache& cache, const Operand& data, const Operand& scale, const Operand& offset, int64_t mode,
                   std::optional<int64_t> stacked_at) {
    if (data.is_floating_point()) {
      refuse({&scale, &offset}, "unless the cache is int8 or int4");
      return;
    }
    TORCH_CHECK(scale.defined(), args_.op, ": expected ", *scale.name != 0 ? scale.name : "an int8 query", " with ",
                data.name, " of dtype ", data.scalar_type());
    const auto read = [&](const Operand& given) {
      TORCH_CHECK(!stacked_at || (given.dim() > 0 && given.size(0) == 2), args_.op, ": expected ", given.name,
                  " to stack the key's on the value's, but got shape ", given.sizes());
      return factor(given.name, stacked_at ? given[*stacked_at] : Tensor(given), mode, cache.data);
    };
    cache.scale = read(scale);
    cache.offset = offset.defined() ? read(offset) : Tensor();
  }

  // Factors of the caches' own win over stacked ones.
  void set_cache_factors() {
    const bool separate = args_.family == Family::kFusedV2 || args_.key_scale.defined() ||
                          args_.value_scale.defined() || args_.key_offset.defined() || args_.value_offset.defined();
    if (separate) {
      set_factors(problem_.key, args_.key, args_.key_scale, args_.key_offset, args_.key_mode, {});
      set_factors(problem_.value, args_.value, args_.value_scale, args_.value_offset, args_.value_mode, {});
    } else {
      set_factors(problem_.key, args_.key, args_.stacked_scale, args_.stacked_offset, args_.stacked_mode, 0);
      set_factors(problem_.value, args_.value, args_.stacked_scale, args_.stacked_offset, args_.stacked_mode, 1);
    }
  }

  // The chip scales whole scores, their rotary part too: npu_mla_prolog has divided query_rope by both scales.
  void scale_query() {
    const Operand& scale = args_.query_scale;
    TORCH_CHECK(scale.defined(), args_.op, ": expected ", scale.name, " with an int8 query");
    TORCH_CHECK_NOT_IMPLEMENTED(args_.query_mode == kQueryPerHeadAndToken, args_.op, ": query_quant_mode ",
                                args_.query_mode, " is not implemented. Atlas A2 has only 3");
    check_floating(args_.op, scale.name, scale);
    Extents extents = geometry_.query;
    extents.size = 1;
    const c10::SymDimVector shape = geometry_.in.shape(extents);
    TORCH_CHECK(scale.sym_numel() == c10::multiply_integers(shape), args_.op, ": expected ", scale.name,
                " to have shape ", c10::SymIntArrayRef(shape), ", but got ", scale.sizes());
    problem_.query = widen(problem_.query) * query_view(scale.reshape_symint(shape)).to(at::kFloat);
    if (problem_.key_tail.defined()) {
      TORCH_CHECK(problem_.key.scale.numel() == 1 && !problem_.key.offset.defined(), args_.op, ": expected one ",
                  args_.key_scale.name, " and no offset with an int8 query and rope, but got shape ",
                  args_.key_scale.sizes());
      problem_.query.mul_(problem_.key.scale);
      problem_.key.scale = at::ones({1, 1, 1, 1}, problem_.query.options());
      problem_.key_tail = problem_.key_tail.to(at::kFloat);
    }
  }

  Tensor single_scale(const Operand& scale) const {
    TORCH_CHECK(scale.defined(), args_.op, ": expected ", scale.name, " with an int8 query");
    TORCH_CHECK(scale.numel() == 1, args_.op, ": expected ", scale.name, " to hold one element, but got shape ",
                scale.sizes());
    check_scale(args_.op, scale.name, scale);
    return scale.reshape({1, 1, 1, 1});
  }

  // out = softmax(query @ key^T * score_scale) * weight_scale @ value * sum_scale. The chip also rounds the weights to
  // int8, relative to a running maximum that depends on its tiles.
  void scale_products() {
    refuse({&args_.key_scale, &args_.key_offset, &args_.value_scale, &args_.value_offset, &args_.stacked_scale,
            &args_.stacked_offset, &args_.key_rope},
           "with an int8 query");
    problem_.query = widen(problem_.query);
    problem_.key.scale = matrix_unit_scale(single_scale(args_.score_scale));
    problem_.value.scale =
        unpack_scale(single_scale(args_.weight_scale)) * matrix_unit_scale(single_scale(args_.sum_scale));
  }

  const Arguments& args_;
  const Geometry& geometry_;
  Problem& problem_;
  int64_t batch_;
  bool gathers_ = false;  // whether the pages in use are copied, so that a conversion spares the rest of the cache
  Tensor pages_;
};

}  // namespace

Extents measure_cache(const Arguments& args, const Axes& axes, const Operand& cache) {
  const bool paged = args.block_table.defined();
  TORCH_CHECK(!paged || (cache.dim() >= 3 && cache.dim() <= kNzRank), args.op, ": expected a paged ", cache.name,
              " to have 3 to 5 dimensions, but got shape ", cache.sym_sizes());
  Extents extents;
  if (paged && cache.dim() == kNzRank) {
    const c10::SymIntArrayRef sizes = cache.sym_sizes();
    TORCH_CHECK(sizes[1] == kv_heads(args), args.op, ": expected the NZ pages of ", cache.name, " to hold ",
                kv_heads(args), " heads, but got shape ", sizes);
    extents = {sizes[0], sizes[1], sizes[3], sizes[2] * sizes[4]};
  } else {
    extents = cache_axes(args, axes, cache).measure(args.op, cache.name, cache, kv_heads(args));
  }
  if (cache.scalar_type() == at::kInt) {
    extents.size *= kInt4PerWord;
  }
  return extents;
}

void set_operands(const Arguments& args, const Geometry& geometry, Problem& problem) {
  Translation(args, geometry, problem).run();
}

}  // namespace torch_npu::ops::attention::infer

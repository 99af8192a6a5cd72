// Shapes and outputs of inference attention.
#include "ops/attention/infer.h"

#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <array>

#include "ops/quant/encoding.h"

namespace torch_npu::ops::attention::infer {
namespace {

// After an underscore comes the layout of the output.
constexpr auto kLayouts =
    std::to_array<std::string_view>({"BSH", "BSND", "BNSD", "NSD", "TND", "NTD", "BSH_BNSD", "BSND_BNSD", "BNSD_BSND",
                                     "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"});

// Each costs memory of its own, however the tensors are expanded.
constexpr int64_t kMostSequences = uint64_t{1} << 24U;

std::string_view find_layout(const Arguments& args) {
  const auto* found = std::ranges::find(kLayouts, canonical_layout(args.layout));
  TORCH_CHECK(found != kLayouts.end(), args.op, ": expected input_layout to be one of ", c10::Join(", ", kLayouts),
              ", but got '", args.layout, "'");
  return *found;
}

void check_dtypes(const Arguments& args) {
  for (const Operand* operand : {&args.query, &args.key, &args.value}) {
    TORCH_CHECK_NOT_IMPLEMENTED(!operand->defined() || operand->element_size() > 1 || !operand->is_floating_point(),
                                args.op, ": ", operand->name, " of dtype ", operand->scalar_type(),
                                " is not implemented, as on Atlas A2");
  }
  if (args.query.scalar_type() != at::kChar) {
    check_floating(args.op, "query", args.query);
  }
  for (const Operand* cache : {&args.key, &args.value}) {
    TORCH_CHECK(!cache->defined() || cache->scalar_type() == args.query.scalar_type() ||
                    cache->scalar_type() == at::kChar || cache->scalar_type() == at::kInt,
                args.op, ": expected ", cache->name, " to be ", args.query.scalar_type(),
                " like query, int8, or int4 packed in int32, but got ", cache->scalar_type());
  }
}

void check_extents(const Arguments& args, const Operand& operand, const Extents& actual, const Extents& expected) {
  constexpr Axes kOrder{"BNSD"};
  const c10::SymDimVector got = kOrder.shape(actual);
  const c10::SymDimVector wanted = kOrder.shape(expected);
  TORCH_CHECK(got == wanted, args.op, ": expected ", operand.name,
              " to have [batch or pages, heads, positions, head size] = ", c10::SymIntArrayRef(wanted), ", but got ",
              c10::SymIntArrayRef(got), " in shape ", operand.sym_sizes());
}

void check_paired(const Arguments& args, const Operand& first, const Operand& second) {
  TORCH_CHECK(first.defined() == second.defined(), args.op, ": expected both or neither of ", first.name, " and ",
              second.name, ", but got only ", first.defined() ? first.name : second.name);
}

// The key, and the tensors that extend the queries and the caches.
void check_companions(const Arguments& args, const Geometry& geometry) {
  Extents key = geometry.value;
  key.size = geometry.query.size;
  check_extents(args, args.key, measure_cache(args, geometry.in, args.key), key);

  check_paired(args, args.query_rope, args.key_rope);
  if (args.query_rope.defined()) {
    check_floating(args.op, "query_rope", args.query_rope);
    const at::ScalarType dtype = (args.query.is_floating_point() ? args.query : args.query_rope).scalar_type();
    TORCH_CHECK(args.query_rope.scalar_type() == dtype && args.key_rope.scalar_type() == dtype, args.op,
                ": expected query_rope and key_rope to be ", dtype, ", but got ", args.query_rope.scalar_type(),
                " and ", args.key_rope.scalar_type());
    const Extents actual = geometry.in.measure(args.op, "query_rope", args.query_rope, args.heads);
    Extents query_rope = geometry.query;
    Extents key_rope = key;
    query_rope.size = key_rope.size = actual.size;
    check_extents(args, args.query_rope, actual, query_rope);
    check_extents(args, args.key_rope, measure_cache(args, geometry.in, args.key_rope), key_rope);
  }

  check_paired(args, args.key_prefix, args.value_prefix);
  if (args.key_prefix.defined()) {
    TORCH_CHECK(
        !args.block_table.defined() && !geometry.packed() && !args.key_padding.defined() && !args.key_rope.defined(),
        args.op, ": expected no block_table, packed layout, kv_padding_size or rope with a shared prefix");
    const c10::SymInt positions = measure_cache(args, geometry.in, args.key_prefix).positions;
    for (const auto& [prefix, cache, size] :
         {std::tuple{&args.key_prefix, &args.key, key.size}, {&args.value_prefix, &args.value, geometry.value.size}}) {
      TORCH_CHECK(prefix->scalar_type() == cache->scalar_type(), args.op, ": expected ", prefix->name, " to be ",
                  cache->scalar_type(), ", but got ", prefix->scalar_type());
      check_extents(args, *prefix, measure_cache(args, geometry.in, *prefix), {1, key.heads, positions, size});
    }
  }
}

Geometry measure(const Arguments& args) {
  TORCH_CHECK(args.heads > 0 && args.kv_heads >= 0 && (args.kv_heads == 0 || args.heads % args.kv_heads == 0), args.op,
              ": expected the number of query heads to be a positive multiple of num_key_value_heads, but got ",
              args.heads, " and ", args.kv_heads);
  check_dtypes(args);
  const std::string_view layout = find_layout(args);
  const size_t underscore = layout.find('_');
  const Axes in{layout.substr(0, underscore)};
  Geometry geometry{.in = in,
                    .out = underscore == std::string_view::npos ? in : Axes{layout.substr(underscore + 1)},
                    .query = in.measure(args.op, "query", args.query, args.heads),
                    .value = measure_cache(args, in, args.value)};
  TORCH_CHECK(geometry.query.batch.maybe_as_int().value_or(0) <= kMostSequences, args.op,
              ": expected at most 2^24 sequences, but got ", geometry.query.batch);
  if (!args.block_table.defined()) {
    Extents value = geometry.value;
    value.batch = geometry.query.batch;
    check_extents(args, args.value, geometry.value, value);
  }
  if (args.key.defined()) {
    check_companions(args, geometry);
  }
  return geometry;
}

at::ScalarType output_dtype(const Arguments& args) {
  const bool free = args.query.scalar_type() == at::kChar && !args.out_scale.defined();
  const at::ScalarType usual = args.out_scale.defined()    ? at::kChar
                               : !free                     ? args.query.scalar_type()
                               : args.query_rope.defined() ? args.query_rope.scalar_type()
                                                           : at::kHalf;
  if (!args.out_dtype) {
    return usual;
  }
  const at::ScalarType asked = parse_dtype(args.op, "out_dtype", *args.out_dtype);
  TORCH_CHECK(asked == usual || (free && (asked == at::kHalf || asked == at::kBFloat16 || asked == at::kFloat)),
              args.op, ": expected out_dtype to be ", free ? "a floating type" : c10::toString(usual), ", but got ",
              asked);
  return asked;
}

Axes lse_axes(const Geometry& geometry) { return {geometry.packed() ? "TND" : "BNSD"}; }

std::tuple<Tensor, Tensor> allocate(const Arguments& args, const Geometry& geometry) {
  Extents extents = geometry.query;
  extents.size = geometry.value.size;
  const c10::SymDimVector shape = geometry.out.shape(extents);
  check_output_size(args.op, shape);
  extents.size = 1;
  const c10::SymDimVector lse_shape = args.wants_lse ? lse_axes(geometry).shape(extents) : c10::SymDimVector{0};
  check_output_size(args.op, lse_shape);
  return {new_output(args.query, shape, output_dtype(args)),
          new_output(args.query, lse_shape, compute_dtype(args.query))};
}

// The output's scale or offset: one number, or one for each head and column. It broadcasts to [B, N, positions, size].
Tensor output_factor(const Arguments& args, const Geometry& geometry, const Operand& factor) {
  if (!factor.defined()) {
    return {};
  }
  check_floating(args.op, factor.name, factor);
  const int64_t size = geometry.value.size.expect_int();
  TORCH_CHECK(factor.numel() == 1 || factor.numel() == args.heads * size, args.op, ": expected ", factor.name,
              " to hold 1 or ", args.heads * size, " elements, but got shape ", factor.sizes());
  return factor.numel() == 1 ? factor.reshape({1}) : factor.reshape({args.heads, 1, size});
}

bool covers_all_queries(const Geometry& geometry, const Problem& problem) {
  int64_t queries = 0;
  for (const Sequence& sequence : problem.sequences) {
    queries += sequence.queries;
  }
  return geometry.query.batch * geometry.query.positions == queries;
}

}  // namespace

std::tuple<Tensor, Tensor> outputs(const Arguments& args) { return allocate(args, measure(args)); }

std::tuple<Tensor, Tensor> attend(const Arguments& args, void (*forward)(const Problem&, const Outputs&)) {
  const Geometry geometry = measure(args);
  auto [out, lse] = allocate(args, geometry);
  // Its bits ask for float16 sums, and for zeros in rows that see nothing. Our sums are float32, and such rows zero.
  TORCH_CHECK(args.inner_precise >= 0 && args.inner_precise <= 3, args.op,
              ": expected inner_precise to be from 0 to 3, but got ", args.inner_precise);
  TORCH_CHECK(args.out_scale.defined() || !args.out_offset.defined(), args.op, ": expected ", args.out_scale.name,
              " with ", args.out_offset.name);
  const Tensor out_scale = output_factor(args, geometry, args.out_scale);
  const Tensor out_offset = output_factor(args, geometry, args.out_offset);
  if (args.query.numel() == 0) {
    return {out.zero_(), lse.fill_(INFINITY)};
  }

  Problem problem{.op = args.op, .query = {}, .key = {}, .value = {}, .sequences = {}, .scale = args.scale};
  set_sequences(args, geometry, problem);
  set_operands(args, geometry, problem);
  if (args.sinks.defined()) {
    check_floating(args.op, args.sinks.name, args.sinks);
    check_shape(args.op, args.sinks.name, args.sinks, {args.heads});
    problem.sinks = args.sinks;
  }

  const bool rounded_later = out.scalar_type() != problem.query.scalar_type();
  const Tensor result = rounded_later ? new_output(out, out.sym_sizes(), compute_dtype(problem.query)) : out;
  if (!covers_all_queries(geometry, problem)) {
    result.zero_();
  }
  const int64_t batch = std::ssize(problem.sequences);
  Outputs views{geometry.out.view(result, args.heads, batch)};
  const Tensor sum = args.wants_lse ? at::zeros_like(lse) : Tensor();
  if (args.wants_lse) {
    views.max = lse_axes(geometry).view(lse, args.heads, batch);
    views.sum = lse_axes(geometry).view(sum, args.heads, batch);
    views.any_max = true;
  }
  forward(problem, views);

  if (args.wants_lse) {
    // The chip marks padding, and rows that see nothing, with plus infinity.
    lse.add_(sum.log()).masked_fill_(sum == 0, INFINITY);
  }
  if (out_scale.defined()) {
    const Tensor heads = geometry.out.view(result, args.heads).mul_(out_scale);
    if (out_offset.defined()) {
      heads.add_(out_offset);
    }
    return {round_to(result, at::kChar), lse};
  }
  return {rounded_later ? out.copy_(result) : out, lse};
}

}  // namespace torch_npu::ops::attention::infer

// Expert parallelism: dispatch sends each token to the ranks of its experts, and combine sums what they return.
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include <numeric>

#include "ops/choice.h"
#include "ops/collective/moe_exchange.h"
#include "ops/operator.h"
#include "ops/quant/quantizer.h"

namespace torch_npu::ops::moe::this_file {
namespace {

using c10::SymInt;
using std::string_view;
using Dispatched = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

enum Scaling : int64_t { kNone = 0, kDynamic = 2, kLastOfLaterChips = 5 };

constexpr int64_t kRanksPerServer = 8;
constexpr int64_t kAssistWordsPerRow = 128;

void check_absent(const char* op, const char* name, const OptionalTensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(!tensor, op, ": ", name, " is not implemented");
}

// The algorithms differ in the rows' path through the network, and not in the results.
void check_v2_options(const char* op, string_view comm_alg, const OptionalTensor& elastic_info,
                      const OptionalTensor& performance_info) {
  if (!comm_alg.empty()) {
    parse_choice(op, "comm_alg", comm_alg, {"fullmesh", "fullmesh_v1", "fullmesh_v2", "hierarchy"});
  }
  check_absent(op, "elastic_info", elastic_info);
  check_absent(op, "performance_info", performance_info);
}

void check_same_dtype(const char* op, const char* name, std::optional<int64_t> id, at::ScalarType natural) {
  TORCH_CHECK_NOT_IMPLEMENTED(!id || parse_dtype(op, name, *id) == natural, op, ": a ", name, " other than ", natural,
                              " is not implemented");
}

void check_like(const char* op, const char* name, const Tensor& tensor, at::ScalarType dtype,
                c10::SymIntArrayRef sizes) {
  check_dtype(op, name, tensor, dtype);
  check_shape(op, name, tensor, sizes);
}

// [tokens, slots]. What shared experts return is not weighted.
Tensor slot_weights(const Deployment& where, const Tensor& expert_scales) {
  return at::constant_pad_nd(expert_scales, {0, where.shared_slots()}, 1);
}

struct Dispatch {
  // Packed int4, which passes through with a scale for each token.
  bool packed() const { return where.v2 && x.scalar_type() == at::kInt; }
  at::ScalarType rows_dtype() const { return quantization == kNone ? x.scalar_type() : at::kChar; }

  void check() const {
    const char* op = where.op;
    where.check();
    where.check_choices(expert_ids, mask);
    check_rank(op, "x", x, 2);
    check_shape(op, "expert_ids", expert_ids, {x.sym_size(0), expert_ids.sym_size(1)});
    check_choice(op, "expert_token_nums_type", counting, 0, 1);
    if (expert_scales) {
      check_like(op, "expert_scales", *expert_scales, at::kFloat, expert_ids.sym_sizes());
    }
    check_choice(op, "quant_mode", quantization, kNone, kLastOfLaterChips);
    TORCH_CHECK_NOT_IMPLEMENTED(quantization == kNone || quantization == kDynamic, op, ": quant_mode=", quantization,
                                " is not implemented");
    if (packed()) {
      TORCH_CHECK(scales && quantization == kNone, op, ": expected scales and quant_mode=0 for an int32 x, but got ",
                  scales ? "" : "no scales and ", "quant_mode=", quantization);
      check_like(op, "scales", *scales, at::kFloat, {x.sym_size(0)});
      return;
    }
    check_floating(op, "x", x);
    if (scales) {
      TORCH_CHECK(quantization == kDynamic, op, ": expected quant_mode=2 with scales, but got ", quantization);
      check_like(op, "scales", *scales, at::kFloat, {where.shared_slots() + where.experts, x.sym_size(1)});
    }
  }

  // The chip keeps more in its third and fifth results than we do. They have its sizes, and end in zeros.
  SymInt places_size() const {
    const SymInt slots = expert_ids.sym_numel();
    return where.v2 ? slots.max(where.capacity(expert_ids, where.rank) * kAssistWordsPerRow) : slots;
  }

  SymInt ends_size() const {
    const int64_t servers = expert_scales ? where.ranks / kRanksPerServer : 0;
    const SymInt tokens = where.global_tokens(expert_ids);
    check_output_size(where.op, {2 * servers, tokens, expert_ids.sym_size(1)});
    return tokens * (2 * servers) * expert_ids.sym_size(1) + where.ranks * where.experts_on(where.rank);
  }

  Tensor padded(const Indices& values, const SymInt& size) const {
    return at::constant_pad_nd(index_tensor(values, x, at::kInt), {0, size.expect_int() - std::ssize(values)});
  }

  // The rows to send, and their scales if they have any.
  Quantized outgoing(Path path, const Exchange& exchange, const Routes& routes) const {
    const auto quantized = [&](const Tensor& rows, const Quantization& how) {
      Quantized out = new_quantized(where.op, rows, rows.sym_sizes(), how);
      if (rows.numel() > 0) {
        quantize(path, rows, how, out);
      } else {
        out.scale.zero_();
      }
      return Quantized{out.values, out.scale.to(at::kFloat).unsqueeze(1)};
    };
    if (quantization == kNone) {
      return {spread_rows(path, x, routes), scales ? spread_rows(path, scales->unsqueeze(1), routes) : Tensor()};
    }
    // Unless experts have scales of their own, a token's rows are all alike, so it is quantised once.
    if (!scales) {
      const Quantized tokens = quantized(x, {.mode = QuantMode::kSymmetric});
      return {spread_rows(path, tokens.values, routes), spread_rows(path, tokens.scale, routes)};
    }
    Indices groups(routes.row_count);
    for (size_t slot = 0; slot < routes.rows.size(); ++slot) {
      if (const int64_t expert = exchange.experts()[slot]; routes.rows[slot] >= 0) {
        groups[routes.rows[slot]] = expert < 0 ? -2 - expert : where.shared_slots() + expert;  // shared ones first
      }
    }
    return quantized(spread_rows(path, x, routes),
                     {.mode = QuantMode::kSymmetric, .scale = *scales, .groups = index_tensor(groups, x)});
  }

  Indices token_counts(const Indices& ends) const {
    Indices counts;
    for (int64_t expert = 1; expert <= where.experts_on(where.rank); ++expert) {
      counts.push_back(ends[expert * where.ranks - 1]);
    }
    if (counting == 1) {
      std::adjacent_difference(counts.begin(), counts.end(), counts.begin());
    }
    return counts;
  }

  Dispatched run(Path path) const {
    check();
    const SymInt rows = where.capacity(expert_ids, where.rank);
    const SymInt ends_count = ends_size();
    check_output_size(where.op, {rows, x.sym_size(1)});
    check_output_size(where.op, {places_size()});
    if (path == Path::kShapes) {
      return {new_output(x, {rows, x.sym_size(1)}, rows_dtype()),
              new_output(x, {rows}, at::kFloat),
              new_output(expert_ids, {places_size()}),
              new_output(x, {where.experts_on(where.rank)}, at::kLong),
              new_output(expert_ids, {ends_count}),
              new_output(expert_ids, {where.tp_ranks}),
              new_output(x, {rows}, at::kFloat)};
    }
    Exchange exchange(where, expert_ids, mask);
    const Routes routes = exchange.routes();
    const Quantized sent = outgoing(path, exchange, routes);
    Tensor weights;
    if (expert_scales) {
      weights = spread_rows(path, slot_weights(where, *expert_scales).reshape({routes.tokens * routes.k, 1}),
                            Routes(routes.tokens * routes.k, 1, routes.rows, routes.row_count));
    }
    exchange.announce({{"the dtype of x", static_cast<int64_t>(x.scalar_type()), true},
                       {"the number of columns of x", x.size(1)},
                       {"quant_mode", quantization},
                       {"the presence of expert_scales", expert_scales.has_value()}});
    const auto deliver = [&](const Tensor& column) {
      return column.defined() ? exchange.to_experts(path, column).squeeze(1)
                              : new_output(x, {rows}, at::kFloat).zero_();
    };
    const Indices ends = exchange.held_ends();
    // Braces evaluate in order, so every rank makes its transfers in the same one.
    return {exchange.to_experts(path, sent.values),
            deliver(sent.scale),
            padded(exchange.places(), places_size()),
            index_tensor(token_counts(ends), x),
            padded(ends, ends_count),
            expert_ids.new_zeros({where.tp_ranks}),
            deliver(weights)};
  }

  Deployment where;
  Tensor x;
  Tensor expert_ids;
  OptionalTensor scales;
  OptionalTensor mask;
  OptionalTensor expert_scales;
  int64_t quantization;
  int64_t counting;  // 0 gives each expert's end, and 1 its number of rows
};

struct Combine {
  const char* places_name() const { return where.v2 ? "assist_info_for_combine" : "expand_idx"; }

  void check_opaque(const char* name, const Tensor& tensor, const SymInt& least) const {
    check_dtype(where.op, name, tensor, at::kInt);
    check_rank(where.op, name, tensor, 1);
    TORCH_CHECK(tensor.sym_size(0) >= least, where.op, ": expected ", name, " to have at least ", least,
                " elements, but got ", tensor.sym_size(0));
  }

  void check_needed(const char* name, const OptionalTensor& tensor, const SymInt& rows) const {
    TORCH_CHECK(tensor, where.op, ": expected ", name, " with copy_expert_num=", where.copy_experts,
                " and const_expert_num=", where.constant_experts, ", but got None");
    check_like(where.op, name, *tensor, x.scalar_type(), {rows, x.sym_size(1)});
  }

  void check() const {
    const char* op = where.op;
    where.check();
    where.check_choices(expert_ids, mask);
    check_rank(op, "expand_x", x, 2);
    TORCH_CHECK_NOT_IMPLEMENTED(x.scalar_type() != at::kInt, op, ": an int32 expand_x is not implemented");
    check_floating(op, "expand_x", x);
    check_like(op, "expert_scales", expert_scales, at::kFloat, expert_ids.sym_sizes());
    check_opaque(places_name(), places, expert_ids.sym_numel());
    check_opaque("ep_send_counts", ends, where.ranks * where.experts_on(where.rank));
    check_choice(op, "comm_quant_mode", quantization, kNone, kLastOfLaterChips);
    TORCH_CHECK_NOT_IMPLEMENTED(quantization == kNone, op, ": comm_quant_mode=", quantization, " is not implemented");
    const SymInt tokens = expert_ids.sym_size(0);
    check_output_size(op, {tokens, x.sym_size(1)});
    if (shared_x) {
      check_rank(op, "shared_expert_x", *shared_x, 2, 3);
      check_like(op, "shared_expert_x", shared_x->flatten(0, -2), x.scalar_type(), {tokens, x.sym_size(1)});
    }
    if (where.copy_experts > 0 || where.constant_experts > 0) {
      check_needed("ori_x", original_x, tokens);
    }
    if (where.constant_experts > 0) {
      check_needed("const_expert_alpha_1", alpha_1, where.constant_experts);
      check_needed("const_expert_alpha_2", alpha_2, where.constant_experts);
      check_needed("const_expert_v", v, where.constant_experts);
    }
  }

  // Appends what copy and constant experts give, which is computed here, and routes their slots to it:
  // x and alpha_1 * x + alpha_2 * v. The result is wide, so that the sum is still rounded once.
  Tensor with_local_experts(const Tensor& returned, const Indices& experts, Routes& routes) const {
    if (!original_x || where.copy_experts + where.constant_experts == 0) {
      return returned;
    }
    Indices tokens;
    Indices constants;
    for (int64_t slot = 0; slot < std::ssize(experts); ++slot) {
      if (experts[slot] >= where.first_constant_expert()) {
        routes.rows[slot] = routes.row_count + routes.tokens + std::ssize(tokens);
        tokens.push_back(slot / routes.k);
        constants.push_back(experts[slot] - where.first_constant_expert());
      } else if (experts[slot] >= where.first_copy_expert()) {
        routes.rows[slot] = routes.row_count + slot / routes.k;
      }
    }
    routes.row_count += routes.tokens + std::ssize(tokens);
    const auto rows = [&](const OptionalTensor& table, const Indices& index) {
      return widen(table.value().index_select(0, index_tensor(index, x)));
    };
    std::vector<Tensor> parts = {widen(returned), widen(*original_x)};
    if (!tokens.empty()) {
      parts.push_back(rows(alpha_1, constants) * rows(original_x, tokens) +
                      rows(alpha_2, constants) * rows(v, constants));
    }
    return at::cat(parts);
  }

  Tensor run(Path path) const {
    check();
    if (path == Path::kShapes) {
      return new_output(x, {expert_ids.sym_size(0), x.sym_size(1)});
    }
    Exchange exchange(where, expert_ids, mask);
    Routes routes = exchange.routes(places_name(), places);
    exchange.recall({{"the dtype of expand_x", static_cast<int64_t>(x.scalar_type()), true},
                     {"the number of columns of expand_x", x.size(1)}},
                    ends, x.size(0));
    const Tensor returned = with_local_experts(exchange.from_experts(x), exchange.experts(), routes);
    const Terms terms{.weights = slot_weights(where, expert_scales),
                      .skips = {shared_x ? shared_x->flatten(0, -2).to(returned.scalar_type()) : Tensor()}};
    return combine_rows(path, returned, routes, terms).to(x.scalar_type());
  }

  Deployment where;
  Tensor x;
  Tensor expert_ids;
  Tensor places;
  Tensor ends;
  Tensor expert_scales;
  OptionalTensor mask;
  OptionalTensor shared_x;
  int64_t quantization;
  OptionalTensor original_x{};
  OptionalTensor alpha_1{};
  OptionalTensor alpha_2{};
  OptionalTensor v{};
};

// Without tensor parallelism, group_tp and tp_send_counts mean nothing. expand_scales repeats expert_scales, for the
// chip's hierarchical algorithm.

template <Path kPath>
Dispatched dispatch(const Tensor& x, const Tensor& expert_ids, string_view group, int64_t ranks, int64_t rank,
                    int64_t experts, const OptionalTensor& scales, const OptionalTensor& mask,
                    const OptionalTensor& expert_scales, string_view /*group_tp*/, int64_t tp_ranks, int64_t tp_rank,
                    int64_t shard_type, int64_t shared_experts, int64_t shared_ranks, int64_t quant_mode,
                    int64_t global_bs, int64_t counting) {
  const char* op = "npu_moe_distribute_dispatch";
  const Deployment where{op,       /*v2=*/false, group,      ranks,          rank,         experts,
                         tp_ranks, tp_rank,      shard_type, shared_experts, shared_ranks, global_bs};
  return Dispatch{where, x, expert_ids, scales, mask, expert_scales, quant_mode, counting}.run(kPath);
}

template <Path kPath>
Dispatched dispatch_v2(const Tensor& x, const Tensor& expert_ids, string_view group, int64_t ranks, int64_t rank,
                       int64_t experts, const OptionalTensor& scales, const OptionalTensor& mask,
                       const OptionalTensor& expert_scales, const OptionalTensor& elastic_info,
                       const OptionalTensor& performance_info, string_view /*group_tp*/, int64_t tp_ranks,
                       int64_t tp_rank, int64_t shard_type, int64_t shared_experts, int64_t shared_ranks,
                       int64_t quant_mode, int64_t global_bs, int64_t counting, string_view comm_alg,
                       int64_t zero_experts, int64_t copy_experts, int64_t constant_experts,
                       std::optional<int64_t> y_dtype, std::optional<int64_t> x_dtype,
                       std::optional<int64_t> scales_dtype) {
  const char* op = "npu_moe_distribute_dispatch_v2";
  const Deployment where{op,           /*v2=*/true, group,        ranks,        rank,
                         experts,      tp_ranks,    tp_rank,      shard_type,   shared_experts,
                         shared_ranks, global_bs,   zero_experts, copy_experts, constant_experts};
  const Dispatch problem{where, x, expert_ids, scales, mask, expert_scales, quant_mode, counting};
  check_v2_options(op, comm_alg, elastic_info, performance_info);
  check_same_dtype(op, "y_dtype", y_dtype, problem.rows_dtype());
  check_same_dtype(op, "x_dtype", x_dtype, x.scalar_type());
  check_same_dtype(op, "scales_dtype", scales_dtype, at::kFloat);
  if (shared_ranks == 0) {
    check_choice(op, "shared_expert_num without shared_expert_rank_num", shared_experts, 0, 1);
  }
  return problem.run(kPath);
}

template <Path kPath>
Tensor combine(const Tensor& x, const Tensor& expert_ids, const Tensor& places, const Tensor& ends,
               const Tensor& expert_scales, string_view group, int64_t ranks, int64_t rank, int64_t experts,
               const OptionalTensor& /*tp_send_counts*/, const OptionalTensor& mask,
               const OptionalTensor& activation_scale, const OptionalTensor& weight_scale,
               const OptionalTensor& group_list, const OptionalTensor& /*expand_scales*/,
               const OptionalTensor& shared_x, string_view /*group_tp*/, int64_t tp_ranks, int64_t tp_rank,
               int64_t shard_type, int64_t shared_experts, int64_t shared_ranks, int64_t global_bs,
               int64_t /*out_dtype*/, int64_t comm_quant_mode, int64_t /*group_list_type*/) {
  const char* op = "npu_moe_distribute_combine";
  // These, out_dtype and group_list_type describe an int32 expand_x.
  check_absent(op, "activation_scale", activation_scale);
  check_absent(op, "weight_scale", weight_scale);
  check_absent(op, "group_list", group_list);
  const Deployment where{op,       /*v2=*/false, group,      ranks,          rank,         experts,
                         tp_ranks, tp_rank,      shard_type, shared_experts, shared_ranks, global_bs};
  return Combine{where, x, expert_ids, places, ends, expert_scales, mask, shared_x, comm_quant_mode}.run(kPath);
}

template <Path kPath>
Tensor combine_v2(const Tensor& x, const Tensor& expert_ids, const Tensor& places, const Tensor& ends,
                  const Tensor& expert_scales, string_view group, int64_t ranks, int64_t rank, int64_t experts,
                  const OptionalTensor& /*tp_send_counts*/, const OptionalTensor& mask,
                  const OptionalTensor& /*expand_scales*/, const OptionalTensor& shared_x,
                  const OptionalTensor& elastic_info, const OptionalTensor& original_x, const OptionalTensor& alpha_1,
                  const OptionalTensor& alpha_2, const OptionalTensor& v, const OptionalTensor& performance_info,
                  string_view /*group_tp*/, int64_t tp_ranks, int64_t tp_rank, int64_t shard_type,
                  int64_t shared_experts, int64_t shared_ranks, int64_t global_bs, int64_t comm_quant_mode,
                  string_view comm_alg, int64_t zero_experts, int64_t copy_experts, int64_t constant_experts) {
  const char* op = "npu_moe_distribute_combine_v2";
  check_v2_options(op, comm_alg, elastic_info, performance_info);
  const Deployment where{op,           /*v2=*/true, group,        ranks,        rank,
                         experts,      tp_ranks,    tp_rank,      shard_type,   shared_experts,
                         shared_ranks, global_bs,   zero_experts, copy_experts, constant_experts};
  const Combine problem{where,           x,          expert_ids, places,  ends, expert_scales, mask, shared_x,
                        comm_quant_mode, original_x, alpha_1,    alpha_2, v};
  return problem.run(kPath);
}

const bool registered_dispatch =
    Operator(
        "npu::npu_moe_distribute_dispatch(Tensor x, Tensor expert_ids, str group_ep, int ep_world_size, "
        "int ep_rank_id, int moe_expert_num, *, Tensor? scales=None, Tensor? x_active_mask=None, "
        "Tensor? expert_scales=None, str group_tp=\"\", int tp_world_size=0, int tp_rank_id=0, "
        "int expert_shard_type=0, int shared_expert_num=1, int shared_expert_rank_num=0, int quant_mode=0, "
        "int global_bs=0, int expert_token_nums_type=1) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)")
        .shapes<dispatch<Path::kShapes>>()
        .plain<dispatch<Path::kPlain>>()
        .cpu<dispatch<Path::kTuned>>()
        .cuda<dispatch<Path::kTuned>>()
        .done();

const bool registered_dispatch_v2 =
    Operator(
        "npu::npu_moe_distribute_dispatch_v2(Tensor x, Tensor expert_ids, str group_ep, int ep_world_size, "
        "int ep_rank_id, int moe_expert_num, *, Tensor? scales=None, Tensor? x_active_mask=None, "
        "Tensor? expert_scales=None, Tensor? elastic_info=None, Tensor? performance_info=None, str group_tp=\"\", "
        "int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1, "
        "int shared_expert_rank_num=0, int quant_mode=0, int global_bs=0, int expert_token_nums_type=1, "
        "str comm_alg=\"\", int zero_expert_num=0, int copy_expert_num=0, int const_expert_num=0, int? y_dtype=None, "
        "int? x_dtype=None, int? scales_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)")
        .shapes<dispatch_v2<Path::kShapes>>()
        .plain<dispatch_v2<Path::kPlain>>()
        .cpu<dispatch_v2<Path::kTuned>>()
        .cuda<dispatch_v2<Path::kTuned>>()
        .done();

const bool registered_combine =
    Operator(
        "npu::npu_moe_distribute_combine(Tensor expand_x, Tensor expert_ids, Tensor expand_idx, "
        "Tensor ep_send_counts, Tensor expert_scales, str group_ep, int ep_world_size, int ep_rank_id, "
        "int moe_expert_num, *, Tensor? tp_send_counts=None, Tensor? x_active_mask=None, "
        "Tensor? activation_scale=None, Tensor? weight_scale=None, Tensor? group_list=None, "
        "Tensor? expand_scales=None, Tensor? shared_expert_x=None, str group_tp=\"\", int tp_world_size=0, "
        "int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1, int shared_expert_rank_num=0, "
        "int global_bs=0, int out_dtype=0, int comm_quant_mode=0, int group_list_type=0) -> Tensor")
        .shapes<combine<Path::kShapes>>()
        .plain<combine<Path::kPlain>>()
        .cpu<combine<Path::kTuned>>()
        .cuda<combine<Path::kTuned>>()
        .done();

const bool registered_combine_v2 =
    Operator(
        "npu::npu_moe_distribute_combine_v2(Tensor expand_x, Tensor expert_ids, Tensor assist_info_for_combine, "
        "Tensor ep_send_counts, Tensor expert_scales, str group_ep, int ep_world_size, int ep_rank_id, "
        "int moe_expert_num, *, Tensor? tp_send_counts=None, Tensor? x_active_mask=None, Tensor? expand_scales=None, "
        "Tensor? shared_expert_x=None, Tensor? elastic_info=None, Tensor? ori_x=None, "
        "Tensor? const_expert_alpha_1=None, Tensor? const_expert_alpha_2=None, Tensor? const_expert_v=None, "
        "Tensor? performance_info=None, str group_tp=\"\", int tp_world_size=0, int tp_rank_id=0, "
        "int expert_shard_type=0, int shared_expert_num=1, int shared_expert_rank_num=0, int global_bs=0, "
        "int comm_quant_mode=0, str comm_alg=\"\", int zero_expert_num=0, int copy_expert_num=0, "
        "int const_expert_num=0) -> Tensor")
        .shapes<combine_v2<Path::kShapes>>()
        .plain<combine_v2<Path::kPlain>>()
        .cpu<combine_v2<Path::kTuned>>()
        .cuda<combine_v2<Path::kTuned>>()
        .done();

}  // namespace
}  // namespace torch_npu::ops::moe::this_file

// Rotary embeddings that look their angles up by position. A row of the cache holds a cosine for each pair, then a
// sine. It may be narrower than a head, whose remaining elements then pass through.
#include <ATen/TensorUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "ops/cache/rows.h"
#include "ops/launcher.h"
#include "ops/operator.h"
#include "ops/rotary/rotation.h"
#include "runtime/settings.h"

namespace torch_npu::ops::rotary::this_file {
namespace {

using kernels::CachedRotary;

// A multimodal token has a position on each of several axes, such as time, height and width, and a pair follows one.
using AxisOfPair = c10::SmallVector<float, 64>;

struct Problem {
  const char* op;
  const Tensor& positions;  // [axes, tokens] in any shape
  const Tensor& cache;
  int64_t head_size;
  Pairing pairing;
  int64_t axes = 1;
  AxisOfPair axis_of_pair{};
};

// Whether the leading dimensions are the tokens, and the rest whole heads.
bool splits_into_heads(const Tensor& x, const c10::SymInt& tokens, int64_t head_size) {
  const c10::SymIntArrayRef sizes = x.sym_sizes();
  for (size_t split = 1; split < sizes.size(); ++split) {
    if (c10::multiply_integers(sizes.slice(0, split)) == tokens) {
      return c10::multiply_integers(sizes.slice(split)) % head_size == 0;
    }
  }
  return false;
}

void check(const Problem& problem, const Tensor& query, const Tensor& key) {
  const char* op = problem.op;
  const Tensor& table = problem.cache;
  check_indices(op, "positions", problem.positions);
  check_floating(op, "query", query);
  check_key_dtype(op, query, key);
  check_floating(op, "cos_sin_cache", table);
  TORCH_CHECK(problem.head_size > 0, op, ": expected head_size to be positive, but got ", problem.head_size);
  TORCH_CHECK(table.dim() == 2 && table.sym_size(1) % 2 == 0 && table.sym_size(1) <= problem.head_size, op,
              ": expected cos_sin_cache to be a matrix of an even width, at most head_size ", problem.head_size,
              ", but got shape ", table.sym_sizes());
  const c10::SymInt tokens = problem.positions.sym_numel() / problem.axes;
  for (const Tensor* x : {&query, &key}) {
    TORCH_CHECK(splits_into_heads(*x, tokens, problem.head_size), op, ": expected query and key to hold ", tokens,
                " tokens of whole heads of size ", problem.head_size, ", but got shape ", x->sym_sizes());
  }
}

Indices read_positions(const Problem& problem) {
  Indices positions = read_indices(problem.positions);
  const int64_t rows = problem.cache.size(0);
  for (const int64_t position : positions) {
    cache::check_index(problem.op, "positions", position, 0, rows - 1);
  }
  return positions;
}

// Of a tensor that is not empty.
at::DimVector heads_shape(const Problem& problem, const Tensor& x) {
  const int64_t tokens = problem.positions.numel() / problem.axes;
  return {tokens, x.numel() / tokens / problem.head_size, problem.head_size};
}

// Each output is its input, or a new contiguous tensor.
void turn_plain(const Problem& problem, const Tensor& query, const Tensor& key, const Tensor& query_out,
                const Tensor& key_out) {
  const Indices positions = read_positions(problem);
  const int64_t width = problem.cache.size(1);
  const int64_t tokens = problem.positions.numel() / problem.axes;
  const auto to_device = [&](auto values) { return at::tensor(values).to(query.device()); };
  const Tensor rows =
      problem.cache.index_select(0, to_device(c10::IntArrayRef(positions))).view({problem.axes, tokens, 2, width / 2});
  Tensor angles = rows[0];
  for (int64_t axis = 1; axis < problem.axes; ++axis) {
    angles = rows[axis].where(to_device(c10::ArrayRef<float>(problem.axis_of_pair)) == axis, angles);
  }
  // [tokens, 2, width]: the cosine and the sine of each element, which broadcast over the heads.
  angles = at::stack({angles, angles}, problem.pairing == Pairing::kHalves ? -2 : -1).flatten(-2);
  for (const auto& [x, y] : {std::tie(query, query_out), std::tie(key, key_out)}) {
    if (x.numel() > 0) {
      const Tensor heads = widen(x).reshape(heads_shape(problem, x));
      const Tensor part = turned(heads.narrow(2, 0, width), angles.slice(1, 0, 1), angles.slice(1, 1), problem.pairing);
      y.copy_(at::cat({part, heads.slice(2, width)}, 2).reshape_as(x));
    }
  }
}

// Nothing if the strides do not allow a view as contiguous heads.
std::optional<CachedRotary::Heads> as_heads(const Problem& problem, const Tensor& x, const Tensor& y) {
  if (x.numel() == 0) {
    return CachedRotary::Heads{};
  }
  const at::DimVector shape = heads_shape(problem, x);
  const std::optional<at::DimVector> strides = at::detail::computeStride(x.sizes(), x.strides(), shape);
  if (!strides || strides->back() != 1) {
    return std::nullopt;
  }
  void* out = y.mutable_data_ptr();  // first, since it may move the memory of a lazily copied x
  return CachedRotary::Heads{shape[1], (*strides)[0], (*strides)[1], x.const_data_ptr(), out};
}

void turn_tuned(const Problem& problem, const Tensor& query, const Tensor& key, const Tensor& query_out,
                const Tensor& key_out) {
  const auto dtype = kernel_dtype(query);
  const auto query_heads = as_heads(problem, query, query_out);
  const auto key_heads = as_heads(problem, key, key_out);
  const Tensor& table = problem.cache;
  const bool float_cache = table.scalar_type() == at::kFloat;
  // Converting the whole cache would take longer than the plain definition, which reads only the rows that it needs.
  const bool readable = table.is_contiguous() && (float_cache || table.scalar_type() == query.scalar_type());
  if (!dtype || !query_heads || !key_heads || !readable || query.numel() == 0) {
    return turn_plain(problem, query, key, query_out, key_out);
  }
  Launcher launcher(query);
  const auto task = [&](const int64_t* positions) {
    return CachedRotary{*dtype,
                        float_cache,
                        problem.pairing,
                        problem.positions.numel() / problem.axes,
                        problem.head_size,
                        table.size(1),
                        problem.axes,
                        positions,
                        launcher.table(problem.axis_of_pair),
                        table.const_data_ptr(),
                        {*query_heads, *key_heads}};
  };
  if (!launcher.on_gpu()) {
    return kernels::launch(task(read_positions(problem).data()));
  }
  const auto turn = [&](const kernels::Survey& survey) {
    launcher.launch_on_gpu(kernels::SurveyedRotary{task(survey.rows), survey.findings});
  };
  if (launcher.survey(problem.positions, {0, table.size(0) - 1, table.size(0)}, turn).refused != 0) {
    read_positions(problem);  // raises, and names the position
  }
}

namespace rotary_embedding {

Problem checked_problem(const Tensor& positions, const Tensor& query, const Tensor& key, int64_t head_size,
                        const Tensor& cos_sin_cache, bool is_neox_style) {
  Problem problem{"_npu_rotary_embedding", positions, cos_sin_cache, head_size,
                  is_neox_style ? Pairing::kHalves : Pairing::kNeighbours};
  check(problem, query, key);
  return problem;
}

void shapes(const Tensor& positions, const Tensor& query, const Tensor& key, int64_t head_size,
            const Tensor& cos_sin_cache, bool is_neox_style) {
  checked_problem(positions, query, key, head_size, cos_sin_cache, is_neox_style);
}

template <auto kTurn>
void run(const Tensor& positions, const Tensor& query, const Tensor& key, int64_t head_size,
         const Tensor& cos_sin_cache, bool is_neox_style) {
  const Problem problem = checked_problem(positions, query, key, head_size, cos_sin_cache, is_neox_style);
  const Tensor rest = check_turnable_in_place(problem.op, query, key) ? key : new_output(key, {0});
  kTurn(problem, query, rest, query, rest);
}

const bool registered = Operator(
                            "atb::_npu_rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!) key, "
                            "int head_size, Tensor cos_sin_cache, bool is_neox_style) -> ()")
                            .shapes<shapes>()
                            .plain<run<turn_plain>>()
                            .cpu<run<turn_tuned>>()
                            .cuda<on_gpu<run<turn_tuned>>>()
                            .done();

}  // namespace rotary_embedding

namespace mrope {

constexpr const char* kOp = "npu_mrope";
using OptionalString = std::optional<std::string_view>;

// Axis a has sections[a] pairs: consecutive ones, or when interleaved, every third from pair a on. Axis 0 has the rest.
AxisOfPair assign_axes(c10::IntArrayRef sections, int64_t pairs, bool interleaved) {
  TORCH_CHECK(sections.size() == 3 || (sections.size() == 4 && !interleaved), kOp,
              ": expected mrope_section to have 3 entries, or 4 with the default cache_mode, but got ", sections);
  const bool in_range = std::ranges::all_of(sections, [&](int64_t size) { return size >= 0 && size <= pairs; });
  TORCH_CHECK(in_range && c10::sum_integers(sections) == pairs, kOp,
              ": expected mrope_section to add up to half the width of cos_sin_cache, ", pairs, ", but got ", sections);
  AxisOfPair axes;
  if (interleaved) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      axes.push_back(static_cast<float>(pair / 3 < sections[pair % 3] ? pair % 3 : 0));
    }
  } else {
    for (size_t axis = 0; axis < sections.size(); ++axis) {
      axes.append(sections[axis], static_cast<float>(axis));
    }
  }
  return axes;
}

Problem checked_problem(const Tensor& positions, const Tensor& query, const Tensor& key, const Tensor& cos_sin_cache,
                        int64_t head_size, at::OptionalIntArrayRef mrope_section, OptionalString rotary_mode,
                        OptionalString cache_mode) {
  const std::string pairing = fold_setting(rotary_mode.value_or("half"));
  const std::string order = fold_setting(cache_mode.value_or("default"));
  TORCH_CHECK(pairing == "half" || pairing == "interleave", kOp,
              ": rotary_mode only support half or interleave, but got ", pairing);
  TORCH_CHECK(order == "default" || order == "interleave", kOp,
              ": cache_mode only support default or interleave, but got ", order);
  const c10::IntArrayRef sections = mrope_section.value_or(c10::IntArrayRef());
  const bool has_sections = std::ranges::any_of(sections, [](int64_t size) { return size != 0; });
  const auto axes = static_cast<int64_t>(sections.size());
  TORCH_CHECK(positions.dim() == 1 || (positions.dim() == 2 && has_sections && positions.sym_size(0) == axes), kOp,
              ": expected positions to be a vector, or to have a row for each entry of mrope_section ", sections,
              ", but got shape ", positions.sym_sizes());
  Problem problem{kOp,
                  positions,
                  cos_sin_cache,
                  head_size,
                  pairing == "half" ? Pairing::kHalves : Pairing::kNeighbours,
                  positions.dim() == 2 ? axes : 1};
  check(problem, query, key);
  if (has_sections) {
    const int64_t width = cos_sin_cache.sym_size(1).guard_int(__FILE__, __LINE__);
    TORCH_CHECK(width <= 1 << 20, kOp, ": expected cos_sin_cache to be at most 2^20 wide, but got ", width);
    problem.axis_of_pair = assign_axes(sections, width / 2, order == "interleave");
  }
  return problem;
}

void leave_uninitialised(const Problem& /*problem*/, const Tensor& /*query*/, const Tensor& /*key*/,
                         const Tensor& /*query_out*/, const Tensor& /*key_out*/) {}

template <auto kTurn>
std::tuple<Tensor, Tensor> run(const Tensor& positions, const Tensor& query, const Tensor& key,
                               const Tensor& cos_sin_cache, int64_t head_size, at::OptionalIntArrayRef mrope_section,
                               OptionalString rotary_mode, OptionalString cache_mode) {
  const Problem problem =
      checked_problem(positions, query, key, cos_sin_cache, head_size, mrope_section, rotary_mode, cache_mode);
  const Tensor query_out = new_output(query, query.sym_sizes());
  const Tensor key_out = new_output(key, key.sym_sizes());
  kTurn(problem, query, key, query_out, key_out);
  return {query_out, key_out};
}

const bool registered =
    Operator(
        "npu::npu_mrope(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, int head_size, *, "
        "int[]? mrope_section=None, str? rotary_mode='half', str? cache_mode='default') -> (Tensor, Tensor)")
        .shapes<run<leave_uninitialised>>()
        .plain<run<turn_plain>>()
        .cpu<run<turn_tuned>>()
        .cuda<on_gpu<run<turn_tuned>>>()
        .done();

}  // namespace mrope

}  // namespace
}  // namespace torch_npu::ops::rotary::this_file

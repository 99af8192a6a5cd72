#include "ops/moe/rows.h"

#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>
#include <cstring>

#include "kernels/moe.h"
#include "ops/launcher.h"
#include "ops/quant/encoding.h"

namespace torch_npu::ops::moe {
namespace {

// The plain definitions send dropped slots to one more row, past the last.
Tensor padded_index(const Routes& routes, const Tensor& like) {
  const Tensor rows = index_tensor(routes.rows, like);
  return rows.masked_fill(rows < 0, routes.row_count);
}

Tensor dropped_slots(const Routes& routes, const Tensor& like) {
  return (index_tensor(routes.rows, like) < 0).view({routes.tokens, routes.k});
}

// [tokens, k, columns], with zeros for dropped slots.
Tensor rows_of_slots(const Tensor& x, const Routes& routes) {
  const Tensor padded = at::constant_pad_nd(x, {0, 0, 0, 1});
  return padded.index_select(0, padded_index(routes, x)).view({routes.tokens, routes.k, x.size(1)});
}

Tensor plain_spread(const Tensor& x, const Routes& routes) {
  Tensor out = x.new_zeros({routes.row_count + 1, x.size(1)});
  out.index_copy_(0, padded_index(routes, x), x.unsqueeze(1).expand({-1, routes.k, -1}).flatten(0, 1));
  return out.narrow(0, 0, routes.row_count).clone();
}

Tensor plain_combine(const Tensor& x, const Routes& routes, const Terms& terms) {
  Tensor slots = widen(rows_of_slots(x, routes));
  if (terms.bias.defined()) {
    slots = slots + terms.bias.index_select(0, index_tensor(terms.experts, x)).view_as(slots);
  }
  if (terms.weights.defined()) {
    const Tensor weights = terms.weights.to(slots.scalar_type()).unsqueeze(2);
    const Tensor unread =
        terms.bias.defined() ? weights == 0 : (weights == 0).logical_or(dropped_slots(routes, x).unsqueeze(2));
    slots = (slots * weights).masked_fill(unread, 0);
  }
  Tensor out = slots.sum(1);
  for (const Tensor& skip : terms.skips) {
    out = skip.defined() ? out + skip : out;
  }
  return out.to(x.scalar_type()).contiguous();
}

std::tuple<Tensor, Tensor> plain_backward(const Tensor& grad, const Routes& routes, const Tensor& x,
                                          const Tensor& weights) {
  Tensor slots = widen(grad).unsqueeze(1).expand({-1, routes.k, -1});
  Tensor dweights;
  if (weights.defined()) {
    dweights =
        (slots * rows_of_slots(x, routes)).sum(2).masked_fill(dropped_slots(routes, x), 0).to(weights.scalar_type());
    slots = slots * weights.to(slots.scalar_type()).unsqueeze(2);
  }
  const Tensor dx = slots.new_zeros({routes.row_count + 1, grad.size(1)})
                        .index_add(0, padded_index(routes, grad), slots.flatten(0, 1));
  return {dx.narrow(0, 0, routes.row_count).to(grad.scalar_type(), /*non_blocking=*/false, /*copy=*/true), dweights};
}

kernels::Slots kernel_slots(Launcher& launcher, const Routes& routes) {
  return {routes.tokens, routes.k, launcher.table(routes.rows)};
}

// Rows like those of x, of which the ones that no slot names are zero. Undefined if two slots name the same one.
Tensor rows_to_fill(const Tensor& x, const Routes& routes) {
  std::vector<bool> named(routes.row_count);
  for (const int64_t row : routes.rows) {
    if (row >= 0) {
      if (named[row]) {
        return {};
      }
      named[row] = true;
    }
  }
  Tensor out = new_output(x, {routes.row_count, x.size(1)});
  if (out.is_cuda()) {
    return std::ranges::count(named, false) > 0 ? out.zero_() : out;
  }
  const size_t row_bytes = x.size(1) * x.itemsize();
  for (int64_t row = 0; row < routes.row_count; ++row) {
    if (!named[row]) {
      std::memset(static_cast<char*>(out.mutable_data_ptr()) + row * row_bytes, 0, row_bytes);
    }
  }
  return out;
}

Tensor dense(const Tensor& tensor, at::ScalarType dtype) {
  return tensor.defined() ? tensor.to(dtype).contiguous() : tensor;
}

void launch_spread(Launcher& launcher, const Tensor& x, kernels::Slots slots, const Tensor& out) {
  const Tensor source = x.contiguous();
  launcher.launch(kernels::SpreadRows{slots, x.size(1) * x.element_size(), out.size(0), source.const_data_ptr(),
                                      out.mutable_data_ptr()});
}

Tensor tuned_combine(Launcher& launcher, kernels::Dtype dtype, const Tensor& x, kernels::Slots slots,
                     const Terms& terms) {
  Tensor out = new_output(x, {slots.tokens, x.size(1)});
  const Tensor rows = x.contiguous();
  const Tensor weights = dense(terms.weights, at::kFloat);
  const Tensor bias = dense(terms.bias, x.scalar_type());
  const Tensor skips[] = {dense(terms.skips[0], x.scalar_type()), dense(terms.skips[1], x.scalar_type())};
  launcher.launch(kernels::CombineRows{.slots = slots,
                                       .dtype = dtype,
                                       .columns = x.size(1),
                                       .x = rows.const_data_ptr(),
                                       .weights = data_or_null<float>(weights),
                                       .bias = data_or_null<void>(bias),
                                       .experts = launcher.table(terms.experts),
                                       .skips = {data_or_null<void>(skips[0]), data_or_null<void>(skips[1])},
                                       .out = out.mutable_data_ptr()});
  return out;
}

// Writes the rows of dx that the slots name, and returns the gradient of the weights.
Tensor tuned_backward(Launcher& launcher, kernels::Dtype dtype, const Tensor& grad, kernels::Slots slots,
                      const Tensor& x, const Tensor& weights, const Tensor& dx) {
  const Tensor dout = grad.contiguous();
  const Tensor factors = dense(weights, at::kFloat);
  const Tensor rows = weights.defined() ? x.contiguous() : Tensor();
  const Tensor dweights = new_output(grad, {weights.defined() ? slots.tokens : 0, slots.k}, at::kFloat);
  launcher.launch(kernels::CombineRowsBackward{.slots = slots,
                                               .dtype = dtype,
                                               .columns = grad.size(1),
                                               .x_rows = dx.size(0),
                                               .dout = dout.const_data_ptr(),
                                               .x = data_or_null<void>(rows),
                                               .weights = data_or_null<float>(factors),
                                               .dx = dx.mutable_data_ptr(),
                                               .dweights = dweights.mutable_data_ptr<float>()});
  return weights.defined() ? dweights.to(weights.scalar_type()) : Tensor();
}

// The kernels' dtype, if they can follow these routes on a GPU.
std::optional<kernels::Dtype> gpu_dtype(Path path, const Tensor& rows, const ListedRoutes& routes) {
  const bool suits = path == Path::kTuned && rows.is_cuda() && rows.numel() > 0 && routes.rows.numel() > 0;
  return suits ? kernel_dtype(rows) : std::nullopt;
}

}  // namespace

Routes::Routes(int64_t tokens, int64_t k, Indices rows, int64_t row_count)
    : tokens(tokens), k(k), rows(std::move(rows)), row_count(row_count) {
  std::ranges::replace_if(this->rows, [&](int64_t row) { return row < 0 || row >= row_count; }, -1);
}

Tensor spread_rows(Path path, const Tensor& x, const Routes& routes) {
  if (x.numel() == 0) {
    return x.new_zeros({routes.row_count, x.size(1)});
  }
  if (path == Path::kPlain) {
    return plain_spread(x, routes);
  }
  Tensor out = rows_to_fill(x, routes);
  TORCH_INTERNAL_ASSERT(out.defined());
  Launcher launcher(x);
  launch_spread(launcher, x, kernel_slots(launcher, routes), out);
  return out;
}

Tensor spread_rows_on_gpu(const Tensor& x, const Tensor& rows, int64_t row_count) {
  Tensor out = new_output(x, {row_count, x.size(1)});
  if (out.numel() > 0) {
    Launcher launcher(x);
    launch_spread(launcher, x, {rows.size(0), rows.size(1), rows.const_data_ptr<int64_t>()}, out);
  }
  return out;
}

Tensor combine_rows(Path path, const Tensor& x, const Routes& routes, const Terms& terms) {
  const auto dtype = kernel_dtype(x);
  if (path == Path::kPlain || !dtype || x.numel() == 0 || routes.rows.empty()) {
    return plain_combine(x, routes, terms);
  }
  Launcher launcher(x);
  return tuned_combine(launcher, *dtype, x, kernel_slots(launcher, routes), terms);
}

Tensor combine_rows(Path path, const Tensor& x, const ListedRoutes& routes, const Tensor& weights) {
  const Terms terms{.weights = weights};
  if (const auto dtype = gpu_dtype(path, x, routes)) {
    Launcher launcher(x);
    Tensor out;
    const auto combine = [&](const kernels::Survey& survey) {
      out = tuned_combine(launcher, *dtype, x, {routes.tokens, routes.k, survey.rows}, terms);
    };
    if (launcher.survey(routes.rows, {-1, routes.last(), routes.row_count}, combine).refused == 0) {
      return out;
    }
  }
  return combine_rows(path, x, routes.read(), terms);
}

std::tuple<Tensor, Tensor> combine_rows_backward(Path path, const Tensor& grad, const Routes& routes, const Tensor& x,
                                                 const Tensor& weights) {
  const auto dtype = kernel_dtype(grad);
  const Tensor dx = path == Path::kTuned && dtype && grad.numel() > 0 ? rows_to_fill(grad, routes) : Tensor();
  if (!dtype || !dx.defined()) {
    return plain_backward(grad, routes, x, weights);
  }
  Launcher launcher(grad);
  return {dx, tuned_backward(launcher, *dtype, grad, kernel_slots(launcher, routes), x, weights, dx)};
}

// A GPU goes ahead as if each row were named once, as after a permutation. If not, its work is thrown away.
std::tuple<Tensor, Tensor> combine_rows_backward(Path path, const Tensor& grad, const ListedRoutes& routes,
                                                 const Tensor& x, const Tensor& weights) {
  if (const auto dtype = gpu_dtype(path, grad, routes); dtype && routes.row_count <= routes.rows.numel()) {
    Launcher launcher(grad);
    const Tensor dx = new_output(grad, {routes.row_count, grad.size(1)});
    Tensor dweights;
    const auto differentiate = [&](const kernels::Survey& survey) {
      dweights = tuned_backward(launcher, *dtype, grad, {routes.tokens, routes.k, survey.rows}, x, weights, dx);
    };
    const kernels::Findings found =
        launcher.survey(routes.rows, {-1, routes.last(), routes.row_count, /*finds_repeats=*/true}, differentiate);
    if (found.refused == 0 && found.repeated == 0 && found.named == routes.row_count) {
      return {dx, dweights};
    }
  }
  return combine_rows_backward(path, grad, routes.read(), x, weights);
}

}  // namespace torch_npu::ops::moe

#include "ops/convolution/panels.h"

#include <ATen/ops/empty_like.h>

namespace torch_npu::ops {
namespace {

// 8 MiB of floats. Each panel is a pass over the activations, which costs little beside that much arithmetic.
constexpr int64_t kPanelElements = 2 << 20;

// The default one is everything, whatever the shape.
struct Channels {
  int64_t start = 0;
  int64_t count = -1;

  bool all() const { return count < 0; }
  Tensor of(const Tensor& tensor, int64_t dim) const { return all() ? tensor : tensor.narrow(dim, start, count); }
};

// A convolution of its own: whole groups, or some output channels of the only group.
struct Panel {
  Channels inputs;
  Channels outputs;
  int64_t groups;

  // The weight is (outputs, inputs / groups, ...), or if transposed (inputs, outputs / groups, ...).
  Tensor of_weight(const Tensor& weight, bool transposed) const {
    return !transposed ? outputs.of(weight, 0) : inputs.all() ? outputs.of(weight, 1) : inputs.of(weight, 0);
  }

  ConvolutionOptions narrowed(ConvolutionOptions options) const {
    options.groups = groups;
    return options;
  }
};

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// `outputs_agree` says whether the bias or gradient has the weight's channels. Shapes that disagree are not cut, so
// that PyTorch sees and refuses them.
std::vector<Panel> cut_panels(const Tensor& input, const Tensor& weight, bool outputs_agree,
                              const ConvolutionOptions& options) {
  const int64_t groups = options.groups;
  const Panel whole{{}, {}, groups};
  if (weight.numel() <= kPanelElements || input.dim() != weight.dim() || groups < 1 || weight.size(0) % groups != 0) {
    return {whole};
  }
  const int64_t inputs = options.transposed ? weight.size(0) / groups : weight.size(1);
  const int64_t outputs = options.transposed ? weight.size(1) : weight.size(0) / groups;
  if (input.size(1) != inputs * groups || !outputs_agree) {
    return {whole};
  }
  const int64_t units = groups > 1 ? groups : outputs;
  const int64_t block = groups > 1 ? 1 : 16;  // PyTorch's kernels work on blocks of channels
  const int64_t step = divide_up(units, divide_up(weight.numel(), kPanelElements) * block) * block;
  std::vector<Panel> panels;
  for (int64_t start = 0; start < units; start += step) {
    const int64_t count = std::min(step, units - start);
    panels.push_back(groups > 1 ? Panel{{start * inputs, count * inputs}, {start * outputs, count * outputs}, count}
                                : Panel{{}, {start, count}, 1});
  }
  return panels;
}

// Rounds `part` into those channels of `whole`, which has `total` of them and is made at the first call.
void place(Tensor& whole, const Tensor& part, Channels channels, int64_t dim, int64_t total, at::ScalarType dtype) {
  if (channels.all()) {
    whole = part.to(dtype);
    return;
  }
  if (!whole.defined()) {
    c10::DimVector shape(part.sizes());
    shape[dim] = total;
    whole = at::empty(shape, part.options().dtype(dtype), part.suggest_memory_format());
  }
  channels.of(whole, dim).copy_(part);
}

}  // namespace

Tensor convolve_by_panels(const Tensor& input, const Tensor& weight, const Tensor& bias,
                          const ConvolutionOptions& options) {
  const Tensor x = widen(input);
  const Tensor b = bias.defined() ? widen(bias) : bias;
  const int64_t channels = output_channels(weight, options);
  const bool outputs_agree = !bias.defined() || (bias.dim() == 1 && bias.size(0) == channels);
  Tensor y;
  for (const Panel& panel : cut_panels(input, weight, outputs_agree, options)) {
    const Tensor part = convolve(panel.inputs.of(x, 1), widen(panel.of_weight(weight, options.transposed)),
                                 b.defined() ? panel.outputs.of(b, 0) : b, panel.narrowed(options));
    place(y, part, panel.outputs, 1, channels, input.scalar_type());
  }
  return y;
}

ConvolutionGradients convolve_backward_by_panels(const Tensor& grad, const Tensor& input, const Tensor& weight,
                                                 const ConvolutionOptions& options, std::array<bool, 3> wanted) {
  const at::ScalarType dtype = input.scalar_type();
  const Tensor x = widen(input);
  const int64_t channels = output_channels(weight, options);
  Tensor dx;
  Tensor dweight = wanted[1] ? at::empty_like(weight) : Tensor();
  Tensor dbias;
  for (const Panel& panel : cut_panels(input, weight, grad.dim() > 1 && grad.size(1) == channels, options)) {
    const auto [dx_part, dweight_part, dbias_part] =
        convolve_backward(widen(panel.outputs.of(grad, 1)), panel.inputs.of(x, 1),
                          widen(panel.of_weight(weight, options.transposed)), panel.narrowed(options), wanted);
    // Panels of one group share their inputs, so they are summed before rounding.
    if (wanted[0] && panel.inputs.all()) {
      dx = dx.defined() ? dx.add_(dx_part) : dx_part;
    } else if (wanted[0]) {
      place(dx, dx_part, panel.inputs, 1, input.size(1), dtype);
    }
    if (wanted[1]) {
      panel.of_weight(dweight, options.transposed).copy_(dweight_part);
    }
    if (wanted[2]) {
      place(dbias, dbias_part, panel.outputs, 0, channels, dtype);
    }
  }
  return {dx.defined() ? dx.to(dtype) : dx, dweight, dbias};
}

}  // namespace torch_npu::ops

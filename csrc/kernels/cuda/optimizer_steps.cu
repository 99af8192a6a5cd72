// One launch updates many parameters. A thread takes four neighbouring elements of one of them.
#include "kernels/cuda/skeleton.cuh"
#include "kernels/optimizer_formulas.h"

namespace torch_npu::kernels::cuda {
namespace {

constexpr int kWidth = kPackBytes / sizeof(float);

// As many as fit in a kernel's 4 KiB of arguments.
constexpr int kMostParameters = 64;

// Each one's items begin at a multiple of the warp, whose threads then search alike.
struct Parameters {
  OptimizerArrays arrays[kMostParameters];
  int64_t first_item[kMostParameters];  // INT64_MAX for those that are unused
  bool aligned[kMostParameters];
};

template <int kCount, class Rule>
NPU_DEVICE void step_elements(const DecayedUpdate<Rule>& update, const OptimizerArrays& arrays, int64_t at) {
  using Values = Floats<kCount>;
  const auto read = [&](const float* from) { return from != nullptr ? load<kCount>(from + at) : Values{}; };
  const OptimizerValues<Values> old{load<kCount>(arrays.param + at), load<kCount>(arrays.grad + at), read(arrays.first),
                                    read(arrays.second), read(arrays.third)};
  OptimizerValues<float> x[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    x[i] = {old.param.of[i], old.grad.of[i], old.first.of[i], old.second.of[i], old.third.of[i]};
    update.apply(x[i], [](float v) { return sqrtf(v); });
  }
  const auto write = [&](float* to, const auto& element) {
    if (to != nullptr) {
      store(to + at, make_pack<kCount>(element));
    }
  };
  write(arrays.param, [&](int i) { return x[i].param; });
  write(arrays.first, [&](int i) { return x[i].first; });
  write(arrays.second, [&](int i) { return x[i].second; });
  write(arrays.third, [&](int i) { return x[i].third; });
}

template <class Rule>
__global__ void step_parameters(int64_t count, const DecayedUpdate<Rule> update,
                                const __grid_constant__ Parameters parameters) {
  for_each_item(count, [&](int64_t item) {
    int owner = 0;
#pragma unroll
    for (int half = kMostParameters / 2; half > 0; half /= 2) {
      owner += parameters.first_item[owner + half] <= item ? half : 0;
    }
    const OptimizerArrays arrays = parameters.arrays[owner];
    const int64_t at = (item - parameters.first_item[owner]) * kWidth;
    if (parameters.aligned[owner] && at + kWidth <= arrays.count) {
      return step_elements<kWidth>(update, arrays, at);
    }
#pragma unroll 1
    for (int64_t i = at; i < smaller(at + kWidth, arrays.count); ++i) {
      step_elements<1>(update, arrays, i);
    }
  });
}

template <class Rule>
void step(const OptimizerStep<Rule>& task, const Gpu& gpu) {
  for (int64_t first = 0; first < task.count; first += kMostParameters) {
    Parameters parameters{};
    int64_t items = 0;
    for (int i = 0; i < kMostParameters; ++i) {
      parameters.first_item[i] = first + i < task.count ? items : INT64_MAX;
      if (first + i < task.count) {
        const OptimizerArrays& a = parameters.arrays[i] = task.arrays[first + i];
        parameters.aligned[i] =
            Alignment().of_addresses({a.param, a.grad, a.first, a.second, a.third}).bytes() == kPackBytes;
        items += divide_up(a.count, int64_t{kWidth} * kWarp) * kWarp;
      }
    }
    launch_items(gpu, step_parameters<Rule>, items, DecayedUpdate<Rule>(task), parameters);
  }
}

}  // namespace

template <>
void run(const OptimizerStep<SgdRule>& task, Gpu& gpu) {
  step(task, gpu);
}

template <>
void run(const OptimizerStep<AdamRule>& task, Gpu& gpu) {
  step(task, gpu);
}

template <>
void run(const OptimizerStep<AdadeltaRule>& task, Gpu& gpu) {
  step(task, gpu);
}

template <>
void run(const OptimizerStep<RmsPropRule>& task, Gpu& gpu) {
  step(task, gpu);
}

}  // namespace torch_npu::kernels::cuda

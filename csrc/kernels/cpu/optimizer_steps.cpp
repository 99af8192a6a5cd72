// One pass over each parameter, its gradient and its states.
#include "kernels/cpu/skeleton.h"
#include "kernels/cpu/square_root.h"
#include "kernels/optimizer_formulas.h"

namespace torch_npu::kernels {
namespace {

template <class Rule>
void step_parameter(const OptimizerArrays& arrays, const DecayedUpdate<Rule>& shared) {
  constexpr int64_t kPiece = 1024;  // whole cache lines, so threads never share one
  parallel_for(divide_up(arrays.count, kPiece), 4 * kPiece, [&](int64_t begin, int64_t end) {
    // Copies, which the stores cannot alias.
    const OptimizerArrays a = arrays;
    const DecayedUpdate<Rule> update = shared;
    const int64_t start = begin * kPiece;
    for_each_vector(smaller(end * kPiece, a.count) - start, [=](int64_t offset, int64_t count) {
      const int64_t i = start + offset;
      const auto fetch = [=](const float* from) {
        prefetch_ahead(from + i);  // the hardware's prefetcher falls behind on this many streams
        return load(from + i, count);
      };
      const auto read = [=](const float* from) { return from == nullptr ? Vec{} : fetch(from); };
      const auto write = [=](float* to, Vec value) {
        if (to != nullptr) {
          store(to + i, value, count);
        }
      };
      OptimizerValues<Vec> x{fetch(a.param), fetch(a.grad), read(a.first), read(a.second), read(a.third)};
      update.apply(x, [](Vec v) { return square_root(v); });
      store(a.param + i, x.param, count);
      write(a.first, x.first);
      write(a.second, x.second);
      write(a.third, x.third);
    });
  });
}

template <class Rule>
void step(const OptimizerStep<Rule>& task) {
  const DecayedUpdate<Rule> update(task);
  for (int64_t i = 0; i < task.count; ++i) {
    step_parameter(task.arrays[i], update);
  }
}

}  // namespace

template <>
void run<kIsa>(const OptimizerStep<SgdRule>& task) {
  step(task);
}

template <>
void run<kIsa>(const OptimizerStep<AdamRule>& task) {
  step(task);
}

template <>
void run<kIsa>(const OptimizerStep<AdadeltaRule>& task) {
  step(task);
}

template <>
void run<kIsa>(const OptimizerStep<RmsPropRule>& task) {
  step(task);
}

}  // namespace torch_npu::kernels

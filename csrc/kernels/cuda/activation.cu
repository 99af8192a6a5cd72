#include "kernels/activation.h"
#include "kernels/cuda/skeleton.cuh"

namespace torch_npu::kernels::cuda {
namespace {

// w = sigmoid(u), given u and its derivative. Through e = exp(-|u|), 1 - w does not cancel, and the divisor is in
// [1, 2], where fast division is good to two units in the last place.
NPU_DEVICE Weight<float> logistic(float u, float du) {
  const float e = expf(-fabsf(u));
  const float upper = __fdividef(1, 1 + e);
  const float lower = e * upper;
  return {u < 0 ? lower : upper, lower * upper * du};
}

// f(x), and f'(x) as the second. All threads take the same branch.
template <int kWidth>
NPU_DEVICE Pair<Floats<kWidth>> evaluate(Activation f, Floats<kWidth> x) {
  const auto with = [&](const auto& weight) -> Pair<Floats<kWidth>> {
    const auto w = make_pack<kWidth>([&](int i) { return weight(x.of[i]); });
    return {make_pack<kWidth>([&](int i) { return x.of[i] * w.of[i].value; }),
            make_pack<kWidth>([&](int i) { return w.of[i].activation_slope(x.of[i]); })};
  };
  const float linear = logistic_linear(f);
  if (f == Activation::kGelu) {
    return with(
        [](float v) { return Weight<float>{0.5F * erfcf(v * -0.707106781F), 0.398942280F * expf(-0.5F * v * v)}; });
  }
  if (f == Activation::kGeluTanh) {
    return with(
        [=](float v) { return logistic(v * (v * v * kGeluCubic + linear), v * v * (3 * kGeluCubic) + linear); });
  }
  return with([=](float v) { return logistic(v * linear, linear); });
}

template <class T, int kWidth, bool kBackward>
__global__ void activate(int64_t count, const Activate task) {
  for_each_item(count, [&](int64_t item) {
    const int64_t at = item * kWidth;
    const Floats<kWidth> x = load<kWidth>(static_cast<const T*>(task.x) + at);
    if constexpr (kBackward) {
      const Floats<kWidth> dy = load<kWidth>(static_cast<const T*>(task.dy) + at);
      store(static_cast<T*>(task.out) + at, dy * evaluate(task.activation, x).second);
    } else {
      store(static_cast<T*>(task.out) + at, evaluate(task.activation, x).first);
    }
  });
}

template <int kWidth>
NPU_DEVICE GatedOffsets offsets_of(const GatedShape& shape, const Divisor& packs, int64_t item) {
  const int64_t column = packs.take_from(item) * kWidth;
  return {shape, item, column};
}

template <class T, int kWidth>
__global__ void gated(int64_t count, const Gated task, const Divisor packs) {
  for_each_item(count, [&](int64_t item) {
    const GatedOffsets at = offsets_of<kWidth>(task.shape, packs, item);
    const Floats<kWidth> gate = load<kWidth>(static_cast<const T*>(task.x) + at.gate);
    const Floats<kWidth> value = load<kWidth>(static_cast<const T*>(task.x) + at.value);
    const Floats<kWidth> activated = evaluate(task.shape.activation, gate).first;
    store(static_cast<T*>(task.y) + at.half, activated * value);
    if (task.activated != nullptr) {
      store(static_cast<T*>(task.activated) + at.half, activated);
    }
  });
}

template <class T, int kWidth>
__global__ void gated_backward(int64_t count, const GatedBackward task, const Divisor packs) {
  for_each_item(count, [&](int64_t item) {
    const GatedOffsets at = offsets_of<kWidth>(task.shape, packs, item);
    const Floats<kWidth> gate = load<kWidth>(static_cast<const T*>(task.x) + at.gate);
    const Floats<kWidth> value = load<kWidth>(static_cast<const T*>(task.x) + at.value);
    const Floats<kWidth> dy = load<kWidth>(static_cast<const T*>(task.dy) + at.half);
    const auto [computed, slope] = evaluate(task.shape.activation, gate);
    const Floats<kWidth> activated =
        task.activated != nullptr ? load<kWidth>(static_cast<const T*>(task.activated) + at.half) : computed;
    store(static_cast<T*>(task.dx) + at.gate, dy * value * slope);
    store(static_cast<T*>(task.dx) + at.value, dy * activated);
  });
}

}  // namespace

template <>
void run(const Activate& task, Gpu& gpu) {
  with_pack(task.dtype, {task.x, task.dy, task.out}, {task.count}, [&]<class T, int kWidth>(Pack<T, kWidth>) {
    task.dy != nullptr ? launch_items(gpu, activate<T, kWidth, true>, task.count / kWidth, task)
                       : launch_items(gpu, activate<T, kWidth, false>, task.count / kWidth, task);
  });
}

template <>
void run(const Gated& task, Gpu& gpu) {
  const GatedShape& shape = task.shape;
  with_pack(shape.dtype, {task.x, task.y, task.activated}, {shape.columns}, [&]<class T, int kWidth>(Pack<T, kWidth>) {
    const int64_t packs = shape.columns / kWidth;
    launch_items(gpu, gated<T, kWidth>, shape.rows * packs, task, Divisor(packs));
  });
}

template <>
void run(const GatedBackward& task, Gpu& gpu) {
  const GatedShape& shape = task.shape;
  with_pack(shape.dtype, {task.dy, task.x, task.activated, task.dx}, {shape.columns},
            [&]<class T, int kWidth>(Pack<T, kWidth>) {
              const int64_t packs = shape.columns / kWidth;
              launch_items(gpu, gated_backward<T, kWidth>, shape.rows * packs, task, Divisor(packs));
            });
}

}  // namespace torch_npu::kernels::cuda

#include "check/footprint.h"

#include <algorithm>
#include <span>

namespace torch_npu::check {
namespace {

using Step = Footprint::Step;
using Steps = c10::SmallVector<Step, 10>;

int64_t reach(std::span<const Step> steps) {
  int64_t total = 0;
  for (const Step& step : steps) {
    total += step.stride * (step.count - 1);
  }
  return total;
}

// Whether `target` is a sum of i_k * stride_k, for strides in descending order. The problem is NP-hard, but views of
// one tensor leave a choice or two for each k, so the budget runs out only on layouts that were made to interleave.
bool is_reachable(std::span<const Step> steps, int64_t target, int64_t& budget) {
  if (steps.empty()) {
    return target == 0;
  }
  const int64_t rest = reach(steps.subspan(1));
  const auto [stride, count] = steps[0];
  for (int64_t i = std::min(count - 1, target / stride); i >= 0 && target - i * stride <= rest && --budget > 0; --i) {
    if (is_reachable(steps.subspan(1), target - i * stride, budget)) {
      return true;
    }
  }
  return false;
}

}  // namespace

Footprint Footprint::strided(const c10::TensorImpl& tensor, int64_t begin) {
  const auto itemsize = static_cast<int64_t>(tensor.itemsize());
  Steps sorted;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.size(axis) > 1 && tensor.strides()[axis] != 0) {
      sorted.push_back({tensor.strides()[axis] * itemsize, tensor.size(axis)});
    }
  }
  std::ranges::sort(sorted, {}, &Step::stride);

  Footprint result{begin, begin + reach(sorted) + itemsize, itemsize, {}, true};
  size_t used = 0;
  for (const Step& step : sorted) {
    if (used == 0 && step.stride <= result.run) {
      result.run += step.stride * (step.count - 1);
    } else if (used > 0 && step.stride == result.steps[used - 1].stride * result.steps[used - 1].count) {
      result.steps[used - 1].count *= step.count;
    } else if (used < result.steps.size()) {
      result.steps[used++] = step;
    } else {
      result.exact = false;
    }
  }
  return result;
}

// A byte of this one counted up from its begin is a byte of the other counted down from its end, if the steps of both
// together can make up the distance between those two.
bool Footprint::overlaps(const Footprint& other) const {
  if (begin >= other.end || other.begin >= end) {
    return false;
  }
  if (covers(other) || other.covers(*this)) {
    return true;
  }
  if (!exact || !other.exact) {
    return false;
  }
  Steps both = {{1, run + other.run - 1}};
  for (const Footprint* footprint : {this, &other}) {
    for (const Step& step : footprint->steps) {
      if (auto* same = std::ranges::find(both, step.stride, &Step::stride); same != both.end()) {
        same->count += step.count - 1;
      } else if (step.count > 1) {
        both.push_back(step);
      }
    }
  }
  std::ranges::sort(both, std::greater<>(), &Step::stride);
  int64_t budget = 1 << 16;
  return is_reachable(both, other.end - 1 - begin, budget);
}

}  // namespace torch_npu::check

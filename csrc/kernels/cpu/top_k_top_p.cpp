// Both filters drop a prefix of a row's stable ascending order, so all that is needed is the first token that stays.
// Vector passes narrow the search to a few candidates, and only those are sorted.
#include "kernels/top_k_top_p.h"

#include <algorithm>

#include "kernels/cpu/math.h"
#include "kernels/cpu/skeleton.h"

namespace torch_npu::kernels {
namespace {

// The standard algorithms see only this type, which gives their instances internal linkage too.
struct Token {
  bool operator<(const Token& other) const { return value < other.value || (value == other.value && id < other.id); }

  float value;  // never NaN
  int64_t id;
};

constexpr Token kKeepAll{-kFloatInfinity, 0};

float kth_largest(Token* tokens, int64_t count, int64_t k) {
  std::nth_element(tokens, tokens + count - k, tokens + count,
                   [](const Token& a, const Token& b) { return a.value < b.value; });
  return tokens[count - k].value;
}

// One row, widened, and one thread's workspace.
class Row {
 public:
  // Of each array of the workspace, in elements.
  static int64_t capacity(int64_t n) { return n + kLanes; }

  template <class T>
  Row(const T* logits, int64_t n, float* floats, Token* tokens)
      : n_(n), values_(floats), derived_(floats + capacity(n)), tokens_(tokens) {
    Vec peaks = splat(-kFloatInfinity);
    Vec nans{};
    for_each_vector(n, [&](int64_t i, int64_t count) {
      prefetch_ahead(logits + i);
      const Vec v = keep_first(load(logits + i, count), count, splat(-kFloatInfinity));
      store(values_ + i, v);
      peaks = larger(v, peaks);
      nans = v == v ? nans : v;  // NOLINT(misc-redundant-expression)
    });
    peak_ = largest_lane(peaks);
    if (__builtin_isnan(sum_lanes(nans))) {
      for (int64_t i = 0; i < n; ++i) {
        nans_ += __builtin_isnan(values_[i]) ? 1 : 0;
      }
    }
  }

  // `tail` is 1 - p, or negative without top-p. NaN sorts last, and like infinity leaves no probabilities to go by.
  Token first_kept(int64_t k, float tail) {
    const bool by_mass = tail >= 0 && nans_ == 0 && __builtin_isfinite(peak_);
    if (k == n_ || k <= nans_) {
      return by_mass ? nucleus_of_row(tail) : kKeepAll;
    }
    const float kth = select_top(k - nans_);
    return by_mass ? nucleus_of_tokens(tail) : Token{kth, 0};
  }

 private:
  // Lists the tokens that reach the k-th largest value, and returns it. The row is cut into groups, each of `depth`
  // elements of one lane. The k-th largest of their maxima is a lower bound that only about k groups reach.
  float select_top(int64_t k) {
    const int64_t depth = static_cast<int64_t>(__builtin_sqrt(static_cast<double>(n_) / static_cast<double>(k)));
    const int64_t span = depth * kLanes;
    const int64_t groups = divide_up(n_, span) * kLanes;
    for (int64_t start = 0; start < n_; start += span) {
      Vec maxima = splat(-kFloatInfinity);
      for (int64_t i = start, end = smaller(start + span, n_); i < end; i += kLanes) {
        maxima = larger(load(values_ + i), maxima);
      }
      store(derived_ + start / depth, maxima);
    }
    for (int64_t group = 0; group < groups; ++group) {
      tokens_[group] = {derived_[group], group};
    }
    const float bound = kth_largest(tokens_, groups, k);
    for (int64_t group = 0; group < groups; ++group) {
      if (derived_[group] >= bound) {
        const int64_t start = group / kLanes * span;
        for (int64_t i = start + group % kLanes, end = smaller(start + span, n_); i < end; i += kLanes) {
          if (values_[i] >= bound) {
            tokens_[count_++] = {values_[i], i};
          }
        }
      }
    }
    const float kth = kth_largest(tokens_, count_, k);
    count_ = std::remove_if(tokens_, tokens_ + count_, [=](const Token& token) { return token.value < kth; }) - tokens_;
    return kth;
  }

  // Probabilities, but for the common divisor. The largest is 1.
  Vec weight(Vec values) const { return exp_nonpositive(values - peak_); }

  Token nucleus_of_tokens(float tail) {
    double total = 0;
    for (int64_t i = 0; i < count_; ++i) {
      total += derived_[tokens_[i].id] = weight(splat(tokens_[i].value))[0];
    }
    return first_beyond(tail * total);
  }

  // Bisects the bits of a threshold on the weights, until it is known to within a 64th of its value.
  Token nucleus_of_row(float tail) {
    for_each_vector(n_, [&](int64_t i, int64_t /*count*/) { store(derived_ + i, weight(load(values_ + i))); });
    const auto mass_below = [&](uint32_t bits) {
      return sum(n_, [limit = bit_cast<float>(bits)](Vec w) { return w < limit ? w : Vec{}; }, derived_);
    };
    uint32_t high = bit_cast<uint32_t>(1.0F) + 1;
    const double budget = tail * mass_below(high);
    auto low = bit_cast<uint32_t>(static_cast<float>(budget / static_cast<double>(2 * n_)));
    double dropped = mass_below(low);
    while (high - low > 1U << 17U) {
      const uint32_t middle = low + (high - low) / 2;
      if (const double mass = mass_below(middle); mass <= budget) {
        low = middle;
        dropped = mass;
      } else {
        high = middle;
      }
    }
    for (int64_t i = 0; i < n_; ++i) {
      if (bit_cast<uint32_t>(derived_[i]) - low < high - low) {
        tokens_[count_++] = {values_[i], i};
      }
    }
    return first_beyond(budget - dropped);
  }

  // The listed token at which their running weight passes `budget`, or the last.
  Token first_beyond(double budget) {
    std::sort(tokens_, tokens_ + count_);
    double mass = 0;
    for (int64_t i = 0; i < count_ - 1; ++i) {
      mass += derived_[tokens_[i].id];
      if (mass > budget) {
        return tokens_[i];
      }
    }
    return tokens_[count_ - 1];
  }

  int64_t n_;
  float* values_;   // padded to whole vectors with -inf
  float* derived_;  // the groups' maxima, and later the tokens' weights
  Token* tokens_;
  int64_t count_ = 0;
  int64_t nans_ = 0;
  float peak_;
};

}  // namespace

template <>
void run<kIsa>(const TopKTopP& task) {
  const int64_t n = task.columns;
  const PerThread<float> floats(task.rows, 2 * Row::capacity(n));
  const PerThread<Token> tokens(task.rows, Row::capacity(n));
  with_element_type(task.dtype, [&]<class T>(T) {
    parallel_for(task.rows, n, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T* logits = static_cast<const T*>(task.logits) + row * n;
        const Token first =
            Row(logits, n, floats.mine(), tokens.mine())
                .first_kept(task.k != nullptr ? task.k[row] : n, task.p != nullptr ? 1 - task.p[row] : -1);
        const Output<T> out = Output<T>(task.out, task.rows * n) + row * n;
        const Vec dropped = splat(-kFloatInfinity);
        map(first.id, out, [=](Vec v) { return v <= first.value ? dropped : v; }, logits);
        map(n - first.id, out + first.id, [=](Vec v) { return v < first.value ? dropped : v; }, logits + first.id);
      }
    });
  });
}

}  // namespace torch_npu::kernels

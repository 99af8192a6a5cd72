// Pairs of an npu object and its engine alias, in the order of their making.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <memory>

namespace torch_npu {

// A Pair has the members `npu` and `engine`, both tensors or both storages. Most calls have a few, which are searched.
// An optimizer's has thousands, which are hashed.
template <class Pair>
class PairList {
 public:
  using Object = decltype(Pair::npu);

  void add(Pair pair) {
    pairs_.push_back(std::move(pair));
    if (pairs_.size() > kMostSearched) [[unlikely]] {
      hash_the_rest();
    }
  }

  // The pair that has `object` on either side, or null.
  Pair* find(const Object& object) {
    const void* wanted = identity(object);
    if (positions_ != nullptr) [[unlikely]] {
      const auto entry = positions_->find(wanted);
      return entry != positions_->end() ? &pairs_[entry->second] : nullptr;
    }
    for (Pair& pair : pairs_) {
      if (identity(pair.npu) == wanted || identity(pair.engine) == wanted) {
        return &pair;
      }
    }
    return nullptr;
  }

  void clear() {
    pairs_.clear();
    positions_.reset();
  }

  auto begin() { return pairs_.begin(); }
  auto end() { return pairs_.end(); }
  auto begin() const { return pairs_.begin(); }
  auto end() const { return pairs_.end(); }

 private:
  using Positions = ska::flat_hash_map<const void*, size_t>;

  static constexpr size_t kMostSearched = 32;

  static const void* identity(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }
  static const void* identity(const c10::Storage& storage) { return storage.unsafeGetStorageImpl(); }

  [[gnu::noinline]] void hash_the_rest() {
    const size_t first = positions_ != nullptr ? pairs_.size() - 1 : 0;
    if (positions_ == nullptr) {
      positions_ = std::make_unique<Positions>(16 * kMostSearched);
    }
    for (size_t i = first; i < pairs_.size(); ++i) {
      positions_->emplace(identity(pairs_[i].npu), i);
      positions_->emplace(identity(pairs_[i].engine), i);
    }
  }

  c10::SmallVector<Pair, 4> pairs_;
  std::unique_ptr<Positions> positions_;
};

}  // namespace torch_npu

#include "engines/meta/contents.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <c10/util/flat_hash_map.h>

#include "formats/storage.h"
#include "runtime/fork_safe.h"

namespace torch_npu::meta {
namespace {

using at::Tensor;

// A storage is followed up to the first size. Once the second is used in all, as by the int8 weights of many experts,
// only those up to the third are.
constexpr size_t kFollowedBytes = size_t{1} << 20U;
constexpr size_t kBudgetBytes = size_t{128} << 20U;
constexpr size_t kTinyBytes = 4096;

// A block with no entry holds zeros, by assumption.
struct Contents {
  Tensor bytes;      // on the host; undefined for a storage that is not followed
  int64_t fill = 0;  // each element of such a storage
  bool exact = false;
};

class Table {
 public:
  Contents find(const void* block) {
    const std::scoped_lock lock(mutex_);
    const auto entry = blocks_.find(block);
    return entry != blocks_.end() ? entry->second : Contents();
  }

  void put(const void* block, Contents contents) {
    const std::scoped_lock lock(mutex_);
    Contents& entry = blocks_[block];
    used_ += size_of(contents) - size_of(entry);
    entry = std::move(contents);
  }

  void doubt(const void* block) {
    const std::scoped_lock lock(mutex_);
    if (const auto entry = blocks_.find(block); entry != blocks_.end()) {
      entry->second.exact = false;
    }
  }

  void erase(const void* block) {
    const std::scoped_lock lock(mutex_);
    if (const auto entry = blocks_.find(block); entry != blocks_.end()) {
      used_ -= size_of(entry->second);
      blocks_.erase(entry);
    }
  }

  bool has_room(size_t bytes) const { return bytes <= kTinyBytes || (bytes <= kFollowedBytes && used_ < kBudgetBytes); }

 private:
  static size_t size_of(const Contents& contents) { return contents.bytes.defined() ? contents.bytes.nbytes() : 0; }

  std::mutex& mutex_ = fork_safe_mutex<Table>();
  ska::flat_hash_map<const void*, Contents> blocks_;
  std::atomic<size_t> used_ = 0;
};

Table& table() {
  static auto* const instance = new Table();
  return *instance;
}

// Null for an empty storage, and for the unpacked copy of a private format.
const void* block_of(const Tensor& alias) { return alias.storage().data_ptr().get(); }

bool is_followed(const Contents& contents, const Tensor& alias) {
  return contents.bytes.defined() && extent_bytes(*alias.unsafeGetTensorImpl()) <= contents.bytes.nbytes();
}

Tensor view_as_alias(const Tensor& bytes, const Tensor& alias) {
  return make_tensor_like(bytes.storage(), c10::DispatchKey::CPU, *alias.unsafeGetTensorImpl());
}

// Packed and opaque dtypes have no arithmetic, and so no 1.
Tensor filled(const Tensor& alias, int64_t value) {
  const at::ScalarType dtype = alias.scalar_type();
  const bool opaque = c10::isBitsType(dtype) || c10::isQIntType(dtype) || dtype == at::kFloat4_e2m1fn_x2;
  const Tensor element =
      opaque ? at::zeros({alias.element_size()}, at::kByte).view(dtype)[0] : at::full({}, value, at::kLong).to(dtype);
  return element.expand(alias.sizes());
}

}  // namespace

bool has_contents(const Tensor& alias) {
  return block_of(alias) != nullptr && !alias._is_zerotensor() &&
         (!is_floating(alias) || alias.storage().nbytes() == alias.itemsize());
}

bool is_exact(const Tensor& tensor) {
  if (tensor.is_cpu() || tensor.numel() == 0) {
    return true;
  }
  const Contents contents = table().find(block_of(tensor));
  return !is_floating(tensor) && contents.exact && is_followed(contents, tensor);
}

Tensor stand_in(const Tensor& tensor) {
  if (tensor.is_cpu()) {
    return tensor;
  }
  const Contents contents = has_contents(tensor) ? table().find(block_of(tensor)) : Contents();
  return is_followed(contents, tensor) ? view_as_alias(contents.bytes, tensor)
                                       : filled(tensor, is_floating(tensor) ? 1 : contents.fill);
}

void remember(const Tensor& alias, const Tensor& values, bool exact) {
  if (alias.numel() == 0) {
    return;
  }
  if (!has_contents(alias)) {
    doubt(alias);
    return;
  }
  const size_t size = alias.storage().nbytes();
  const bool whole = alias.is_non_overlapping_and_dense() && alias.nbytes() == size;
  Contents contents = table().find(block_of(alias));
  const bool was_followed = is_followed(contents, alias);
  contents.exact = exact && (whole || (was_followed && contents.exact));
  if (!was_followed && !table().has_room(size)) {
    const auto first = [&] { return values.as_strided({}, {}).to(at::kLong).item<int64_t>(); };
    table().put(block_of(alias), {{}, whole ? first() : contents.fill, false});
    return;
  }
  if (!was_followed) {
    const Tensor kept = std::exchange(contents.bytes, at::zeros({static_cast<int64_t>(size)}, at::kByte));
    if (kept.defined()) {
      contents.bytes.narrow(0, 0, kept.numel()).copy_(kept);
    }
  }
  Tensor to = view_as_alias(contents.bytes, alias);
  Tensor from = values.expand(alias.sizes());
  for (int64_t dim = 0; dim < to.dim(); ++dim) {
    if (to.stride(dim) == 0) {  // fill_ writes expanded views, but copy_ refuses them
      to = to.narrow(dim, 0, 1);
      from = from.narrow(dim, 0, 1);
    }
  }
  to.copy_(from.is_alias_of(to) ? from.clone() : from);
  table().put(block_of(alias), std::move(contents));
}

void doubt(const Tensor& alias) { table().doubt(block_of(alias)); }

void move_contents(const void* from, const void* to) {
  if (Contents contents = table().find(from); contents.bytes.defined()) {
    table().put(to, std::move(contents));
  }
}

void forget_contents(const void* block) { table().erase(block); }

}  // namespace torch_npu::meta

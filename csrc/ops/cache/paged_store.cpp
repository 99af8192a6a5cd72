// Storing tokens in a paged KV cache. A token's slot is block * block_size + position; a negative one is padding.
#include <ATen/ops/cat.h>

#include <numeric>

#include "ops/cache/pages.h"
#include "ops/choice.h"

namespace torch_npu::ops::cache::this_file {
namespace {

void check_store(const char* op, const Side& side, Order order, const char* slots_name, const Tensor& slots) {
  check_rank(op, side.name, side.tokens, 3);
  check_side(op, side, order);
  check_writable(op, side.cache_name, side.cache);
  check_indices(op, slots_name, slots);
  check_shape(op, slots_name, slots, side.tokens.sym_sizes().slice(0, 1));
}

template <class Rows>
void store(const char* op, std::initializer_list<Side> sides, Order order, const char* slots_name,
           const Tensor& slots) {
  for (const Side& side : sides) {
    check_store(op, side, order, slots_name, slots);
    check_same_pages(op, sides.begin()->cache, side.cache, order);
  }
  if constexpr (kMoves<Rows>) {
    c10::SmallVector<Write, 2> writes;
    for (const Side& side : sides) {
      writes.push_back({slots_of(side.cache, order), side.tokens});
    }
    if (std::is_same_v<Rows, CopiedRows> && slots.is_cuda() && try_write_on_gpu(slots, writes)) {
      return;
    }
    const Indices numbers = read_indices(slots);
    check_slots(op, slots_name, numbers, writes.front().table);
    for (const Write& write : writes) {
      Rows::write(write.table, numbers, write.values);
    }
  }
}

template <class Rows>
void reshape_and_cache(const Tensor& key, const Tensor& value, const Tensor& key_cache, const Tensor& value_cache,
                       const Tensor& slot_indices) {
  const Side keys = key_side(key, key_cache);
  const Side values = value_side(value, value_cache);
  store<Rows>("_npu_reshape_and_cache", {keys, values}, order_by_shape(keys, values), "slot_indices", slot_indices);
}

// For latent attention, which has one cache.
template <class Rows>
void reshape_and_cache_siso(const Tensor& key, const Tensor& key_cache, const Tensor& slot_indices) {
  store<Rows>("_npu_reshape_and_cache_siso", {key_side(key, key_cache)}, Order::kDense, "slot_indices", slot_indices);
}

// Sequences [batch, length, heads, head_size] that are shortened head by head. The caches have one head, and each head
// of each sequence fills consecutive slots from its own. `compress_lens` tokens from its offset on are replaced by
// their mean, unless the offset is -1. Without offsets, only the last `compress_lens` tokens are kept.
class Compression {
 public:
  Compression(const char* op, const Side& keys, const Side& values, Tensor slots, const OptionalTensor& counts,
              const OptionalTensor& offsets, const OptionalTensor& lengths)
      : op_(op),
        slots_(std::move(slots)),
        counts_(counts.value_or(Tensor())),
        offsets_(offsets.value_or(Tensor())),
        lengths_(lengths.value_or(Tensor())) {
    TORCH_CHECK(counts_.defined() && lengths_.defined(), op,
                ": expected compress_lens and seq_lens for a key of shape ", keys.tokens.sym_sizes());
    const c10::SymInt batch = keys.tokens.sym_size(0);
    const c10::SymInt heads = keys.tokens.sym_size(2);
    for (const Side& side : {keys, values}) {
      check_rank(op, side.name, side.tokens, 4);
      check_rank(op, side.cache_name, side.cache, 4);
      check_dtype(op, side.name, side.tokens, side.cache.scalar_type());
      check_writable(op, side.cache_name, side.cache);
      const c10::SymInt size = side.tokens.sym_size(3);
      check_shape(op, side.name, side.tokens, {batch, keys.tokens.sym_size(1), heads, size});
      check_shape(op, side.cache_name, side.cache, {keys.cache.sym_size(0), keys.cache.sym_size(1), 1, size});
    }
    const auto check = [&](const char* name, const Tensor& tensor, c10::SymIntArrayRef shape) {
      check_indices(op, name, tensor);
      check_shape(op, name, tensor, shape);
    };
    check("slot_mapping", slots_, {batch, heads});
    check("compress_lens", counts_, {batch, heads});
    check("seq_lens", lengths_, {batch});
    if (offsets_.defined()) {
      check("compress_seq_offsets", offsets_, {batch * heads});
    }
  }

  template <class Rows>
  void store(const Side& keys, const Side& values) const {
    for (const Run& run : plan(keys)) {
      Indices numbers(run.stored());
      std::iota(numbers.begin(), numbers.end(), run.slot);
      for (const Side& side : {keys, values}) {
        const Tensor tokens = side.tokens[run.sequence].select(1, run.head);
        Tensor kept = tokens.slice(0, run.resume, run.length);
        if (run.averaged) {
          const Tensor window = tokens.slice(0, run.cut, run.resume);
          const Tensor mean = window.is_floating_point() ? widen(window).mean(0, /*keepdim=*/true)
                                                         : window.to(at::kDouble).mean(0, /*keepdim=*/true).round();
          kept = at::cat({tokens.slice(0, 0, run.cut), mean.to(tokens.scalar_type()), kept});
        }
        Rows::write(slots_of(side.cache, Order::kDense), numbers, kept);
      }
    }
  }

 private:
  // Stores tokens [0, cut), the mean of [cut, resume) if `averaged`, and tokens [resume, length).
  struct Run {
    int64_t stored() const { return cut + (averaged ? 1 : 0) + length - resume; }

    int64_t sequence;
    int64_t head;
    int64_t slot;
    int64_t length;
    int64_t cut = 0;
    int64_t resume = 0;
    bool averaged = false;
  };

  std::vector<Run> plan(const Side& keys) const {
    const Indices slots = read_indices(slots_);
    const Indices counts = read_indices(counts_);
    const Indices lengths = read_indices(lengths_);
    const Indices offsets = offsets_.defined() ? read_indices(offsets_) : Indices();
    const int64_t heads = keys.tokens.size(2);
    std::vector<Run> runs;
    for (int64_t i = 0; i < slots_.numel(); ++i) {
      Run run{i / heads, i % heads, slots[i], lengths[i / heads]};
      check_index(op_, "seq_lens", run.length, 0, keys.tokens.size(1));
      if (offsets.empty()) {
        check_index(op_, "compress_lens", counts[i], 0, run.length);
        run.resume = run.length - counts[i];
      } else if (offsets[i] != -1) {
        check_index(op_, "compress_seq_offsets", offsets[i], -1, run.length);
        check_index(op_, "compress_lens", counts[i], 0, run.length - offsets[i]);
        run.averaged = counts[i] > 0;
        run.cut = run.averaged ? offsets[i] : 0;
        run.resume = run.cut + counts[i];
      }
      if (run.slot >= 0) {
        check_index(op_, "slot_mapping", run.slot, 0, slots_of(keys.cache, Order::kDense).rows() - run.stored());
        runs.push_back(run);
      }
    }
    return runs;
  }

  const char* op_;
  Tensor slots_;
  Tensor counts_;
  Tensor offsets_;
  Tensor lengths_;
};

template <class Rows>
void scatter(const Tensor& key, const Tensor& value, const Tensor& key_cache, const Tensor& value_cache,
             const Tensor& slot_mapping, const OptionalTensor& compress_lens,
             const OptionalTensor& compress_seq_offsets, const OptionalTensor& seq_lens,
             std::optional<std::string_view> cache_mode) {
  const char* op = "npu_scatter_pa_kv_cache";
  const auto order = static_cast<Order>(parse_choice(op, "cache_mode", cache_mode.value_or("Norm"), {"Norm", "PA_NZ"}));
  const Side keys = key_side(key, key_cache);
  const Side values = value_side(value, value_cache);
  if (key.dim() == 4) {
    const Compression compression(op, keys, values, slot_mapping, compress_lens, compress_seq_offsets, seq_lens);
    if constexpr (kMoves<Rows>) {
      compression.store<Rows>(keys, values);
    }
    return;
  }
  TORCH_CHECK(!compress_lens && !compress_seq_offsets && !seq_lens, op,
              ": expected key to be [batch, length, heads, head_size] for compression, but got shape ",
              key.sym_sizes());
  store<Rows>(op, {keys, values}, order, "slot_mapping", slot_mapping);
}

template <class Rows>
std::tuple<Tensor, Tensor> scatter_functional(const Tensor& key, const Tensor& value, const Tensor& key_cache,
                                              const Tensor& value_cache, const Tensor& slot_mapping,
                                              const OptionalTensor& compress_lens,
                                              const OptionalTensor& compress_seq_offsets,
                                              const OptionalTensor& seq_lens,
                                              std::optional<std::string_view> cache_mode) {
  const Tensor keys = key_cache.clone(at::MemoryFormat::Contiguous);
  const Tensor values = value_cache.clone(at::MemoryFormat::Contiguous);
  scatter<Rows>(key, value, keys, values, slot_mapping, compress_lens, compress_seq_offsets, seq_lens, cache_mode);
  return {keys, values};
}

const std::string kScatterRest =
    "Tensor slot_mapping, *, Tensor? compress_lens=None, Tensor? compress_seq_offsets=None, Tensor? seq_lens=None, "
    "str? cache_mode='PA_NZ')";

const bool registered =
    define<reshape_and_cache<NoRows>, reshape_and_cache<PlainRows>, reshape_and_cache<CopiedRows>>(
        "atb::_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
        "Tensor slot_indices) -> ()") &&
    define<reshape_and_cache_siso<NoRows>, reshape_and_cache_siso<PlainRows>, reshape_and_cache_siso<CopiedRows>>(
        "atb::_npu_reshape_and_cache_siso(Tensor key, Tensor(a!) key_cache, Tensor slot_indices) -> ()") &&
    define<scatter<NoRows>, scatter<PlainRows>, scatter<CopiedRows>>(
        "npu::npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, " +
        kScatterRest + " -> ()") &&
    define<scatter_functional<NoRows>, scatter_functional<PlainRows>, scatter_functional<CopiedRows>>(
        "npu::npu_scatter_pa_kv_cache_functional(Tensor key, Tensor value, Tensor key_cache, Tensor value_cache, " +
        kScatterRest + " -> (Tensor, Tensor)");

}  // namespace
}  // namespace torch_npu::ops::cache::this_file

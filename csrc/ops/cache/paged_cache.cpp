// Storing tokens in a paged KV cache. A token is [heads, head_size], and its slot is block * block_size + position.
// A cache has one of two orders:
//   dense:    [blocks, block_size, heads, head_size]
//   fractal:  [blocks, heads * head_size / width, block_size, width], which upstream calls NZ
#include "ops/cache/rows.h"
#include "ops/operator.h"

namespace torch_npu::ops::cache {
namespace {

enum class Order : uint8_t { kDense, kFractal };

// A cache and the tokens that go into it or come out of it.
struct Side {
  const char* name;
  const char* cache_name;
  const Tensor& tokens;
  const Tensor& cache;
};

Side keys(const Tensor& tokens, const Tensor& cache) { return {"key", "key_cache", tokens, cache}; }
Side values(const Tensor& tokens, const Tensor& cache) { return {"value", "value_cache", tokens, cache}; }

bool fits(const Side& side, Order order) {
  const c10::SymIntArrayRef token = side.tokens.sym_sizes().slice(1);
  const c10::SymIntArrayRef cache = side.cache.sym_sizes();
  if (token.size() != 2 || cache.size() != 4) {
    return false;
  }
  return order == Order::kDense ? token == cache.slice(2) : token[0] * token[1] == cache[1] * cache[3];
}

void check_side(const char* op, const Side& side, Order order) {
  check_rank(op, side.cache_name, side.cache, 4);
  check_dtype(op, side.name, side.tokens, side.cache.scalar_type());
  TORCH_CHECK(fits(side, order), op, ": expected ", side.cache_name, " to be ",
              order == Order::kDense ? "[blocks, block_size, heads, head_size]"
                                     : "[blocks, heads * head_size / width, block_size, width]",
              " for ", side.name, " of shape ", side.tokens.sym_sizes(), ", but got ", side.cache.sym_sizes());
}

void check_same_pages(const char* op, const Tensor& key_cache, const Tensor& value_cache, Order order) {
  const int64_t position = order == Order::kDense ? 1 : 2;
  TORCH_CHECK(key_cache.sym_size(0) == value_cache.sym_size(0) &&
                  key_cache.sym_size(position) == value_cache.sym_size(position),
              op, ": expected key_cache and value_cache to have the same blocks and block size, but got shapes ",
              key_cache.sym_sizes(), " and ", value_cache.sym_sizes());
}

// Upstream goes by the caches' storage format, which operators do not see. The shapes tell as well: a fractal is 32
// bytes or 16 elements wide, and can be taken for a dense cache only if that is the head size too.
Order order_by_shape(const Side& key, const Side& value) {
  const auto is_fractal = [](const Side& side) {
    return fits(side, Order::kFractal) &&
           (side.cache.sym_size(3) == 16 || side.cache.sym_size(3) * side.cache.element_size() == 32);
  };
  const bool dense = fits(key, Order::kDense) && fits(value, Order::kDense);
  return !dense && is_fractal(key) && is_fractal(value) ? Order::kFractal : Order::kDense;
}

Table slots_of(const Tensor& cache, Order order) { return {order == Order::kDense ? cache : cache.transpose(1, 2), 2}; }

void check_store(const char* op, const Side& side, Order order, const char* slots_name, const Tensor& slots) {
  check_side(op, side, order);
  check_writable(op, side.cache_name, side.cache);
  check_indices(op, slots_name, slots);
  check_shape(op, slots_name, slots, side.tokens.sym_sizes().slice(0, 1));
}

namespace reshape_and_cache {

constexpr const char* kOp = "_npu_reshape_and_cache";

Order check(const Side& key, const Side& value, const Tensor& slot_indices) {
  check_rank(kOp, "key", key.tokens, 3);
  check_rank(kOp, "value", value.tokens, 3);
  const Order order = order_by_shape(key, value);
  check_store(kOp, key, order, "slot_indices", slot_indices);
  check_store(kOp, value, order, "slot_indices", slot_indices);
  check_same_pages(kOp, key.cache, value.cache, order);
  return order;
}

void shapes(const Tensor& key, const Tensor& value, const Tensor& key_cache, const Tensor& value_cache,
            const Tensor& slot_indices) {
  check(keys(key, key_cache), values(value, value_cache), slot_indices);
}

template <class Rows>
void run(const Tensor& key, const Tensor& value, const Tensor& key_cache, const Tensor& value_cache,
         const Tensor& slot_indices) {
  const Order order = check(keys(key, key_cache), values(value, value_cache), slot_indices);
  const Indices slots = read_indices(slot_indices);
  const Table key_table = slots_of(key_cache, order);
  check_slots(kOp, "slot_indices", slots, key_table);
  Rows::write(key_table, slots, key);
  Rows::write(slots_of(value_cache, order), slots, value);
}

const bool registered = Operator(
                            "atb::_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, "
                            "Tensor(b!) value_cache, Tensor slot_indices) -> ()")
                            .shapes<shapes>()
                            .plain<run<PlainRows>>()
                            .cpu<run<CopiedRows>>()
                            .done();

}  // namespace reshape_and_cache

// For latent attention, which has one cache.
namespace reshape_and_cache_siso {

constexpr const char* kOp = "_npu_reshape_and_cache_siso";

void check(const Tensor& key, const Tensor& key_cache, const Tensor& slot_indices) {
  check_rank(kOp, "key", key, 3);
  check_store(kOp, keys(key, key_cache), Order::kDense, "slot_indices", slot_indices);
}

template <class Rows>
void run(const Tensor& key, const Tensor& key_cache, const Tensor& slot_indices) {
  check(key, key_cache, slot_indices);
  const Indices slots = read_indices(slot_indices);
  const Table table = slots_of(key_cache, Order::kDense);
  check_slots(kOp, "slot_indices", slots, table);
  Rows::write(table, slots, key);
}

const bool registered =
    Operator("atb::_npu_reshape_and_cache_siso(Tensor key, Tensor(a!) key_cache, Tensor slot_indices) -> ()")
        .shapes<check>()
        .plain<run<PlainRows>>()
        .cpu<run<CopiedRows>>()
        .done();

}  // namespace reshape_and_cache_siso

}  // namespace
}  // namespace torch_npu::ops::cache

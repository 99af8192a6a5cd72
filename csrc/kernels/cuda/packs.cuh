// What a thread loads, computes on and stores: a pack of 16 bytes of neighbouring elements, or a pack of one where
// widths or addresses rule that out. Half types are widened to float and rounded once.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstring>
#include <initializer_list>
#include <type_traits>

#include "kernels/formulas.h"

#define NPU_DEVICE __device__ __forceinline__

namespace torch_npu::kernels::cuda {

constexpr int kPackBytes = 16;

template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth < kPackBytes ? sizeof(T) * kWidth : kPackBytes) Pack {
  T of[kWidth];
};

template <int kWidth>
using Floats = Pack<float, kWidth>;

// Element i is element(i).
template <int kWidth, class Element>
NPU_DEVICE auto make_pack(const Element& element) {
  Pack<decltype(element(0)), kWidth> pack;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    pack.of[i] = element(i);
  }
  return pack;
}

template <int kWidth>
NPU_DEVICE Floats<kWidth> operator+(Floats<kWidth> a, Floats<kWidth> b) {
  return make_pack<kWidth>([&](int i) { return a.of[i] + b.of[i]; });
}

template <int kWidth>
NPU_DEVICE Floats<kWidth> operator-(Floats<kWidth> a, Floats<kWidth> b) {
  return make_pack<kWidth>([&](int i) { return a.of[i] - b.of[i]; });
}

template <int kWidth>
NPU_DEVICE Floats<kWidth> operator*(Floats<kWidth> a, Floats<kWidth> b) {
  return make_pack<kWidth>([&](int i) { return a.of[i] * b.of[i]; });
}

template <int kWidth>
NPU_DEVICE Floats<kWidth> operator*(Floats<kWidth> a, float b) {
  return make_pack<kWidth>([&](int i) { return a.of[i] * b; });
}

template <int kWidth>
NPU_DEVICE float dot(Floats<kWidth> a, Floats<kWidth> b) {
  float total = a.of[0] * b.of[0];
#pragma unroll
  for (int i = 1; i < kWidth; ++i) {
    total += a.of[i] * b.of[i];
  }
  return total;
}

NPU_DEVICE float widen(float value) { return value; }
NPU_DEVICE float widen(__half value) { return __half2float(value); }
NPU_DEVICE float widen(__nv_bfloat16 value) { return __bfloat162float(value); }

template <class T, int kWidth>
NPU_DEVICE Floats<kWidth> widen(Pack<T, kWidth> pack) {
  return make_pack<kWidth>([&](int i) { return widen(pack.of[i]); });
}

// Two at a time, which takes one instruction.
template <class T>
NPU_DEVICE Pair<T> round_pair(float first, float second) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 both = __floats2half2_rn(first, second);
    return {both.x, both.y};
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    const __nv_bfloat162 both = __floats2bfloat162_rn(first, second);
    return {both.x, both.y};
  } else {
    return {first, second};
  }
}

template <class T>
NPU_DEVICE T round_to(float value) {
  return round_pair<T>(value, value).first;
}

template <class T, int kWidth>
NPU_DEVICE Pack<T, kWidth> round_to(Floats<kWidth> values) {
  Pack<T, kWidth> pack;
  if constexpr (kWidth == 1) {
    pack.of[0] = round_to<T>(values.of[0]);
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; i += 2) {
      const Pair<T> pair = round_pair<T>(values.of[i], values.of[i + 1]);
      pack.of[i] = pair.first;
      pack.of[i + 1] = pair.second;
    }
  }
  return pack;
}

// What one instruction moves.
template <int kBytes>
using WordOf = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

template <class Packed>
struct Words {
  using Type = WordOf<alignof(Packed)>;
  static constexpr int kCount = sizeof(Packed) / alignof(Packed);

  Type of[kCount];
};

template <class To, class From>
NPU_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

template <int kWidth, class T>
NPU_DEVICE Pack<T, kWidth> load_pack(const T* from) {
  return *reinterpret_cast<const Pack<T, kWidth>*>(from);
}

// For memory that the kernel does not write. Such a load need not wait for the stores before it.
template <int kWidth, class T>
NPU_DEVICE Floats<kWidth> load_constant(const T* from) {
  using Moved = Words<Pack<T, kWidth>>;
  Moved words;
#pragma unroll
  for (int i = 0; i < Moved::kCount; ++i) {
    words.of[i] = __ldg(reinterpret_cast<const typename Moved::Type*>(from) + i);
  }
  return widen(bit_cast<Pack<T, kWidth>>(words));
}

// Through the intrinsic for an ordinary store, because nvcc splits some assignments into a store for each element.
template <class T, int kWidth>
NPU_DEVICE void store_pack(T* to, Pack<T, kWidth> pack) {
  using Moved = Words<Pack<T, kWidth>>;
  const auto words = bit_cast<Moved>(pack);
#pragma unroll
  for (int i = 0; i < Moved::kCount; ++i) {
    __stwb(reinterpret_cast<typename Moved::Type*>(to) + i, words.of[i]);
  }
}

template <int kWidth, class T>
NPU_DEVICE Floats<kWidth> load(const T* from) {
  return widen(load_pack<kWidth>(from));
}

template <class T, int kWidth>
NPU_DEVICE void store(T* to, Floats<kWidth> values) {
  store_pack(to, round_to<T>(values));
}

// The largest power of two, up to kPackBytes, that divides every address, width and stride that it has been shown.
class Alignment {
 public:
  Alignment& of_addresses(std::initializer_list<const void*> addresses) {
    for (const void* address : addresses) {
      bits_ |= reinterpret_cast<uintptr_t>(address);
    }
    return *this;
  }

  Alignment& of_lengths(std::initializer_list<int64_t> lengths, int64_t element_bytes = 1) {
    for (const int64_t length : lengths) {
      bits_ |= static_cast<uintptr_t>(length * element_bytes);
    }
    return *this;
  }

  int bytes() const { return static_cast<int>(bits_ & (~bits_ + 1)); }

 private:
  uintptr_t bits_ = kPackBytes;
};

inline int64_t element_bytes(Dtype dtype) { return dtype == Dtype::kFloat ? 4 : 2; }

// Calls body(T{}) with the element type of `dtype`.
template <class Body>
void with_element_type(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::kFloat:
      return body(float{});
    case Dtype::kHalf:
      return body(__half{});
    case Dtype::kBFloat16:
      return body(__nv_bfloat16{});
  }
}

// Calls body(Pack<T, kWidth>{}) with the pack that suits tensors at these addresses, some of which may be null, and
// these widths and strides, in elements.
template <class Body>
void with_pack(Dtype dtype, std::initializer_list<const void*> addresses, std::initializer_list<int64_t> lengths,
               const Body& body) {
  const bool whole =
      Alignment().of_addresses(addresses).of_lengths(lengths, element_bytes(dtype)).bytes() == kPackBytes;
  with_element_type(dtype, [&]<class T>(T) { whole ? body(Pack<T, kPackBytes / sizeof(T)>{}) : body(Pack<T, 1>{}); });
}

// Calls body(Word{}) with the widest type that can copy bytes of this alignment.
template <class Body>
void with_word(const Alignment& alignment, const Body& body) {
  switch (alignment.bytes()) {
    case 1:
      return body(uint8_t{});
    case 2:
      return body(uint16_t{});
    case kPackBytes:
      return body(uint4{});
    default:
      return body(uint32_t{});
  }
}

}  // namespace torch_npu::kernels::cuda

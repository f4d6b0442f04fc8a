// Neighbouring elements in registers, moved to and from memory up to 16 bytes at a time.
#pragma once

#include <type_traits>

#include "cuda/common/runtime.h"

namespace ottava::cuda {

/// N elements of float, BF16, F16 or uint8_t. Index it only from unrolled loops: an index that is
/// not a constant moves it from registers to local memory.
template <class T, int N>
struct Vec {
  static constexpr int kPerWord = 4 / sizeof(T);
  static constexpr int kWords = N / kPerWord;
  static constexpr int kElementBits = 8 * sizeof(T);
  /// What `load` and `store` ask of an address.
  static constexpr int kAlignment = kWords >= 4 ? 16 : 4 * kWords;
  static_assert(N % kPerWord == 0 && (kWords <= 2 || kWords % 4 == 0), "no access has this width");

  uint32_t words[kWords];

  [[nodiscard]] OTTAVA_DEVICE uint32_t raw(int index) const {
    if constexpr (kPerWord == 4) return __byte_perm(words[index / 4], 0, 0x4440 + index % 4);
    return (words[index / kPerWord] >> (index % kPerWord * kElementBits)) &
           (~0U >> (32 - kElementBits));
  }

  /// Fills an element that is still zero.
  OTTAVA_DEVICE void fill(int index, uint32_t bits) {
    words[index / kPerWord] |= bits << (index % kPerWord * kElementBits);
  }

  [[nodiscard]] OTTAVA_DEVICE float value(int index) const {
    if constexpr (std::is_same_v<T, float>) {
      return float_of(words[index]);
    } else if constexpr (std::is_same_v<T, BF16>) {
      return float_of(index % 2 == 0 ? words[index / 2] << 16 : words[index / 2] & 0xFFFF0000U);
    } else {
      return to_float(T{static_cast<uint16_t>(raw(index))});
    }
  }
};

OTTAVA_DEVICE uint32_t raw_bits(float value) { return bits_of(value); }
OTTAVA_DEVICE uint32_t raw_bits(BF16 value) { return value.bits; }
OTTAVA_DEVICE uint32_t raw_bits(F16 value) { return value.bits; }
OTTAVA_DEVICE uint32_t raw_bits(uint8_t value) { return value; }

template <class T>
OTTAVA_DEVICE T from_raw_bits(uint32_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return float_of(bits);
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    return static_cast<uint8_t>(bits);
  } else {
    return T{static_cast<uint16_t>(bits)};
  }
}

template <class T, int N>
OTTAVA_DEVICE void to_floats(const Vec<T, N>& vec, float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = vec.value(i);
}

/// Two values rounded to a 16-bit type, the first in the low half. On the GPU it is one
/// instruction.
template <class T>
OTTAVA_DEVICE uint32_t rounded_pair(float first, float second) {
#if defined(__CUDA_ARCH__)
  if constexpr (std::is_same_v<T, BF16>) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    return pair.x | uint32_t{pair.y} << 16;
  } else {
    const __half2_raw pair = __floats2half2_rn(first, second);
    return pair.x | uint32_t{pair.y} << 16;
  }
#else
  return raw_bits(from_float<T>(first)) | raw_bits(from_float<T>(second)) << 16;
#endif
}

/// Rounds each value to T.
template <class T, int N>
OTTAVA_DEVICE Vec<T, N> vec_of(const float (&values)[N]) {
  Vec<T, N> vec;
#pragma unroll
  for (int i = 0; i < Vec<T, N>::kWords; ++i) {
    if constexpr (sizeof(T) == 4) {
      vec.words[i] = bits_of(values[i]);
    } else {
      vec.words[i] = rounded_pair<T>(values[2 * i], values[2 * i + 1]);
    }
  }
  return vec;
}

OTTAVA_INLINE bool is_aligned(const void* address, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

/// Whether each row is contiguous and starts at a multiple of `bytes`.
OTTAVA_INLINE bool has_aligned_rows(const Matrix& matrix, int64_t bytes) {
  return matrix.col_stride == 1 && is_aligned(matrix.data, bytes) &&
         (matrix.rows == 1 || matrix.row_stride * size_of(matrix.dtype) % bytes == 0);
}

/// Says that an address is in global memory, which the compiler cannot tell of a pointer that was
/// itself read from memory.
OTTAVA_DEVICE void assume_global([[maybe_unused]] const void* address) {
#if defined(__CUDA_ARCH__)
  __builtin_assume(__isGlobal(address));
#endif
}

/// Starts to bring global memory into the L2 cache.
OTTAVA_DEVICE void prefetch([[maybe_unused]] const void* address) {
#if defined(__CUDA_ARCH__)
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#endif
}

/// Loads from global or shared memory at a multiple of Vec::kAlignment.
template <int N, class T>
OTTAVA_DEVICE Vec<T, N> load(const T* from) {
  Vec<T, N> vec;
  if constexpr (Vec<T, N>::kWords == 1) {
    vec.words[0] = *reinterpret_cast<const uint32_t*>(from);
  } else if constexpr (Vec<T, N>::kWords == 2) {
    const uint2 pair = *reinterpret_cast<const uint2*>(from);
    vec.words[0] = pair.x;
    vec.words[1] = pair.y;
  } else {
#pragma unroll
    for (int i = 0; i < Vec<T, N>::kWords; i += 4) {
      const uint4 quad = reinterpret_cast<const uint4*>(from)[i / 4];
      vec.words[i] = quad.x;
      vec.words[i + 1] = quad.y;
      vec.words[i + 2] = quad.z;
      vec.words[i + 3] = quad.w;
    }
  }
  return vec;
}

// Calls `write(address, words)` for each wide access that a Vec takes.
template <class T, int N, class Write>
OTTAVA_DEVICE void write_words(T* to, const Vec<T, N>& vec, const Write& write) {
  const auto& words = vec.words;
  if constexpr (Vec<T, N>::kWords == 1) {
    write(reinterpret_cast<uint32_t*>(to), words[0]);
  } else if constexpr (Vec<T, N>::kWords == 2) {
    write(reinterpret_cast<uint2*>(to), uint2{words[0], words[1]});
  } else {
#pragma unroll
    for (int i = 0; i < Vec<T, N>::kWords; i += 4) {
      write(reinterpret_cast<uint4*>(to) + i / 4,
            uint4{words[i], words[i + 1], words[i + 2], words[i + 3]});
    }
  }
}

template <class T, int N>
OTTAVA_DEVICE void store(T* to, const Vec<T, N>& vec) {
  write_words(to, vec, [](auto* address, auto words) { *address = words; });
}

/// Loads the first `count` elements (all if it is N or more), one at a time, then zeros.
template <int N, class T, class Count>
OTTAVA_DEVICE Vec<T, N> load_each(const T* from, Count count) {
  Vec<T, N> vec{};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < count) vec.fill(i, raw_bits(from[i]));
  }
  return vec;
}

/// The same from any address, in wide accesses where that is possible.
template <int N, class T>
OTTAVA_DEVICE Vec<T, N> load_some(const T* from, int64_t count) {
  if (count >= N && is_aligned(from, Vec<T, N>::kAlignment)) return load<N>(from);
  return load_each<N>(from, count);
}

/// Stores the first `count` elements to any address in global memory.
template <class T, int N>
OTTAVA_DEVICE void store_some(T* to, const Vec<T, N>& vec, int64_t count) {
  if (count >= N && is_aligned(to, Vec<T, N>::kAlignment)) {
    // The compiler would split a plain store into words, to share them with the path below.
    return write_words(to, vec, [](auto* address, auto words) { __stwb(address, words); });
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < count) to[i] = from_raw_bits<T>(vec.raw(i));
  }
}

/// load_some and store_some for a floating dtype known only at run time, from element `offset`.
template <int N>
OTTAVA_DEVICE void load_floats(const void* data, DType dtype, int64_t offset, int64_t count,
                               float (&values)[N]) {
  if (dtype == DType::kF32) {
    to_floats(load_some<N>(static_cast<const float*>(data) + offset, count), values);
  } else if (dtype == DType::kBF16) {
    to_floats(load_some<N>(static_cast<const BF16*>(data) + offset, count), values);
  } else {
    to_floats(load_some<N>(static_cast<const F16*>(data) + offset, count), values);
  }
}

template <int N>
OTTAVA_DEVICE void store_floats(void* data, DType dtype, int64_t offset, int64_t count,
                                const float (&values)[N]) {
  if (dtype == DType::kF32) {
    store_some(static_cast<float*>(data) + offset, vec_of<float>(values), count);
  } else if (dtype == DType::kBF16) {
    store_some(static_cast<BF16*>(data) + offset, vec_of<BF16>(values), count);
  } else {
    store_some(static_cast<F16*>(data) + offset, vec_of<F16>(values), count);
  }
}

}  // namespace ottava::cuda

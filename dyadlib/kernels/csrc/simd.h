// With multiply.h, all that differs between instruction sets: the vector width, the register tile's
// size and the multiply-adds. The rest is written once, in the vector extensions of GCC and Clang.
#pragma once

#include <cstring>
#include <utility>

#include "problem.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define DYAD_INLINE inline __attribute__((always_inline))
#define DYAD_UNROLL _Pragma("GCC unroll 16")

namespace dyad::DYAD_ISA {

// For the tests, the DYAD_EMULATE macros give any CPU AVX-512's sizes and its short products.
#if defined(__AVX512F__) || defined(DYAD_EMULATE_AVX512)
constexpr int kLanes = 16, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileVectors = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileVectors = 4;
#else
constexpr int kLanes = 4, kTileVectors = 2;
#endif

#if defined(__AVX512BF16__) || defined(DYAD_EMULATE_BF16)
constexpr bool kMultipliesBfloat16 = true;
#else
constexpr bool kMultipliesBfloat16 = false;
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(DYAD_EMULATE_VNNI)
constexpr bool kMultipliesBytes = true;
#else
constexpr bool kMultipliesBytes = false;
#endif

constexpr int kLineFloats = 16;  // in a cache line

struct Bfloat16 {
  std::uint16_t bits;
};

// Two bfloat16 that follow each other along a sum share one float-sized word, the first in its
// low half, where the CPU can multiply such pairs. Elsewhere they are widened to float32.
template <class T>
constexpr bool kPaired = kMultipliesBfloat16 && sizeof(T) == 2;
template <class T>
constexpr int kPerWord = kPaired<T> ? 2 : 1;

template <int N>
struct Lanes {
  typedef float Floats __attribute__((vector_size(4 * N)));
  typedef std::uint32_t Bits __attribute__((vector_size(4 * N)));
  typedef std::uint16_t Halves __attribute__((vector_size(2 * N)));
};
using Vec = Lanes<kLanes>::Floats;
using Quad = Lanes<4>::Floats;
template <class V>
using LanesOf = Lanes<sizeof(V) / 4>;

// Our own, because the linker could take std::min from the build for another instruction set.
constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a < b ? b : a; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <class To, class From>
DYAD_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

DYAD_INLINE Vec splat(float value) { return value - Vec{}; }

DYAD_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__) && !defined(DYAD_EMULATE_AVX512)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__) && !defined(DYAD_EMULATE_AVX512)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

// The nearest bfloat16, ties to even, in the low half of each lane.
template <class V>
DYAD_INLINE typename LanesOf<V>::Bits to_bfloat16(V value) {
  using Bits = typename LanesOf<V>::Bits;
  const Bits bits = (Bits)value, is_number = (Bits)(value == value);
  return (((bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16) & is_number) | (0x7fc0u & ~is_number);
}

template <class V>
DYAD_INLINE V pair_up(V first, V second) {
  return (V)(to_bfloat16(first) | (to_bfloat16(second) << 16));
}

// The value after a trip through memory of type T.
template <class T>
DYAD_INLINE Vec as_stored(Vec value) {
  return sizeof(T) == sizeof(float) ? value : (Vec)(to_bfloat16(value) << 16);
}

DYAD_INLINE float widen(float value) { return value; }
DYAD_INLINE float widen(Bfloat16 value) { return bit_cast<float>(std::uint32_t{value.bits} << 16); }

template <class V = Vec>
DYAD_INLINE V load(const float* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V = Vec>
DYAD_INLINE V load(const Bfloat16* from) {
  // GCC 12 widens a vector in halves, with five instructions.
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64) {
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    return (V)((typename LanesOf<V>::Bits)_mm512_maskz_cvtepu16_epi32(0xffff, halves) << 16);
  }
#endif
#if defined(__AVX2__)
  if constexpr (sizeof(V) == 32) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    const __m256i order = _mm256_setr_epi32(0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                            0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff);
    return (V)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), order);
  }
#endif
  typename LanesOf<V>::Halves halves;
  std::memcpy(&halves, from, sizeof halves);
  return (V)(__builtin_convertvector(halves, typename LanesOf<V>::Bits) << 16);
}

template <class V>
DYAD_INLINE void store(float* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

template <class V>
DYAD_INLINE void store(Bfloat16* to, V value) {
  const auto halves = __builtin_convertvector(to_bfloat16(value), typename LanesOf<V>::Halves);
  std::memcpy(to, &halves, sizeof halves);
}

// The first `count` lanes, and zeros. Nothing past them is read.
template <class T>
DYAD_INLINE Vec load_first(const T* from, Index count) {
  if (count >= kLanes) return load(from);
  T part[kLanes] = {};
  for (Index i = 0; i < count; ++i) part[i] = from[i];
  return load(part);
}

template <class T>
DYAD_INLINE void store_first(T* to, Vec value, Index count) {
  if (count >= kLanes) return store(to, value);
  T part[kLanes];
  store(part, value);
  for (Index i = 0; i < count; ++i) to[i] = part[i];
}

// A hint, which reads nothing. The address is formed as an integer, since it may lie outside.
template <class T>
DYAD_INLINE void prefetch(const T* base, Index offset) {
  const auto address = reinterpret_cast<std::uintptr_t>(base) + offset * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

}  // namespace dyad::DYAD_ISA

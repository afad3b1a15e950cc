// One step of the register tile's sum, for each way in which its operands can be stored.
#pragma once

#include <type_traits>

#include "simd.h"

namespace dyad::DYAD_ISA {

// A scalar is always one float-sized word. It and each lane hold `kTerms` terms of the sum, and a
// vector takes the memory of `kFloats` floats.
struct Floats {
  static constexpr int kTerms = 1, kFloats = kLanes;
  static DYAD_INLINE Vec scalar(const float* from) { return splat(*from); }
  static DYAD_INLINE Vec vector(const float* from) { return load(from); }
  static DYAD_INLINE Vec add_product(Vec a, Vec b, Vec sum) { return multiply_add(a, b, sum); }
};

// Float32 scalars times bfloat16 vectors.
struct Widened : Floats {
  static constexpr int kFloats = kLanes / 2;
  static DYAD_INLINE Vec vector(const float* from) {
    return load(reinterpret_cast<const Bfloat16*>(from));
  }
};

struct Words : Floats {
  static DYAD_INLINE Vec scalar(const float* from) {
    std::uint32_t word;
    std::memcpy(&word, from, sizeof word);
    return (Vec)(word + LanesOf<Vec>::Bits{});
  }
};

struct Pairs : Words {
  static constexpr int kTerms = 2;
  static DYAD_INLINE Vec add_product(Vec a, Vec b, Vec sum) {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    using Bits = LanesOf<Vec>::Bits;
    sum += (Vec)((Bits)a & 0xffff0000u) * (Vec)((Bits)b & 0xffff0000u);
    return sum + (Vec)((Bits)a << 16) * (Vec)((Bits)b << 16);
#endif
  }
};

template <class T>
using StepFor = std::conditional_t<kPaired<T>, Pairs, Floats>;

// Inputs from 0 to 255 times int8 weights, summed exactly in int32. Without VNNI both are widened
// to 16 bits: AVX2's product of bytes is no quicker on AMD's cores, and its sums saturate.
struct Bytes : Words {
  static constexpr int kTerms = kMultipliesBytes ? 4 : 2, kFloats = kLanes * kTerms / 4;
  typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));

  static DYAD_INLINE Vec vector(const float* from) {
    if (kMultipliesBytes) return load(from);
#if defined(__AVX512BW__)
    return (Vec)_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#elif defined(__AVX2__) && !defined(DYAD_EMULATE_AVX512)
    return (Vec)_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#else
    typedef std::int8_t Narrow __attribute__((vector_size(2 * kLanes)));
    typedef std::int16_t Wide __attribute__((vector_size(4 * kLanes)));
    Narrow narrow;
    std::memcpy(&narrow, from, sizeof narrow);
    return (Vec) __builtin_convertvector(narrow, Wide);
#endif
  }

  static DYAD_INLINE Vec add_product(Vec a, Vec b, Vec sum) {
#if defined(__AVX512VNNI__)
    return (Vec)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(__AVX512BW__)
    return in_order((Ints)sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b));
#elif defined(__AVXVNNI__)
    return (Vec)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#elif defined(__AVX2__) && !defined(DYAD_EMULATE_AVX512)
    return in_order((Ints)sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b));
#else
    using Bits = LanesOf<Vec>::Bits;
    Ints total = (Ints)sum;
    DYAD_UNROLL for (int shift = 0; shift < 32; shift += 32 / kTerms)
      total += (Ints)((Bits)a >> shift & 0xffu) * ((Ints)((Bits)b << (24 - shift)) >> 24);
    return (Vec)total;
#endif
  }

#if defined(__AVX2__) && !defined(DYAD_EMULATE_AVX512)
  // Compilers may reorder integer sums, and then run out of registers.
  static DYAD_INLINE Vec in_order(Ints sum) {
    Vec pinned = (Vec)sum;
    asm("" : "+v"(pinned));
    return pinned;
  }
#endif
};

}  // namespace dyad::DYAD_ISA

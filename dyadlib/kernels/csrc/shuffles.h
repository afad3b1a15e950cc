// Rearranging lanes: transposes, and splitting a row into its strided slices.
#pragma once

#include "simd.h"

namespace dyad::DYAD_ISA {

// Lane i of the result is lane Order::pick(i, lanes) of a and b laid end to end.
template <class Order, class V, int... I>
DYAD_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Order::pick(I, sizeof...(I))...);
#else
  return __builtin_shuffle(a, b, typename LanesOf<V>::Bits{Order::pick(I, sizeof...(I))...});
#endif
}

template <class Order, class V>
DYAD_INLINE V shuffle(V a, V b) {
  return shuffle<Order>(a, b, std::make_integer_sequence<int, sizeof(V) / 4>());
}

// Within each four lanes, alternates a's and b's low (Half = 0) or high two.
template <int Half>
struct Zip {
  static constexpr unsigned pick(int i, int lanes) {
    return i / 4 * 4 + 2 * Half + i % 4 / 2 + i % 2 * lanes;
  }
};

// Within each 2 * Size lanes, takes half `OfA` of a's and then half `OfB` of b's.
template <int Size, int OfA, int OfB = OfA>
struct Halves {
  static constexpr unsigned pick(int i, int lanes) {
    return i / Size % 2 == 0 ? i + OfA * Size : lanes + i - Size + OfB * Size;
  }
};

template <int Parity>
struct Unzip {
  static constexpr unsigned pick(int i, int) { return 2 * i + Parity; }
};

// Transposes each 4 x 4 square of four rows.
template <class V>
DYAD_INLINE void transpose_quads(V* rows) {
  const V low01 = shuffle<Zip<0>>(rows[0], rows[1]), high01 = shuffle<Zip<1>>(rows[0], rows[1]);
  const V low23 = shuffle<Zip<0>>(rows[2], rows[3]), high23 = shuffle<Zip<1>>(rows[2], rows[3]);
  rows[0] = shuffle<Halves<2, 0>>(low01, low23);
  rows[1] = shuffle<Halves<2, 1>>(low01, low23);
  rows[2] = shuffle<Halves<2, 0>>(high01, high23);
  rows[3] = shuffle<Halves<2, 1>>(high01, high23);
}

// Given transposed Size x Size squares, swaps them across the diagonal, up to the whole.
template <int Size>
DYAD_INLINE void swap_squares(Vec* rows) {
  if constexpr (Size < kLanes) {
    DYAD_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i / Size % 2) continue;
      const Vec upper = rows[i], lower = rows[i + Size];
      rows[i] = shuffle<Halves<Size, 0>>(upper, lower);
      rows[i + Size] = shuffle<Halves<Size, 1>>(upper, lower);
    }
    swap_squares<2 * Size>(rows);
  }
}

DYAD_INLINE void transpose_square(Vec* rows) {
  DYAD_UNROLL for (int i = 0; i < kLanes; i += 4) transpose_quads(rows + i);
  swap_squares<4>(rows);
}

DYAD_INLINE Quad fold_to_quad(Vec value) {
  Quad parts[kLanes / 4];
  std::memcpy(parts, &value, sizeof value);
  DYAD_UNROLL for (int i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return parts[0];
}

DYAD_INLINE float sum_lanes(Vec value) {
  const Quad quad = fold_to_quad(value);
  return (quad[0] + quad[1]) + (quad[2] + quad[3]);
}

template <int N>
void split_by_power_of_two(const float* row, Index width, float* slices, Index pitch) {
  for (Index k = 0; k < width; k += kLanes) {
    Vec now[N], next[N];
    DYAD_UNROLL for (int j = 0; j < N; ++j) now[j] = load(row + k * N + j * kLanes);
    DYAD_UNROLL for (int step = 1; step < N; step *= 2) {
      DYAD_UNROLL for (int j = 0; j < N / 2; ++j) {
        next[j] = shuffle<Unzip<0>>(now[2 * j], now[2 * j + 1]);
        next[N / 2 + j] = shuffle<Unzip<1>>(now[2 * j], now[2 * j + 1]);
      }
      DYAD_UNROLL for (int j = 0; j < N; ++j) now[j] = next[j];
    }
    DYAD_UNROLL for (int j = 0; j < N; ++j) store(slices + j * pitch + k, now[j]);
  }
}

// slices[j * pitch + k] = row[k * n + j] for k < width, which is a whole number of vectors.
inline void split_strided(const float* row, Index n, Index width, float* slices, Index pitch) {
  if (n == 2) return split_by_power_of_two<2>(row, width, slices, pitch);
  if (n == 4) return split_by_power_of_two<4>(row, width, slices, pitch);
  if (n == 8) return split_by_power_of_two<8>(row, width, slices, pitch);
  for (Index j = 0; j < n; ++j)
    for (Index k = 0; k < width; ++k) slices[j * pitch + k] = row[k * n + j];
}

}  // namespace dyad::DYAD_ISA

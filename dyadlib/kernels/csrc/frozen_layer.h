// A layer that packing.py has packed once. Here the tile's rows are tokens and its vectors run over
// outputs, so nothing is transposed, and one path serves a single token as well as thousands.
#pragma once

#include "slices.h"

namespace dyad::DYAD_ISA {

// One token's inputs are `scale * (byte - zero)`.
struct Quantised {
  float scale;
  std::int32_t zero;
};

// The token's range, widened to hold 0 exactly. A NaN or an infinity makes the scale NaN.
inline Quantised range_of(const float* values, Index count) {
  Vec low{}, high{}, poison{};
  for (Index k = 0; k < count; k += kLanes) {
    const Vec value = load(values + k);
    low = value < low ? value : low, high = value > high ? value : high;
    poison = (Vec)((LanesOf<Vec>::Bits)poison | (LanesOf<Vec>::Bits)(value - value));
  }
  float least = 0, most = 0;
  for (int i = 0; i < kLanes; ++i) {
    if (poison[i] != 0) return {__builtin_nanf(""), 0};
    least = low[i] < least ? low[i] : least, most = high[i] > most ? high[i] : most;
  }
  const float scale = most / 255 - least / 255 + 1e-36f;
  return {scale, static_cast<std::int32_t>(0.5f - least / scale)};
}

inline void quantise(const float* values, Index count, Quantised range, float* words) {
  typedef std::conditional_t<Bytes::kTerms == 4, std::uint8_t, std::uint16_t> Term;
  typedef Term Terms __attribute__((vector_size(sizeof(Term) * kLanes)));
  const Vec factor = splat(1 / range.scale), shift = splat(range.zero + 0.5f);
  for (Index k = 0; k < count; k += kLanes) {
    Vec value = multiply_add(load(values + k), factor, shift);
    value = value > 0.0f ? value : Vec{}, value = value < 255.0f ? value : splat(255);
    const Terms terms = __builtin_convertvector(__builtin_convertvector(value, Bytes::Ints), Terms);
    std::memcpy(words + k / Bytes::kTerms, &terms, sizeof terms);
  }
}

template <class Step>
class FrozenLayer {
 public:
  static constexpr bool kIsInt8 = std::is_same_v<Step, Bytes>;

  explicit FrozenLayer(const Packed* packed)
      : packed(*packed),
        shape(Layer{nullptr, nullptr, packed->in, packed->out, packed->n, packed->strided_in != 0,
                    false, false}),
        slices(shape),
        // The spare line holds a token's range, and keeps the tile's rows in different cache sets.
        input_pitch(round_up(slices.floats() / Step::kTerms, 2 * kLineFloats) + kLineFloats),
        sum_pitch(round_up(packed->sums, 2 * kLineFloats) + kLineFloats) {}
  FrozenLayer(const FrozenLayer&) = delete;  // `slices` refers to `shape`

  Index scratch_floats() const { return slices.floats() + slices.scratch_floats(); }

  // Lays out one token as the strips read it.
  template <class T>
  void prepare(const T* x, float* inputs, float* scratch) const {
    if (Step::kTerms == 1) return slices.fill(x, inputs, scratch);
    slices.fill(x, scratch, scratch + slices.floats());
    if (kIsInt8) {
      const Quantised range = range_of(scratch, shape.n * slices.pitch);
      std::memcpy(inputs + input_pitch - kLineFloats, &range, sizeof range);
      return quantise(scratch, slices.floats(), range, inputs);
    }
    for (Index k = 0; k < slices.floats(); k += kLanes)
      store(reinterpret_cast<Bfloat16*>(inputs) + k, load(scratch + k));
  }

  void multiply(Range strips, const float* inputs, Index tokens, float* sums) const {
    for (Index index = strips.begin; index < strips.end; ++index) {
      const Packed::Strip& strip = part<Packed::Strip>(packed.strips_at)[index];
      const Index vectors = strip.width / kLanes, pitch = vectors * Step::kFloats;
      const float* weights = part<float>(packed.weights_at + strip.weights_at);
      Operands operands{{}, 0, input_pitch, sum_pitch, false, nullptr};
      for (const Packed::Columns& columns : strip.reads) {
        const Index first = (columns.slice * slices.pitch + columns.first) / Step::kTerms;
        const Index depth = columns.count / Step::kTerms;
        if (depth) operands.segments[operands.count++] = {inputs + first, weights, pitch, depth};
        weights += depth * pitch;
      }
      for (Index t = 0; t < tokens; t += kTileRows)
        run_tile<Step, Layout::by_token>(tokens - t, vectors, operands, t, 0,
                                         sums + t * sum_pitch + strip.first_sum);
    }
  }

  // One token's outputs, in whole vectors. It overwrites the sums.
  void finish(const float* inputs, float* sums, float* y) const {
    if (kIsInt8) {
      Quantised range;
      std::memcpy(&range, inputs + input_pitch - kLineFloats, sizeof range);
      const float *scales = part<float>(packed.scales_at), *totals = part<float>(packed.totals_at);
      for (Index k = 0, end = packed.sums; k < end; k += kLanes) {
        const auto exact = (Bytes::Ints)load(sums + k) - range.zero * (Bytes::Ints)load(totals + k);
        store(sums + k, __builtin_convertvector(exact, Vec) * load(scales + k) * range.scale);
      }
    }
    const float* bias = part<float>(packed.bias_at);
    const Index out = round_up(shape.out, kLanes);
    if (packed.sources == 0) {
      for (Index k = 0; k < out; k += kLanes) store(y + k, load(sums + k) + load(bias + k));
      return;
    }
    const std::int32_t* source = part<std::int32_t>(packed.sources_at);
    for (Index term = 0; term < packed.sources; ++term, source += out, bias = y)
      for (Index k = 0; k < out; ++k) y[k] = bias[k] + sums[source[k]];
  }

  const Packed& packed;
  const Shape shape;
  const Slices slices;
  const Index input_pitch, sum_pitch;

 private:
  template <class T>
  const T* part(Index offset) const {
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(&packed) + offset);
  }
};

}  // namespace dyad::DYAD_ISA

// The gradients for a handful of tokens. As in few_tokens.h, memory sets the pace, so the weights
// are read, and their gradients written, once and in order.
#pragma once

#include "few_tokens.h"

namespace dyad::DYAD_ISA {

// These kernels go over their sums once for each token, so tiles soon do better.
constexpr Index kFewTokensOfGradients = 3;
constexpr int kScaledRows = 4;

// sums += the rows of `weights`, each times its value in `scales`. Past `rows`, the scales are 0.
template <class T>
void add_scaled_rows(const T* weights, Index pitch, Index rows, Index columns, const float* scales,
                     float* sums) {
  const T* row[kScaledRows];
  Vec scale[kScaledRows];
  DYAD_UNROLL for (int r = 0; r < kScaledRows; ++r) {
    row[r] = weights + min(r, rows - 1) * pitch;
    scale[r] = splat(scales[r]);
  }
  for (Index c = 0; c < columns; c += kLanes) {
    Vec sum = load(sums + c);
    DYAD_UNROLL for (int r = 0; r < kScaledRows; ++r) {
      prefetch(row[r], 2 * kScaledRows * pitch + c);
      sum = multiply_add(scale[r], load_first(row[r] + c, columns - c), sum);
    }
    store(sums + c, sum);
  }
}

// The product with a transposed weight, whose stored rows run along the outputs.
template <class T>
void few_tokens_input_grad(const Call& call, const Shape& shape, const T* dy, T* dx) {
  const Slices slices(shape);
  const Index tokens = call.tokens, n = shape.n, width = shape.block_out;
  const Index pitch = round_up(width, kLineFloats), token_pitch = 2 * n * pitch;
  float* sums = scratch(Slot::shared, tokens * (token_pitch + slices.floats()) +
                                          slices.scratch_floats());  // (tokens, 2n, pitch)
  float* inputs = sums + tokens * token_pitch;
  slices.fill_all(dy, tokens, inputs);

  const int threads = threads_for_few_tokens(call, shape);
  const Index lines = pitch / kLineFloats, parts = min(ceil_div(threads, 2 * n), lines);
  parallel_for(threads, 2 * n * parts, [&](Index task, int) {
    const Index index = task / parts;
    const Range share = even_share(lines, task % parts, parts);
    const Index first = share.begin * kLineFloats;
    const BlockRows rows{index < n ? kU : kV, index % n, first,
                         min(share.end * kLineFloats, width) - first, 0, 1};
    const T* weights = static_cast<const T*>(shape.weight) + shape.start(rows);
    const float* scales = inputs + slices.read_by(rows) * slices.pitch;
    float* own = sums + index * pitch + first;
    for (Index t = 0; t < tokens; ++t)
      std::memset(own + t * token_pitch, 0, share.size() * kLineFloats * sizeof(float));
    for (Index k = 0; k < shape.block_in; k += kScaledRows)
      for (Index t = 0; t < tokens; ++t)
        add_scaled_rows(weights + k * width, width, shape.block_in - k, rows.count,
                        scales + t * slices.floats() + k, own + t * token_pitch);
  });

  for (Index t = 0; t < tokens; ++t) {
    for (Index i = 0; i < n; ++i) {
      const Chunk block{{i * width, (i + 1) * width}, i};
      float* total = sums + t * token_pitch + i * pitch;
      shape.for_each_v_rows(block, [&](const BlockRows& rows) {
        const float* from_v = sums + t * token_pitch + (n + rows.block) * pitch + rows.first;
        for (Index q = 0; q < rows.count; ++q) total[rows.offset + q * rows.step] += from_v[q];
      });
      const Index columns = min(block.end, shape.out) - block.begin;
      for (Index c = 0; c < columns; c += kLanes)
        store_first(dx + t * shape.out + block.begin + c, load(total + c), columns - c);
    }
  }
}

DYAD_INLINE void add_scaled_slice(Vec scale, const float* slice, Index width, bool accumulate,
                                  float* out) {
  Index c = 0;
  for (; c + kLanes <= width; c += kLanes)
    store(out + c, multiply_add(scale, load(slice + c), accumulate ? load(out + c) : Vec{}));
  if (c == width) return;
  const Vec start = accumulate ? load_first(out + c, width - c) : Vec{};
  store_first(out + c, multiply_add(scale, load(slice + c), start), width - c);
}

template <class T>
void few_tokens_weight_grad(const Call& call, const Shape& shape, const T* x, const T* dy,
                            const Gradients& gradients) {
  const Slices slices(shape);
  const Index tokens = call.tokens, width = shape.block_in, token_pitch = slices.floats();
  const bool accumulate = gradients.accumulate;
  float* inputs = scratch(Slot::shared, tokens * token_pitch + slices.scratch_floats());
  slices.fill_all(x, tokens, inputs);

  const int threads = threads_for_few_tokens(call, shape);
  const Index size = shape.chunk_rows(threads, 1);
  parallel_for(threads, shape.chunks(size), [&](Index task, int) {
    const Chunk chunk = shape.chunk(task, size);
    const auto write = [&](const BlockRows& rows) {
      const float* slice = inputs + slices.read_by(rows) * slices.pitch;
      float* out = gradients.weight + shape.start(rows);
      for (Index q = 0; q < rows.count; ++q, out += width) {
        const Index row = chunk.begin + rows.offset + q * rows.step;
        float total = 0;
        for (Index t = 0; t < tokens; ++t) {
          const float grad = row < shape.out ? widen(dy[t * shape.out + row]) : 0.0f;
          add_scaled_slice(splat(grad), slice + t * token_pitch, width, accumulate || t > 0, out);
          total += grad;
        }
        if (rows.half == kU && gradients.bias && row < shape.out)
          gradients.bias[row] = total + (accumulate ? gradients.bias[row] : 0.0f);
      }
    };
    write(shape.u_rows(chunk));
    shape.for_each_v_rows(chunk, write);
  });
}

}  // namespace dyad::DYAD_ISA

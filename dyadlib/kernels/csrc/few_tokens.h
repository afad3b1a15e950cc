// The product for a handful of tokens, as in generation. Reading the weights takes all the time,
// so they are read once, in place and in order, and the vectors run along their rows.
#pragma once

#include "slices.h"

namespace dyad::DYAD_ISA {

constexpr Index kFewTokens = kLanes < 8 ? 3 : kLanes * 3 / 4;
constexpr int kDotRows = 4, kDotTokens = 3;

inline int threads_for_few_tokens(const Call& call, const Shape& shape) {
  return shape.weights() * call.tokens < 4 * kLeastSharedWork ? 1 : call.threads;
}

// out[t * kChunkRows + r * step] += row r of `weights` · token t of `x`
template <class T, int Tokens>
void dot_tile(const T* weights, Index rows, Index width, const float* x, Index x_pitch, float* out,
              Index step) {
  const T* row[kDotRows];  // past the last row, repeat it
  DYAD_UNROLL for (int r = 0; r < kDotRows; ++r) row[r] = weights + min(r, rows - 1) * width;
  Vec sums[Tokens][kDotRows] = {};
  const auto add = [&](Index k, Index count) __attribute__((always_inline)) {
    DYAD_UNROLL for (int r = 0; r < kDotRows; ++r) {
      const Vec loaded = load_first(row[r] + k, count);
      DYAD_UNROLL for (int t = 0; t < Tokens; ++t)
        sums[t][r] = multiply_add(loaded, load(x + t * x_pitch + k), sums[t][r]);
    }
  };
  Index k = 0;
  for (; k + kLanes <= width; k += kLanes) {
    // The next rows follow these in memory. Hardware prefetchers lose track of four short streams.
    DYAD_UNROLL for (Index ahead = 0; ahead < kDotRows * kLanes; ahead += 64 / sizeof(T))
      prefetch(weights, kDotRows * (width + k) + ahead + 512);
    add(k, kLanes);
  }
  if (k < width) add(k, width - k);

  DYAD_UNROLL for (int t = 0; t < Tokens; ++t) {
    Quad parts[kDotRows];
    DYAD_UNROLL for (int r = 0; r < kDotRows; ++r) parts[r] = fold_to_quad(sums[t][r]);
    transpose_quads(parts);
    const Quad totals = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    DYAD_UNROLL for (int r = 0; r < kDotRows; ++r)
      if (r < rows) out[t * kChunkRows + r * step] += totals[r];
  }
}

template <class T>
void add_dots(const Slices& slices, const BlockRows& rows, const float* inputs, Index tokens,
              float* sums) {
  const Index width = slices.shape.block_in, pitch = slices.floats();
  const T* weights = static_cast<const T*>(slices.shape.weight) + slices.shape.start(rows);
  for (Index r = 0; r < rows.count; r += kDotRows) {
    for (Index t = 0; t < tokens; t += kDotTokens) {
      const Index left = tokens - t;
      const auto dots = left == 1 ? dot_tile<T, 1> : left == 2 ? dot_tile<T, 2> : dot_tile<T, 3>;
      dots(weights + r * width, rows.count - r, width,
           inputs + t * pitch + slices.read_by(rows) * slices.pitch, pitch,
           sums + t * kChunkRows + rows.offset + r * rows.step, rows.step);
    }
  }
}

// The chunk's bias as float32, with zeros for surplus outputs.
template <class T>
void load_bias(const Shape& shape, const Chunk& chunk, float* to) {
  const T* bias = static_cast<const T*>(shape.bias);
  for (Index r = 0; r < chunk.size(); r += kLanes) {
    const Index row = chunk.begin + r;
    store(to + r, bias && row < shape.out ? load_first(bias + row, shape.out - row) : Vec{});
  }
}

template <class T>
void few_tokens_product(const Call& call, const Shape& shape, const T* x, T* y) {
  const Slices slices(shape);
  const Index tokens = call.tokens;
  float* inputs = scratch(Slot::shared, tokens * slices.floats() + slices.scratch_floats());
  slices.fill_all(x, tokens, inputs);

  const int threads = threads_for_few_tokens(call, shape);
  const Index size = shape.chunk_rows(threads, 1), chunks = shape.chunks(size);
  const Index tasks = min(threads, chunks);
  parallel_for(threads, tasks, [&](Index task, int) {
    const Range share = even_share(chunks, task, tasks);
    for (Index index = share.begin; index < share.end; ++index) {
      const Chunk chunk = shape.chunk(index, size);
      alignas(64) float sums[kFewTokens * kChunkRows];
      for (Index t = 0; t < tokens; ++t) load_bias<T>(shape, chunk, sums + t * kChunkRows);
      const auto add = [&](const BlockRows& rows) {
        add_dots<T>(slices, rows, inputs, tokens, sums);
      };
      add(shape.u_rows(chunk));
      shape.for_each_v_rows(chunk, add);
      const Index columns = min(chunk.end, shape.out) - chunk.begin;
      for (Index t = 0; t < tokens; ++t)
        for (Index c = 0; c < columns; c += kLanes)
          store_first(y + t * shape.out + chunk.begin + c, load(sums + t * kChunkRows + c),
                      columns - c);
    }
  });
}

}  // namespace dyad::DYAD_ISA

// The layer's output. With the weight transposed, this is also the input gradient.
#pragma once

#include "few_tokens_grad.h"
#include "packing.h"
#include "panel.h"

namespace dyad::DYAD_ISA {

// Up to here, packing would cost more than multiplying the overlap twice does.
constexpr Index kMostTokensInPlace = 64;
// The most words packed at once. Wider layers take several rounds over the tokens.
constexpr Index kSlabWords = 2 << 20;

template <class Step, Layout L>
void multiply(const Operands& operands, Index rows, Index tokens, Index input_group_pitch,
              const Panel& out) {
  for (Index r = 0; r < rows; r += kTileRows) {
    for (Index t = 0, group = 0; t < tokens; t += kTileWidth, ++group) {
      float* sums = out.data + group * out.group_pitch() + r * operands.out_pitch;
      run_tile<Step, L>(rows - r, ceil_div(tokens - t, kLanes), operands, r,
                        group * input_group_pitch, sums);
    }
  }
}

// One chunk's outputs for one panel. With no packed weights, it reads the layer's own.
template <class T>
void multiply_chunk(const Inputs<T>& inputs, const Chunk& chunk, const float* packed, Index tokens,
                    const Panel& out) {
  const Shape& shape = inputs.shape;
  alignas(64) float bias[kChunkRows];
  load_bias<T>(shape, chunk, bias);
  for_each_pass<T>(shape, chunk, packed != nullptr, [&](const Pass& pass) {
    const BlockRows& rows = pass.rows();
    Operands operands;
    operands.count = pass.count;
    operands.out_pitch = rows.step * kTileWidth;
    operands.accumulate = pass.accumulate;
    operands.bias = pass.accumulate ? nullptr : bias;
    for (int i = 0; i < pass.count; ++i) {
      const Piece& piece = pass.pieces[i];
      const Index position = shape.start(piece.rows) + piece.columns.begin * shape.column_step;
      const float* scalars = packed ? packed : static_cast<const float*>(shape.weight) + position;
      operands.segments[i] = inputs.segment(scalars, piece.rows, piece.columns);
    }
    const Index pitch = inputs.panel.group_pitch();
    const Panel sums = out.from_row(rows.offset);
    if (packed) {
      operands.scalar_pitch = pass.depth / kPerWord<T>;
      multiply<StepFor<T>, Layout::packed>(operands, rows.count, tokens, pitch, sums);
      packed += rows.count * operands.scalar_pitch;
    } else if (shape.transposed) {
      operands.scalar_pitch = shape.column_step;
      multiply<Floats, Layout::by_depth>(operands, rows.count, tokens, pitch, sums);
    } else {
      operands.scalar_pitch = shape.row_step;
      multiply<Floats, Layout::by_row>(operands, rows.count, tokens, pitch, sums);
    }
  });
}

template <class T>
void product(const Call& call, const Shape& shape, const T* x, T* y) {
  if (!shape.transposed && call.tokens <= kFewTokens) return few_tokens_product(call, shape, x, y);
  if (shape.transposed && call.tokens <= kFewTokensOfGradients)
    return few_tokens_input_grad(call, shape, x, y);

  const int threads = threads_for(call, shape);
  const Index panels = ceil_div(call.tokens, kPanelTokens);
  const Index size = shape.chunk_rows(threads, panels), chunks = shape.chunks(size);
  const bool packs = call.tokens > kMostTokensInPlace || sizeof(T) != sizeof(float);
  const Index row_words = packed_words_per_row<T>(shape);
  const Index slabs = packs ? min(chunks, ceil_div(shape.padded_out() * row_words, kSlabWords)) : 1;

  const Index input_floats = Panel::floats(shape.padded_in());
  const Index own_floats =
      max(input_floats + Inputs<T>::scratch_floats(shape) + Panel::floats(kChunkRows),
          kPackingScratch<T>);
  float* workers = scratch(Slot::workers, threads * own_floats);
  const Index slab_rows = ceil_div(chunks, slabs) * min(size, shape.block_out);
  float* packed = packs ? scratch(Slot::shared, slab_rows * row_words) : nullptr;

  for (Index s = 0; s < slabs; ++s) {
    const Range slab = even_share(chunks, s, slabs);
    const Index first_row = shape.chunk(slab.begin, size).begin;
    const auto packed_for = [&](const Chunk& chunk) {
      return packs ? packed + (chunk.begin - first_row) * row_words : nullptr;
    };
    const Index parts = ceil_div(threads, slab.size());
    parallel_for(threads, packs ? slab.size() * parts : 0, [&](Index task, int worker) {
      const Chunk chunk = shape.chunk(slab.begin + task / parts, size);
      pack_chunk<T>(shape, chunk, task % parts, parts, packed_for(chunk),
                    workers + worker * own_floats);
    });

    // A task takes a run of (panel, chunk) pairs, and so transposes few panels.
    const Index units = panels * slab.size();
    const Index tasks = min(units, threads * min(max(panels / threads, 1), 16));
    parallel_for(threads, tasks, [&](Index task, int worker) {
      const Panel sums{workers + worker * own_floats, kChunkRows};
      const Panel panel{sums.data + Panel::floats(kChunkRows), shape.padded_in()};
      const Range share = even_share(units, task, tasks);
      for (Index unit = share.begin; unit < share.end;) {
        const Index index = unit / slab.size(), token = index * kPanelTokens;
        const Index tokens = min(kPanelTokens, call.tokens - token);
        load_panel(shape, x + token * shape.in, tokens, panel);
        const auto inputs = Inputs<T>::from(shape, panel, tokens, panel.data + input_floats);
        for (; unit < min(share.end, (index + 1) * slab.size()); ++unit) {
          const Chunk chunk = shape.chunk(slab.begin + unit % slab.size(), size);
          multiply_chunk(inputs, chunk, packed_for(chunk), tokens, sums);
          store_chunk(shape, chunk, sums, tokens, y + token * shape.out);
        }
      }
    });
  }
}

}  // namespace dyad::DYAD_ISA

// The fused feed-forward block. Its hidden activations never take memory that grows with the tokens.
#pragma once

#include "activation.h"
#include "product.h"

namespace dyad::DYAD_ISA {

constexpr Index kMostFusedWords = 4 * kSlabWords;  // packed weights of all the layers
constexpr Index kStageTokens = 512, kStageActivations = 1 << 14;

template <class T>
class Mlp {
 public:
  explicit Mlp(const Block& block)
      : block(block),
        gated(block.gate.weight != nullptr),
        up(block.up),
        gate(gated ? block.gate : block.up),
        down(block.down) {}

  void run(const Call& call, const T* x, T* y) const {
    const Index panels = ceil_div(call.tokens, kPanelTokens);
    // Whole panels go to threads, so they must divide nearly evenly. Both paths give the same bits.
    const bool divides = round_up(panels, call.threads) * 8 <= panels * 9;
    const Index words = (gated ? 2 : 1) * packed_words(up) + packed_words(down);
    if (call.tokens > kMostTokensInPlace && divides && words <= kMostFusedWords)
      run_by_panels(call, x, y);
    else
      run_in_stages(call, x, y);
  }

 private:
  static Index packed_words(const Shape& shape) {
    return shape.padded_out() * packed_words_per_row<T>(shape);
  }

  static float* chunk_of(float* packed, const Shape& shape, const Chunk& chunk) {
    return packed + chunk.begin * packed_words_per_row<T>(shape);
  }

  static T* from_token(void* kept, const Shape& shape, Index token) {
    return static_cast<T*>(kept) + token * shape.out;
  }

  // Each thread takes a panel through the whole block. Its hidden panel stays in its own cache,
  // already transposed for the down projection.
  void run_by_panels(const Call& call, const T* x, T* y) const {
    const int threads = threads_for(call, up);
    const Index up_words = packed_words(up), down_words = packed_words(down);
    float* packed_down = scratch(Slot::shared, down_words + (gated ? 2 : 1) * up_words);
    float *packed_up = packed_down + down_words, *packed_gate = packed_up + up_words;

    const Index hidden_rows = max(up.padded_out(), down.padded_in());
    const Index panel_floats = Panel::floats(kChunkRows + up.padded_in() + hidden_rows);
    const Index pair_floats = max(Inputs<T>::scratch_floats(up), Inputs<T>::scratch_floats(down));
    const Index own_floats = max(panel_floats + pair_floats, kPackingScratch<T>);
    float* workers = scratch(Slot::workers, threads * own_floats);

    const Index up_chunks = up.chunks(kChunkRows), down_chunks = down.chunks(kChunkRows);
    const Index chunks = down_chunks + (gated ? 2 : 1) * up_chunks;
    const Index parts = ceil_div(threads, down_chunks);
    parallel_for(threads, chunks * parts, [&](Index unit, int worker) {
      const Index task = unit / parts;
      const auto pack = [&](const Shape& shape, Index index, float* packed) {
        const Chunk chunk = shape.chunk(index, kChunkRows);
        pack_chunk<T>(shape, chunk, unit % parts, parts, chunk_of(packed, shape, chunk),
                      workers + worker * own_floats);
      };
      if (task < down_chunks) return pack(down, task, packed_down);
      if (task < down_chunks + up_chunks) return pack(up, task - down_chunks, packed_up);
      pack(gate, task - down_chunks - up_chunks, packed_gate);
    });

    parallel_for(threads, ceil_div(call.tokens, kPanelTokens), [&](Index index, int worker) {
      const Index token = index * kPanelTokens, tokens = min(kPanelTokens, call.tokens - token);
      const Panel sums{workers + worker * own_floats, kChunkRows};
      const Panel panel{sums.data + Panel::floats(sums.rows), up.padded_in()};
      const Panel hidden{panel.data + Panel::floats(panel.rows), hidden_rows};
      float* pairs = sums.data + panel_floats;

      load_panel(up, x + token * up.in, tokens, panel);
      const auto for_up = Inputs<T>::from(up, panel, tokens, pairs);
      const Inputs<T> for_gate{gate, for_up.panel};
      for (Index i = 0; i < up_chunks; ++i) {
        const Chunk chunk = up.chunk(i, kChunkRows);
        const Panel part = hidden.from_row(chunk.begin);
        multiply_chunk(for_up, chunk, chunk_of(packed_up, up, chunk), tokens, part);
        if (gated) multiply_chunk(for_gate, chunk, chunk_of(packed_gate, up, chunk), tokens, sums);
        if (block.kept_up) store_chunk(up, chunk, part, tokens, from_token(block.kept_up, up, token));
        if (block.kept_gate)
          store_chunk(gate, chunk, sums, tokens, from_token(block.kept_gate, gate, token));
        activate_panel(part, sums, chunk.size(), tokens);
      }
      zero_rows(hidden, {down.in, down.padded_in()}, tokens);

      const auto for_down = Inputs<T>::from(down, hidden, tokens, pairs);
      for (Index i = 0; i < down_chunks; ++i) {
        const Chunk chunk = down.chunk(i, kChunkRows);
        multiply_chunk(for_down, chunk, chunk_of(packed_down, down, chunk), tokens, sums);
        store_chunk(down, chunk, sums, tokens, y + token * down.out);
      }
    });
  }

  void activate_panel(const Panel& ups, const Panel& gates, Index rows, Index tokens) const {
    for (Index t = 0; t < tokens; t += kLanes)
      activate_rows<T>(block.activation, ups.at(0, t), gated ? gates.at(0, t) : nullptr, rows,
                       kTileWidth);
  }

  // All threads share each layer, a block of tokens at a time: for few tokens, or large weights.
  void run_in_stages(const Call& call, const T* x, T* y) const {
    const Index stages = ceil_div(call.tokens, kStageTokens);
    const Index floats = round_up(ceil_div(call.tokens, stages) * up.out, kLineFloats);
    float* buffer = scratch(Slot::hidden, (gated ? 2 : 1) * floats);
    T* hidden = reinterpret_cast<T*>(buffer);
    for (Index s = 0; s < stages; ++s) {
      const Range tokens = even_share(call.tokens, s, stages);
      const Call stage{call.dtype, call.threads, tokens.size()};
      T* ups = block.kept_up ? from_token(block.kept_up, up, tokens.begin) : hidden;
      T* gates = block.kept_gate ? from_token(block.kept_gate, gate, tokens.begin)
                                 : reinterpret_cast<T*>(buffer + floats);
      product(stage, up, x + tokens.begin * up.in, ups);
      if (gated) product(stage, gate, x + tokens.begin * up.in, gates);
      const Index count = tokens.size() * up.out;
      parallel_for(call.threads, ceil_div(count, kStageActivations), [&](Index task, int) {
        const Index i = task * kStageActivations;
        activate_all(block.activation, ups + i, gated ? gates + i : nullptr,
                     min(kStageActivations, count - i), hidden + i);
      });
      product(stage, down, hidden, y + tokens.begin * down.out);
    }
  }

  const Block& block;
  const bool gated;
  const Shape up, gate, down;
};

}  // namespace dyad::DYAD_ISA

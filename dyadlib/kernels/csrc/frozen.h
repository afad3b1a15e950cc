// Runs a frozen layer, or a block of them, a few dozen tokens at a time.
#pragma once

#include "activation.h"
#include "frozen_layer.h"

namespace dyad::DYAD_ISA {

constexpr Index kFrozenTokens = 16 * kTileRows;  // whose inputs stay in cache while the weights pass

template <class T, class Step>
class Frozen {
 public:
  explicit Frozen(const PackedBlock& block)
      : block(block),
        up(block.up),
        gate(block.gate ? block.gate : block.up),
        down(block.down ? block.down : block.up) {}

  void run(const Call& call, const T* x, T* y) const {
    const double weights = double(up.shape.weights()) / Step::kTerms;
    const int threads = weights * call.tokens < 4 * kLeastSharedWork ? 1 : call.threads;
    // With tokens enough, each thread takes its own through all the layers. Else they share each.
    const bool apart = call.tokens >= threads * kFrozenTokens;
    const Index teams = apart ? threads : 1, tiles = ceil_div(call.tokens, kTileRows);
    const Index batches = min(tiles, round_up(ceil_div(call.tokens, kFrozenTokens), teams));
    const Index team_floats = min(call.tokens, kFrozenTokens) * (input_pitch + sum_pitch);
    float* shared = scratch(Slot::shared, teams * team_floats);
    float* workers = scratch(Slot::workers, threads * worker_floats);
    parallel_for(teams, batches, [&](Index batch, int team) {
      const Range share = even_share(tiles, batch, batches);
      const Index first = share.begin * kTileRows;
      run_batch(apart ? 1 : threads, min(share.size() * kTileRows, call.tokens - first),
                x + first * up.shape.in, y + first * down.shape.out, shared + team * team_floats,
                workers + team * worker_floats);
    });
  }

 private:
  void run_batch(int threads, Index tokens, const T* x, T* y, float* shared, float* workers) const {
    float *inputs = shared, *hidden = inputs + tokens * up.input_pitch;
    float *sums = inputs + tokens * input_pitch, *gates = sums + tokens * up.sum_pitch;
    const auto for_each_token = [&](auto visit) {
      const Index tasks = min(threads, ceil_div(tokens, 2));
      parallel_for(threads, tasks, [&](Index task, int worker) {
        const Range share = even_share(tokens, task, tasks);
        for (Index t = share.begin; t < share.end; ++t) visit(t, workers + worker * worker_floats);
      });
    };
    const auto multiply = [&](const FrozenLayer<Step>& layer, const float* from, float* to) {
      const Index strips = layer.packed.strips, tasks = min(strips, threads > 1 ? 4 * threads : 1);
      parallel_for(threads, tasks, [&](Index task, int) {
        layer.multiply(even_share(strips, task, tasks), from, tokens, to);
      });
    };

    for_each_token([&](Index t, float* own) {
      up.prepare(x + t * up.shape.in, inputs + t * up.input_pitch, own);
    });
    multiply(up, inputs, sums);
    if (block.gate) multiply(gate, inputs, gates);
    if (block.down) {
      for_each_token([&](Index t, float* own) {
        float* other = own + row_floats;
        up.finish(inputs + t * up.input_pitch, sums + t * up.sum_pitch, own);
        if (block.gate) gate.finish(inputs + t * up.input_pitch, gates + t * gate.sum_pitch, other);
        activate_rows<T>(block.activation, own, block.gate ? other : nullptr,
                         ceil_div(up.shape.out, kLanes), kLanes);
        down.prepare(own, hidden + t * down.input_pitch, other);
      });
      multiply(down, inputs = hidden, sums);
    }
    for_each_token([&](Index t, float* own) {
      const Index out = down.shape.out;
      down.finish(inputs + t * down.input_pitch, sums + t * down.sum_pitch, own);
      for (Index k = 0; k < out; k += kLanes) store_first(y + t * out + k, load(own + k), out - k);
    });
  }

  const PackedBlock& block;
  const FrozenLayer<Step> up, gate, down;  // one that is absent repeats `up`
  const Index input_pitch = up.input_pitch + (block.down ? down.input_pitch : 0);
  const Index sum_pitch = max(up.sum_pitch + (block.gate ? gate.sum_pitch : 0), down.sum_pitch);
  const Index row_floats = round_up(max(up.shape.out, down.shape.out), kLineFloats);
  const Index worker_floats =
      row_floats +
      round_up(max(row_floats, max(up.scratch_floats(), down.scratch_floats())), kLineFloats);
};

}  // namespace dyad::DYAD_ISA

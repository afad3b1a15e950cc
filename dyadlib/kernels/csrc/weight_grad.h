// The gradients of the weight and the bias, summed over one block of tokens after another.
// Tiles take their scalars from the transposed output gradient, and their vectors from the inputs.
#pragma once

#include "few_tokens_grad.h"
#include "panel.h"

namespace dyad::DYAD_ISA {

constexpr Index kBlockWords = 256;   // tokens, or pairs of them, that a tile sums at a time
constexpr Index kTaskColumns = 192;  // so that a task's inputs stay in the second-level cache
constexpr Index kLeastTokensToSkipOverlap = 32;  // with fewer, copying it costs more

template <class T>
class WeightGrad {
 public:
  WeightGrad(int threads, Index tokens, const Shape& shape)
      : shape(shape),
        slices(shape),
        threads(threads),
        skips_overlap(tokens >= kLeastTokensToSkipOverlap),
        block_tokens(round_up(ceil_div(tokens, ceil_div(tokens, kMostTokens)), kLanes)),
        // Odd numbers of cache lines spread the rows and the groups over the cache's sets.
        row_pitch(block_tokens <= kLineFloats ? block_tokens : odd_lines(block_tokens)),
        group_pitch(odd_lines(block_tokens / kPerWord<T> * kTileWidth)),
        groups(ceil_div(shape.block_in, kTileWidth)),
        own_floats(round_up(2 * slices.floats() + slices.scratch_floats(), kLineFloats)) {}

  Index scratch_floats() const {
    return threads * own_floats + slices.count * groups * group_pitch +
           round_up(shape.padded_out() * row_pitch, kLineFloats);
  }

  void run(Index all_tokens, const T* x, const T* dy, const Gradients& into, float* memory) {
    gradients = into;
    workers = memory;
    inputs = workers + threads * own_floats;
    transposed = inputs + slices.count * groups * group_pitch;

    const Index parts = ceil_div(shape.block_in, kTaskColumns);
    const Index size = shape.chunk_rows(threads, parts), chunks = shape.chunks(size);
    for (Index first = 0; first < all_tokens; first += block_tokens) {
      const Index tokens = min(block_tokens, all_tokens - first);
      const bool accumulate = gradients.accumulate || first > 0;
      const Index per_copy = round_up(ceil_div(tokens, 4 * threads), 2);
      parallel_for(threads, chunks + ceil_div(tokens, per_copy), [&](Index task, int worker) {
        if (task < chunks)
          return transpose(shape.chunk(task, size), dy + first * shape.out, tokens, accumulate);
        const Index token = (task - chunks) * per_copy;
        copy_inputs(x + first * shape.in, {token, min(token + per_copy, tokens)}, worker);
      });
      parallel_for(threads, chunks * parts, [&](Index task, int) {
        const Chunk chunk = shape.chunk(task / parts, size);
        const Range part = even_share(groups, task % parts, parts);
        multiply(chunk, shape.u_rows(chunk), part, {0, 0}, tokens, accumulate);
        shape.for_each_v_rows(chunk, [&](const BlockRows& rows) {
          const Range skipped = skips_overlap ? shape.overlap(chunk.block, rows.block) : Range{};
          multiply(chunk, rows, part, skipped, tokens, accumulate);
        });
      });
    }
    if (skips_overlap)
      parallel_for(threads, chunks, [&](Index task, int) { copy_overlap(shape.chunk(task, size)); });
  }

 private:
  static constexpr Index kMostTokens = kBlockWords * kPerWord<T>;

  static Index odd_lines(Index floats) { return (ceil_div(floats, kLineFloats) | 1) * kLineFloats; }

  // Makes each of the chunk's outputs a row of tokens, whose sum is the bias's gradient.
  void transpose(const Chunk& chunk, const T* dy, Index tokens, bool accumulate) const {
    const Index real = min(chunk.end, shape.out) - chunk.begin;
    float* rows = transposed + chunk.begin * row_pitch;
    for (Index t = 0; t < tokens && real > 0; t += kLanes)
      transpose_in(dy + t * shape.out + chunk.begin, shape.out, tokens - t, real, rows + t,
                   row_pitch);
    for (Index r = 0; r < chunk.size(); ++r) {
      float* row = rows + r * row_pitch;
      if (r >= real) std::memset(row, 0, block_tokens * sizeof(float));
      if (r >= real || (!gradients.bias && !kPaired<T>)) continue;
      Vec sum{};
      for (Index t = 0; t < tokens; t += kLanes) {
        const Vec values = load(row + t);
        sum += values;
        if (kPaired<T>) store(reinterpret_cast<Bfloat16*>(row) + t, values);
      }
      if (float* bias = gradients.bias)
        bias[chunk.begin + r] = sum_lanes(sum) + (accumulate ? bias[chunk.begin + r] : 0.0f);
    }
  }

  // Lays the inputs out as (slices, groups of columns, tokens, kTileWidth).
  void copy_inputs(const T* x, Range tokens, int worker) const {
    float* first = workers + worker * own_floats;
    float *second = first + slices.floats(), *spare = second + slices.floats();
    for (Index t = tokens.begin; t < tokens.end; t += kPerWord<T>) {
      slices.fill(x + t * shape.in, first, spare);
      const bool has_second = kPaired<T> && t + 1 < tokens.end;
      if (has_second) slices.fill(x + (t + 1) * shape.in, second, spare);
      for (Index slice = 0; slice < slices.count; ++slice) {
        float* to = inputs + slice * groups * group_pitch + t / kPerWord<T> * kTileWidth;
        for (Index k = 0; k < slices.pitch; k += kLanes) {
          const Index at = slice * slices.pitch + k;
          Vec values = load(first + at);
          if (kPaired<T>) values = pair_up(values, has_second ? load(second + at) : Vec{});
          store(to + k / kTileWidth * group_pitch + k % kTileWidth, values);
        }
      }
    }
  }

  void multiply(const Chunk& chunk, const BlockRows& rows, Range part, Range skipped, Index tokens,
                bool accumulate) const {
    const Index width = shape.block_in;
    Operands operands;
    operands.segments[0] = {transposed + (chunk.begin + rows.offset) * row_pitch,
                            inputs + slices.read_by(rows) * groups * group_pitch, kTileWidth,
                            ceil_div(tokens, kPerWord<T>)};
    operands.count = 1;
    operands.scalar_pitch = rows.step * row_pitch;
    operands.out_pitch = width;
    operands.accumulate = accumulate;
    operands.bias = nullptr;
    const Range spared{round_up(skipped.begin, kLanes),
                       skipped.end == width ? width : skipped.end / kLanes * kLanes};

    for (Index r = 0; r < rows.count; r += kTileRows) {
      const Index count = min(kTileRows, rows.count - r);
      for (Index group = part.begin; group < part.end; ++group) {
        Range columns{group * kTileWidth, min((group + 1) * kTileWidth, width)};
        if (spared.begin <= columns.begin) columns.begin = max(columns.begin, spared.end);
        if (spared.end >= columns.end) columns.end = min(columns.end, spared.begin);
        if (columns.size() <= 0) continue;
        float* out = gradients.weight + shape.start(rows) + r * width + columns.begin;
        for (Index next = kTileRows; next < 2 * kTileRows; ++next)
          for (Index c = 0; c < kTileWidth; c += kLineFloats) prefetch(out, next * width + c);
        const Index offset = group * group_pitch + columns.begin % kTileWidth;
        if (columns.size() % kLanes == 0)
          run_tile<StepFor<T>, Layout::by_row>(count, columns.size() / kLanes, operands, r, offset,
                                               out);
        else
          multiply_edge(operands, r, count, columns.size(), offset, out);
      }
    }
  }

  // A tile whose last vector would overrun the rows goes through a buffer.
  static void multiply_edge(Operands operands, Index first_row, Index rows, Index columns,
                            Index offset, float* out) {
    alignas(64) float sums[kTileRows * kTileWidth] = {};
    const Index pitch = operands.out_pitch, bytes = columns * sizeof(float);
    operands.out_pitch = kTileWidth;
    for (Index r = 0; r < rows && operands.accumulate; ++r)
      std::memcpy(sums + r * kTileWidth, out + r * pitch, bytes);
    run_tile<StepFor<T>, Layout::by_row>(rows, ceil_div(columns, kLanes), operands, first_row,
                                         offset, sums);
    for (Index r = 0; r < rows; ++r) std::memcpy(out + r * pitch, sums + r * kTileWidth, bytes);
  }

  // Both copies of an overlapping entry have the same gradient.
  void copy_overlap(const Chunk& chunk) const {
    const float* u = gradients.weight + shape.start(shape.u_rows(chunk));
    shape.for_each_v_rows(chunk, [&](const BlockRows& rows) {
      const Range overlap = shape.overlap(chunk.block, rows.block);
      const Index origin = shape.u_column(chunk.block, rows.block), step = shape.u_column_step();
      for (Index q = 0; q < rows.count; ++q) {
        const float* from = u + (rows.offset + q * rows.step) * shape.block_in;
        float* to = gradients.weight + shape.start(rows) + q * shape.block_in;
        for (Index k = overlap.begin; k < overlap.end; ++k) to[k] = from[origin + k * step];
      }
    });
  }

  const Shape& shape;
  const Slices slices;
  const int threads;
  const bool skips_overlap;
  const Index block_tokens, row_pitch, group_pitch, groups, own_floats;
  Gradients gradients{};
  float *workers = nullptr, *inputs = nullptr, *transposed = nullptr;
};

// In a narrow layer, passing blocks between cores costs more than multiplying them. So each task
// sums a stretch of tokens alone. The stretches do not depend on the threads, nor does the result.
constexpr Index kNarrowWeights = 1 << 17, kLeastNarrowTokens = 64, kMostStretches = 32;

template <class T>
void narrow_weight_grad(const Call& call, const Shape& shape, const T* x, const T* dy,
                        const Gradients& gradients) {
  const Index stretches = min(max(call.tokens / kBlockWords, 2), kMostStretches);
  const Index pitch = round_up(shape.weights() + shape.out, kLineFloats);
  const WeightGrad<T> plan(1, ceil_div(call.tokens, stretches), shape);
  float* partial = scratch(Slot::shared, stretches * pitch);
  float* workers = scratch(Slot::workers, call.threads * plan.scratch_floats());
  parallel_for(threads_for(call, shape), stretches, [&](Index task, int worker) {
    const Range tokens = even_share(call.tokens, task, stretches);
    float* sums = partial + task * pitch;
    WeightGrad<T>(plan).run(tokens.size(), x + tokens.begin * shape.in,
                            dy + tokens.begin * shape.out, {sums, sums + shape.weights(), false},
                            workers + worker * plan.scratch_floats());
  });

  const auto add_up = [&](const float* first, Index count, float* total) {
    for (Index i = 0; total && i < count; i += kLanes) {
      Vec sum = gradients.accumulate ? load_first(total + i, count - i) : Vec{};
      for (Index s = 0; s < stretches; ++s) sum += load_first(first + s * pitch + i, count - i);
      store_first(total + i, sum, count - i);
    }
  };
  add_up(partial, shape.weights(), gradients.weight);
  add_up(partial + shape.weights(), shape.out, gradients.bias);
}

template <class T>
void weight_grad(const Call& call, const Shape& shape, const T* x, const T* dy,
                 const Gradients& gradients) {
  if (call.tokens <= kFewTokensOfGradients)
    return few_tokens_weight_grad(call, shape, x, dy, gradients);
  if (shape.weights() <= kNarrowWeights && call.tokens >= kLeastNarrowTokens)
    return narrow_weight_grad(call, shape, x, dy, gradients);
  WeightGrad<T> plan(threads_for(call, shape), call.tokens, shape);
  plan.run(call.tokens, x, dy, gradients, scratch(Slot::shared, plan.scratch_floats()));
}

}  // namespace dyad::DYAD_ISA

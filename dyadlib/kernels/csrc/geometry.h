// DYAD's pattern, as the kernels walk it. pattern.py defines it.
//
// The outputs are cut into chunks, each inside one of U's blocks. A chunk's rows meet one block of
// V if V writes contiguous slices, and else all n, in turn. Some of a V block's columns then repeat
// entries of U: those weights are added to U's, and V's product skips them.
#pragma once

#include "runtime.h"
#include "tile.h"

namespace dyad::DYAD_ISA {

// Whole tiles and whole vectors, also when dealt out to 2, 4 or 8 strided blocks.
constexpr Index kLeastChunkRows = 48, kChunkRows = 4 * kLeastChunkRows;

enum Half { kU, kV };

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

struct Chunk : Range {
  Index block;  // of U
};

// Consecutive rows of one block of U or V, and the rows of their chunk that they write.
struct BlockRows {
  Half half;
  Index block, first, count;
  Index offset, step;
};

struct Shape : Layer {
  Index block_in, block_out;
  Index row_step, column_step;  // in the stored weight

  explicit Shape(const Layer& layer)
      : Layer(layer),
        block_in(ceil_div(in, n)),
        block_out(ceil_div(out, n)),
        row_step(transposed ? 1 : block_in),
        column_step(transposed ? block_out : 1) {}

  Index padded_in() const { return n * block_in; }
  Index padded_out() const { return n * block_out; }
  Index weights() const { return 2 * n * block_in * block_out; }

  // The position of the rows' first weight.
  Index start(const BlockRows& rows) const {
    return (rows.half * n + rows.block) * block_in * block_out + rows.first * row_step;
  }

  Index chunks(Index size) const { return n * ceil_div(block_out, size); }

  Chunk chunk(Index index, Index size) const {
    const Index per_block = ceil_div(block_out, size), block = index / per_block;
    const Index begin = block * block_out + index % per_block * size;
    return {{begin, min(begin + size, (block + 1) * block_out)}, block};
  }

  // The largest chunks that give every thread several.
  Index chunk_rows(Index threads, Index repeats) const {
    Index size = kChunkRows;
    while (size > kLeastChunkRows && threads > 1 && chunks(size) * repeats < 2 * threads) size /= 2;
    return size;
  }

  BlockRows u_rows(const Chunk& chunk) const {
    return {kU, chunk.block, chunk.begin - chunk.block * block_out, chunk.size(), 0, 1};
  }

  template <class Visit>
  void for_each_v_rows(const Chunk& chunk, Visit visit) const {
    if (!strided_out) {
      BlockRows rows = u_rows(chunk);
      rows.half = kV;
      return visit(rows);
    }
    for (Index row = chunk.begin; row < min(chunk.begin + n, chunk.end); ++row)
      visit(BlockRows{kV, row % n, row / n, ceil_div(chunk.end - row, n), row - chunk.begin, n});
  }

  // The columns of V's block that read inputs which U's block reads too.
  Range overlap(Index u_block, Index v_block) const {
    if (!strided_in) return {0, u_block == v_block ? block_in : 0};
    return {ceil_div(u_block * block_in - v_block, n),
            ceil_div((u_block + 1) * block_in - v_block, n)};
  }

  // Column k of the overlap is U's column `u_column(...) + k * u_column_step()`.
  Index u_column(Index u_block, Index v_block) const {
    return strided_in ? v_block - u_block * block_in : 0;
  }
  Index u_column_step() const { return strided_in ? n : 1; }
};

// Waking the other threads takes about as long as this many vector multiply-adds.
constexpr Index kLeastSharedWork = 1 << 15;

inline int threads_for(const Call& call, const Shape& shape) {
  const double work = double(ceil_div(call.tokens, kLanes)) * double(shape.weights());
  return work < kLeastSharedWork ? 1 : call.threads;
}

// Tasks write disjoint outputs, and the order of a sum never depends on the threads. So the results
// are the same, bit for bit, on every run and for any number of threads.
template <class Body>
void parallel_for(int threads, Index tasks, const Body& body) {
  const TaskBody call = [](const void* context, Index task, int worker) {
    (*static_cast<const Body*>(context))(task, worker);
  };
  run_tasks(threads, tasks, call, &body);
}

inline Range even_share(Index items, Index part, Index parts) {
  const Index each = items / parts, spare = items % parts;
  return {part * each + min(part, spare), (part + 1) * each + min(part + 1, spare)};
}

}  // namespace dyad::DYAD_ISA

// Packing a chunk's weights, with the overlap merged, in the order in which the tiles read them.
// Nothing packed outlives a call: optimisers can change weights without leaving a trace.
#pragma once

#include "passes.h"
#include "shuffles.h"

namespace dyad::DYAD_ISA {

// A pass is packed a strip of rows at a time, which stays in cache while the overlap is added.
constexpr Index kStripRows = 8 * kTileRows;
template <class T>
constexpr Index kPackingScratch = kPaired<T> ? 2 * kStripRows * kPassDepth : 0;

// An upper bound, so that a chunk's place follows from its first row.
template <class T>
Index packed_words_per_row(const Shape& shape) {
  return 2 * ceil_div(shape.block_in, kPerWord<T>);
}

// to[k * rows + r] = from[r * pitch + k]
template <class T>
void interleave_rows(const T* from, Index pitch, Index rows, Index depth, float* to) {
  static_assert(kTileRows == 6);
  Index k = 0;
  for (; rows == kTileRows && k + 4 <= depth; k += 4) {
    Quad zipped[2][3];
    DYAD_UNROLL for (int pair = 0; pair < 3; ++pair) {
      const Quad upper = load<Quad>(from + 2 * pair * pitch + k);
      const Quad lower = load<Quad>(from + (2 * pair + 1) * pitch + k);
      zipped[0][pair] = shuffle<Zip<0>>(upper, lower);
      zipped[1][pair] = shuffle<Zip<1>>(upper, lower);
    }
    DYAD_UNROLL for (int half = 0; half < 2; ++half) {
      const Quad* z = zipped[half];
      float* out = to + (k + 2 * half) * kTileRows;
      store(out, shuffle<Halves<2, 0>>(z[0], z[1]));
      store(out + 4, shuffle<Halves<2, 0, 1>>(z[2], z[0]));
      store(out + 8, shuffle<Halves<2, 1>>(z[1], z[2]));
    }
  }
  for (; k < depth; ++k)
    for (Index r = 0; r < rows; ++r) to[k * rows + r] = widen(from[r * pitch + k]);
}

// to[k * rows + r] = from[k * pitch + r]
template <class T>
void copy_columns(const T* from, Index pitch, Index rows, Index depth, float* to) {
  for (Index k = 0; k < depth; ++k, to += rows) {
    const T* column = from + k * pitch;
    if (rows == kTileRows) {
      store(to, load<Quad>(column));
      store(to + 2, load<Quad>(column + 2));
    } else {
      for (Index r = 0; r < rows; ++r) to[r] = widen(column[r]);
    }
  }
}

// Some rows of a pass as float32 tiles, each (depth, rows).
struct Strip : Range {
  float* data;
  Index depth;

  Index tile_rows(Index row) const { return min(kTileRows, end - row); }
  float* tile(Index row) const { return data + (row - begin) * depth; }
};

template <class T>
void copy_piece(const Shape& shape, const Piece& piece, const Strip& strip, Index position) {
  const T* weights = static_cast<const T*>(shape.weight) + shape.start(piece.rows);
  const Index end = min(piece.columns.end, shape.block_in);
  // A transposed weight's cache lines span several tiles, so finish with a few before going on.
  const Index stride = shape.transposed ? 8 : end;
  for (Index k = piece.columns.begin; k < end; k += stride) {
    for (Index row = strip.begin; row < strip.end; row += kTileRows) {
      const Index rows = strip.tile_rows(row), depth = min(stride, end - k);
      const T* from = weights + row * shape.row_step + k * shape.column_step;
      float* to = strip.tile(row) + (position + k - piece.columns.begin) * rows;
      if (shape.transposed)
        copy_columns(from, shape.column_step, rows, depth, to);
      else
        interleave_rows(from, shape.row_step, rows, depth, to);
      if (k + depth == end && end < piece.columns.end)  // the empty half of the last pair
        std::memset(to + depth * rows, 0, rows * sizeof(float));
    }
  }
}

// Adds to a piece of U the weights of V that hold the same entries.
template <class T>
void merge_overlap(const Shape& shape, const Chunk& chunk, const Piece& piece, const Strip& strip,
                   Index position) {
  const Chunk part{{chunk.begin + strip.begin, chunk.begin + strip.end}, chunk.block};
  shape.for_each_v_rows(part, [&](const BlockRows& v) {
    const Range merged = merged_columns<T>(shape, chunk.block, v.block);
    const Index origin = shape.u_column(chunk.block, v.block), step = shape.u_column_step();
    const Index begin = max(merged.begin, ceil_div(piece.columns.begin - origin, step));
    const Index end = min(merged.end, ceil_div(piece.columns.end - origin, step));
    const Index shift = position + origin - piece.columns.begin;
    for (Index q = 0; q < v.count; ++q) {
      const Index row = strip.begin + v.offset + q * v.step, tile = row / kTileRows * kTileRows;
      const Index rows = strip.tile_rows(tile);
      const T* from = static_cast<const T*>(shape.weight) + shape.start(v) + q * shape.row_step;
      float* to = strip.tile(tile) + (row - tile);
      for (Index k = begin; k < end; ++k)
        to[(shift + k * step) * rows] += widen(from[k * shape.column_step]);
    }
  });
}

inline void pair_strip(const Strip& strip, float* to) {
  for (Index row = strip.begin; row < strip.end; row += kTileRows) {
    const Index rows = strip.tile_rows(row);
    const float* from = strip.tile(row);
    for (Index k = 0; k < strip.depth; k += 2, from += 2 * rows, to += rows) {
      if (rows == kTileRows) {
        store(to, pair_up(load<Quad>(from), load<Quad>(from + kTileRows)));
        store(to + 2, pair_up(load<Quad>(from + 2), load<Quad>(from + kTileRows + 2)));
        continue;
      }
      for (Index r = 0; r < rows; ++r) {
        const Quad word = pair_up(Quad{from[r]}, Quad{from[rows + r]});
        std::memcpy(to + r, &word, sizeof(float));
      }
    }
  }
}

// Packs every `parts`th strip, so that several threads can share a chunk.
template <class T>
void pack_chunk(const Shape& shape, const Chunk& chunk, Index part, Index parts, float* packed,
                float* unpaired) {
  Index turn = 0;
  for_each_pass<T>(shape, chunk, true, [&](const Pass& pass) {
    const Index rows = pass.rows().count;
    for (Index row = 0; row < rows; row += kStripRows) {
      const Range range{row, min(row + kStripRows, rows)};
      float* to = packed;
      packed += range.size() * pass.depth / kPerWord<T>;
      if (turn++ % parts != part) continue;
      const Strip strip{range, kPaired<T> ? unpaired : to, pass.depth};
      for (Index i = 0, position = 0; i < pass.count; position += pass.pieces[i++].columns.size()) {
        const Piece& piece = pass.pieces[i];
        copy_piece<T>(shape, piece, strip, position);
        if (piece.rows.half == kU) merge_overlap<T>(shape, chunk, piece, strip, position);
      }
      if (kPaired<T>) pair_strip(strip, to);
    }
  });
}

}  // namespace dyad::DYAD_ISA

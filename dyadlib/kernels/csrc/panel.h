// Panels: a few dozen tokens, transposed so that a vector holds one feature of several tokens.
// There DYAD's permutations cost nothing, since they only choose which rows to read and write.
#pragma once

#include "geometry.h"
#include "shuffles.h"

namespace dyad::DYAD_ISA {

constexpr Index kPanelTokens = kTileWidth < 32 ? 32 : kTileWidth;
constexpr Index kPanelGroups = kPanelTokens / kTileWidth;

// (groups, rows, kTileWidth) floats: each group of tokens is as wide as a tile.
struct Panel {
  float* data;
  Index rows;

  static Index floats(Index rows) { return rows * kPanelTokens; }
  Index group_pitch() const { return rows * kTileWidth; }
  Panel from_row(Index row) const { return {data + row * kTileWidth, rows}; }

  float* at(Index row, Index token) const {
    return data + token / kTileWidth * group_pitch() + row * kTileWidth + token % kTileWidth;
  }
};

// to[c * to_pitch + r] = from[r * from_pitch + c], for up to a vector of rows; zero for the rest.
template <class T>
void transpose_in(const T* from, Index from_pitch, Index rows, Index columns, float* to,
                  Index to_pitch) {
  Index c = 0;
  for (; rows >= kLanes && c + kLanes <= columns; c += kLanes) {
    Vec square[kLanes];
    DYAD_UNROLL for (int r = 0; r < kLanes; ++r) square[r] = load(from + r * from_pitch + c);
    transpose_square(square);
    DYAD_UNROLL for (int i = 0; i < kLanes; ++i) store(to + (c + i) * to_pitch, square[i]);
  }
  for (; c < columns; c += kLanes) {
    Vec square[kLanes];
    for (int r = 0; r < kLanes; ++r)
      square[r] = r < rows ? load_first(from + r * from_pitch + c, columns - c) : Vec{};
    transpose_square(square);
    for (Index i = 0; i < min(kLanes, columns - c); ++i) store(to + (c + i) * to_pitch, square[i]);
  }
}

inline void zero_rows(const Panel& panel, Range rows, Index tokens) {
  for (Index t = 0; t < tokens; t += kLanes)
    for (Index row = rows.begin; row < rows.end; ++row) store(panel.at(row, t), Vec{});
}

template <class T>
void load_panel(const Shape& shape, const T* x, Index tokens, const Panel& panel) {
  for (Index t = 0; t < tokens; t += kLanes)
    transpose_in(x + t * shape.in, shape.in, tokens - t, shape.in, panel.at(0, t), kTileWidth);
  zero_rows(panel, {shape.in, shape.padded_in()}, tokens);
}

// Writes a chunk's outputs to their columns of y, but for the surplus ones.
template <class T>
void store_chunk(const Shape& shape, const Chunk& chunk, const Panel& panel, Index tokens, T* y) {
  const Index columns = min(chunk.end, shape.out) - chunk.begin, pitch = shape.out;
  for (Index t = 0; t < tokens && columns > 0; t += kLanes) {
    const float* from = panel.at(0, t);
    T* to = y + t * pitch + chunk.begin;
    Index c = 0;
    for (; t + kLanes <= tokens && c + kLanes <= columns; c += kLanes) {
      Vec square[kLanes];
      DYAD_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(from + (c + i) * kTileWidth);
      transpose_square(square);
      DYAD_UNROLL for (int r = 0; r < kLanes; ++r) store(to + r * pitch + c, square[r]);
    }
    for (; c < columns; c += kLanes) {
      Vec square[kLanes];
      for (int i = 0; i < kLanes; ++i)
        square[i] = c + i < columns ? load(from + (c + i) * kTileWidth) : Vec{};
      transpose_square(square);
      for (Index r = 0; r < min(kLanes, tokens - t); ++r)
        store_first(to + r * pitch + c, square[r], columns - c);
    }
  }
}

// A layer's inputs as the tiles read them: the panel itself, or a copy of each slice in pairs.
template <class T>
struct Inputs {
  const Shape& shape;
  Panel panel;

  static Index words(const Shape& shape) { return ceil_div(shape.block_in, kPerWord<T>); }
  static Index slices(const Shape& shape) { return shape.strided_in ? 2 * shape.n : shape.n; }

  static Index scratch_floats(const Shape& shape) {
    return kPaired<T> ? Panel::floats(slices(shape) * words(shape)) : 0;
  }

  static Inputs from(const Shape& shape, const Panel& panel, Index tokens, float* scratch) {
    if (!kPaired<T>) return {shape, panel};
    const Panel pairs{scratch, slices(shape) * words(shape)};
    for (Index t = 0; t < tokens; t += kLanes) {
      for (Index slice = 0; slice < slices(shape); ++slice) {
        const bool strided = slice >= shape.n;
        const float* from = panel.at(strided ? slice - shape.n : slice * shape.block_in, t);
        const Index pitch = (strided ? shape.n : 1) * kTileWidth;
        float* to = pairs.at(slice * words(shape), t);
        for (Index k = 0; k < shape.block_in; k += 2, to += kTileWidth) {
          const Vec second = k + 1 < shape.block_in ? load(from + (k + 1) * pitch) : Vec{};
          store(to, pair_up(load(from + k * pitch), second));
        }
      }
    }
    return {shape, pairs};
  }

  Segment segment(const float* scalars, const BlockRows& rows, Range columns) const {
    const bool strided = rows.half == kV && shape.strided_in;
    const Index depth = columns.size() / kPerWord<T>;
    if (strided && !kPaired<T>)
      return {scalars, panel.at(columns.begin * shape.n + rows.block, 0), shape.n * kTileWidth,
              depth};
    const Index slice = (strided ? shape.n : 0) + rows.block;
    return {scalars, panel.at(slice * words(shape) + columns.begin / kPerWord<T>, 0), kTileWidth,
            depth};
  }
};

}  // namespace dyad::DYAD_ISA

// One token's inputs, laid out as the blocks of U and V read them.
#pragma once

#include "geometry.h"
#include "shuffles.h"

namespace dyad::DYAD_ISA {

// The n contiguous slices and, if V reads them, the n strided ones, each padded to whole vectors.
struct Slices {
  const Shape& shape;
  Index pitch, count;

  explicit Slices(const Shape& shape)
      : shape(shape),
        pitch(round_up(shape.block_in, kLanes)),
        count(shape.strided_in ? 2 * shape.n : shape.n) {}

  Index floats() const { return count * pitch; }
  Index scratch_floats() const { return shape.n * pitch; }

  Index read_by(const BlockRows& rows) const {
    return (rows.half == kV && shape.strided_in ? shape.n : 0) + rows.block;
  }

  template <class T>
  void fill(const T* x, float* slices, float* scratch) const {
    const Index n = shape.n, width = shape.block_in;
    for (Index i = 0; i < n; ++i) {
      const Index real = min(width, shape.in - i * width);
      for (Index k = 0; k < pitch; k += kLanes)
        store(slices + i * pitch + k, k < real ? load_first(x + i * width + k, real - k) : Vec{});
    }
    if (!shape.strided_in) return;
    const float* row = slices;  // already the padded row, unless the slices have gaps between them
    if (pitch != width) {
      for (Index k = 0; k < n * pitch; k += kLanes)
        store(scratch + k, k < shape.in ? load_first(x + k, shape.in - k) : Vec{});
      row = scratch;
    }
    split_strided(row, n, pitch, slices + n * pitch, pitch);
  }

  // One token after another, followed by the scratch.
  template <class T>
  void fill_all(const T* x, Index tokens, float* slices) const {
    for (Index t = 0; t < tokens; ++t)
      fill(x + t * shape.in, slices + t * floats(), slices + tokens * floats());
  }
};

}  // namespace dyad::DYAD_ISA

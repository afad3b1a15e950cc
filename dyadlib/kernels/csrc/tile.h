// The register tile, where nearly all the time goes: a few rows of sums, each a few vectors wide.
// Every step broadcasts one scalar for each row and multiplies it by the step's vectors.
#pragma once

#include "multiply.h"

namespace dyad::DYAD_ISA {

constexpr int kTileRows = 6;
constexpr int kTileWidth = kTileVectors * kLanes;
constexpr int kMaxSegments = 3;
constexpr int kPrefetchedFloats = 2048;

// Where the scalar of row r at step k lies.
enum class Layout {
  packed,    // scalars[k * rows + r], running on from one segment into the next
  by_row,    // scalars[r * pitch + k]
  by_depth,  // scalars[k * pitch + r]
  by_token,  // as by_row, where the vectors are weights that come from memory, in order
};

// A stretch of the sum. Several in a row share the registers, so skipping the overlap is free.
struct Segment {
  const float* scalars;
  const float* vectors;
  Index vector_pitch, depth;
};

struct Operands {
  Segment segments[kMaxSegments];
  int count;
  Index scalar_pitch;  // for packed scalars, the depth of all segments together
  Index out_pitch;
  bool accumulate;    // start from what `out` holds,
  const float* bias;  // else from one value a row, or if null from zero
};

template <class Step, Layout L, int Rows, int Vectors>
void tile(const Operands& operands, Index first_row, Index vector_offset, float* out) {
  const Index pitch = operands.scalar_pitch, out_pitch = operands.out_pitch;
  Vec sums[Rows][Vectors];
  DYAD_UNROLL for (int r = 0; r < Rows; ++r) {
    const Vec start = splat(operands.bias ? operands.bias[first_row + r] : 0.0f);
    DYAD_UNROLL for (int v = 0; v < Vectors; ++v)
      sums[r][v] = operands.accumulate ? load(out + r * out_pitch + v * kLanes) : start;
  }

  constexpr bool kInRows = L == Layout::by_row || L == Layout::by_token;
  const Index row_step = kInRows ? pitch : 1;
  const Index depth_step = kInRows ? 1 : L == Layout::packed ? Rows : pitch;
  const Index scalar_offset = L == Layout::by_depth ? first_row : first_row * pitch;
  const float* scalars = operands.segments[0].scalars + scalar_offset;
  for (int s = 0; s < operands.count; ++s) {
    const Segment& segment = operands.segments[s];
    if (L != Layout::packed) scalars = segment.scalars + scalar_offset;
    const float* vectors = segment.vectors + vector_offset;
    const Index depth = segment.depth;
    const Index vector_pitch = L == Layout::by_token ? Vectors * Step::kFloats : segment.vector_pitch;
#pragma GCC unroll 4
    for (Index k = 0; k < depth; ++k) {
      Vec loaded[Vectors];
      DYAD_UNROLL for (int v = 0; v < Vectors; ++v)
        loaded[v] = Step::vector(vectors + k * vector_pitch + v * Step::kFloats);
      // One row that only streams whole vectors is quicker with the hardware's prefetcher alone.
      if constexpr (L == Layout::by_token && (Rows > 1 || Step::kFloats < kLanes))
        DYAD_UNROLL for (int ahead = 0; ahead < Vectors * Step::kFloats; ahead += kLineFloats)
          prefetch(vectors, k * vector_pitch + ahead + kPrefetchedFloats);
      DYAD_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec repeated = Step::scalar(scalars + k * depth_step + r * row_step);
        DYAD_UNROLL for (int v = 0; v < Vectors; ++v)
          sums[r][v] = Step::add_product(repeated, loaded[v], sums[r][v]);
      }
    }
    if (L == Layout::packed) scalars += depth * Rows;
  }

  DYAD_UNROLL for (int r = 0; r < Rows; ++r)
    DYAD_UNROLL for (int v = 0; v < Vectors; ++v)
      store(out + r * out_pitch + v * kLanes, sums[r][v]);
}

// Runs the tile of this size: the full one, or a smaller one at an edge.
template <class Step, Layout L, int Rows = kTileRows, int Vectors = kTileVectors>
DYAD_INLINE void run_tile(Index rows, Index vectors, const Operands& operands, Index first_row,
                          Index vector_offset, float* out) {
  if constexpr (Rows > 1 && Vectors == kTileVectors)
    if (rows < Rows)
      return run_tile<Step, L, Rows - 1>(rows, vectors, operands, first_row, vector_offset, out);
  if constexpr (Vectors > 1)
    if (vectors < Vectors)
      return run_tile<Step, L, Rows, Vectors - 1>(rows, vectors, operands, first_row,
                                                  vector_offset, out);
  tile<Step, L, Rows, Vectors>(operands, first_row, vector_offset, out);
}

}  // namespace dyad::DYAD_ISA

// The order of a chunk's work. Packing and multiplying both follow it.
#pragma once

#include "geometry.h"

namespace dyad::DYAD_ISA {

// The most words that one pass sums, so that the inputs which its tiles reread stay in cache.
constexpr Index kPassDepth = 384;

struct Piece {
  BlockRows rows;
  Range columns;
};

// Columns of U or V that add to the same rows, in one visit to the registers.
struct Pass {
  Piece pieces[kMaxSegments];
  int count;
  Index depth;  // all the pieces' columns
  bool accumulate;

  const BlockRows& rows() const { return pieces[0].rows; }
};

// The part of the overlap that is merged: whole words of V's columns.
template <class T>
Range merged_columns(const Shape& shape, Index u_block, Index v_block) {
  const Range overlap = shape.overlap(u_block, v_block);
  const Index begin = round_up(overlap.begin, kPerWord<T>);
  return {begin, max(begin, overlap.end / kPerWord<T> * kPerWord<T>)};
}

template <class T, class Visit>
void cut_into_passes(const Piece* pieces, int count, bool accumulate, Visit& visit) {
  Index left = 0;
  for (int i = 0; i < count; ++i) left += pieces[i].columns.size();
  if (left == 0) return;
  const Index depth =
      round_up(ceil_div(left, ceil_div(left, kPassDepth * kPerWord<T>)), kPerWord<T>);
  Pass pass{{}, 0, 0, accumulate};
  for (int i = 0; i < count; ++i) {
    for (Range rest = pieces[i].columns; rest.size() > 0;) {
      const Index taken = min(rest.size(), depth - pass.depth);
      pass.pieces[pass.count++] = {pieces[i].rows, {rest.begin, rest.begin + taken}};
      pass.depth += taken, rest.begin += taken, left -= taken;
      if (pass.depth < depth && left > 0) continue;
      visit(pass);
      pass.count = 0, pass.depth = 0, pass.accumulate = true;
    }
  }
}

template <class T, class Visit>
void for_each_pass(const Shape& shape, const Chunk& chunk, bool merged, Visit visit) {
  const Index width = round_up(shape.block_in, kPerWord<T>);
  const Piece u{shape.u_rows(chunk), {0, width}};
  if (shape.strided_out) cut_into_passes<T>(&u, 1, false, visit);
  shape.for_each_v_rows(chunk, [&](const BlockRows& rows) {
    Range skipped = merged_columns<T>(shape, chunk.block, rows.block);
    if (!merged || skipped.size() == 0) skipped = {width, width};
    const Piece pieces[] = {u, {rows, {0, skipped.begin}}, {rows, {skipped.end, width}}};
    if (shape.strided_out)
      cut_into_passes<T>(pieces + 1, 2, true, visit);
    else
      cut_into_passes<T>(pieces, 3, false, visit);
  });
}

}  // namespace dyad::DYAD_ISA

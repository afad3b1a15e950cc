// What the Python module asks of a kernel. Plain data only: this header is shared by code that is
// compiled for different instruction sets, and the linker may keep any copy of an inline function.
#pragma once

#include <cstdint>

namespace dyad {

using Index = std::int64_t;

enum class Dtype { float32, bfloat16 };
enum class Activation { relu, gelu, gelu_tanh, silu };

// Every tensor is contiguous, has the call's dtype and has no dimension of size 0.
struct Call {
  Dtype dtype;
  int threads;
  Index tokens;
};

struct Layer {
  const void* weight;  // (2n, out / n, in / n), sizes rounded up
  const void* bias;    // (out), or null
  Index in, out, n;
  bool strided_in, strided_out;
  bool transposed;  // the weight is stored as (2n, in / n, out / n), for the input gradient: no bias
};

// Gradients are float32 whatever the call's dtype, because they are summed over blocks of tokens.
struct Gradients {
  float* weight;
  float* bias;      // or null
  bool accumulate;  // add to what they hold
};

// down(activation(up(x))), or with a gate, down(activation(gate(x)) * up(x)).
struct Block {
  Layer up, gate, down;  // without a gate, its weight is null
  Activation activation;
  void *kept_up, *kept_gate;  // where to leave up(x) and gate(x) for the backward pass, or null
};

// The start of a frozen layer's memory, as packing.py writes it. Each `_at` is an offset in bytes.
struct Packed {
  struct Columns {
    Index slice, first, count;
  };
  // Up to a tile's width of sums, which read the same inputs.
  struct Strip {
    Index first_sum, width, weights_at;
    Columns reads[3];
  };

  Index in, out, n, strided_in, is_int8;
  Index strips, sums;
  Index sources;  // how many sums make an output, or 0 if the sums are the outputs, in order
  Index strips_at, sources_at, bias_at, scales_at, totals_at, weights_at;
};

// As Block, or `up` alone. The layers are all int8 or none is, and the gate has up's pattern.
struct PackedBlock {
  const Packed *up, *gate, *down;
  Activation activation;
};

// What packing.py must know of an instruction set.
struct TileShape {
  int lanes, width, bfloat16_terms, int8_terms;
};

struct Kernels {
  void (*product)(const Call&, const Layer&, const void* x, void* y);
  void (*weight_grad)(const Call&, const Layer&, const void* x, const void* dy, const Gradients&);
  void (*mlp)(const Call&, const Block&, const void* x, void* y);
  void (*frozen)(const Call&, const PackedBlock&, const void* x, void* y);
  TileShape tile;
};

}  // namespace dyad

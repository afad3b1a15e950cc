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

struct Kernels {
  void (*product)(const Call&, const Layer&, const void* x, void* y);
  void (*weight_grad)(const Call&, const Layer&, const void* x, const void* dy, const Gradients&);
  void (*mlp)(const Call&, const Block&, const void* x, void* y);
};

}  // namespace dyad

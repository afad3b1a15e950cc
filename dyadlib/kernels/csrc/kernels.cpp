// Compiled once for each instruction set, with DYAD_ISA naming its namespace.
#include "frozen.h"
#include "mlp.h"
#include "product.h"
#include "weight_grad.h"

namespace dyad::DYAD_ISA {
namespace {

// Calls run(T{}) with the type of the call's elements.
template <class Run>
void with_element_type(const Call& call, Run run) {
  if (call.dtype == Dtype::bfloat16) return run(Bfloat16{});
  run(float{});
}

void any_product(const Call& call, const Layer& layer, const void* x, void* y) {
  with_element_type(call, [&](auto element) {
    using T = decltype(element);
    product(call, Shape(layer), static_cast<const T*>(x), static_cast<T*>(y));
  });
}

void any_weight_grad(const Call& call, const Layer& layer, const void* x, const void* dy,
                     const Gradients& gradients) {
  with_element_type(call, [&](auto element) {
    using T = decltype(element);
    weight_grad(call, Shape(layer), static_cast<const T*>(x), static_cast<const T*>(dy), gradients);
  });
}

void any_mlp(const Call& call, const Block& block, const void* x, void* y) {
  with_element_type(call, [&](auto element) {
    using T = decltype(element);
    Mlp<T>(block).run(call, static_cast<const T*>(x), static_cast<T*>(y));
  });
}

void any_frozen(const Call& call, const PackedBlock& block, const void* x, void* y) {
  with_element_type(call, [&](auto element) {
    using T = decltype(element);
    using Step = std::conditional_t<sizeof(T) == 2 && !kPaired<T>, Widened, StepFor<T>>;
    if (block.up->is_int8)
      Frozen<T, Bytes>(block).run(call, static_cast<const T*>(x), static_cast<T*>(y));
    else
      Frozen<T, Step>(block).run(call, static_cast<const T*>(x), static_cast<T*>(y));
  });
}

}  // namespace

extern const Kernels kernels;
const Kernels kernels = {any_product, any_weight_grad, any_mlp, any_frozen,
                         {kLanes, kTileWidth, kPerWord<Bfloat16>, Bytes::kTerms}};

}  // namespace dyad::DYAD_ISA

// Runs one build of the kernels, with no Python, against plain loops in double precision.
// Every tensor and every scratch buffer is allocated at its exact size, so a sanitizer sees any overrun.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "runtime.h"

namespace dyad {
namespace DYAD_ISA {
extern const Kernels kernels;
}

// A runtime that hides nothing: fresh scratch full of NaN, and a thread for each worker.
void run_tasks(int threads, Index tasks, TaskBody body, const void* context) {
  std::vector<std::thread> workers;
  for (int worker = 0; worker < threads; ++worker)
    workers.emplace_back([=] {
      for (Index task = worker; task < tasks; task += threads) body(context, task, worker);
    });
  for (std::thread& worker : workers) worker.join();
}

float* scratch(Slot slot, Index floats) {
  static std::vector<float> buffers[3];
  return (buffers[static_cast<int>(slot)] = std::vector<float>(floats, NAN)).data();
}
}  // namespace dyad

namespace {
using namespace dyad;
using Values = std::vector<double>;

std::mt19937 generator(0);
Index between(Index least, Index most) { return least + generator() % (most - least + 1); }

struct Tensor {
  Index width;  // of an element: bfloat16 is the high half of a float32
  std::vector<char> bytes;

  Tensor(Dtype dtype, Index count, double scale)
      : width(dtype == Dtype::float32 ? 4 : 2), bytes(count * width) {
    for (Index i = 0; i < count; ++i) {
      const float value = scale * between(-10000, 10000) / 10000;
      std::memcpy(&bytes[i * width], reinterpret_cast<const char*>(&value) + 4 - width, width);
    }
  }

  void* data() { return bytes.data(); }

  Values values() const {
    Values all;
    for (std::size_t i = 0; i < bytes.size(); i += width) {
      float value = 0;
      std::memcpy(reinterpret_cast<char*>(&value) + 4 - width, &bytes[i], width);
      all.push_back(value);
    }
    return all;
  }
};

struct RandomLayer {
  Index in, out, n, a, b;
  int variant;  // IT, OT, DT
  Tensor weight, bias;

  RandomLayer(Dtype dtype, Index in, Index out, Index n, int variant)
      : in(in),
        out(out),
        n(n),
        a((in + n - 1) / n),
        b((out + n - 1) / n),
        variant(variant),
        weight(dtype, 2 * n * a * b, 1 / std::sqrt(a)),
        bias(dtype, out, 1) {}

  Layer forward() { return {weight.data(), bias.data(), in, out, n, variant != 1, variant != 0, false}; }
  Layer backward() { return {weight.data(), nullptr, out, in, n, variant != 0, variant != 1, true}; }

  // Calls visit(weight, input, output) with the positions that each token's products join.
  template <class Visit>
  void for_each_product(Index tokens, Visit visit) const {
    for (Index w = 0; w < 2 * n * a * b; ++w) {
      const Index block = w / (a * b) % n, r = w / a % b, k = w % a;
      const bool in_v = w >= n * a * b;
      const Index i = in_v && variant != 1 ? k * n + block : block * a + k;
      const Index o = in_v && variant != 0 ? r * n + block : block * b + r;
      for (Index t = 0; t < tokens && i < in && o < out; ++t) visit(w, t * in + i, t * out + o);
    }
  }

  Values apply(const Values& x) const {
    const Index tokens = x.size() / in;
    const Values weights = weight.values(), biases = bias.values();
    Values y(tokens * out);
    for (Index i = 0; i < tokens * out; ++i) y[i] = biases[i % out];
    for_each_product(tokens, [&](Index w, Index i, Index o) { y[o] += weights[w] * x[i]; });
    return y;
  }
};

int checks = 0;

void expect_near(const char* what, const Tensor& tensor, const Values& expected) {
  double scale = 1;
  for (double value : expected) scale = std::fmax(scale, std::fabs(value));
  const double tolerance = (tensor.width == 4 ? 2e-5 : 2e-2) * scale;
  const Values got = tensor.values();
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (std::fabs(got[i] - expected[i]) <= tolerance) continue;
    std::printf("check %d, %s[%zu]: got %g, expected %g\n", checks, what, i, got[i], expected[i]);
    std::exit(1);
  }
  ++checks;
}

void check_layer(const Call& call, RandomLayer layer) {
  const Index tokens = call.tokens;
  Tensor x(call.dtype, tokens * layer.in, 1), dy(call.dtype, tokens * layer.out, 1);
  Tensor y(call.dtype, tokens * layer.out, NAN), dx(call.dtype, tokens * layer.in, NAN);
  const bool accumulate = between(0, 1);
  Tensor dw(Dtype::float32, 2 * layer.n * layer.a * layer.b, accumulate ? 0 : NAN);
  Tensor db(Dtype::float32, layer.out, accumulate ? 0 : NAN);
  DYAD_ISA::kernels.product(call, layer.forward(), x.data(), y.data());
  DYAD_ISA::kernels.product(call, layer.backward(), dy.data(), dx.data());
  const Gradients gradients{static_cast<float*>(dw.data()), static_cast<float*>(db.data()), accumulate};
  for (int i = 0; i <= accumulate; ++i)
    DYAD_ISA::kernels.weight_grad(call, layer.forward(), x.data(), dy.data(), gradients);

  const Values xs = x.values(), dys = dy.values(), weights = layer.weight.values();
  Values of_x(xs.size()), of_weight(weights.size()), of_bias(layer.out);
  layer.for_each_product(tokens, [&](Index w, Index i, Index o) {
    of_x[i] += weights[w] * dys[o];
    of_weight[w] += (1 + accumulate) * xs[i] * dys[o];
  });
  for (Index i = 0; i < tokens * layer.out; ++i) of_bias[i % layer.out] += (1 + accumulate) * dys[i];
  expect_near("output", y, layer.apply(xs));
  expect_near("input gradient", dx, of_x);
  expect_near("weight gradient", dw, of_weight);
  expect_near("bias gradient", db, of_bias);
}

double activate(Activation activation, double x) {
  if (activation == Activation::relu) return std::fmax(x, 0);
  if (activation == Activation::gelu) return x * (1 + std::erf(x / std::sqrt(2))) / 2;
  if (activation == Activation::silu) return x / (1 + std::exp(-x));
  return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
}

void check_block(const Call& call, RandomLayer up) {
  RandomLayer gate(call.dtype, up.in, up.out, up.n, up.variant);
  RandomLayer down(call.dtype, up.out, between(1, 90), between(1, 8), between(0, 2));
  Tensor x(call.dtype, call.tokens * up.in, 1), y(call.dtype, call.tokens * down.out, NAN);
  Tensor ups(call.dtype, call.tokens * up.out, NAN), gates = ups;
  const bool gated = between(0, 1), keeps = between(0, 1);
  const Block block{up.forward(), gated ? gate.forward() : Layer{}, down.forward(),
                    static_cast<Activation>(between(0, 3)), keeps ? ups.data() : nullptr,
                    keeps && gated ? gates.data() : nullptr};
  DYAD_ISA::kernels.mlp(call, block, x.data(), y.data());

  Values hidden = up.apply(x.values());
  const Values activated = gated ? gate.apply(x.values()) : hidden;
  if (block.kept_up) expect_near("kept up", ups, hidden);
  if (block.kept_gate) expect_near("kept gate", gates, activated);
  for (std::size_t i = 0; i < hidden.size(); ++i)
    hidden[i] = activate(block.activation, activated[i]) * (gated ? hidden[i] : 1);
  expect_near("block", y, down.apply(hidden));
}

void check(Dtype dtype, Index tokens, Index in, Index out, Index n) {
  const Call call{dtype, static_cast<int>(between(1, 3)), tokens};
  const RandomLayer layer(dtype, in, out, n, between(0, 2));
  check_layer(call, layer);
  check_block(call, layer);
}

std::vector<char> read(const std::string& name) {
  std::ifstream file(name, std::ios::binary);
  const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  return {bytes.begin(), bytes.end()};  // with no spare capacity
}

// Python packs frozen layers, so test_builds.py leaves them in a folder, and checks the outputs.
void run_frozen(const std::string& folder) {
  std::ifstream cases(folder + "/cases");
  Index dtype, threads, tokens, activation, bytes;
  for (std::string name; cases >> name >> dtype >> threads >> tokens >> activation >> bytes;) {
    name = folder + "/" + name;
    const auto x = read(name + ".x"), up = read(name + ".up"), gate = read(name + ".gate"),
               down = read(name + ".down");
    const auto packed = [](const std::vector<char>& memory) {
      return memory.empty() ? nullptr : reinterpret_cast<const Packed*>(memory.data());
    };
    std::vector<char> y(bytes);
    DYAD_ISA::kernels.frozen({static_cast<Dtype>(dtype), static_cast<int>(threads), tokens},
                             {packed(up), packed(gate), packed(down), static_cast<Activation>(activation)},
                             x.data(), y.data());
    std::ofstream(name + ".y", std::ios::binary).write(y.data(), bytes);
  }
}
}  // namespace

int main(int count, char** arguments) {
  if (count > 1) return run_frozen(arguments[1]), 0;
  for (int round = 0; round < 20; ++round) {
    for (Dtype dtype : {Dtype::float32, Dtype::bfloat16}) {
      check(dtype, between(1, 13), between(1, 300), between(1, 300), between(1, 9));
      check(dtype, between(1, 140), between(1, 100), between(1, 100), between(1, 20));
      check(dtype, 64 * between(1, 3), 16 * between(1, 8), 16 * between(1, 8), 1 << between(0, 3));
      check(dtype, between(250, 1100), between(1, 20), between(1, 40), between(1, 4));
      check(dtype, between(1, 90), between(700, 2000), between(1, 14), between(1, 3));
      check(dtype, between(1, 90), between(1, 14), between(400, 2000), between(1, 5));
    }
  }
  check(Dtype::bfloat16, 13, 2103, 2290, 2);  // several slabs
  const TileShape& tile = DYAD_ISA::kernels.tile;
  std::printf("%d checks passed, with the tile %d %d %d %d\n", checks, tile.lanes, tile.width,
              tile.bfloat16_terms, tile.int8_terms);
}

// What bounds the kernels on one core: the peak rate of multiply-adds, each kernel's share of it,
// its scratch memory, and how evenly its tasks would divide among 64 cores.
//
//   S=dyadlib/kernels/csrc
//   g++ -std=c++17 -O2 -march=native -DDYAD_ISA=here -I$S benchmarks/kernel_limits.cpp $S/kernels.cpp
//   ./a.out
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <vector>

#include "shuffles.h"
#include "runtime.h"

namespace dyad {
namespace here {
extern const Kernels kernels;
}

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Tasks run in turn on this core. Each one's time goes to the pretend core that is free first.
double pretend_seconds = 0;
void run_tasks(int threads, Index tasks, TaskBody body, const void* context) {
  std::vector<double> busy(threads);
  for (Index task = 0; task < tasks; ++task) {
    const double start = now();
    body(context, task, 0);
    *std::min_element(busy.begin(), busy.end()) += now() - start;
  }
  pretend_seconds += *std::max_element(busy.begin(), busy.end());
}

constexpr Index kArenaFloats = 1 << 26;
Index asked_floats[3];
float* scratch(Slot slot, Index floats) {
  static float* arena = static_cast<float*>(std::aligned_alloc(64, 3 * kArenaFloats * sizeof(float)));
  const int index = static_cast<int>(slot);
  if (floats > kArenaFloats) std::abort();
  asked_floats[index] = std::max(asked_floats[index], floats);
  return arena + index * kArenaFloats;
}
}  // namespace dyad

namespace {
using namespace dyad;
using namespace dyad::here;

// FLOP/s of independent multiply-adds that touch no memory.
double peak_rate() {
  constexpr int kSums = 12, kSteps = 1 << 20;
  volatile float seed = 0.5f;
  Vec sums[kSums];
  DYAD_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = splat(seed);
  const Vec factor = splat(seed);
  const double start = now();
  for (int step = 0; step < kSteps; ++step)
    DYAD_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = multiply_add(factor, factor, sums[i]);
  DYAD_UNROLL for (int i = 0; i < kSums; ++i) seed = sum_lanes(sums[i]);
  return 2.0 * kLanes * kSums * kSteps / (now() - start);
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

void report(const char* name, Index n, Index tokens, double multiply_adds,
            const std::function<void(const Call&)>& run) {
  const auto seconds = [&](int threads) {
    pretend_seconds = 0;
    run({Dtype::float32, threads, tokens});
    return pretend_seconds;
  };
  std::fill_n(asked_floats, 3, 0);
  seconds(1);
  const double mib = 4.0 * (asked_floats[0] + asked_floats[1] + asked_floats[2]) / (1 << 20);
  std::vector<double> peaks, shares, speedups;
  for (int round = 0; round < 9; ++round) {
    const double peak = peak_rate(), alone = seconds(1);
    peaks.push_back(peak);
    shares.push_back(2 * multiply_adds * tokens / alone / peak);
    speedups.push_back(alone / seconds(64));
  }
  std::printf("| %s | %d | %d | %.0f | %.0f%% | %.1f | %.0f |\n", name, int(n), int(tokens),
              median(peaks) / 1e9, 100 * median(shares), mib, median(speedups));
}
}  // namespace

int main() {
  constexpr Index kWidth = 768, kHidden = 3072, kMostTokens = 4096;
  const auto filled = [](Index count) {
    float* values = static_cast<float*>(std::aligned_alloc(64, count * sizeof(float)));
    std::fill_n(values, count, 0.01f);
    return values;
  };
  float *x = filled(kMostTokens * kHidden), *y = filled(kMostTokens * kHidden);
  float *first = filled(kWidth * kHidden), *second = filled(kWidth * kHidden);
  float *of_weight = filled(kWidth * kHidden), *bias = filled(kHidden), *of_bias = filled(kHidden);

  std::puts("| DYAD-IT, 768 to 3072 and back | n | tokens | peak GFLOP/s | share of peak "
            "| scratch MiB | estimated speed-up on 64 cores |\n|---|---|---|---|---|---|---|");
  for (Index n : {4, 8}) {
    const double both = 2.0 * kWidth * kHidden * (2 * n - 1) / (n * n);
    const Layer up{first, bias, kWidth, kHidden, n, true, false, false};
    const Layer down{second, bias, kHidden, kWidth, n, true, false, false};
    for (Index tokens : {Index{512}, kMostTokens}) {
      report("forward", n, tokens, both, [&](const Call& call) {
        for (const Layer& layer : {up, down}) kernels.product(call, layer, x, y);
      });
      report("input gradient", n, tokens, both, [&](const Call& call) {
        for (const Layer& layer : {up, down})
          kernels.product(call, {layer.weight, nullptr, layer.out, layer.in, n, false, true, true}, x, y);
      });
      report("weight gradient", n, tokens, both, [&](const Call& call) {
        for (const Layer& layer : {up, down})
          kernels.weight_grad(call, layer, x, y, {of_weight, of_bias, false});
      });
      report("fused block", n, tokens, both, [&](const Call& call) {
        kernels.mlp(call, {up, {}, down, Activation::relu, nullptr, nullptr}, x, y);
      });
    }
  }
}

// A loop of independent float32 multiply-adds, on the widest vectors that the compiler may use.
#include <cstdlib>

#if defined(__AVX512F__)
constexpr int kLanes = 16, kChains = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kChains = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kChains = 24;
#else
constexpr int kLanes = 4, kChains = 12;
#endif
using Vector = float __attribute__((vector_size(4 * kLanes)));

constexpr long kSteps = 2'000'000;
volatile float opaque = 0.5f;

void spin() {
  const Vector factor = Vector{} + opaque, addend = Vector{} + opaque;
  Vector chains[kChains];
  for (Vector& chain : chains) chain = Vector{} + opaque;
  for (long step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
    for (Vector& chain : chains) chain = chain * factor + addend;
  }
  Vector sum{};
  for (const Vector& chain : chains) sum += chain;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (sum[lane] < 0) std::abort();  // never true; it keeps the loop alive
  }
}

// Returns the floating-point operations done.
extern "C" double spin_on(int threads) {
#pragma omp parallel num_threads(threads)
  spin();
  return 2.0 * kLanes * kChains * kSteps * threads;
}

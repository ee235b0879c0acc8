// Loops that do nothing but multiply-add, or read, on the widest vectors that the compiler may use.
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

#ifdef IN_PAIRS
constexpr int kOperations = 4;  // in each lane
static Vector multiply_add(Vector sum, Vector a, Vector b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
constexpr int kOperations = 2;
static Vector multiply_add(Vector a, Vector b, Vector c) { return a * b + c; }
#endif

constexpr long kSteps = 2'000'000;
volatile float opaque = 0.5f;

void spin() {
  const Vector factor = Vector{} + opaque, addend = Vector{} + opaque;
  Vector chains[kChains];
  for (Vector& chain : chains) chain = Vector{} + opaque;
  for (long step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
    for (Vector& chain : chains) chain = multiply_add(chain, factor, addend);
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
  return 1.0 * kOperations * kLanes * kChains * kSteps * threads;
}

// Each thread reads four streams, which is faster than one. `data` is aligned.
extern "C" float read_on(int threads, const Vector* data, long bytes) {
  const long quarter = bytes / sizeof(Vector) / 4;
  float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    Vector sum{};
#pragma omp for schedule(static)
    for (long i = 0; i < quarter; ++i) {
      sum += (data[i] + data[i + quarter]) + (data[i + 2 * quarter] + data[i + 3 * quarter]);
    }
    for (int lane = 0; lane < kLanes; ++lane) total += sum[lane];
  }
  return total;
}

// A ring of stages in shared memory, which one warp fills and every consumer warp reads.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/tile/reduce.cuh"

namespace attnhead::cuda::sm90 {

__device__ __forceinline__ bool is_first_lane() { return threadIdx.x % kWarpSize == 0; }

// The stages' contents lie beside this, in arrays of their own.
template <int Stages>
struct Ring {
  ptx::Mbarrier filled[Stages], released[Stages];

  __device__ void initialize(int consumer_warps) {
    for (int stage = 0; stage < Stages; ++stage) {
      filled[stage].initialize(1);
      released[stage].initialize(consumer_warps);
    }
  }
};

// A warp's place in a ring. Whole warps call the methods of the two classes below.
template <int Stages>
class RingCursor {
 public:
  __device__ explicit RingCursor(Ring<Stages>& ring, unsigned count = 0)
      : ring_(ring), count_(count) {}

  __device__ int stage() const { return count_ % Stages; }

 protected:
  __device__ unsigned lap_parity() const { return count_ / Stages % 2; }
  __device__ void advance() {
    ++count_;
    if (Stages & (Stages - 1)) count_ %= 2 * Stages;  // a power of two may simply overflow
  }

  Ring<Stages>& ring_;

 private:
  unsigned count_;  // of the stages passed
};

template <int Stages>
class Filler : RingCursor<Stages> {
 public:
  __device__ explicit Filler(Ring<Stages>& ring) : RingCursor<Stages>(ring) {}

  // Waits until the next stage is free, and returns it.
  __device__ __forceinline__ int acquire() const {
    this->ring_.released[this->stage()].wait(this->lap_parity() ^ 1);
    return this->stage();
  }

  __device__ ptx::Mbarrier& filled() const { return this->ring_.filled[this->stage()]; }

  // Hands the stage over, with all that the warp has written, once TMA has brought these bytes.
  __device__ __forceinline__ void publish(unsigned tma_bytes = 0) {
    __syncwarp();
    if (is_first_lane()) filled().arrive_expecting(tma_bytes);
    this->advance();
  }
};

template <int Stages>
class Reader : RingCursor<Stages> {
 public:
  using RingCursor<Stages>::RingCursor;
  using RingCursor<Stages>::stage;

  // Waits until the next stage is filled, and returns it. It stays the next until `release`.
  __device__ __forceinline__ int acquire() const {
    this->ring_.filled[this->stage()].wait(this->lap_parity());
    return this->stage();
  }

  // The warp must have waited for every product that reads the stage.
  __device__ __forceinline__ void release() {
    __syncwarp();
    if (is_first_lane()) this->ring_.released[this->stage()].arrive();
    this->advance();
  }
};

// What the loader tells the consumers with a stage of their main loop.
struct alignas(16) Step {
  int first;  // key or query
  int is_last;
  int on_edge;    // only for the loops that do not find it out for themselves
  int is_masked;  // for those too: a key mask may hide some of the keys
};

}  // namespace attnhead::cuda::sm90

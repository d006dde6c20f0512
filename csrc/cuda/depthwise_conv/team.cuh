// A thread's place in a Team, and the sums over a block's workers.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/depthwise_conv/kernels.h"

namespace seqfuse::cuda::depthwise_conv {

// Neighbouring blocks take neighbouring channels, which share cache lines.
struct Member {
  int slot, worker;
  int64_t first_slot, part;  // of the block

  __device__ Member(const Team& team, unsigned block)
      : slot(team.channels_last ? threadIdx.x % team.slots : threadIdx.x / team.workers),
        worker(team.channels_last ? threadIdx.x / team.slots : threadIdx.x % team.workers),
        first_slot(int64_t(block % unsigned(team.groups)) * team.slots),
        part(block / unsigned(team.groups)) {}
};

inline Launch team_launch(const Team& team, int64_t copies, cudaStream_t stream) {
  return {unsigned(team.groups * team.parts * copies), unsigned(team.slots * team.workers), 0,
          stream};
}

// Adds each of every thread's kCount values over the workers of its slot, in a fixed order, and
// calls `write(slot, index, sum)` once for each. The whole block calls it. `shared` has
// kCount * kSumPitch elements, and may be in use until then. The pitch covers the block, and is odd
// to spread a column over the banks.
template <int kCount, int kSumPitch, class Real, class Write>
__device__ void sum_over_workers(const Team& team, const Real* values, Real* shared,
                                 const Write& write) {
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) shared[i * kSumPitch + threadIdx.x] = values[i];
  __syncthreads();
  const int slot_step = team.channels_last ? 1 : team.workers;
  const int worker_step = team.channels_last ? team.slots : 1;
  const int count = team.slots * kCount;
  const auto terms_of = [&](int i) {
    return shared + i % kCount * kSumPitch + i / kCount * slot_step;
  };
  const auto add = [&](const Real* terms, int first, int step, int end) {
    Real sum = 0;
#pragma unroll 4
    for (int worker = first; worker < end; worker += step) sum += terms[worker * worker_step];
    return sum;
  };
  // With threads to spare, several share a sum. Each leaves its piece in its first term's place.
  int pieces = min(int(blockDim.x) / count, team.workers / 8);
  if (pieces > 1) {
    const int piece = threadIdx.x / count;
    Real* terms = terms_of(threadIdx.x % count);
    if (piece < pieces) terms[piece * worker_step] = add(terms, piece, pieces, team.workers);
    __syncthreads();
  } else {
    pieces = team.workers;
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    write(i / kCount, i % kCount, add(terms_of(i), 0, 1, pieces));
  }
}

}  // namespace seqfuse::cuda::depthwise_conv

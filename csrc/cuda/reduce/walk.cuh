// A Partition as a kernel sees it. A block is (near · slots, far), and the grid (blocks, splits).
#pragma once

#include "cuda/reduce/totals.cuh"

namespace seqfuse::cuda::reduce {

struct Walk {
  explicit Walk(const Partition& partition)
      : slot_count(partition.slots.count()),
        step_count(partition.steps.count()),
        near(partition.near),
        near_bits(std::countr_zero(unsigned(near))),
        slots(partition.slots),
        steps(partition.steps) {}

  __device__ int lanes() const { return near * blockDim.y; }
  __device__ int lane() const { return threadIdx.y * near + (threadIdx.x & (near - 1)); }
  __device__ int64_t slot() const {
    return (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) >> near_bits;
  }

  // Calls `body(steps, count, index of the first)` for each of this thread's batches of N steps, of
  // which the first `count` lie before `end`. The splits take turns, so that all of them sweep
  // through memory together.
  template <int N, class Body>
  __device__ __forceinline__ void for_each_batch(int64_t end, Body body) const {
    if (slot() >= slot_count) return;
    const int64_t turn = int64_t(gridDim.y) * N * lanes();
#pragma unroll 1
    for (int64_t first = int64_t(blockIdx.y) * N * lanes() + lane(); first < end; first += turn) {
      Location batch[N];
      int count = 0;
      for (int i = 0; i < N; ++i) {
        batch[i].position = first + i * lanes();
        count += batch[i].position < end;
      }
      steps.locate(batch);
      body(batch, count, first);
    }
  }

  // Merges the lanes' totals, and delivers the slot's: the `own` one, if it has `each` of them.
  template <int kBlockThreads, class Total>
  __device__ __forceinline__ void conclude(const Sink& sink, Total total, int each = 1,
                                           int own = 0) const {
    merge_in_block<kBlockThreads>(sink.reduction, total, near);
    if (lane() == 0 && slot() < slot_count) deliver(sink, blockIdx.y, slot() * each + own, total);
  }

  int64_t slot_count, step_count;
  int near, near_bits;
  Indexer slots, steps;
};

inline Launch launch_of(const Partition& partition, cudaStream_t stream) {
  const unsigned blocks = grid_size(ceil_div(partition.slots.count(), partition.slots_per_block));
  return {dim3(blocks, partition.splits),
          dim3(partition.near * partition.slots_per_block, partition.far), 0, stream};
}

}  // namespace seqfuse::cuda::reduce

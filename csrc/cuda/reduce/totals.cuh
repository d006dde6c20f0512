// From a thread's elements to its total, from there to a block's, and on to the result.
#pragma once

#include <climits>
#include <cstring>

#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/dtype.cuh"
#include "cuda/reduce/kernels.h"

namespace seqfuse::cuda::reduce {

template <class T>
using TotalFor = TotalOf<Accumulator<T>>;

// Adds element(0) to element(N - 1), which are of type T, to `total`.
template <class Reducer, class T, int N, class Total, class Element>
__device__ __forceinline__ void add_batch(const Reduction& how, Total& total, Element element) {
  using Real = Accumulator<T>;
  constexpr bool kIsDouble = std::is_same_v<T, double>;
  constexpr bool kIsInRange = std::is_same_v<T, __half>;  // even when squared
  Real partial = Reducer::term(Real(element(0)));
#pragma unroll
  for (int i = 1; i < N; ++i) partial = Reducer::join(partial, Reducer::term(Real(element(i))));
  const bool is_accurate = kIsDouble || Reducer::kFold == Fold::kLargest || !how.is_precise;
  if (is_accurate && (kIsInRange || Reducer::template trusts<Real>(partial))) {
    total.medium = Reducer::join(total.medium, double(partial));
  } else {
    TotalOf<Real>& own = total;
#pragma unroll
    for (int i = 0; i < N; ++i) own.template add<Reducer>(Real(element(i)));
  }
}

// Merges the totals of the lanes whose numbers differ only in the bits from `first` up to `end`.
// The whole warp calls it.
template <class Total>
__device__ __forceinline__ void merge_in_warp(const Reduction& how, Total& total, int first,
                                              int end) {
#pragma unroll 1
  for (int distance = first; distance < min(end, kWarpSize); distance *= 2) {
    double parts[sizeof(Total) / sizeof(double)];
    memcpy(parts, &total, sizeof(Total));
    for (double& part : parts) part = __shfl_xor_sync(kAllLanes, part, distance);
    Total other;
    memcpy(static_cast<void*>(&other), parts, sizeof(Total));
    total.merge(how, other);
  }
}

// The same over a block of whole warps, into the threads that have none of those bits set.
template <int kBlockThreads, class Total>
__device__ __forceinline__ void merge_in_block(const Reduction& how, Total& total, int first,
                                               int end) {
  merge_in_warp(how, total, first, end);
  const int step = max(first, kWarpSize);
  if (end <= step) return;
  __shared__ double storage[kBlockThreads * sizeof(Total) / sizeof(double)];
  Total* own = reinterpret_cast<Total*>(storage) + threadIdx.y * blockDim.x + threadIdx.x;
  *own = total;
  __syncthreads();
  if (((threadIdx.y * blockDim.x + threadIdx.x) & (end - first)) != 0) return;
  constexpr int kUnrolled = std::is_same_v<Total, PowerTotal> ? 1 : 4;
#pragma unroll kUnrolled
  for (int distance = step; distance < end; distance += step) total.merge(how, own[distance]);
}

template <class Total>
__device__ __forceinline__ void store_result(const Sink& sink, int64_t offset, const Total& total) {
  const double value = total.finish(sink.reduction);
  if (sink.result.dtype == Dtype::kFloat32) {
    static_cast<float*>(sink.result.data)[offset] = float(value);
  } else if (sink.result.dtype == Dtype::kFloat64) {
    static_cast<double*>(sink.result.data)[offset] = value;
  } else {
    store_as(sink.result.data, sink.result.dtype, offset, float(value));
  }
  if (sink.result.unrounded != nullptr) *sink.result.unrounded = value;
}

template <class Total>
__device__ __forceinline__ void deliver(const Sink& sink, int split, int64_t index,
                                        const Total& total) {
  if (sink.totals == nullptr) return store_result(sink, sink.placed.offset(index), total);
  static_cast<Total*>(sink.totals)[split * sink.totals_per_split + index] = total;
}

// For the start of a kernel whose totals may go to merge_totals.
__device__ __forceinline__ void announce_merge(const Sink& sink) {
  if (sink.totals != nullptr) allow_dependent();
}

// A Pass as a kernel sees it. The grid is (blocks, splits).
struct Walk {
  explicit Walk(const Pass& pass)
      : slot_count(pass.slots.count()),
        step_count(pass.steps.count()),
        slots_per_block(pass.slots_per_block),
        lanes(pass.lanes),
        lanes_are_adjacent(pass.lanes_are_adjacent),
        slots(pass.slots),
        steps(pass.steps) {}

  __device__ int lane() const { return lanes_are_adjacent ? threadIdx.x : threadIdx.y; }
  __device__ int64_t slot() const {
    return int64_t(blockIdx.x) * slots_per_block + (lanes_are_adjacent ? threadIdx.y : threadIdx.x);
  }

  // Calls `body(steps, count)` for each of this thread's batches, of which the first `count` steps
  // exist. The splits take turns, so that all of them sweep through memory together.
  template <class Body>
  __device__ __forceinline__ void for_each_batch(Body body) const {
    const int64_t turn = int64_t(gridDim.y) * kBatch * lanes;
#pragma unroll 1
    for (int64_t first = int64_t(blockIdx.y) * kBatch * lanes + lane(); first < step_count;
         first += turn) {
      Location batch[kBatch];
      int count = 0;
      for (int i = 0; i < kBatch; ++i) {
        batch[i].position = first + i * lanes;
        count += batch[i].position < step_count;
      }
      steps.locate(batch);
      body(batch, count);
    }
  }

  // Merges the lanes' totals, if the block's sides are powers of two, and delivers the slot's.
  template <class Total>
  __device__ __forceinline__ void conclude(const Sink& sink, Total total) const {
    const int first = lanes_are_adjacent ? 1 : slots_per_block;
    merge_in_block<kMostThreads>(sink.reduction, total, first, first * lanes);
    if (lane() == 0 && slot() < slot_count) deliver(sink, blockIdx.y, slot(), total);
  }

  int64_t slot_count, step_count;
  int slots_per_block, lanes;
  bool lanes_are_adjacent;
  Indexer slots, steps;
};

inline unsigned grid_size(int64_t blocks) {
  if (blocks > INT_MAX) throw std::length_error("seqfuse: the reduction has too many results");
  return unsigned(blocks);
}

inline Launch launch_of(const Pass& pass, cudaStream_t stream) {
  const dim3 block = pass.lanes_are_adjacent ? dim3(pass.lanes, pass.slots_per_block)
                                             : dim3(pass.slots_per_block, pass.lanes);
  return {dim3(grid_size(pass.blocks()), pass.splits), block, 0, stream};
}

// Merges the totals of a block of kThreads, one of several along x that make one result.
template <class Total>
__device__ __forceinline__ void conclude_block(const Sink& sink, Total total) {
  merge_in_block<kThreads>(sink.reduction, total, 1, kThreads);
  if (threadIdx.x == 0) deliver(sink, blockIdx.x, 0, total);
}

}  // namespace seqfuse::cuda::reduce

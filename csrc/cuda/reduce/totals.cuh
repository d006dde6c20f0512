// From a thread's elements to its total, from there to a block's, and on to the result.
#pragma once

#include <cstring>

#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/packed.cuh"
#include "cuda/reduce/kernels.h"

namespace seqfuse::cuda::reduce {

template <class T>
using TotalFor = TotalOf<Accumulator<T>>;

// Whether a partial of elements of type T may stand for them.
template <class Reducer, class T>
__device__ __forceinline__ bool accepts(const Reduction& how, Accumulator<T> partial) {
  constexpr bool kIsInRange = std::is_same_v<T, __half>;  // even when squared
  return is_accurate<Reducer, Accumulator<T>>(how) &&
         (kIsInRange || Reducer::template trusts<Accumulator<T>>(partial));
}

// Folds element(0) to element(N - 1), which were stored as T.
template <class Reducer, class T, int N, class Element>
__device__ __forceinline__ Accumulator<T> partial_of(Element element) {
  Accumulator<T> partial = Reducer::term(element(0));
#pragma unroll
  for (int i = 1; i < N; ++i) partial = Reducer::join(partial, Reducer::term(element(i)));
  return partial;
}

// Adds them to `total`.
template <class Reducer, class T, int N, class Element>
__device__ __forceinline__ void add_batch(const Reduction& how, TotalFor<T>& total,
                                          Element element) {
  const Accumulator<T> partial = partial_of<Reducer, T, N>(element);
  if (accepts<Reducer, T>(how, partial)) {
    total.medium = Reducer::join(total.medium, double(partial));
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) total.template add<Reducer>(element(i));
  }
}

// The same with the reduction's own reducer, for all elements of N loads.
template <class T, int kEach, int N>
__device__ __forceinline__ void add_loads(const Reduction& how, TotalFor<T>& total,
                                          const Packed<T, kEach> (&loads)[N]) {
  with_reducer(how.fold, [&](auto reducer) {
    add_batch<decltype(reducer), T, N * kEach>(
        how, total, [&](int i) { return loads[i / kEach].get(i % kEach); });
  });
}

// Merges the totals of each `lanes` neighbours, a power of two. The whole warp calls it.
template <class Total>
__device__ __forceinline__ void merge_in_warp(const Reduction& how, Total& total, int lanes) {
#pragma unroll 1
  for (int distance = 1; distance < min(lanes, kWarpSize); distance *= 2) {
    double parts[sizeof(Total) / sizeof(double)];
    memcpy(parts, &total, sizeof(Total));
    for (double& part : parts) part = __shfl_xor_sync(kAllLanes, part, distance);
    Total other;
    memcpy(static_cast<void*>(&other), parts, sizeof(Total));
    total.merge(how, other);
  }
}

template <class Total, int kCount>
__device__ __forceinline__ Total* shared_totals() {
  __shared__ double storage[kCount * sizeof(Total) / sizeof(double)];
  return reinterpret_cast<Total*>(storage);
}

// Merges a block's totals along x, a power of two, into the threads at x = 0. The block has whole
// warps.
template <class Total>
__device__ __forceinline__ void merge_along_x(const Reduction& how, Total& total) {
  merge_in_warp(how, total, blockDim.x);
  if (blockDim.x <= kWarpSize) return;
  const unsigned warps = blockDim.x / kWarpSize;
  Total* row = shared_totals<Total, kMostThreads / kWarpSize>() + threadIdx.y * warps;
  if (threadIdx.x % kWarpSize == 0) row[threadIdx.x / kWarpSize] = total;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  total = row[threadIdx.x & (warps - 1)];
  merge_in_warp(how, total, warps);
}

// Merges the totals of a block of any shape along y, into the threads at y = 0.
template <int kBlockThreads, class Total>
__device__ __forceinline__ void merge_along_y(const Reduction& how, Total& total) {
  constexpr unsigned kAtOnce = 8;
  Total* column = shared_totals<Total, kBlockThreads>() + threadIdx.x;
#pragma unroll 1
  for (unsigned lanes = blockDim.y, left; lanes > 1; lanes = left) {
    left = (lanes + kAtOnce - 1) / kAtOnce;
    // A round writes only below where the last one read.
    if (threadIdx.y >= left && threadIdx.y < lanes) column[threadIdx.y * blockDim.x] = total;
    __syncthreads();
    if (threadIdx.y >= left) continue;
    constexpr int kUnrolled = std::is_same_v<Total, NarrowTotal> ? kAtOnce : 1;
#pragma unroll kUnrolled
    for (unsigned i = 1; i < kAtOnce; ++i) {
      const unsigned other = threadIdx.y + i * left;
      total.merge(how, other < lanes ? column[other * blockDim.x] : Total{});
    }
  }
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

// The first statement of a kernel whose totals may go on to merge_totals.
__device__ __forceinline__ void begin_pass(const Sink& sink) {
  await_dependency();
  if (sink.totals != nullptr) allow_dependent();
}

// Delivers the total of a block, one of several along x that make one result.
template <class Total>
__device__ __forceinline__ void conclude_block(const Sink& sink, Total total) {
  merge_along_x(sink.reduction, total);
  if (threadIdx.x == 0) deliver(sink, blockIdx.x, 0, total);
}

}  // namespace seqfuse::cuda::reduce

// From a thread's elements to its total, from there to a block's, and on to the result.
#pragma once

#include <cub/util_ptx.cuh>

#include "core/integer.h"
#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/packed.cuh"
#include "cuda/common/ptx_math.cuh"
#include "cuda/reduce/kernels.h"

namespace seqfuse::cuda::reduce {

template <class T>
using TotalFor = TotalOf<Accumulator<T>>;

template <class Total>
constexpr bool kIsPower = std::is_same_v<Total, PowerTotal>;

// Calls `body(T{})` with the element type of `dtype`, which is no wider than Real.
template <class Real, class Body>
__device__ __forceinline__ void with_element_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat16) return body(__half{});
  if (dtype == Dtype::kBFloat16) return body(__nv_bfloat16{});
  if (dtype == Dtype::kFloat32) return body(float{});
  body(Real{});
}

// Whether a partial of elements of type T may stand for them.
template <class Reducer, class T>
__device__ __forceinline__ bool accepts(const Reduction& how, Accumulator<T> partial) {
  constexpr bool kIsInRange = std::is_same_v<T, __half>;  // even when squared
  return is_accurate<Reducer, Accumulator<T>>(how) &&
         (kIsInRange || Reducer::template trusts<Accumulator<T>>(partial));
}

// Adds element(0) to element(N - 1), which were stored as T.
template <class Reducer, class T, int N, class Element>
__device__ __forceinline__ void add_batch(const Reduction& how, TotalFor<T>& total,
                                          Element element) {
  Accumulator<T> partial = Reducer::term(element(0));
#pragma unroll
  for (int i = 1; i < N; ++i) partial = Reducer::join(partial, Reducer::term(element(i)));
  if (accepts<Reducer, T>(how, partial)) {
    total.medium = Reducer::join(total.medium, double(partial));
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) total.template add<Reducer>(element(i));
  }
}

struct PowerMath {
  static __device__ float power(float ratio, float order) {
    return approximate_exp2(order * approximate_log2(ratio));
  }
  static __device__ __noinline__ double power(double ratio, double order) {
    return exp2(order * log2(ratio));
  }
};

inline __device__ __noinline__ PowerTotal with_element(const Reduction& how, PowerTotal total,
                                                       double x) {
  total.add(how, x);
  return total;
}

// Adds the elements of the first `count` > 0 loads. The others are zeros.
template <class Total, class T, int kEach, int N>
__device__ __forceinline__ void add_loads(const Reduction& how, Total& total,
                                          const Packed<T, kEach> (&loads)[N], int count = N) {
  const auto element = [&](int i) { return loads[i / kEach].get(i % kEach); };
  if constexpr (kIsPower<Total>) {
    const auto fold = [&](auto term, auto join) {
      Accumulator<T> partial = term(magnitude(element(0)));
#pragma unroll
      for (int i = 1; i < N * kEach; ++i) {
        if (i / kEach < count) partial = join(partial, term(magnitude(element(i))));
      }
      return partial;
    };
    if (total.template add_batch<PowerMath, Accumulator<T>>(how, fold)) return;
#pragma unroll
    for (int i = 0; i < N * kEach; ++i) {
      if (i / kEach < count) total = with_element(how, total, element(i));
    }
  } else {
    with_reducer(how.fold, [&](auto reducer) {
      add_batch<decltype(reducer), T, N * kEach>(how, total, element);
    });
  }
}

// Merges a block's totals along y, and those of each `near` neighbours along x, into the first.
template <int kBlockThreads, class Total>
__device__ __forceinline__ void merge_in_block(const Reduction& how, Total& total, int near) {
  constexpr unsigned kAtOnce = 8, kParts = sizeof(Total) / sizeof(double);
  __shared__ double storage[kBlockThreads * kParts];
  Total* column = reinterpret_cast<Total*>(storage) + threadIdx.x;
#pragma unroll 1
  for (unsigned lanes = blockDim.y, left; lanes > 1; lanes = left) {
    left = ceil_div(lanes, kAtOnce);
    // A round writes only below where the last one read.
    if (threadIdx.y >= left && threadIdx.y < lanes) column[threadIdx.y * blockDim.x] = total;
    __syncthreads();
    if (threadIdx.y >= left) continue;
    constexpr int kUnrolled = kParts == 1 ? kAtOnce : 1;
#pragma unroll kUnrolled
    for (unsigned i = 1; i < kAtOnce; ++i) {
      const unsigned other = threadIdx.y + i * left;
      if (kParts > 1 && other >= lanes) break;
      total.merge(how, other < lanes ? column[other * blockDim.x] : Total{});
    }
  }
  if (threadIdx.y * blockDim.x >= round_up(blockDim.x, kWarpSize)) return;  // whole warps
#pragma unroll 1
  for (int distance = 1; distance < near; distance *= 2) {
    total.merge(how, cub::ShuffleDown<kWarpSize>(total, distance, kWarpSize - 1, kAllLanes));
  }
}

template <class Total>
__device__ __forceinline__ void deliver(const Sink& sink, int split, int64_t index,
                                        const Total& total) {
  if (sink.totals != nullptr) {
    static_cast<Total*>(sink.totals)[split * sink.results + index] = total;
    return;
  }
  const double value = total.finish(sink.reduction);
  const auto [data, dtype, unrounded] = sink.result;
  const int64_t offset = sink.placed.offset(index);
  if (dtype == Dtype::kFloat64) {
    static_cast<double*>(data)[offset] = value;
  } else {
    store_as(data, dtype, offset, float(value));
  }
  if (unrounded != nullptr) *unrounded = value;
}

// The first statement of a kernel whose totals may go on to merge_totals.
__device__ __forceinline__ void begin_pass(const Sink& sink) {
  await_dependency();
  if (sink.totals != nullptr) allow_dependent();
}

// For kernels without a Partition, whose blocks have a warp at each y.
constexpr int kWarps = kThreads / kWarpSize;

inline Launch launch_of(unsigned blocks, cudaStream_t stream) {
  return {blocks, dim3(kWarpSize, kWarps), 0, stream};
}

// Delivers the total of such a block, one of several that make one result.
template <class Total>
__device__ __forceinline__ void conclude_block(const Sink& sink, Total total) {
  merge_in_block<kThreads>(sink.reduction, total, kWarpSize);
  if (threadIdx.x + threadIdx.y == 0) deliver(sink, blockIdx.x, 0, total);
}

}  // namespace seqfuse::cuda::reduce

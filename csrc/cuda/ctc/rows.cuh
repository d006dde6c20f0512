// Streaming through one frame's scores, at any alignment.
#pragma once

#include <limits>

#include "cuda/ctc/device.cuh"

namespace seqfuse::cuda::ctc {

constexpr int kVectorsInFlight = 4;

template <class T>
constexpr int kPerVector = 16 / sizeof(T);

template <class T>
using RowVector = Vector<T, kPerVector<T>>;

// A row as aligned vectors, and the loose elements before and after them.
template <class T>
struct RowParts {
  int head, vectors, loose;

  // A row that `lanes` threads can take in two rounds is all loose. The vectors of a long row start
  // at a cache line.
  __device__ RowParts(const T* row, int count, int lanes) {
    const unsigned alignment = count * sizeof(T) >= 8192 ? 128 : 16;
    head = min(count, int((-reinterpret_cast<uintptr_t>(row) & (alignment - 1)) / sizeof(T)));
    vectors = count <= 2 * lanes ? 0 : (count - head) / kPerVector<T>;
    loose = count - vectors * kPerVector<T>;
  }

  __device__ int vector_at(int vector) const { return head + vector * kPerVector<T>; }
  __device__ int loose_at(int index) const {
    return index < head ? index : index + vectors * kPerVector<T>;
  }
};

// The largest score, which stays finite; the sum of e^(score - top); the first class with that
// score, if kFindsBest.
template <class Real, bool kFindsBest>
struct Summary {
  Real top = std::numeric_limits<Real>::lowest();
  Real sum = 0;
  int best = INT_MAX;

  // `class_of` grows with its argument.
  template <int kCount, class ClassOf>
  __device__ void add(const Real (&scores)[kCount], const ClassOf& class_of) {
    Real own_top = std::numeric_limits<Real>::lowest();
#pragma unroll
    for (const Real score : scores) own_top = fmax(own_top, score);
    if constexpr (kFindsBest) {
      if (own_top >= top) {
        int first = -1;
#pragma unroll
        for (int i = kCount - 1; i >= 0; --i) first = scores[i] == own_top ? i : first;
        if (first >= 0) best = own_top > top ? class_of(first) : min(best, class_of(first));
      }
    }
    own_top = fmax(own_top, top);
    sum *= quick_exp(top - own_top);
    top = own_top;
#pragma unroll
    for (const Real score : scores) sum += quick_exp(score - top);
  }

  __device__ void add(Real score, int own_class) {
    const Real scores[1] = {score};
    add(scores, [=](int) { return own_class; });
  }

  // Gives every thread of each aligned group of `lanes` the group's summary. The whole block calls
  // it if the group is larger than a warp, and otherwise the whole warp.
  __device__ void share(int lanes) {
    merge_lanes(min(lanes, kWarpSize));
    if (lanes <= kWarpSize) return;
    __shared__ Real tops[kMaxThreads / kWarpSize], sums[kMaxThreads / kWarpSize];
    __shared__ int bests[kMaxThreads / kWarpSize];
    const int warp = warp_index(), warps = lanes / kWarpSize;
    if (lane_index() == 0) tops[warp] = top, sums[warp] = sum, bests[warp] = best;
    __syncthreads();
    const int other = (warp & -warps) + (lane_index() & (warps - 1));
    *this = {tops[other], sums[other], bests[other]};
    merge_lanes(warps);
  }

 private:
  __device__ void merge_lanes(int lanes) {
    const Real own_top = top;
    top = combine_lanes(top, lanes, [](Real a, Real b) { return fmax(a, b); });
    sum =
        combine_lanes(sum * quick_exp(own_top - top), lanes, [](Real a, Real b) { return a + b; });
    sum = __shfl_sync(kAllLanes, sum, 0, lanes);  // fused products round each lane's differently
    if constexpr (kFindsBest) {
      best = combine_lanes(own_top == top ? best : INT_MAX, lanes,
                           [](int a, int b) { return min(a, b); });
    }
  }
};

// One thread's part of a row's summary.
template <bool kFindsBest, class T>
__device__ auto summarize(const T* row, int count, int lane, int lanes) {
  using Real = Accumulator<T>;
  Summary<Real, kFindsBest> summary;
  const RowParts parts(row, count, lanes);
  const T first_loose =
      lane < parts.loose ? row[parts.loose_at(lane)] : T();  // in flight with the vectors
  for (int first = lane; first < parts.vectors; first += kVectorsInFlight * lanes) {
    RowVector<T> loaded[kVectorsInFlight];
#pragma unroll
    for (int v = 0; v < kVectorsInFlight; ++v) {
#pragma unroll
      for (T& value : loaded[v].values) value = T(-std::numeric_limits<Real>::infinity());
      if (const int vector = first + v * lanes; vector < parts.vectors) {
        loaded[v] = *reinterpret_cast<const RowVector<T>*>(row + parts.vector_at(vector));
      }
    }
    Real scores[kVectorsInFlight * kPerVector<T>];
#pragma unroll
    for (int i = 0; i < kVectorsInFlight * kPerVector<T>; ++i) {
      scores[i] = Real(loaded[i / kPerVector<T>][i % kPerVector<T>]);
    }
    summary.add(scores, [&](unsigned i) {
      return parts.vector_at(first + i / kPerVector<T> * lanes) + int(i % kPerVector<T>);
    });
  }
  for (int i = lane; i < parts.loose; i += lanes) {
    summary.add(Real(i == lane ? first_loose : row[parts.loose_at(i)]), parts.loose_at(i));
  }
  return summary;
}

// For a warp.
template <class T>
__device__ void fill_row(T* row, int count, T value) {
  const RowParts parts(row, count, kWarpSize);
  RowVector<T> filled;
#pragma unroll
  for (T& element : filled.values) element = value;
  for (int vector = lane_index(); vector < parts.vectors; vector += kWarpSize) {
    *reinterpret_cast<RowVector<T>*>(row + parts.vector_at(vector)) = filled;
  }
  for (int i = lane_index(); i < parts.loose; i += kWarpSize) row[parts.loose_at(i)] = value;
}

// to[i] = function(from[i]), for a warp.
template <class T, class Function>
__device__ void map_row(T* __restrict__ to, const T* __restrict__ from, int count,
                        const Function& function) {
  RowParts parts(to, count, kWarpSize);
  if ((reinterpret_cast<uintptr_t>(to) ^ reinterpret_cast<uintptr_t>(from)) % 16 != 0) {
    parts.vectors = 0;
    parts.loose = count;
  }
  const int lane = lane_index();
  const T first_loose =
      lane < parts.loose ? from[parts.loose_at(lane)] : T();  // in flight with the vectors
  constexpr int kInFlight = 2 * kVectorsInFlight;             // few warps fit, so each needs more
  for (int first = lane; first < parts.vectors; first += kInFlight * kWarpSize) {
    const auto* source = reinterpret_cast<const RowVector<T>*>(from + parts.vector_at(first));
    auto* target = reinterpret_cast<RowVector<T>*>(to + parts.vector_at(first));
    RowVector<T> loaded[kInFlight];
#pragma unroll
    for (int v = 0; v < kInFlight; ++v) {
      if (first + v * kWarpSize < parts.vectors) loaded[v] = source[v * kWarpSize];
    }
#pragma unroll
    for (int v = 0; v < kInFlight; ++v) {
      if (first + v * kWarpSize >= parts.vectors) break;
#pragma unroll
      for (T& value : loaded[v].values) value = function(value);
      target[v * kWarpSize] = loaded[v];
    }
  }
  if (lane < parts.loose) to[parts.loose_at(lane)] = function(first_loose);
#pragma unroll 4
  for (int i = lane + kWarpSize; i < parts.loose; i += kWarpSize) {
    to[parts.loose_at(i)] = function(from[parts.loose_at(i)]);
  }
}

}  // namespace seqfuse::cuda::ctc

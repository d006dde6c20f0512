#pragma once

#include <cuda/std/limits>

#include "cuda/common/image_grid.cuh"
#include "cuda/common/packed.cuh"
#include "cuda/max_pool/kernels.h"

namespace seqfuse::cuda::max_pool {

// The positions of N neighbouring outputs, a byte each.
template <int N>
struct BytePositions {
  uint32_t words[(N + 3) / 4];

  __device__ static BytePositions load(unsigned wanted, const Job& job, int64_t at) {
    BytePositions positions{};
    load_if<N>(wanted, positions.words, static_cast<const uint8_t*>(job.positions) + at);
    return positions;
  }

  __device__ static void store(unsigned wanted, const Job& job, int64_t at, const int* values) {
    BytePositions positions{};
#pragma unroll
    for (int i = 0; i < N; ++i) positions.words[i / 4] += unsigned(values[i]) << (i % 4 * 8);
    store_if<N>(job.positions ? wanted : 0, static_cast<uint8_t*>(job.positions) + at,
                positions.words);
  }

  __device__ int get(int i) const { return words[i / 4] >> (i % 4 * 8) & 0xff; }
};

// The maxima of N windows so far.
template <class Real, int N>
struct Maxima {
  static constexpr Real kLowest = -::cuda::std::numeric_limits<Real>::infinity();

  Real values[N];
  int positions[N];

  // A window of nothing but minus infinity gives its first element.
  __device__ explicit Maxima(int first_position) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = kLowest;
      positions[i] = first_position;
    }
  }

  __device__ void offer(int i, Real value, int position) {
    const bool wins = beats(value, values[i]);
    values[i] = wins ? value : values[i];
    positions[i] = wins ? position : positions[i];
  }
};

// Minus infinity unless `wanted`.
template <int N, class T>
__device__ Packed<T, N> load_or_lowest(unsigned wanted, const T* from) {
  const Maxima<Accumulator<T>, N> lowest(0);
  auto packed = Packed<T, N>::round(lowest.values);
  load_if<N * sizeof(T)>(wanted, packed.words, from);
  return packed;
}

}  // namespace seqfuse::cuda::max_pool

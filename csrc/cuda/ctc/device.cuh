// What all CTC kernels share: arithmetic, warp operations and the checks on values.
#pragma once

#include <cassert>
#include <climits>
#include <cstdio>
#include <cstring>
#include <cuda/atomic>
#include <numbers>
#include <stdexcept>

#include "core/integer.h"
#include "cuda/common/dtype.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/ptx_math.cuh"
#include "cuda/ctc/kernels.h"

namespace seqfuse::cuda::ctc {

template <class Real>
struct DeviceWideMath : ScalarWideMath<Real> {};

template <>
struct DeviceWideMath<float> : ScalarWideMath<float> {
  static __device__ float power_of_two(float n) { return approximate_exp2(n); }
};

template <class Real>
using Probability = Wide<DeviceWideMath<Real>>;
using PathScore = BestScore<ScalarWideMath<double>>;

__device__ inline float quick_exp(float x) {
  return approximate_exp2(x * std::numbers::log2e_v<float>);
}
__device__ inline double quick_exp(double x) { return exp(x); }

// Calls `body.operator()<Real>()` with the accumulator of `dtype`.
template <class Body>
void with_real(Dtype dtype, Body&& body) {
  dtype == Dtype::kFloat64 ? body.template operator()<double>() : body.template operator()<float>();
}

inline dim3 blocks(int64_t count) {
  if (count > INT_MAX) throw std::length_error("seqfuse: a CTC problem needs over 2^31 blocks");
  return unsigned(count);
}

__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }
// For the whole warp. The shuffle tells the compiler that branches on it do not diverge.
__device__ inline int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

// `value` with `move` applied to each of its 32-bit words.
template <class T, class Move>
__device__ T move_words(T value, const Move& move) {
  unsigned words[sizeof(T) / 4];
  std::memcpy(words, &value, sizeof(T));
#pragma unroll
  for (unsigned& word : words) word = move(word);
  std::memcpy(&value, words, sizeof(T));
  return value;
}

// The first lane gets `edge`.
template <class T>
__device__ T from_lane_below(const T& value, const T& edge) {
  const T moved =
      move_words(value, [](unsigned word) { return __shfl_up_sync(kAllLanes, word, 1); });
  return lane_index() == 0 ? T(edge) : T(moved);
}

// The last lane gets zero.
template <class Weight>
__device__ Weight from_lane_above(const Weight& weight) {
  const auto down = [](unsigned word) { return __shfl_down_sync(kAllLanes, word, 1); };
  return Weight::select(lane_index() == kWarpSize - 1, Weight::zero(), move_words(weight, down));
}

// Combines within each aligned group of `lanes` <= 32, in a fixed order. The whole warp calls it.
template <class T, class Combine>
__device__ T combine_lanes(T value, int lanes, const Combine& combine) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    const auto swap = [=](unsigned word) { return __shfl_xor_sync(kAllLanes, word, distance); };
    value = combine(value, move_words(value, swap));
  }
  return value;
}

template <class T>
__device__ T sum_over_warp(T value) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, unsigned>) {
    return __reduce_add_sync(kAllLanes, value);
  } else
#endif
  {
    return combine_lanes(value, kWarpSize, [](T a, T b) { return a + b; });
  }
}

__device__ inline void publish(PolledWord* at, PolledWord value) {
  ::cuda::atomic_ref<PolledWord, ::cuda::thread_scope_device>(*at).store(
      value, ::cuda::memory_order_relaxed);
}

__device__ inline PolledWord peek(PolledWord* at) {
  return ::cuda::atomic_ref<PolledWord, ::cuda::thread_scope_device>(*at).load(
      ::cuda::memory_order_relaxed);
}

// For the whole warp.
template <class Real>
__device__ double sum_excess(const CtcFrameScale<Real>* scales, int frames) {
  constexpr int kInFlight = 16;
  double sum = 0;
  for (int first = 0; first < frames; first += kInFlight * kWarpSize) {
    Real loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int t = first + i * kWarpSize + lane_index();
      loaded[i] = t < frames ? scales[t].excess : 0;
    }
#pragma unroll
    for (const Real excess : loaded) sum += excess;
  }
  return sum_over_warp(sum);
}

// The `fail` of core/ctc_batch.h.
struct DeviceAssert {
  const char* op;

  __device__ __noinline__ void operator()(const char* format, const char* name, long long a,
                                          long long b, long long c, long long d) const {
    printf(format, op, name, a, b, c, d);
    assert(false && "seqfuse: a length or a label is out of range");
  }
};

// For one thread a sample.
__device__ inline void check_frames(const char* op, const CtcScores& scores, int64_t sample) {
  if (scores.lengths.data == nullptr) return;
  check_length(scores.lengths, "input_lengths", sample, scores.steps, DeviceAssert{op});
}

// For one block a sample.
__device__ inline void check_sample(const char* op, const CtcScores& scores,
                                    const CtcTargets& targets, int64_t sample) {
  if (threadIdx.x == 0) {
    check_frames(op, scores, sample);
    check_target_length(targets, sample, scores.batch, DeviceAssert{op});
  }
  __syncthreads();  // a bad length would make the padding look like bad labels
  check_labels(scores, targets, sample, threadIdx.x, blockDim.x, DeviceAssert{op});
}

}  // namespace seqfuse::cuda::ctc

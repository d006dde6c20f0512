// How values become the 16-bit operands of the tensor cores.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/recurrent/cell.cuh"

namespace seqfuse::cuda::recurrent {

// A kernel's cell and arithmetic. float32 has three:
//   one plane of float16, which has TF32's mantissa, scaled into its range;
//   two such planes, the leading bits and the rest, for full accuracy;
//   two planes of bfloat16, for TF32's accuracy where no scale can be known beforehand.
template <class Cell_, class T_, int kPlanes_ = 1,
          class Operand_ = std::conditional_t<sizeof(T_) == 2, T_, __half>>
struct KernelTypes {
  using Cell = Cell_;
  using T = T_;
  using Operand = Operand_;
  static constexpr int kPlanes = kPlanes_, kGates = Cell::kTraits.gates;
  static constexpr bool kScaled = sizeof(T) == 4 && std::is_same_v<Operand, __half>;
  static constexpr bool kIsExact = kScaled && kPlanes == 2;
  // sm_75 has neither bfloat16 nor TF32.
  static constexpr int kLeastArchitecture = std::is_same_v<T, __half> || kIsExact ? 750 : 800;
  // cuDNN keeps a narrow RNN's product in float32. With one gate there is room for exact weights.
  static constexpr int kForwardWeightPlanes = kScaled && kGates == 1 ? 2 : kPlanes;
  using Math = std::conditional_t<kIsExact, ExactMath, FastMath<T>>;
  using CellSums = Sums<Cell, float>;

  // The leading plane leaves out one bit, which a polled packet gives up.
  template <int kOf = kPlanes>
  __device__ static float plane_of(float value, int plane) {
    if constexpr (kOf == 1) return value;
    const uint32_t bits = __float_as_uint(value);
    const float leading =
        __uint_as_float(kScaled ? (bits + 0x2000) & 0xffffc000u : bits & 0xfffe0000u);
    return plane == 0 ? leading : value - leading;
  }

  // A polled packet's first operand gives up its last bit. Rounding halves that error's variance.
  __device__ static float without_last_bit(float value) {
    constexpr bool kIsHalf = std::is_same_v<Operand, __half>;
    constexpr uint32_t kHalfStep = kIsHalf ? 0x2000 : 0x10000;
    const float rounded = __uint_as_float((__float_as_uint(value) + kHalfStep) & -(2 * kHalfStep));
    return kPlanes == 1 && fabsf(value) < (kIsHalf ? 65000.0f : 3e38f) ? rounded : value;
  }

  template <int kOf = kPlanes>
  __device__ static uint32_t pair_of(float low, float high, int plane) {
    return pack_pair<Operand>(plane_of<kOf>(low, plane), plane_of<kOf>(high, plane));
  }
};

// For the forward pass, whose operand is the cell's output.
template <class Cell, class T>
using ForwardTypes =
    std::conditional_t<sizeof(T) == 4 && Cell::kTraits.range == OutputRange::kAny,
                       KernelTypes<Cell, T, 2, __nv_bfloat16>, KernelTypes<Cell, T>>;

template <class Integer>
__device__ Integer largest_of_warp(Integer value) {
#if __CUDA_ARCH__ >= 800
  value = __reduce_max_sync(kAllLanes, value);
#else
#pragma unroll
  for (int other = 1; other < kWarpSize; other *= 2)
    value = max(value, __shfl_xor_sync(kAllLanes, value, other));
#endif
  return value;
}

__device__ inline uint32_t magnitude_bits(float value) { return __float_as_uint(fabsf(value)); }

// The power of two that brings a magnitude into [2^14, 2^15), and its inverse.
struct Scale {
  float factor = 1, inverse = 1;

  __device__ static Scale for_bits(uint32_t magnitude) {
    const uint32_t exponent = max(magnitude >> 23, 15u);
    return {__uint_as_float((268 - exponent) << 23), __uint_as_float((exponent - 14) << 23)};
  }

  // By a whole warp. `sequence` may be negative.
  __device__ static Scale of_initial_state(const Recurrence& pass, int direction,
                                           int64_t sequence) {
    const Array3& state = pass.initial.hidden;
    const int units = state.data == nullptr || sequence < 0 ? 0 : pass.hidden;
    uint32_t largest = 0;
    for (int unit = threadIdx.x % kWarpSize; unit < units; unit += kWarpSize) {
      const auto value =
          load_as<float>(state.data, state.dtype, state.offset(direction, sequence, unit));
      if (isfinite(value)) largest = max(largest, magnitude_bits(value));
    }
    return for_bits(largest_of_warp(largest));
  }

  // For any hidden state after that. outliers.cu takes the sequences that it does not suit.
  template <class Cell>
  __device__ static Scale of_later_states(const Scale& of_initial) {
    if constexpr (Cell::kTraits.range == OutputRange::kInitial) {
      const Scale of_one = for_bits(magnitude_bits(1));
      return {fminf(of_initial.factor, of_one.factor), fmaxf(of_initial.inverse, of_one.inverse)};
    }
    return for_bits(magnitude_bits(0.5f));
  }
};

// By a whole warp: the largest among the lanes that have the same `side`.
__device__ inline uint32_t largest_of_side(uint32_t mine, bool side) {
  const uint32_t of_first = largest_of_warp(side ? 0 : mine);
  const uint32_t of_second = largest_of_warp(side ? mine : 0);
  return side ? of_second : of_first;
}

// The gradients of a unit's recurrent sums, by gate. The tensor cores see four gates in any cell.
template <class K>
class GateOperands {
 public:
  __device__ explicit GateOperands(const typename K::CellSums& grad_sums) {
    constexpr CellTraits kCell = K::Cell::kTraits;
#pragma unroll
    for (int gate = 0; gate < K::kGates; ++gate)
      gates_[gate] = grad_sums[kCell.recurrent_sum(gate)];
  }

  __device__ uint32_t largest_magnitude() const {
    const auto [a, b, c, d] = gates_;
    return magnitude_bits(fmaxf(fmaxf(fabsf(a), fabsf(b)), fmaxf(fabsf(c), fabsf(d))));
  }

  __device__ void scale(float factor) {
#pragma unroll
    for (int gate = 0; gate < K::kGates; ++gate) gates_[gate] *= factor;
  }

  // Two neighbouring units share 16 bytes: their pairs of gates, and then their odd gates. `own` is
  // the unit's half of those bytes. Stores zeros if `cut`.
  __device__ void store(uint2* own, uint32_t unit, int plane, bool cut) const {
    constexpr int kPairs = K::kGates / 2;
    const auto pair = [&](int i) {
      return cut ? 0 : K::pair_of(gates_[2 * i], gates_[2 * i + 1], plane);
    };
    if constexpr (kPairs == 2) *own = {pair(0), pair(1)};
    if constexpr (kPairs == 1) *(&own->x - unit % 2) = pair(0);
    if constexpr (K::kGates % 2 == 1)
      *(reinterpret_cast<uint16_t*>(own) + 4 * kPairs - unit % 2 * 3) = uint16_t(pair(kPairs));
  }

 private:
  float gates_[4] = {};
};

}  // namespace seqfuse::cuda::recurrent

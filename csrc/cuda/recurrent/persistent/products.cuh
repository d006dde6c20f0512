// A block's part in a step's product with the recurrent weights, in each pass.
#pragma once

#include "cuda/recurrent/persistent/catalog.h"
#include "cuda/recurrent/persistent/turn.h"
#include "cuda/recurrent/persistent/weights.cuh"

namespace seqfuse::cuda::recurrent {

// By the warps that have cells. `packet_lane` is first_lane_of_packet().
template <class K, Exchange kExchange, class Channel>
__device__ void send_operand(const Channel& channel, Round round, float operand, uint32_t unit,
                             int packet_lane) {
  if (kExchange == Exchange::kPolled && unit % 8 == 0) operand = K::without_last_bit(operand);
#pragma unroll
  for (int plane = 0; plane < K::kPlanes; ++plane) {
    const float mine = K::plane_of(operand, plane);
    const uint32_t pair =
        pack_pair<typename K::Operand>(mine, __shfl_down_sync(kAllLanes, mine, 1));
    const auto from = [&](int lane) { return __shfl_sync(kAllLanes, pair, packet_lane + lane); };
    channel.send(round, plane, {from(0), from(2), from(4), from(6)});
  }
}

// Forward, kSplits warps each multiply a share of the operand. Their results meet here.
template <class K, int kSplits, int kUnits>
struct WarpShares {
  using Share = Vector<float, K::kGates == 3 ? 4 : K::kGates>;  // one warp's part of a cell's sums
  static constexpr int kColumns = kUnits + 16 / sizeof(Share);  // spreads stores over the banks

  Share values[kSplits][kTile][kColumns];

  template <int kOctets, int kChunks, class WarpWeights, class Channel>
  __device__ static void multiply(const WarpWeights& weights, const Channel& channel, Round round,
                                  Share* shares) {
    constexpr int kChains = kOctets == 1 && kChunks * K::kPlanes > 1 && K::kGates > 1 ? 2 : 1;
    typename WarpWeights::Block::template Result<kChains> sums[kOctets];
#pragma unroll
    for (int i = 0; i < kChunks * kOctets; ++i) {
      const int chunk = i / kOctets, octet = i % kOctets;
      weights.block(octet, chunk)
          .multiply([&](int plane) { return channel.operand(round, chunk, plane); }, sums[octet]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const float4 gates = sums[i / 2].of_sequence(i % 2, weights.inverse_scale());
      Share share;
      memcpy(&share, &gates, sizeof(Share));
      shares[i % 2 * kColumns + i / 2 * 8] = share;
    }
  }

  __device__ static Share add(const Share* shares) {
    Share sum = shares[0];
#pragma unroll
    for (int split = 1; split < kSplits; ++split) {
      const Share share = shares[split * kTile * kColumns];
#pragma unroll
      for (int gate = 0; gate < K::kGates; ++gate) sum[gate] += share[gate];
    }
    return sum;
  }
};

// Backward, the block's gate gradients meet in shared memory, and every warp multiplies them all.
template <class K, int kUnits>
class BlockGradients {
  // In float32, a band of units shares a scale: as many as always lie in one warp.
  static constexpr int kBand = !K::kScaled || kUnits % kWarpSize == 0 ? kUnits : 16;
  static constexpr int kOctets = kUnits / 8, kBands = kUnits / kBand;
  static constexpr int kPlanes = K::kPlanes, kPlaneSize = kTile * (kUnits + 8);

 public:
  struct alignas(16) Operands {
    uint2 planes[kPlanes][kTile][kUnits + 8];  // the spare columns spread loads over the banks
    float inverse_scales[kBands][kTile];
  };

  // There are two `operands`, for even and odd turns.
  template <class Thread>
  __device__ BlockGradients(const Thread& thread, Operands* operands)
      : operand_out_(operands->planes[0][thread.member][thread.local_unit]),
        operands_in_(
            reinterpret_cast<uint4*>(operands->planes[0][thread.lane / 4])[thread.lane % 4]),
        scale_out_(operands->inverse_scales[thread.local_unit / kBand][thread.member]),
        scales_in_(reinterpret_cast<float2*>(operands->inverse_scales)[thread.lane % 4]) {}

  // float32 is scaled by sequence and step, so that a NaN stays in its sequence and a gradient that
  // has decayed keeps its precision.
  template <class Thread>
  __device__ void share(uint32_t parity, GateOperands<K> gates, bool cut, const Thread& thread,
                        int first_owner) const {
    if constexpr (K::kScaled) {
      const uint32_t mine = gates.largest_magnitude();
      const Scale scale = Scale::for_bits(
          kBand == kWarpSize
              ? largest_of_warp(mine)
              : largest_of_side(mine, (kBands == 1 ? first_owner : thread.lane / kBand) % 2 == 1));
      gates.scale(scale.factor);
      if (thread.unit % kBand == 0) *scale_out_[parity] = scale.inverse;
    }
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      gates.store(operand_out_[parity] + plane * kPlaneSize, thread.unit, plane, cut);
    }
  }

  // After a barrier. Calls `send(chunk, even, odd)` with the shares of the thread's two sequences.
  template <int kChunks, class WarpWeights, class Send>
  __device__ void multiply(uint32_t parity, const WarpWeights& weights, const Send& send) const {
    constexpr int kChains = kChunks * kBands == 1 && K::kGates > 2 ? 2 : 1;
    float2 factors[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const float2 scales = K::kScaled ? scales_in_[parity][band * kTile / 2] : float2{1, 1};
      factors[band] = {scales.x * weights.inverse_scale(), scales.y * weights.inverse_scale()};
    }
    uint4 operands[kOctets][kPlanes];
#pragma unroll
    for (int i = 0; i < kOctets * kPlanes; ++i) {
      operands[i / kPlanes][i % kPlanes] =
          operands_in_[parity][i % kPlanes * kPlaneSize / 2 + i / kPlanes * 4];
    }
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Chains<kChains> sums[kBands];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        weights.block(octet, chunk)
            .multiply([&](int plane) { return operands[octet][plane]; }, sums[octet * 8 / kBand]);
      }
      float4 even = sums[0].of_sequence(0, factors[0].x),
             odd = sums[0].of_sequence(1, factors[0].y);
#pragma unroll
      for (int band = 1; band < kBands; ++band) {
        even = even + sums[band].of_sequence(0, factors[band].x);
        odd = odd + sums[band].of_sequence(1, factors[band].y);
      }
      send(chunk, even, odd);
    }
  }

 private:
  const SharedMember<uint2, Operands> operand_out_;
  const SharedMember<uint4, Operands> operands_in_;
  const SharedMember<float, Operands> scale_out_;
  const SharedMember<float2, Operands> scales_in_;
};

}  // namespace seqfuse::cuda::recurrent

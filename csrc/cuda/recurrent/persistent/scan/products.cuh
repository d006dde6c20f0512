// A generated cell's products with its weights, on the engine's exchanges. The whole block calls
// `send` and then `receive`, once a round.
#pragma once

#include "cuda/recurrent/persistent/all_gather.cuh"
#include "cuda/recurrent/persistent/products.cuh"
#include "cuda/recurrent/persistent/reduce_scatter.cuh"
#include "cuda/recurrent/persistent/scan/team.cuh"

namespace seqfuse::cuda::recurrent::scan {

// A matrix of [kGates * kRows][kColumns] elements, dense and aligned to 16 bytes.
template <class T, int kPlanes, int kGates, int kRows_, int kColumns_>
struct WeightShape {
  static constexpr CellTraits kTraits{.gates = kGates};
  static constexpr int kRows = kRows_, kColumns = kColumns_;
  using Types = KernelTypes<WeightShape, T, kPlanes>;
};

// As StridedPatches, from such a matrix.
template <class Shape, bool kTransposed>
struct DensePatches {
  using K = typename Shape::Types;
  using T = typename K::T;
  using Result = Patch<K, kTransposed>;

  const Array& matrix;
  int first_unit, first_chunk, chunk_stride;

  __device__ Result operator()(int octet, int chunk) const {
    const int2 corner =
        Result::corner(first_unit + octet * 8, (first_chunk + chunk * chunk_stride) * kChunk);
    Result patch;
#pragma unroll
    for (int i = 0; i < Result::kRows; ++i) {
      const int unit = corner.x + i / 4, column = corner.y;
      if (i % 4 >= K::kGates || unit >= Shape::kRows || column >= Shape::kColumns) continue;
      const T* from = reinterpret_cast<const T*>(matrix.data) +
                      ((i % 4 * Shape::kRows + unit) * Shape::kColumns + column);
      if constexpr (Shape::kColumns % Result::kColumns == 0) {
        patch.rows[i] = *reinterpret_cast<const typename Result::Row*>(from);
      } else {
        using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
#pragma unroll
        for (int j = 0; j < Result::kColumns; ++j) {
          const uint32_t bits =
              column + j < Shape::kColumns ? reinterpret_cast<const Bits*>(from)[j] : 0;
          patch.rows[i][j * sizeof(T) / 4] |= bits << j * sizeof(T) % 4 * 8;
        }
      }
    }
    return patch;
  }
};

template <class Team, class Shape, int kHeld>
class ForwardProduct {
  using K = typename Shape::Types;
  static constexpr int kUnits = Team::kUnits, kWarps = Team::kThreads / kWarpSize;
  static constexpr int kSplits = Team::kIsPolled ? kWarps : 2;
  static constexpr int kChunks = ceil_div(Team::kHidden, kSplits* kChunk);
  static constexpr int kOctets = kUnits / 8 / (kWarps / kSplits);

  using Channel = AllGather<Team::kExchange, K::kPlanes, kUnits, kChunks>;
  using WarpWeights = Weights<K, /*kTransposed=*/false, kOctets, kChunks, Team::kThreads, kHeld>;
  using Shares = WarpShares<K, kSplits, kUnits>;
  using Share = typename Shares::Share;

 public:
  static constexpr int kMailBytes = Channel::kMailBytes;

  struct Shared {
    typename Channel::Box boxes[2];
    Shares shares[2];
    typename WarpWeights::Overflow weights;
  };

  __device__ ForwardProduct(const typename Team::Thread& thread, const Array& matrix,
                            Shared& shared)
      : weights_(DensePatches<Shape, false>{matrix, thread.block * kUnits + first_unit(thread),
                                            thread.warp % kSplits, kSplits},
                 shared.weights),
        thread_(thread),
        channel_(thread, shared.boxes),
        shares_out_(shared.shares->values[thread.warp % kSplits][thread.lane % 4 * 2]
                                         [first_unit(thread) + thread.lane / 4]),
        shares_in_(shared.shares->values[0][thread.member][thread.local_unit]) {}

  // float32 needs `largest`, a bound on the magnitudes of the sequence's operand.
  __device__ void send(Round round, float operand, float largest = 0) {
    if (!thread_.has_cell()) return;
    if constexpr (K::kScaled) {
      const Scale scale = Scale::for_bits(magnitude_bits(largest));
      operand *= scale.factor;
      inverse_scale_ = scale.inverse;
    }
    if (!Team::template has_unit<Shape::kColumns>(thread_)) operand = 0;
    send_operand<K, Team::kExchange>(channel_, round, operand, thread_.unit, packet_lane_);
  }

  __device__ Values<float, K::kGates> receive(Round round) {
    channel_.request(round);
    channel_.await(round);
    Shares::template multiply<kOctets, kChunks>(weights_, channel_, round, shares_out_[round.box]);
    __syncthreads();
    Values<float, K::kGates> sums{};
    if (!thread_.has_cell()) return sums;
    const Share sum = Shares::add(shares_in_[round.box]);
#pragma unroll
    for (int gate = 0; gate < K::kGates; ++gate) sums[gate] = sum[gate] * inverse_scale_;
    return sums;
  }

 private:
  __device__ static int first_unit(const typename Team::Thread& thread) {
    return thread.warp / kSplits * kOctets * 8;
  }

  const WarpWeights weights_;
  const typename Team::Thread thread_;
  Channel channel_;
  const SharedMember<Share, Shares> shares_out_, shares_in_;
  const int packet_lane_ = in_register(first_lane_of_packet());
  float inverse_scale_ = 1;
};

// Its tiles must be full.
template <class Team, class Shape, int kHeld>
class BackwardProduct {
  using K = typename Shape::Types;
  static constexpr int kUnits = Team::kUnits, kThreads = Team::kThreads;
  static constexpr int kChunks = ceil_div(Team::kHidden, kThreads);

  using Channel = ReduceScatter<typename K::T, Team::kExchange, kUnits, kChunks>;
  using WarpWeights = Weights<K, /*kTransposed=*/true, kUnits / 8, kChunks, kThreads, kHeld>;
  using Gradients = BlockGradients<K, kUnits>;

 public:
  static constexpr int kMailBytes = Channel::kMailBytes;

  struct Shared {
    typename Channel::Box boxes[2];
    typename Gradients::Operands operands[2];
    typename Channel::Scratch exchange;
    typename WarpWeights::Overflow weights;
  };

  __device__ BackwardProduct(const typename Team::Thread& thread, const Array& matrix,
                             Shared& shared)
      : weights_(DensePatches<Shape, true>{matrix, thread.block * kUnits, thread.warp,
                                           kThreads / kWarpSize},
                 shared.weights),
        thread_(thread),
        channel_(thread, shared.boxes, shared.exchange),
        gradients_(thread, shared.operands),
        first_owner_(in_register(Share<typename K::T, kUnits>::first_owner())) {}

  template <class... Gradient>
  __device__ void send(Round round, Gradient... of_gates) {
    if (thread_.has_cell()) {
      const bool is_real = Team::template has_unit<Shape::kRows>(thread_);
      gradients_.share(round.box,
                       GateOperands<K>(typename K::CellSums{(is_real ? of_gates : 0)...}),
                       /*cut=*/false, thread_, first_owner_);
    }
    __syncthreads();
    gradients_.template multiply<kChunks>(
        round.box, weights_, [&](int chunk, float4 even, float4 odd) {
          if (first_owner_ + chunk * kThreads / kUnits < Team::kBlocks)
            channel_.send(round, first_owner_, chunk, even, odd);
        });
  }

  __device__ Values<float, 1> receive(Round round) {
    channel_.request(round);
    return {channel_.receive(round)};
  }

 private:
  const WarpWeights weights_;
  const typename Team::Thread thread_;
  Channel channel_;
  const Gradients gradients_;
  const int first_owner_;
};

}  // namespace seqfuse::cuda::recurrent::scan

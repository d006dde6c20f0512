// The persistent backward kernel. In a turn, each cell's thread adds the shares of its hidden
// gradient and differentiates its cell; then each warp multiplies the block's gate gradients by its
// rows of the transposed weights, and sends the shares to their owners.
#pragma once

#include "cuda/recurrent/persistent/pipeline.cuh"
#include "cuda/recurrent/persistent/products.cuh"
#include "cuda/recurrent/persistent/reduce_scatter.cuh"
#include "cuda/recurrent/persistent/traffic.cuh"

namespace seqfuse::cuda::recurrent {

template <class K, Exchange kExchange_, int kUnits_, int kChunks, int kHeld = 8>
class BackwardBlock {
  using T = typename K::T;

 public:
  using Types = K;
  using Arguments = PersistentBackward;
  using Channel = ReduceScatter<T, kExchange_, kUnits_, kChunks>;
  static constexpr Exchange kExchange = kExchange_;
  static constexpr int kPlanes = K::kPlanes, kUnits = kUnits_, kThreads = Channel::kThreads;
  static constexpr int kMaxHidden = kChunks * kThreads,
                       kMinHidden = full_chunks(kChunks) * kThreads;

  using WarpWeights = Weights<K, /*kTransposed=*/true, kUnits / 8, kChunks, kThreads, kHeld>;
  using Traffic = BackwardTraffic<K, ThreadLayout<kUnits, kThreads>, kInputRing>;
  using Gradients = BlockGradients<K, kUnits>;

  struct Shared {
    TurnRing turns;
    typename Gradients::Operands operands[2];  // of even and odd turns
    typename Traffic::Ring inputs;
    typename Channel::Scratch exchange;
    typename WarpWeights::Overflow weights;
  };

  struct Tile {
    float2 carried[kUnits * kTile];  // each thread's gradients of its state and of its final output
  };

  __device__ BackwardBlock(const Arguments& arguments, Shared& shared, typename Channel::Box* boxes,
                           Tile* tiles)
      : pass_(arguments.pass),
        thread_{arguments.pass, arguments.teams},
        weights_(StridedPatches<K, /*kTransposed=*/true>{pass_, thread_.direction,
                                                         thread_.block * kUnits, thread_.warp,
                                                         kThreads / kWarpSize},
                 shared.weights),
        channel_(thread_, boxes, shared.exchange),
        turns_(thread_, shared.turns),
        traffic_(arguments, thread_, shared.inputs),
        carried_(tiles->carried[thread_.cell]),
        gradients_(thread_, shared.operands),
        first_owner_(
            in_register(Share<T, kUnits>::first_owner() + (sends() ? 0 : kLargestCluster))) {}

  __device__ void run() {
    begin();
    take_turns();
    end();
  }

 private:
  static constexpr bool kHasThinTiles = K::kScaled && kExchange == Exchange::kCluster;

  // In thin tiles, a thread whose two sequences are idle has owners past the cluster's end.
  __device__ bool sends() const {
    return !kHasThinTiles || thread_.lane % 4 * 2 < thread_.teams.members;
  }

  __device__ void begin() {
    Channel::sync_team();
    for (int tile = 0; tile < thread_.teams.tiles; ++tile) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) send(Round::of(tile, 0), chunk, {}, {});
      if (!thread_.has_cell()) continue;
      *carried_[tile] = {thread_.read(pass_.grad_final.carried, tile),
                         thread_.read(pass_.grad_final.hidden, tile)};
    }
  }

  __device__ void take_turns() {
    channel_.request(turns_.at(0).round());
    turns_.run(
        kExchange == Exchange::kPolled && thread_.prefetches(),
        [&](const Turn& turn) { traffic_.prefetch(turn); },
        [&](const Turn& turn, uint32_t slot) { traffic_.fetch(turn, slot); },
        [&](const Turn& turn, const Turn& next, uint32_t index) { take(turn, next, index); });
  }

  __device__ void take(const Turn& turn, const Turn& next, uint32_t index) {
    const Round round = turn.round();
    const bool active = thread_.is_active(turn), cut = turn.is(Turn::kCut);
    BackwardInput<K> input{};
    float2 carried{};
    if (thread_.has_cell()) {
      input = traffic_.read(turn, index % kInputRing);
      carried = *carried_[round.tile()];
    }
    const float received = channel_.receive(round);
    typename K::CellSums grad_sums{};
    if (thread_.has_cell()) {
      const float grad_hidden = turn.is(Turn::kLastStep) ? carried.y : received;
      float grad_state = active ? carried.x : 0;
      grad_sums = input.step.saved.template backward<typename K::Math>(
          active ? grad_hidden + input.grad_output : 0, grad_state);
      gradients_.share(index % 2, GateOperands<K>(grad_sums), cut, thread_, first_owner_);
      if (active) carried_[round.tile()]->x = cut ? 0 : grad_state;
    }
    __syncthreads();

    channel_.request(next.round());
    const Round later = round.next();
    gradients_.template multiply<kChunks>(
        index % 2, weights_,
        [&](int chunk, float4 even, float4 odd) { send(later, chunk, even, odd); });
    if (thread_.has_cell()) traffic_.store(turn, input, grad_sums);
  }

  __device__ void send(Round round, int chunk, float4 even, float4 odd) const {
    // In blocks of 32 units, the test alone gains 14%: ptxas then sends a chunk before it
    // multiplies the next.
    constexpr bool kAlwaysTests =
        kHasThinTiles || (kExchange == Exchange::kCluster && kUnits == 32);
    if ((!kAlwaysTests && chunk < full_chunks(kChunks)) ||
        first_owner_ + chunk * kThreads / kUnits < thread_.teams.blocks) {
      channel_.send(round, first_owner_, chunk, even, odd);
    }
  }

  __device__ void end() {
    for (int tile = 0; tile < thread_.teams.tiles; ++tile) {
      const Round last = Round::of(tile, thread_.steps_of(tile));
      channel_.request(last);
      const float received = channel_.receive(last);
      __syncthreads();
      if (!thread_.is_stored()) continue;
      const float2 carried = *carried_[tile];
      traffic_.store_initial(tile, thread_.first_visit(tile).active ? received : carried.y,
                             carried.x);
    }
    traffic_.store_bias_sum();
    Channel::sync_team();
  }

  const Backward& pass_;
  const ThreadLayout<kUnits, kThreads> thread_;
  const WarpWeights weights_;
  Channel channel_;
  TurnPipeline turns_;
  Traffic traffic_;
  const SharedMember<float2, Tile> carried_;
  const Gradients gradients_;
  const int first_owner_;
};

}  // namespace seqfuse::cuda::recurrent

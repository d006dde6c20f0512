// The persistent forward kernel. In a turn, each warp multiplies its share of the hidden state, the
// shares meet in shared memory, and each cell's thread adds them, updates its cell and sends it on.
#pragma once

#include "cuda/recurrent/persistent/all_gather.cuh"
#include "cuda/recurrent/persistent/pipeline.cuh"
#include "cuda/recurrent/persistent/products.cuh"
#include "cuda/recurrent/persistent/traffic.cuh"

namespace seqfuse::cuda::recurrent {

template <class K, Exchange kExchange_, int kUnits_, int kChunks, int kHeld = 8>
class ForwardBlock {
 public:
  using Arguments = PersistentForward;
  using Types = K;
  using Channel = AllGather<kExchange_, K::kPlanes, kUnits_, kChunks>;
  static constexpr Exchange kExchange = kExchange_;
  static constexpr int kPlanes = K::kPlanes, kUnits = kUnits_, kThreads = Channel::kThreads;
  static constexpr int kSplits = Channel::kSplits, kMaxHidden = kChunks * kSplits * kChunk;
  static constexpr int kMinHidden =
      kExchange == Exchange::kPolled ? full_chunks(kChunks) * kSplits * kChunk : 0;

  static constexpr int kWarps = kThreads / kWarpSize, kOctets = kUnits / 8 / (kWarps / kSplits);

  using WarpWeights = Weights<K, /*kTransposed=*/false, kOctets, kChunks, kThreads, kHeld>;
  using Shares = WarpShares<K, kSplits, kUnits>;
  using Share = typename Shares::Share;
  using Traffic = ForwardTraffic<K, ThreadLayout<kUnits, kThreads>, kInputRing>;

  struct Shared {
    TurnRing turns;
    Shares shares[2];  // of even and odd turns
    typename Traffic::Ring inputs;
    typename WarpWeights::Overflow weights;
  };

  struct Tile {
    float2 states[kUnits * kTile];  // each thread's own carried and hidden state
    Scale initial_scales[kTile];
  };

  __device__ ForwardBlock(const Arguments& arguments, Shared& shared, typename Channel::Box* boxes,
                          Tile* tiles)
      : pass_(arguments.pass),
        thread_{arguments.pass, arguments.teams},
        weights_(StridedPatches<K, /*kTransposed=*/false>{pass_, thread_.direction,
                                                          thread_.block * kUnits + first_unit(),
                                                          thread_.warp % kSplits, kSplits},
                 shared.weights),
        channel_(thread_, boxes),
        turns_(thread_, shared.turns),
        tiles_(tiles),
        states_(tiles->states[thread_.cell]),
        shares_out_(shared.shares->values[thread_.warp % kSplits][thread_.lane % 4 * 2]
                                         [first_unit() + thread_.lane / 4]),
        shares_in_(shared.shares->values[0][thread_.member][thread_.local_unit]),
        traffic_(pass_, thread_, shared.inputs) {}

  __device__ void run() {
    begin();
    take_turns();
    end();
  }

 private:
  using Cell = typename K::Cell;
  using CellSums = typename K::CellSums;

  __device__ int first_unit() const { return thread_.warp / kSplits * kOctets * 8; }

  __device__ void begin() {
    for (int tile = 0; K::kScaled && tile < thread_.teams.tiles; ++tile) scale_initial_state(tile);
    Channel::sync_team();
    for (int tile = 0; thread_.has_cell() && tile < thread_.teams.tiles; ++tile) {
      float2 state{thread_.read(pass_.initial.carried, tile),
                   thread_.read(pass_.initial.hidden, tile)};
      if (thread_.first_visit(tile).cut) state = {};
      *states_[tile] = state;
      send(Round::of(tile, 0), state.y, tiles_[tile].initial_scales[thread_.member]);
    }
  }

  __device__ void scale_initial_state(int tile) {
    for (int member = thread_.warp; member < kTile; member += kWarps) {
      const Scale scale =
          Scale::of_initial_state(pass_, thread_.direction, thread_.sequence(tile, member));
      if (thread_.lane == 0) tiles_[tile].initial_scales[member] = scale;
    }
  }

  __device__ void take_turns() {
    if (thread_.is_real()) bias_ = load_bias<Cell, float>(pass_, thread_.direction, thread_.unit);
    channel_.request(turns_.at(0).round());
    turns_.run(
        kExchange == Exchange::kPolled && thread_.prefetches(),
        [&](const Turn& turn) { traffic_.prefetch(turn); },
        [&](const Turn& turn, uint32_t slot) { traffic_.fetch(turn, slot); },
        [&](const Turn& turn, const Turn& next, uint32_t index) { take(turn, next, index); });
  }

  __device__ void take(const Turn& turn, const Turn& next, uint32_t index) {
    const Round round = turn.round();
    channel_.await(round);
    Shares::template multiply<kOctets, kChunks>(weights_, channel_, round, shares_out_[index % 2]);
    channel_.request(next.round());
    __syncthreads();
    if (!thread_.has_cell()) return;

    const Scale& initial_scale = tiles_[round.tile()].initial_scales[thread_.member];
    const Scale scale = Scale::of_later_states<Cell>(initial_scale);
    const CellSums recurrent = add_shares(
        shares_in_[index % 2], turn.is(Turn::kFirstStep) ? initial_scale.inverse : scale.inverse);
    CellSums sums = traffic_.read(index % kInputRing, bias_);
    add_side<Cell, kRecurrentSide>(sums, recurrent);
    const float state = states_[round.tile()]->x;
    const auto step = cell_forward<Cell, typename K::Math>(sums, state);
    const bool active = thread_.is_active(turn), carries_on = active && !turn.is(Turn::kCutAfter);
    send(round.next(), carries_on ? step.output : 0, scale);

    if (active) *states_[round.tile()] = {carries_on ? step.state : 0, step.output};
    traffic_.store(turn, {{step.activations, state}, step.output});
  }

  __device__ CellSums add_shares(const Share* shares, float inverse_scale) const {
    const Share sum = Shares::add(shares);
    return recurrent_sums<Cell, float>(
        [&](int gate) { return K::kScaled ? sum[gate] * inverse_scale : sum[gate]; });
  }

  __device__ void send(Round round, float hidden, const Scale& scale) const {
    if constexpr (K::kScaled) hidden *= scale.factor;
    send_operand<K, kExchange>(channel_, round, hidden, thread_.unit, packet_lane_);
  }

  __device__ void end() {
    for (int tile = 0; tile < thread_.teams.tiles; ++tile) {
      // A block of a cluster must not end while packets are on their way to it.
      if (kExchange == Exchange::kCluster) channel_.await(Round::of(tile, thread_.steps_of(tile)));
      if (!thread_.has_cell()) continue;
      thread_.write(pass_.final.carried, tile, states_[tile]->x);
      thread_.write(pass_.final.hidden, tile, states_[tile]->y);
    }
    Channel::sync_team();
  }

  const Forward& pass_;
  const ThreadLayout<kUnits, kThreads> thread_;
  const WarpWeights weights_;
  Channel channel_;
  TurnPipeline turns_;
  Tile* tiles_;
  const SharedMember<float2, Tile> states_;
  const SharedMember<Share, Shares> shares_out_, shares_in_;
  const Traffic traffic_;
  const int packet_lane_ = in_register(first_lane_of_packet());
  CellSums bias_{};
};

}  // namespace seqfuse::cuda::recurrent

// The persistent forward kernel. In a turn, each warp multiplies its share of the hidden state, the
// shares meet in shared memory, and each cell's thread adds them, updates its cell and sends it on.
#pragma once

#include "cuda/lstm/cell.cuh"
#include "cuda/lstm/persistent/all_gather.cuh"

namespace seqfuse::cuda::lstm {

template <class T, Exchange kExchange_, int kUnits_, int kChunks>
class ForwardBlock {
 public:
  using Arguments = PersistentForward;
  using Channel = AllGather<kExchange_, kUnits_, kChunks>;
  static constexpr Exchange kExchange = kExchange_;
  static constexpr int kUnits = kUnits_, kThreads = Channel::kThreads;
  static constexpr int kSplits = Channel::kSplits, kMaxHidden = kChunks * kSplits * kChunk;

  // Turns alternate between two. One spare column spreads a warp's stores over the banks.
  struct Scratch {
    float4 shares[kSplits][kTile][kUnits + 1];
  };

  struct Tile {
    float2 states[kUnits * kTile];  // each thread's own cell and hidden state
    Scale initial_scales[kTile];
  };

  __device__ ForwardBlock(const Arguments& arguments, Scratch* scratch,
                          typename Channel::Box* boxes, Tile* tiles)
      : pass_(arguments.pass),
        seat_{arguments.pass, arguments.teams},
        channel_(seat_, boxes),
        tiles_(tiles),
        states_(tiles->states[seat_.cell]),
        shares_out_(scratch->shares[seat_.warp % kSplits][seat_.lane % 4 * 2]
                                   [first_unit() + seat_.lane / 4]),
        shares_in_(scratch->shares[0][seat_.member][seat_.local_unit]) {}

  __device__ void run() {
    weights_.template load<false>(pass_, seat_.direction, seat_.block * kUnits + first_unit(),
                                  seat_.warp % kSplits, kSplits);
    begin();
    take_turns();
    end();
  }

 private:
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kOctets = kUnits / 8 / (kWarps / kSplits);
  static constexpr int kChains = kOctets == 1 && kChunks > 2 ? 2 : 1;

  // For a hidden state in [-1, 1]: any but the initial one.
  __device__ static Scale usual_scale() { return Scale::for_bits(magnitude_bits(1)); }

  __device__ int first_unit() const { return seat_.warp / kSplits * kOctets * 8; }

  __device__ void begin() {
    for (int tile = 0; kScaled<T> && tile < seat_.teams.tiles; ++tile) scale_initial_state(tile);
    Channel::sync_team();
    for (int tile = 0; seat_.has_cell() && tile < seat_.teams.tiles; ++tile) {
      float2 state{seat_.read(pass_.initial.cell, tile), seat_.read(pass_.initial.hidden, tile)};
      if (seat_.first_visit(tile).cut) state = {};
      *states_[tile] = state;
      send(Round::of(tile, 0), state.y, tiles_[tile].initial_scales[seat_.member]);
    }
  }

  __device__ void scale_initial_state(int tile) {
    const Array3& state = pass_.initial.hidden;
    for (int member = seat_.warp; member < kTile; member += kWarps) {
      const int64_t sequence = state.data == nullptr ? -1 : seat_.sequence(tile, member);
      uint32_t largest = 0;
      for (int unit = seat_.lane; sequence >= 0 && unit < pass_.hidden; unit += kWarpSize) {
        const int64_t at = state.offset(seat_.direction, sequence, unit);
        largest = max(largest, magnitude_bits(load_as<float>(state.data, state.dtype, at)));
      }
      largest = __reduce_max_sync(kAllLanes, largest);
      if (seat_.lane == 0) tiles_[tile].initial_scales[member] = Scale::for_bits(largest);
    }
  }

  __device__ void take_turns() {
    Gates<float> bias{};
    if (seat_.is_real()) bias = load_bias<float>(pass_.biases, seat_.wide_unit());
    Itinerary turns(seat_);
    Turn next = turns.ahead(0), later = turns.ahead(kLookAhead - 1);
    channel_.request(next.round());
#pragma unroll 1
    for (; !turns.has_ended(); turns.advance()) {
      const Turn turn = next;
      const Round round = turn.round();
      const bool active = seat_.is_real() && turn.is(Turn::kActive);
      StoredGates<T> input{};
      if (active) input = seat_.template element<StoredGates<T>>(pass_.gates, turn.cell);
      if (seat_.is_real()) {
        prefetch_to_l2(&seat_.template element<StoredGates<T>>(pass_.gates, later.cell));
      }
      next = turns.ahead(1);
      later = turns.ahead(kLookAhead);

      channel_.await(round);
      multiply(round, shares_out_[turns.parity()]);
      channel_.request(next.round());
      __syncthreads();
      if (!seat_.has_cell()) continue;

      const float cell_before = states_[round.tile()]->x;
      const auto gates = seqfuse::lstm::activate<FastMath>(
          (input.unpack() + bias) + add_shares(shares_in_[turns.parity()], turn));
      const float cell = next_cell(gates, cell_before);
      const float hidden = hidden_state(gates, FastMath::tanh(cell));
      const bool carries_on = active && !turn.is(Turn::kCutAfter);
      send(round.next(), carries_on ? hidden : 0, usual_scale());

      if (!active) continue;
      *states_[round.tile()] = {carries_on ? cell : 0, hidden};
      seat_.template element<T>(pass_.output, turn.output) = T(hidden);
      if (pass_.cells.data == nullptr) continue;
      seat_.template element<SavedGates<T>>(pass_.gates, turn.cell) = SavedGates<T>::from(gates);
      seat_.template element<float>(pass_.cells, turn.cell) = cell_before;
    }
  }

  __device__ void multiply(Round round, float4* shares) {
    Chains<kChains> sums[kOctets];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint4 operand = channel_.operand(round, chunk);
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        weights_.blocks[octet][chunk].multiply(operand, sums[octet]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      shares[i % 2 * (kUnits + 1) + i / 2 * 8] =
          sums[i / 2].of_sequence(i % 2, weights_.inverse_scale);
    }
  }

  __device__ Gates<float> add_shares(const float4* shares, const Turn& turn) const {
    Gates<float> sum;
#pragma unroll
    for (int split = 0; split < kSplits; ++split) {
      const float4 share = shares[split * kTile * (kUnits + 1)];
      const Gates<float> gates{share.x, share.y, share.z, share.w};
      sum = split == 0 ? gates : sum + gates;
    }
    if constexpr (!kScaled<T>) return sum;
    Scale scale = usual_scale();
    if (turn.is(Turn::kFirstStep)) scale = tiles_[turn.round().tile()].initial_scales[seat_.member];
    return sum * scale.inverse;
  }

  // Eight neighbouring lanes make one packet.
  __device__ void send(Round round, float hidden, const Scale& scale) const {
    if constexpr (kScaled<T>) hidden *= scale.factor;
    const uint32_t pair = pack_pair<Operand<T>>(hidden, __shfl_down_sync(kAllLanes, hidden, 1));
    const auto from = [&](int lane) { return __shfl_sync(kAllLanes, pair, lane, 8); };
    channel_.send(round, {from(0), from(2), from(4), from(6)});
  }

  __device__ void end() {
    for (int tile = 0; tile < seat_.teams.tiles; ++tile) {
      // A block of a cluster must not end while packets are on their way to it.
      if (kExchange == Exchange::kCluster) channel_.await(Round::of(tile, seat_.steps_of(tile)));
      if (!seat_.has_cell()) continue;
      seat_.write(pass_.final.cell, tile, states_[tile]->x);
      seat_.write(pass_.final.hidden, tile, states_[tile]->y);
    }
    Channel::sync_team();
  }

  const Forward& pass_;
  const Seat<kUnits, kThreads> seat_;
  Channel channel_;
  Tile* tiles_;
  const SharedMember<float2, Tile> states_;
  const SharedMember<float4, Scratch> shares_out_, shares_in_;
  Weights<T, kOctets, kChunks> weights_;
};

}  // namespace seqfuse::cuda::lstm

// The persistent backward kernel. In a turn, each cell's thread adds the shares of its hidden
// gradient and differentiates its cell; then each warp multiplies the block's gate gradients by its
// rows of the transposed weights, and sends the shares to their owners.
#pragma once

#include "cuda/lstm/persistent/itinerary.cuh"
#include "cuda/lstm/persistent/reduce_scatter.cuh"

namespace seqfuse::cuda::lstm {

template <class T, int kPlanes_, Exchange kExchange_, int kUnits_, int kChunks, int kHeld = 8>
class BackwardBlock {
 public:
  using Arguments = PersistentBackward;
  using Channel = ReduceScatter<T, kExchange_, kUnits_, kChunks>;
  static constexpr Exchange kExchange = kExchange_;
  static constexpr int kPlanes = kPlanes_, kUnits = kUnits_, kThreads = Channel::kThreads;
  static constexpr int kMaxHidden = kChunks * kThreads,
                       kMinHidden = full_chunks(kChunks) * kThreads;
  // In float32, a band of units shares a scale: as many as always lie in one warp.
  static constexpr int kBand = !kScaled<T> || kUnits % kWarpSize == 0 ? kUnits : 16;
  static constexpr int kOctets = kUnits / 8, kBands = kUnits / kBand;

  using WarpWeights = Weights<T, kPlanes, kOctets, kChunks, kThreads, kHeld, /*kTransposed=*/true>;

  struct alignas(16) Operands {
    uint2 planes[kPlanes][kTile][kUnits + 8];  // the spare columns spread loads over the banks
    float inverse_scales[kBands][kTile];
  };
  using GateInputs = SavedGates<T>[kUnits * kTile];
  using OtherInputs =
      uint2[kUnits * kTile];  // the cell before; the word with the output's gradient

  struct Shared {
    TurnRing turns;
    Operands operands[2];  // of even and odd turns
    GateInputs gates[kInputRing];
    OtherInputs others[kInputRing];
    typename Channel::Scratch exchange;
    typename WarpWeights::Overflow weights;
  };

  struct Tile {
    float2 carried[kUnits * kTile];  // each thread's gradients of its cell and of its final output
  };

  __device__ BackwardBlock(const Arguments& arguments, Shared& shared, typename Channel::Box* boxes,
                           Tile* tiles)
      : pass_(arguments.pass),
        bias_sums_(arguments.bias_sums),
        seat_{arguments.pass, arguments.teams},
        weights_(pass_, seat_.direction, seat_.block * kUnits, seat_.warp, kThreads / kWarpSize,
                 shared.weights),
        channel_(seat_, boxes, shared.exchange),
        turns_(seat_, shared.turns),
        gates_(shared.gates[0][seat_.cell]),
        others_(shared.others[0][seat_.cell]),
        carried_(tiles->carried[seat_.cell]),
        operand_out_(shared.operands->planes[0][seat_.member][seat_.local_unit]),
        operands_in_(
            reinterpret_cast<uint4*>(shared.operands->planes[0][seat_.lane / 4])[seat_.lane % 4]),
        scale_out_(shared.operands->inverse_scales[seat_.local_unit / kBand][seat_.member]),
        scales_in_(reinterpret_cast<float2*>(shared.operands->inverse_scales)[seat_.lane % 4]),
        first_owner_(pinned(Share<T, kUnits>::first_owner())) {}

  __device__ void run() {
    begin();
    take_turns();
    end();
  }

 private:
  using Math = MathOf<kPlanes>;
  static constexpr int kChains = kChunks * kBands == 1 ? 2 : 1;
  static constexpr int kPlaneSize = kTile * (kUnits + 8);

  // What the forward pass left of a cell. All zeros if the cell is not active.
  struct Saved {
    Gates<float> gates;
    float cell_before, tanh_cell, grad_output;
  };

  __device__ void begin() {
    Channel::sync_team();
    for (int tile = 0; tile < seat_.teams.tiles; ++tile) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) send(Round::of(tile, 0), chunk, {}, {});
      if (!seat_.has_cell()) continue;
      *carried_[tile] = {seat_.read(pass_.grad_final.cell, tile),
                         seat_.read(pass_.grad_final.hidden, tile)};
    }
  }

  __device__ void take_turns() {
    channel_.request(turns_.at(0).round());
    turns_.run(
        kExchange == Exchange::kPolled && seat_.prefetches(),
        [&](const Turn& turn) { prefetch(turn); },
        [&](const Turn& turn, uint32_t slot) { fetch(turn, slot); },
        [&](const Turn& turn, const Turn& next, uint32_t index) { take(turn, next, index); });
  }

  // Whether the thread's 16-bit output gradient is the upper half of its word.
  __device__ uint32_t upper_half(const Turn& turn) const {
    return sizeof(T) == 2 ? (turn.output + seat_.unit) % 2 : 0;
  }

  __device__ void prefetch(const Turn& turn) const {
    prefetch_to_l2(seat_.template element<SavedGates<T>>(pass_.gates, turn.cell));
    prefetch_to_l2(seat_.template element<float>(pass_.cells, turn.cell));
    prefetch_to_l2_if(pass_.grad_output.data != nullptr,
                      seat_.template element<T>(pass_.grad_output, turn.output));
  }

  __device__ void fetch(const Turn& turn, uint32_t slot) const {
    if (!seat_.has_cell()) return;
    const bool active = seat_.is_active(turn);
    copy_async_or_zero<sizeof(SavedGates<T>)>(
        active, gates_.address(slot),
        seat_.template element<SavedGates<T>>(pass_.gates, turn.cell));
    copy_async_or_zero<4>(active, others_.address(slot),
                          seat_.template element<float>(pass_.cells, turn.cell));
    copy_async_or_zero<4>(
        active && pass_.grad_output.data != nullptr, others_.address(slot) + 4,
        seat_.template element<T>(pass_.grad_output, turn.output - upper_half(turn)));
  }

  __device__ Saved unpack(const Turn& turn, uint32_t slot) const {
    const SavedGates<T> stored = *gates_[slot];
    const uint2 others = *others_[slot];
    Saved saved{stored.unpack(), __uint_as_float(others.x), 0, __uint_as_float(others.y)};
    saved.tanh_cell = Math::tanh(next_cell(saved.gates, saved.cell_before));
    if constexpr (sizeof(T) == 2) {
      saved.grad_output = unpack_pair<T>(others.y >> 16 * upper_half(turn)).x;
    }
    return saved;
  }

  __device__ void take(const Turn& turn, const Turn& next, uint32_t index) {
    const Round round = turn.round();
    const bool active = seat_.is_active(turn), cut = turn.is(Turn::kCut);
    Saved saved{};
    float2 carried{};
    if (seat_.has_cell()) {
      saved = unpack(turn, index % kInputRing);
      carried = *carried_[round.tile()];
    }
    const float received = channel_.receive(round);
    Gates<float> grad_sums{};
    if (seat_.has_cell()) {
      const float grad_hidden = turn.is(Turn::kLastStep) ? carried.y : received;
      float grad_cell = active ? carried.x : 0;
      grad_sums = cell_backward(saved.gates, saved.cell_before, saved.tanh_cell,
                                active ? grad_hidden + saved.grad_output : 0, grad_cell);
      share_with_block(index % 2, grad_sums, cut);
      if (active) carried_[round.tile()]->x = cut ? 0 : grad_cell;
    }
    __syncthreads();

    channel_.request(next.round());
    multiply_and_send(index % 2, round.next());
    if (!seat_.has_cell()) return;
    bias_sum_ = bias_sum_ + grad_sums;
    const bool stores = seat_.is_stored() && turn.is(Turn::kActive);
    seat_.store(stores, pass_.grad_gates, turn.cell, StoredGates<T>::from(grad_sums));
    seat_.store(stores && pass_.hidden_before.data != nullptr && !turn.is(Turn::kLastStep),
                pass_.hidden_before, turn.state_after,
                T(turn.is(Turn::kCutAfter) ? 0 : hidden_state(saved.gates, saved.tanh_cell)));
  }

  // float32 is scaled by sequence and step, so that a NaN stays in its sequence and a gradient that
  // has decayed keeps its precision.
  __device__ void share_with_block(uint32_t parity, Gates<float> grad_sums, bool cut) {
    if constexpr (kScaled<T>) {
      const auto [i, f, g, o] = grad_sums;
      const Scale scale = Scale::for_bits(largest_of_band(
          magnitude_bits(fmaxf(fmaxf(fabsf(i), fabsf(f)), fmaxf(fabsf(g), fabsf(o))))));
      grad_sums = grad_sums * scale.factor;
      if (seat_.unit % kBand == 0) *scale_out_[parity] = scale.inverse;
    }
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const auto pair = [&](float low, float high) {
        return cut ? 0
                   : pack_pair<Operand<T>>(plane_of<kPlanes>(low, plane),
                                           plane_of<kPlanes>(high, plane));
      };
      operand_out_[parity][plane * kPlaneSize] = {pair(grad_sums.input, grad_sums.forget),
                                                  pair(grad_sums.candidate, grad_sums.output)};
    }
  }

  __device__ uint32_t largest_of_band(uint32_t mine) const {
    if constexpr (kBand == kWarpSize) return __reduce_max_sync(kAllLanes, mine);
    const bool upper = (kBands == 1 ? first_owner_ : seat_.lane / kBand) % 2 == 1;
    const uint32_t of_lower = __reduce_max_sync(kAllLanes, upper ? 0 : mine);
    const uint32_t of_upper = __reduce_max_sync(kAllLanes, upper ? mine : 0);
    return upper ? of_upper : of_lower;
  }

  __device__ void multiply_and_send(uint32_t parity, Round round) {
    float2 factors[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const float2 scales = kScaled<T> ? scales_in_[parity][band * kTile / 2] : float2{1, 1};
      factors[band] = {scales.x * weights_.inverse_scale(), scales.y * weights_.inverse_scale()};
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
        weights_.block(octet, chunk)
            .multiply([&](int plane) { return operands[octet][plane]; }, sums[octet * 8 / kBand]);
      }
      float4 even = sums[0].of_sequence(0, factors[0].x),
             odd = sums[0].of_sequence(1, factors[0].y);
#pragma unroll
      for (int band = 1; band < kBands; ++band) {
        even = even + sums[band].of_sequence(0, factors[band].x);
        odd = odd + sums[band].of_sequence(1, factors[band].y);
      }
      send(round, chunk, even, odd);
    }
  }

  __device__ void send(Round round, int chunk, float4 even, float4 odd) const {
    if (chunk < full_chunks(kChunks) ||
        first_owner_ + chunk * kThreads / kUnits < seat_.teams.blocks) {
      channel_.send(round, first_owner_, chunk, even, odd);
    }
  }

  __device__ void end() {
    for (int tile = 0; tile < seat_.teams.tiles; ++tile) {
      const Round last = Round::of(tile, seat_.steps_of(tile));
      channel_.request(last);
      const float received = channel_.receive(last);
      __syncthreads();
      if (!seat_.is_stored()) continue;
      const Visit first = seat_.first_visit(tile);
      seat_.write(pass_.grad_initial.hidden, tile, first.active ? received : carried_[tile]->y);
      seat_.write(pass_.grad_initial.cell, tile, carried_[tile]->x);
      if (!first.active || pass_.hidden_before.data == nullptr) continue;
      pass_.hidden_before.template row<T>(first.row)[seat_.wide_unit()] =
          T(first.cut ? 0 : seat_.read(pass_.initial.hidden, tile));
    }
    if (seat_.is_stored()) {
      float* row = bias_sums_.row<float>(seat_.group * kTile + seat_.member);
      reinterpret_cast<StoredGates<float>*>(row)[seat_.wide_unit()] = {bias_sum_};
    }
    Channel::sync_team();
  }

  const Backward& pass_;
  const Matrix& bias_sums_;
  const Seat<kUnits, kThreads> seat_;
  const WarpWeights weights_;
  Channel channel_;
  Itinerary turns_;
  const SharedMember<SavedGates<T>, GateInputs> gates_;
  const SharedMember<uint2, OtherInputs> others_;
  const SharedMember<float2, Tile> carried_;
  const SharedMember<uint2, Operands> operand_out_;
  const SharedMember<uint4, Operands> operands_in_;
  const SharedMember<float, Operands> scale_out_;
  const SharedMember<float2, Operands> scales_in_;
  const int first_owner_;

  Gates<float> bias_sum_{};
};

}  // namespace seqfuse::cuda::lstm

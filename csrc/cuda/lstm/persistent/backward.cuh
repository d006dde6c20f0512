// The persistent backward kernel. In a turn, each cell's thread adds the shares of its hidden
// gradient and differentiates its cell; then each warp multiplies the block's gate gradients by its
// rows of the transposed weights, and sends the shares to their owners.
#pragma once

#include "cuda/lstm/cell.cuh"
#include "cuda/lstm/persistent/reduce_scatter.cuh"

namespace seqfuse::cuda::lstm {

template <class T, Exchange kExchange_, int kUnits_, int kChunks>
class BackwardBlock {
 public:
  using Arguments = PersistentBackward;
  using Channel = ReduceScatter<T, kExchange_, kUnits_, kChunks>;
  static constexpr Exchange kExchange = kExchange_;
  static constexpr int kUnits = kUnits_, kThreads = Channel::kThreads;
  static constexpr int kMaxHidden = kChunks * kThreads;

  // Turns alternate between two. Eight spare columns spread a warp's loads over the banks.
  struct alignas(16) Scratch {
    StoredGates<Operand<T>> operands[kTile][kUnits + 8];
    float inverse_scales[kTile];
    typename Channel::Scratch exchange;
  };

  struct Tile {
    float2 carried[kUnits * kTile];  // each thread's gradients of its cell and of its final output
  };

  __device__ BackwardBlock(const Arguments& arguments, Scratch* scratch,
                           typename Channel::Box* boxes, Tile* tiles)
      : pass_(arguments.pass),
        bias_sums_(arguments.bias_sums),
        seat_{arguments.pass, arguments.teams},
        channel_(seat_, boxes, scratch->exchange),
        carried_(tiles->carried[seat_.cell]),
        operand_out_(scratch->operands[seat_.member][seat_.local_unit]),
        operands_in_(reinterpret_cast<uint4*>(scratch->operands[seat_.lane / 4])[seat_.lane % 4]),
        scale_out_(scratch->inverse_scales[seat_.member]),
        scales_in_(reinterpret_cast<float2*>(scratch->inverse_scales)[seat_.lane % 4]),
        first_owner_(pinned(Share<T, kUnits>::first_owner())) {}

  __device__ void run() {
    weights_.template load<true>(pass_, seat_.direction, seat_.block * kUnits, seat_.warp,
                                 kThreads / kWarpSize);
    begin();
    take_turns();
    end();
  }

 private:
  static constexpr int kOctets = kUnits / 8, kChains = kChunks == 1 && kOctets > 2 ? 2 : 1;

  struct Saved {
    SavedGates<T> gates;
    float cell_before;
    T grad_output;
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

  __device__ Saved load(const Turn& turn) const {
    Saved saved{};
    if (!seat_.is_real() || !turn.is(Turn::kActive)) return saved;
    saved.gates = seat_.template element<SavedGates<T>>(pass_.gates, turn.cell);
    saved.cell_before = seat_.template element<float>(pass_.cells, turn.cell);
    if (pass_.grad_output.data == nullptr) return saved;
    saved.grad_output = seat_.template element<T>(pass_.grad_output, turn.output);
    return saved;
  }

  __device__ void prefetch(const Turn& turn) const {
    if (!seat_.is_real()) return;
    prefetch_to_l2(&seat_.template element<SavedGates<T>>(pass_.gates, turn.cell));
    prefetch_to_l2(&seat_.template element<float>(pass_.cells, turn.cell));
    if (pass_.grad_output.data == nullptr) return;
    prefetch_to_l2(&seat_.template element<T>(pass_.grad_output, turn.output));
  }

  __device__ void take_turns() {
    Itinerary turns(seat_);
    Turn next = turns.ahead(0), later = turns.ahead(kLookAhead - 1);
    Saved saved = load(next);
    channel_.request(next.round());
#pragma unroll 1
    for (; !turns.has_ended(); turns.advance()) {
      const Turn turn = next;
      const Round round = turn.round();
      prefetch(later);
      next = turns.ahead(1);
      later = turns.ahead(kLookAhead);

      float2 carried{};
      if (seat_.has_cell()) carried = *carried_[round.tile()];
      const Gates<float> gates = saved.gates.unpack();
      const float tanh_cell = FastMath::tanh(next_cell(gates, saved.cell_before));
      const float hidden = hidden_state(gates, tanh_cell);

      const float received = channel_.receive(round);
      Gates<float> grad_sums{};
      if (seat_.has_cell()) {
        // A cell that is not active has zeros for its saved values, and must get zeros, not NaN.
        const bool active = seat_.is_real() && turn.is(Turn::kActive);
        const float grad_hidden = turn.is(Turn::kLastStep) ? carried.y : received;
        if (!active) carried.x = 0;
        grad_sums = cell_backward(gates, saved.cell_before, tanh_cell,
                                  active ? grad_hidden + float(saved.grad_output) : 0, carried.x);
        share_with_block(turns.parity(), grad_sums, turn.is(Turn::kCut));
      }
      __syncthreads();

      channel_.request(next.round());
      saved = load(next);
      multiply_and_send(turns.parity(), round.next());

      if (!seat_.is_stored() || !turn.is(Turn::kActive)) continue;
      carried_[round.tile()]->x = turn.is(Turn::kCut) ? 0 : carried.x;
      bias_sum_ = bias_sum_ + grad_sums;
      seat_.template element<StoredGates<T>>(pass_.grad_gates, turn.cell) =
          StoredGates<T>::from(grad_sums);
      if (pass_.hidden_before.data == nullptr || turn.is(Turn::kLastStep)) continue;
      seat_.template element<T>(pass_.hidden_before, turn.cell_after) =
          T(turn.is(Turn::kCutAfter) ? 0 : hidden);
    }
  }

  // float32 is scaled by sequence and step, so that a NaN stays in its sequence and a gradient that
  // has decayed keeps its precision.
  __device__ void share_with_block(uint32_t parity, Gates<float> grad_sums, bool cut) {
    if constexpr (kScaled<T>) {
      const auto [i, f, g, o] = grad_sums;
      const Scale scale = Scale::for_bits(largest_of_sequence(
          magnitude_bits(fmaxf(fmaxf(fabsf(i), fabsf(f)), fmaxf(fabsf(g), fabsf(o))))));
      grad_sums = grad_sums * scale.factor;
      if (seat_.unit % kUnits == 0) *scale_out_[parity] = scale.inverse;
    }
    const auto operand = StoredGates<Operand<T>>::from(grad_sums);
    *operand_out_[parity] = {{cut ? 0 : operand.pairs.x, cut ? 0 : operand.pairs.y}};
  }

  __device__ uint32_t largest_of_sequence(uint32_t mine) const {
    if constexpr (kUnits == kWarpSize) return __reduce_max_sync(kAllLanes, mine);
    const bool upper = first_owner_ % 2 == 1;
    const uint32_t of_lower = __reduce_max_sync(kAllLanes, upper ? 0 : mine);
    const uint32_t of_upper = __reduce_max_sync(kAllLanes, upper ? mine : 0);
    return upper ? of_upper : of_lower;
  }

  __device__ void multiply_and_send(uint32_t parity, Round round) {
    Chains<kChains> sums[kChunks];
    float2 factors{1, 1};
    if constexpr (kScaled<T>) {
      factors = *scales_in_[parity];
      factors = {factors.x * weights_.inverse_scale, factors.y * weights_.inverse_scale};
    }
    uint4 operands[kOctets];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) operands[octet] = operands_in_[parity][4 * octet];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        weights_.blocks[octet][chunk].multiply(operands[octet], sums[chunk]);
      }
      send(round, chunk, sums[chunk].of_sequence(0, factors.x),
           sums[chunk].of_sequence(1, factors.y));
    }
  }

  // The plan takes the smallest kernel that fits, so only the last chunk can lack an owner.
  __device__ void send(Round round, int chunk, float4 even, float4 odd) const {
    if (chunk < kChunks - 1 || first_owner_ + chunk * kThreads / kUnits < seat_.teams.blocks) {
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
  Channel channel_;
  const SharedMember<float2, Tile> carried_;
  const SharedMember<StoredGates<Operand<T>>, Scratch> operand_out_;
  const SharedMember<uint4, Scratch> operands_in_;
  const SharedMember<float, Scratch> scale_out_;
  const SharedMember<float2, Scratch> scales_in_;
  const int first_owner_;
  Weights<T, kOctets, kChunks> weights_;
  Gates<float> bias_sum_{};
};

}  // namespace seqfuse::cuda::lstm

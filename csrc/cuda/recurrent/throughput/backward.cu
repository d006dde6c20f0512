// The backward pass. In a turn, the cells replace their saved activations with the gradients of
// their sums. Those are stored, and multiplied where they lie; each hidden unit's owner gets a
// share of its gradient from every block, and adds them in a fixed order.
#include "cuda/recurrent/throughput/block.cuh"

namespace seqfuse::cuda::recurrent::throughput {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <class K>
class BackwardBlock {
  using Cell = typename K::Cell;
  using T = typename K::T;
  using OwnFrame = Frame<K, K::kUnits>;
  using OwnMover = Mover<K, Pass::kBackward>;
  using BiasSums = Sums<Cell, float>[K::kOctets];
  using Floats = typename K::template OfCells<float>;
  using Products = float[K::kMembers / 2];

  static constexpr bool kHasOwnState = Cell::kTraits.has_own_state;
  static constexpr int kChunks = K::kGeometry.gate_chunks();
  static constexpr int kHeld = K::kGeometry.held_fragments(Pass::kBackward);
  using OwnWeights = Weights<K, kHeld>;

  // A thread's shares of one octet travel in packets: [sender][octet][packet][lane].
  static constexpr int kWords = K::kOwnMembers * sizeof(T) / 4;
  using Packet = std::conditional_t<kWords % 4 == 0, uint4,
                                    std::conditional_t<kWords % 2 == 0, uint2, uint32_t>>;
  static constexpr int kPackets = 4 * kWords / sizeof(Packet),
                       kOfPacket = sizeof(Packet) / sizeof(T);
  static constexpr int kSenderPackets = kWarps * K::kOctets * kPackets * kWarpSize;
  using Shares = StoredRun<T, kOfPacket>;
  static_assert(sizeof(Shares) == sizeof(Packet));  // or nvcc 12.6 casts to an incomplete type

 public:
  static constexpr int kReaders = kWarps + kGroups;
  const Team<K> team;

  __device__ BackwardBlock(const BackwardArguments& arguments, std::byte* shared)
      : team{arguments.pass, arguments.teams},
        arguments_(arguments),
        layout_(arguments.teams.layout),
        shared_(shared),
        signals_(*reinterpret_cast<Signals*>(shared)) {}

  __device__ __forceinline__ void load() const {
    OwnMover mover(team, shared_);
    mover.feed(OwnMover::template bytes_of<K::kUnits, kAllFields>(arguments_.loaded),
               [&](TileRows rows, std::byte* stage, uint32_t barrier) {
                 mover.template load<K::kUnits, kAllFields>(stage, arguments_.loaded,
                                                            team.block * K::kUnits, rows, barrier);
               });
  }

  // One warp has the step's gradients, and the other what the step after multiplied.
  __device__ __forceinline__ void store(int role) const {
    OwnMover mover(team, shared_);
    mover.for_each_turn([&](int step) {
      step += role;
      const TileRows rows = mover.rows(step);
      const auto fields = [&]<unsigned kMask>() {
        if (unsigned(step) >= unsigned(mover.steps())) return;
        mover.template store<K::kUnits, kMask>(stage_at(layout_, shared_, mover.stage()),
                                               arguments_.stored, team.block * K::kUnits, step,
                                               rows);
      };
      await_phase(shared_address(&signals_.updated[mover.stage()]), mover.parity());
      if (role == 0) fields.template operator()<kBothSides>();
      if (role == 1) fields.template operator()<1 << kOutput>();
      mover.finish_stores();
      if (is_elected()) arrive(shared_address(&signals_.freed[mover.stage()]));
    });
  }

  // The last round only passes the gradient to the initial state.
  __device__ __forceinline__ void compute() const {
    team.pass_empty(arguments_.pass.grad_final, arguments_.pass.grad_initial);
    const int steps = team.steps();
    const OwnWeights weights(team, shared_, min(kHeld, layout_.fragments));
    BiasSums bias_sums{};
    typename OwnFrame::Places places;
    places.find(team);
    take_turns(team, shared_, steps, [&](int round, int tile, RingPlace ring, Floats& grad_states) {
      await_phase(shared_address(&signals_.loaded[ring.stage]), ring.parity);
      std::byte* stage = stage_at(layout_, shared_, ring.stage);
      update(round, tile, signals_.boundaries[ring.stage], {places, stage}, grad_states, bias_sums);
      fence_for_async_reads();
      sync_some(1, kThreads);
      if (threadIdx.x == 0) arrive(shared_address(&signals_.updated[ring.stage]));
      if (round == steps) return;
      multiply_and_send(round, tile, stage, weights);
      __syncwarp();
      if (is_elected()) {
        expect_bytes(shared_address(&signals_.exchanged[tile][round & 1]),
                     (gridDim.x - 1) * (kSenderPackets / kWarps * sizeof(Packet)));
        arrive(shared_address(&signals_.freed[ring.stage]));
      }
    });
    store_bias_sums(bias_sums);
  }

 private:
  __device__ Packet* inbox(int round, int tile) const {
    return reinterpret_cast<Packet*>(shared_ + layout_.exchange +
                                     (2 * tile + (round & 1)) * layout_.exchange_bytes);
  }

  __device__ __forceinline__ void add_shares(int round, int tile, Floats& sums) const {
    await_phase(shared_address(&signals_.exchanged[tile][round & 1]), round / 2 & 1);
    const Packet* packets =
        inbox(round, tile) + team.warp * K::kOctets * kPackets * kWarpSize + team.lane;
#pragma unroll 2
    for (int sender = 0; sender < gridDim.x; ++sender) {
#pragma unroll
      for (int i = 0; i < K::kOctets * kPackets; ++i) {
        float shares[kOfPacket];
        __builtin_bit_cast(Shares, packets[sender * kSenderPackets + i * kWarpSize]).unpack(shares);
#pragma unroll
        for (int j = 0; j < kOfPacket; ++j)
          sums[i / kPackets][i % kPackets * kOfPacket + j] += shares[j];
      }
    }
  }

  // Where sequences start, end or are cut.
  __device__ __forceinline__ void cross(const Boundary& boundary, int tile, Floats& grad_hidden,
                                        Floats& grad_states) const {
    const Backward& pass = arguments_.pass;
    K::for_each_cell([&](int octet, int own) {
      float &hidden = grad_hidden[octet][own], &state = grad_states[octet][own];
      if (!team.has(boundary.after & ~boundary.cut, own)) hidden = state = 0;
      if constexpr (!kHasOwnState) hidden += state, state = 0;
    });
    if (boundary.starting() != 0) {
      team.write(pass.grad_initial.hidden, tile, boundary.starting(), grad_hidden);
      if (kHasOwnState)
        team.write(pass.grad_initial.carried, tile, boundary.starting(), grad_states);
    }
    if (boundary.ending() != 0) {
      team.read(pass.grad_final.hidden, tile, boundary.ending(), grad_hidden);
      if (kHasOwnState) team.read(pass.grad_final.carried, tile, boundary.ending(), grad_states);
    }
  }

  // What needs no gradient is done while the shares are on their way. The output's place gets what
  // the step after multiplied.
  __device__ __forceinline__ void update(int round, int tile, const Boundary boundary,
                                         const OwnFrame& frame, Floats& grad_states,
                                         BiasSums& bias_sums) const {
    using Math = FastMath<T>;
    const bool is_plain = boundary.carried_over() == K::kEveryMember;
    const bool needs_masks =
        !is_plain || (team.warp + 1) * 8 * K::kOctets + team.block * K::kUnits > team.pass.hidden;
    typename K::template OfCells<SavedUnit<Cell, T>> saved;
    Floats outputs, grad_hidden{};
    if (!is_plain) {
      if (round > 0) add_shares(round - 1, tile, grad_hidden);
      cross(boundary, tile, grad_hidden, grad_states);
    }
    K::for_each_cell([&](int octet, int own) {
      SavedUnit<Cell, T>& unit = saved[octet][own];
      unit.activations = SavedForm<Cell, T>::decode(frame.template sums<kBothSides>(octet, own));
      if constexpr (Cell::kTraits.reads_state) unit.state = float(frame.state(octet, own));
      if (arguments_.loaded.rows[kOutput].data != nullptr)
        grad_hidden[octet][own] += float(frame.output(octet, own));
      outputs[octet][own] = unit.template output<Math>();
    });
    const auto zero_unless = [&](uint32_t members, auto& values) {
      if (!needs_masks) return;
      K::for_each_cell([&](int octet, int own) {
        if (!team.is_real(octet) || !team.has(members, own)) values[octet][own] = {};
      });
    };
    zero_unless(boundary.carried_over(), outputs);
    K::for_each_cell(
        [&](int octet, int own) { frame.output(octet, own) = T(outputs[octet][own]); });

    if (is_plain) add_shares(round - 1, tile, grad_hidden);
    typename K::template OfCells<Sums<Cell, float>> gradients;
    K::for_each_cell([&](int octet, int own) {
      gradients[octet][own] = saved[octet][own].template backward<Math>(grad_hidden[octet][own],
                                                                        grad_states[octet][own]);
    });
    zero_unless(boundary.before, gradients);
    K::for_each_cell([&](int octet, int own) {
      Sums<Cell, float>& sums = gradients[octet][own];
#pragma unroll
      for (int i = 0; i < kSumsOf<Cell>; ++i) {
        bias_sums[octet][i] += sums[i];
        if constexpr (sizeof(T) == 4) sums[i] = K::operand(sums[i]);
      }
      frame.set_sums(octet, own, sums);
    });
  }

  // The warpgroups take the tiles of rows in turn. A tile is sent during the next one's product.
  template <int kCount = 1>
  __device__ __forceinline__ void multiply_and_send(int round, int tile, std::byte* stage,
                                                    const OwnWeights& weights) const {
    const int own_tiles = (gridDim.x * K::kOctets + kGroups - 1 - team.group) / kGroups;
    if (own_tiles != kCount) {
      if constexpr (kCount < K::kGeometry.most_row_tiles())
        multiply_and_send<kCount + 1>(round, tile, stage, weights);
      return;
    }
    const Descriptor gradients = describe_swizzled(shared_address(stage));
    Products products[std::min(kCount, 2)]{};
    pin(products);
#pragma unroll
    for (int index = 0; index <= kCount; ++index) {
      if (index < kCount) {
        if (index >= 2) memset(&products[index % 2], 0, sizeof(Products));
        pin(products[index % 2]);
        begin_products();
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          const int fragment = index * kChunks + chunk;
          const Descriptor terms = gradients + OwnFrame::recurrent_chunk(chunk);
          if (fragment < kHeld) wgmma<T>(products[index % 2], weights.registers[fragment], terms);
          if (fragment >= kHeld)
            wgmma<T>(products[index % 2], weights.in_shared(fragment - kHeld), terms);
        }
        commit_products();
      }
      if (index == 0) continue;
      index < kCount ? await_products<1>() : await_products<0>();
      pin(products[(index - 1) % 2]);
      send(round, tile, (index - 1) * kGroups + team.group, products[(index - 1) % 2]);
    }
  }

  __device__ __forceinline__ void send(int round, int tile, int row_tile,
                                       const Products& products) const {
    const int owner = row_tile / K::kOctets, octet = row_tile % K::kOctets * 8 + team.warp % 4 * 2;
    Packet* first =
        inbox(round, tile) + team.block * kSenderPackets + octet * kPackets * kWarpSize + team.lane;
    const uint32_t remote = address_in_block(shared_address(first), owner);
    const uint32_t barrier =
        address_in_block(shared_address(&signals_.exchanged[tile][round & 1]), owner);
    Packet packets[2 * kPackets];
#pragma unroll
    for (int i = 0; i < 2 * kPackets; ++i) {
      float shares[kOfPacket];
#pragma unroll
      for (int j = 0; j < kOfPacket; ++j) {
        const int own = i % kPackets * kOfPacket + j;
        shares[j] = products[own / 2 * 4 + i / kPackets * 2 + own % 2];
      }
      packets[i] = __builtin_bit_cast(Packet, Shares::from(shares));
    }
    if (owner == team.block) {
#pragma unroll
      for (int i = 0; i < 2 * kPackets; ++i) first[i * kWarpSize] = packets[i];
      return;
    }
#pragma unroll
    for (int i = 0; i < 2 * kPackets; ++i)
      store_counted(remote + i * kWarpSize * sizeof(Packet), packets[i], barrier);
  }

  __device__ __forceinline__ void store_bias_sums(BiasSums& bias_sums) const {
    const auto row =
        sums_in<Cell, float>(team.pass, arguments_.bias_sums, blockIdx.z, team.direction);
#pragma unroll
    for (int octet = 0; octet < K::kOctets; ++octet) {
#pragma unroll
      for (float& sum : bias_sums[octet].values) {
        sum += __shfl_xor_sync(kAllLanes, sum, 1);
        sum += __shfl_xor_sync(kAllLanes, sum, 2);
      }
      if (team.lane % 4 == 0 && team.unit(octet) < team.pass.padded_hidden)
        row.template store<kBothSides>(team.unit(octet), bias_sums[octet]);
    }
  }

  const BackwardArguments& arguments_;
  const Layout& layout_;
  std::byte* shared_;
  Signals& signals_;
};
#endif

template <class K>
__global__ void __launch_bounds__(kBlockThreads, 1)
    run_backward([[maybe_unused]] const __grid_constant__ BackwardArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_block<K, Pass::kBackward, BackwardBlock<K>>(arguments);
#endif
}

}  // namespace

const void* backward_kernel(CellKind cell, Dtype dtype, int members) {
  return kernel_for<kTileSizes>(cell, dtype, members, [&]<class K>() { return run_backward<K>; });
}

}  // namespace seqfuse::cuda::recurrent::throughput

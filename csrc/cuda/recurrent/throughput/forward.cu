// The forward pass. In a turn, a warpgroup multiplies the tile's input while the hidden state is
// still on its way, then that state. It updates its cells, and while their h travels to the other
// blocks, writes what the pass keeps into a frame.
#include "cuda/recurrent/throughput/block.cuh"

namespace seqfuse::cuda::recurrent::throughput {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <class K>
class ForwardBlock {
  using Cell = typename K::Cell;
  using T = typename K::T;
  using OwnFrame = Frame<K, K::kGroupUnits>;
  using OwnMover = Mover<K, Pass::kForward>;
  using Floats = typename K::template OfCells<float>;
  using Places = typename OwnFrame::Places;
  using Biases = Sums<Cell, float>[K::kOctets];

  static constexpr int kTiles = K::kTiles, kHeld = K::kGeometry.held_chunks();
  static constexpr int kSliceBytes = K::kGroupUnits * K::kMembers * sizeof(T);
  static constexpr int kFrameBytes = K::kGeometry.aligned_frame_bytes(K::kGroupUnits);

  // Barriers of a warpgroup and its storing warp: h is set and the frame free, then the frame full.
  static constexpr int kHiddenSet = 1, kFrameFull = kHiddenSet + kGroups;
  static constexpr int kWithStorer = kGroupThreads + kWarpSize;
  // The warpgroups hand each other the tensor cores.
  static constexpr int kMayMultiply = kFrameFull + kGroups;

  using Products = typename K::Products;
  using OwnWeights = Weights<K, kHeld * kTiles>;

 public:
  static constexpr int kReaders = kGroups;
  const Team<K> team;

  __device__ ForwardBlock(const ForwardArguments& arguments, std::byte* shared)
      : team{arguments.pass, arguments.teams},
        arguments_(arguments),
        layout_(arguments.teams.layout),
        shared_(shared),
        signals_(*reinterpret_cast<Signals*>(shared)) {}

  __device__ __forceinline__ void load() const {
    constexpr int kBoxBytes = K::kMembers * kBoxWidth;
    constexpr int kColumnsOfBox = kBoxWidth / (sizeof(T) == 4 ? 4 : 1);
    OwnMover mover(team, shared_);
    const Frames& frames = arguments_.frames;
    const bool has_sums = layout_.input_chunks == 0;
    const int bytes =
        has_sums ? kGroups * OwnMover::template bytes_of<K::kGroupUnits, kInputSide>(frames)
                 : layout_.stage_bytes;
    mover.feed(bytes, [&](TileRows rows, std::byte* stage, uint32_t barrier) {
#pragma unroll 1
      for (int group = 0; has_sums && group < kGroups; ++group) {
        mover.template load<K::kGroupUnits, kInputSide>(input_sums(stage, group), frames,
                                                        first_unit(group), rows, barrier);
      }
#pragma unroll 1
      for (int box = 0; !has_sums && box * kBoxBytes < bytes; ++box) {
        load_box(shared_address(stage) + box * kBoxBytes, arguments_.input,
                 mover.box_at(box * kColumnsOfBox, 0, rows), barrier);
      }
    });
  }

  __device__ __forceinline__ void store(int group) const {
    OwnMover mover(team, shared_);
    mover.for_each_turn([&](int step) {
      const TileRows rows = mover.rows(step);
      sync_roles(kHiddenSet + group, kWithStorer);
      if (is_elected()) {
        if (step + 1 < mover.steps()) send(step + 1, mover.tile(), group);
        arrive(shared_address(&signals_.freed[mover.stage()]));
      }
      if (step < 0) return;
      sync_some(kFrameFull + group, kWithStorer);
      fence_for_async_reads();
      const auto fields = [&]<unsigned kMask>() {
        mover.template store<K::kGroupUnits, kMask>(frame_of(group), arguments_.frames,
                                                    first_unit(group), step, rows);
      };
      if (team.pass.saves) fields.template operator()<kAllFields & ~(1 << kOutput)>();
      fields.template operator()<1 << kOutput>();
      mover.finish_stores();
    });
  }

  __device__ __forceinline__ void compute() const {
    Biases biases;
#pragma unroll
    for (int octet = 0; octet < K::kOctets; ++octet)
      biases[octet] = K::biases_of(team.teams, team.direction, team.unit(octet));
    team.pass_empty(arguments_.pass.initial, arguments_.pass.final);
    const int steps = team.steps();
    const OwnWeights weights(team, shared_, min(kHeld, layout_.hidden_chunks) * kTiles);
    Places places;
    places.find(team);
    if (team.group == 1) signal_some(kMayMultiply, kThreads);
    take_turns(team, shared_, steps, [&](int round, int tile, RingPlace ring, Floats& states) {
      await_phase(shared_address(&signals_.loaded[ring.stage]), ring.parity);
      Products products;
      memset(&products, 0, sizeof products);
      if (round > 0) {
        std::byte* stage = stage_at(layout_, shared_, ring.stage);
        start_sums({places, input_sums(stage, team.group)}, biases, products);
        multiply(round - 1, tile, stage, weights, products);
      }
      update(round - 1, tile, round < steps, signals_.boundaries[ring.stage],
             {places, frame_of(team.group)}, products, states);
    });
  }

 private:
  __device__ int first_unit(int group) const {
    return team.block * K::kUnits + group * K::kGroupUnits;
  }

  __device__ std::byte* frame_of(int group) const {
    return shared_ + kBoxAlignment + group * kFrameBytes;
  }

  __device__ std::byte* input_sums(std::byte* stage, int group) const {
    return stage + group * K::kGeometry.aligned_frame_bytes(K::kGroupUnits, kRecurrentHalves);
  }

  // The h that a step multiplies, in blocks of 16 bytes: [units][member].
  __device__ std::byte* operand(int step, int tile) const {
    return shared_ + layout_.exchange + (2 * tile + (step & 1)) * layout_.exchange_bytes;
  }

  __device__ uint32_t exchanged(int step, int tile) const {
    return shared_address(&signals_.exchanged[tile][step & 1]);
  }

  __device__ __forceinline__ void start_sums(const OwnFrame& given, const Biases& biases,
                                             Products& products) const {
    const auto start = [&]<bool kIsGiven>() {
      K::for_each_cell([&](int octet, int own) {
        Sums<Cell, float> sums = biases[octet];
        if (kIsGiven) add_side<Cell, kInputSide>(sums, given.template sums<kInputSide>(octet, own));
#pragma unroll
        for (int i = 0; i < kSumsOf<Cell>; ++i) K::sum_of(products, octet, own, i) = sums[i];
      });
    };
    if (layout_.input_chunks == 0) return start.template operator()<true>();
    start.template operator()<false>();
  }

  __device__ __forceinline__ void multiply(int step, int tile, std::byte* stage,
                                           const OwnWeights& weights, Products& products) const {
    constexpr int kOfBox = kBoxWidth / kChunkBytes;
    const int in_shared = max(layout_.hidden_chunks - kHeld, 0);
    const Descriptor hidden =
        describe_blocks(shared_address(operand(step, tile)), K::kMembers * 16);
    const auto add_stride = [&](int first, const auto& fragment) {
      begin_products();
#pragma unroll
      for (int i = 0; i < kChunksOfStride * kTiles; ++i) {
        wgmma<T>(products[K::recurrent_tile(i % kTiles)], fragment(i),
                 hidden + (first + i / kTiles) * 2 * K::kMembers);
      }
      commit_products();
    };
    const auto add_input = [&] {
      Descriptor input = describe_swizzled(shared_address(stage));
      Descriptor fragments = weights.in_shared(in_shared * kTiles);
      int chunk = 0;
#pragma unroll 1
      do {
        begin_products();
#pragma unroll
        for (int i = 0; i < kChunksOfStride * kTiles; ++i) {
          wgmma<T>(products[i % kTiles], fragments + i * (kFragmentBytes / 16),
                   input + (chunk % kOfBox + i / kTiles) * 2);
        }
        commit_products();
        fragments += kChunksOfStride * kTiles * (kFragmentBytes / 16);
        if (chunk % kOfBox != 0) input += K::kMembers * kBoxWidth / 16;
        chunk += kChunksOfStride;
      } while (chunk < layout_.input_chunks);
    };
    sync_some(kMayMultiply + team.group, kThreads);
    // ptxas serialises all products if some sums join the others late.
    if (K::kSplit > 0 && layout_.input_chunks > 0) with_products(products, add_input);
    with_products(products, [&] {
      if (K::kSplit == 0 && layout_.input_chunks > 0) add_input();
      await_phase(exchanged(step, tile), step / 2 & 1);
#pragma unroll
      for (int first = 0; first < kHeld; first += kChunksOfStride) {
        if (first > 0 && first >= layout_.hidden_chunks) break;
        add_stride(first,
                   [&](int i) -> const uint4& { return weights.registers[first * kTiles + i]; });
      }
#pragma unroll 1
      for (int first = 0; first < in_shared; first += kChunksOfStride)
        add_stride(kHeld + first, [&](int i) { return weights.in_shared(first * kTiles + i); });
      signal_some(kMayMultiply + (team.group ^ 1), kThreads);
    });
  }

  // Step -1 only sets the initial state.
  __device__ __forceinline__ void update(int step, int tile, bool has_next, Boundary boundary,
                                         const OwnFrame& frame, Products& products,
                                         Floats& states) const {
    typename K::template OfCells<SavedUnit<Cell, T>> saved;
    Floats outputs;
    K::for_each_cell([&](int octet, int own) {
      Sums<Cell, float> sums;
#pragma unroll
      for (int i = 0; i < kSumsOf<Cell>; ++i) sums[i] = K::sum_of(products, octet, own, i);
      const auto cell = cell_forward<Cell, FastMath<T>>(sums, states[octet][own]);
      saved[octet][own] = {cell.activations, states[octet][own]};
      states[octet][own] = cell.state;
      outputs[octet][own] = cell.output;
    });
    if (boundary.carried_over() == K::kEveryMember) {
      set_operand(step + 1, tile, outputs);
    } else {
      cross(step, tile, boundary, states, outputs);
    }
    fence_for_async_reads();
    __syncwarp();
    if (has_next && is_elected())
      expect_bytes(exchanged(step + 1, tile), (gridDim.x - 1) * (kGroups * kSliceBytes / kWarps));
    sync_roles(kHiddenSet + team.group, kWithStorer);
    if (step < 0) return;

    K::for_each_cell(
        [&](int octet, int own) { frame.output(octet, own) = T(outputs[octet][own]); });
    if (team.pass.saves) {
      K::for_each_cell([&](int octet, int own) {
        frame.set_sums(octet, own, SavedForm<Cell, T>::encode(saved[octet][own].activations));
        if constexpr (Cell::kTraits.reads_state)
          frame.state(octet, own) = SavedState<Cell, T>(saved[octet][own].state);
      });
    }
    signal_some(kFrameFull + team.group, kWithStorer);
  }

  // Where sequences end, start or are cut.
  __device__ __forceinline__ void cross(int step, int tile, const Boundary& boundary,
                                        Floats& states, Floats& outputs) const {
    const Forward& pass = arguments_.pass;
    if (boundary.ending() != 0) {
      team.write(pass.final.hidden, tile, boundary.ending(), outputs);
      team.write(pass.final.carried, tile, boundary.ending(), states);
    }
    Floats next;
    K::for_each_cell([&](int octet, int own) {
      if (!team.has(boundary.before, own)) outputs[octet][own] = 0;
      next[octet][own] = outputs[octet][own];
      if (!team.has(boundary.carried_over(), own)) states[octet][own] = next[octet][own] = 0;
    });
    if (const uint32_t starting = boundary.starting() & ~boundary.cut; starting != 0) {
      team.read(pass.initial.hidden, tile, starting, next);
      team.read(pass.initial.carried, tile, starting, states);
    }
    set_operand(step + 1, tile, next);
  }

  __device__ __forceinline__ void set_operand(int step, int tile, const Floats& outputs) const {
    constexpr int kOfBlock = 16 / sizeof(T);
    T* hidden = reinterpret_cast<T*>(operand(step, tile));
    K::for_each_cell([&](int octet, int own) {
      const unsigned unit = team.unit(octet);
      hidden[(unit / kOfBlock * K::kMembers + team.member(own)) * kOfBlock + unit % kOfBlock] =
          K::operand(team.is_real(octet) ? outputs[octet][own] : 0);
    });
  }

  __device__ __forceinline__ void send(int step, int tile, int group) const {
    const int blocks = gridDim.x;
    const uint32_t slice =
        shared_address(operand(step, tile)) + (team.block * kGroups + group) * kSliceBytes;
#pragma unroll 1
    for (int ahead = 1; ahead < blocks; ++ahead) {
      const int other = team.block + ahead - (team.block + ahead < blocks ? 0 : blocks);
      send_bulk(address_in_block(slice, other), slice, kSliceBytes,
                address_in_block(exchanged(step, tile), other));
    }
  }

  const ForwardArguments& arguments_;
  const Layout& layout_;
  std::byte* shared_;
  Signals& signals_;
};
#endif

template <class K>
__global__ void __launch_bounds__(kBlockThreads, 1)
    run_forward([[maybe_unused]] const __grid_constant__ ForwardArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_block<K, Pass::kForward, ForwardBlock<K>>(arguments);
#endif
}

}  // namespace

const void* forward_kernel(CellKind cell, Dtype dtype, int members) {
  return kernel_for<kTileSizes>(cell, dtype, members, [&]<class K>() { return run_forward<K>; });
}

}  // namespace seqfuse::cuda::recurrent::throughput

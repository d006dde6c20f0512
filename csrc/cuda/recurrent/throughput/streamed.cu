// The forward pass without wgmma or clusters. One block owns all units of a tile, so nothing is
// exchanged. Its warps take bands of units in turn, and read those weights from L2 that shared
// memory has no room for.
#include "cuda/common/ptx_async_copy.cuh"
#include "cuda/common/ptx_cluster.cuh"
#include "cuda/recurrent/throughput/team.cuh"

namespace seqfuse::cuda::recurrent::throughput {
namespace {

// What a member does in one step.
struct alignas(16) Place {
  int row, frame, is_active, is_cut_after;
};

template <class K>
class StreamedBlock {
  using Cell = typename K::Cell;
  using T = typename K::T;
  using Products = typename K::Products;

  static constexpr int kTiles = K::kGeometry.gate_tiles();
  static constexpr int kOfStride = kChunksOfStride * kTiles;  // fragments
  static constexpr int kStrideBytes = kChunksOfStride * kChunkBytes;
  static_assert(sizeof(Place) == kPlaceBytes);

 public:
  __device__ StreamedBlock(const StreamedArguments& arguments, std::byte* shared)
      : pass_(arguments.pass),
        input_(arguments.input),
        teams_(arguments.teams),
        at_(arguments.layout),
        shared_(shared) {}

  __device__ __forceinline__ void run() const {
    const int sequence = threadIdx.x < K::kMembers ? sequence_of(threadIdx.x) : -1;
    const int64_t length = sequence < 0 ? 0 : pass_.batch.length(sequence);
    start();
    for (int step = 0; step < 2 && threadIdx.x < K::kMembers; ++step)
      places(step)[threadIdx.x] = place_of(step, sequence);
    __syncthreads();
    fetch_input(0);
    await_input(0);
    for (int step = 0; __syncthreads_or(step < length) != 0; ++step) {
      fetch_input(step + 1);
      const Place later = place_of(step + 2, sequence);
#pragma unroll 1
      for (int band = threadIdx.x / kWarpSize; band < at_.bands; band += blockDim.x / kWarpSize)
        run_band(step, band);
      if (threadIdx.x < K::kMembers) places(step + 2)[threadIdx.x] = later;
      await_input(step + 1);
    }
    finish();
  }

 private:
  // Or -1 if the tile has no such member.
  __device__ int sequence_of(int member) const {
    const int slot = blockIdx.y * K::kMembers + member;
    return slot < pass_.batch.size ? int(pass_.batch.sequence_in(slot)) : -1;
  }

  __device__ Visit visit(int64_t step, int sequence) const {
    if (sequence < 0) return {};
    return pass_.batch.visit(step, sequence, pass_.runs_in_reverse(direction_));
  }

  __device__ Place place_of(int step, int sequence) const {
    const Visit now = visit(step, sequence);
    return {int(now.row), int(now.frame), now.active, visit(step + 1, sequence).cut};
  }

  __device__ Place* places(int step) const {
    return reinterpret_cast<Place*>(shared_) + step % kPlaceSteps * K::kMembers;
  }

  // What a step multiplies of one member: h, and then x.
  __device__ std::byte* operand(int step, int member) const {
    return shared_ + at_.operands + (step % 2 * K::kMembers + member) * at_.operand_bytes;
  }

  __device__ float& state(int member, int unit) const {
    return reinterpret_cast<float*>(shared_ + at_.states)[member * at_.state_stride + unit];
  }

  // A warpgroup's fragments, as arrange_weights left them, and the first of them in shared memory.
  __device__ const uint4* all_weights(int group) const {
    const int index = direction_ * teams_.blocks * kGroups + group;
    return teams_.weights + int64_t(index) * teams_.layout.fragments * kGroupThreads;
  }

  __device__ uint4* resident_weights(int group) const {
    return reinterpret_cast<uint4*>(shared_ + at_.weights) +
           group * at_.resident_strides * kOfStride * kGroupThreads;
  }

  // Calls `body(member, column)`, with a warp for each member.
  template <class Body>
  __device__ __forceinline__ void for_each_member(int columns, const Body& body) const {
#pragma unroll 1
    for (int member = threadIdx.x / kWarpSize; member < K::kMembers;
         member += blockDim.x / kWarpSize) {
#pragma unroll 1
      for (int column = lane_; column < columns; column += kWarpSize) body(member, column);
    }
  }

  __device__ void start() const {
    const int resident = at_.resident_strides * kOfStride * kGroupThreads;
    for (int group = 0; group * 4 < at_.bands; ++group) {
#pragma unroll 1
      for (int i = threadIdx.x; i < resident; i += blockDim.x)
        copy_async<16>(shared_address(resident_weights(group) + i), all_weights(group) + i);
    }
#pragma unroll 1
    for (int at = at_.operands + threadIdx.x * 16; at < at_.weights; at += blockDim.x * 16)
      *reinterpret_cast<uint4*>(shared_ + at) = {};
    __syncthreads();
    if (pass_.initial.hidden.data == nullptr && pass_.initial.carried.data == nullptr) return;
    for_each_member(int(pass_.hidden), [&](int member, int unit) {
      const int sequence = sequence_of(member);
      if (sequence < 0 || visit(0, sequence).cut) return;
      state(member, unit) = load_from<float>(pass_.initial.carried, direction_, sequence, unit);
      reinterpret_cast<T*>(operand(0, member))[unit] =
          K::operand(load_from<float>(pass_.initial.hidden, direction_, sequence, unit));
    });
  }

  __device__ void finish() const {
    for_each_member(int(pass_.hidden), [&](int member, int unit) {
      const int sequence = sequence_of(member);
      if (sequence < 0) return;
      store_in(pass_.final.carried, direction_, sequence, unit, state(member, unit));
      if constexpr (!Cell::kTraits.has_own_state) return;
      const int64_t length = pass_.batch.length(sequence);
      store_in(pass_.final.hidden, direction_, sequence, unit,
               length == 0 ? load_from<float>(pass_.initial.hidden, direction_, sequence, unit)
                           : float(output(visit(length - 1, sequence).frame, unit)));
    });
  }

  __device__ T& output(int64_t frame, int unit) const {
    return pass_.output.row<T>(frame)[direction_ * pass_.outputs + unit];
  }

  // Calls `body(member, index, piece)` for the thread's own 16 bytes of a step's input.
  template <class Body>
  __device__ __forceinline__ void for_each_piece(int step, const Body& body) const {
    const int pieces = int(input_.columns) * sizeof(T) / 16;
#pragma unroll 1
    for (int i = threadIdx.x; i < K::kMembers * pieces; i += blockDim.x) {
      std::byte* first = operand(step, i / pieces) + teams_.layout.hidden_chunks * kChunkBytes;
      body(i / pieces, i % pieces, reinterpret_cast<uint4*>(first)[i % pieces]);
    }
  }

  __device__ void fetch_input(int step) const {
    for_each_piece(step, [&](int member, int index, uint4& piece) {
      const Place place = places(step)[member];
      if (place.is_active == 0) return;
      copy_async<16>(shared_address(&piece), input_.row<T>(place.row) + index * (16 / sizeof(T)));
    });
    commit_copies();
  }

  __device__ void await_input(int step) const {
    await_copies<0>();
    if constexpr (sizeof(T) == 2) return;
    for_each_piece(step, [&](int, int, uint4& piece) {
      const auto rounded = [](uint32_t bits) { return to_tf32(__uint_as_float(bits)); };
      piece = {rounded(piece.x), rounded(piece.y), rounded(piece.z), rounded(piece.w)};
    });
  }

  // A stride's weights are loaded during the products of the one before.
  __device__ __forceinline__ void multiply(int step, int band, Products& products) const {
    const int thread = band % 4 * kWarpSize + lane_;
    const uint4 *near = resident_weights(band / 4) + thread, *far = all_weights(band / 4) + thread;
    const int strides = teams_.layout.fragments / kOfStride;
    uint4 next[kOfStride];
    const auto load = [&](int stride) {
      const uint4* first =
          (stride < at_.resident_strides ? near : far) + stride * kOfStride * kGroupThreads;
#pragma unroll
      for (int i = 0; i < kOfStride; ++i) next[i] = first[i * kGroupThreads];
    };
    const std::byte* rows = operand(step, lane_ % 8) + lane_ / 8 * 16;
    const auto add_strides = [&]<bool kIsRecurrent>(int first, int end) {
#pragma unroll 1
      for (int stride = first; stride < end; ++stride) {
        uint32_t weights[kOfStride][4], terms[K::kMembers / 8][4];
        memcpy(weights, next, sizeof next);
        if (stride + 1 < strides) load(stride + 1);
#pragma unroll
        for (int eight = 0; eight < K::kMembers / 8; ++eight) {
          load_matrices<false>(terms[eight],
                               rows + eight * 8 * at_.operand_bytes + stride * kStrideBytes);
        }
#pragma unroll
        for (int i = 0; i < kOfStride; ++i) {
          const int tile = kIsRecurrent ? K::recurrent_tile(i % kTiles) : i % kTiles;
#pragma unroll
          for (int eight = 0; eight < K::kMembers / 8; ++eight) {
            auto& sums = reinterpret_cast<float(&)[4]>(products[tile][4 * eight]);
            const uint32_t* chunk = terms[eight] + i / kTiles * 2;
            if constexpr (sizeof(T) == 2) mma_16x8x16<T>(sums, weights[i], chunk[0], chunk[1]);
            if constexpr (sizeof(T) == 4) mma_16x8x8_tf32(sums, weights[i], chunk[0], chunk[1]);
          }
        }
      }
    };
    const int of_hidden = teams_.layout.hidden_chunks / kChunksOfStride;
    load(0);
    add_strides.template operator()<true>(0, of_hidden);
    add_strides.template operator()<false>(of_hidden, strides);
  }

  __device__ __forceinline__ void run_band(int step, int band) const {
    const auto unit_of = [&](int octet) { return (band * K::kOctets + octet) * 8 + lane_ / 4; };
    Sums<Cell, float> biases[K::kOctets];
#pragma unroll
    for (int octet = 0; octet < K::kOctets; ++octet)
      biases[octet] = K::biases_of(teams_, direction_, unit_of(octet));
    Products products{};
    multiply(step, band, products);

    // All cells come before any store, so that their chains overlap.
    typename K::template OfCells<SavedUnit<Cell, T>> saved;
    typename K::template OfCells<float> states, outputs;
    K::for_each_cell([&](int octet, int own) {
      Sums<Cell, float> sums = biases[octet];
#pragma unroll
      for (int i = 0; i < kSumsOf<Cell>; ++i) sums[i] += K::sum_of(products, octet, own, i);
      const float before = state(K::member(own, lane_), unit_of(octet));
      const auto cell = cell_forward<Cell, FastMath<T>>(sums, before);
      saved[octet][own] = {cell.activations, before};
      states[octet][own] = cell.state;
      outputs[octet][own] = cell.output;
    });
    K::for_each_cell([&](int octet, int own) {
      const int member = K::member(own, lane_), unit = unit_of(octet);
      const Place place = places(step)[member];
      if (place.is_active == 0) return;
      if (pass_.saves) saved[octet][own].store(pass_, place.row, direction_, unit);
      if (unit >= int(pass_.hidden)) return;
      output(place.frame, unit) = T(outputs[octet][own]);
      state(member, unit) = place.is_cut_after ? 0 : states[octet][own];
      reinterpret_cast<T*>(operand(step + 1, member))[unit] =
          K::operand(place.is_cut_after ? 0 : outputs[octet][own]);
    });
  }

  const Forward& pass_;
  const Matrix& input_;
  const Teams& teams_;
  const StreamedLayout& at_;
  std::byte* shared_;
  const int lane_ = threadIdx.x % kWarpSize, direction_ = blockIdx.x;
};

template <class K>
__global__ void __launch_bounds__(K::kGeometry.most_streaming_warps() * kWarpSize)
    run_streamed([[maybe_unused]] const __grid_constant__ StreamedArguments arguments) {
#if __CUDA_ARCH__ < 800
  if constexpr (std::is_same_v<typename K::T, __half>)
#endif
  {
    extern __shared__ __align__(kBoxAlignment) std::byte shared[];
    StreamedBlock<K>(arguments, shared).run();
  }
}

}  // namespace

const void* streamed_kernel(CellKind cell, Dtype dtype, int members) {
  return kernel_for<kStreamedSizes>(cell, dtype, members,
                                    [&]<class K>() { return run_streamed<K>; });
}

}  // namespace seqfuse::cuda::recurrent::throughput

// What the solo kernels share. One block holds all the recurrent weights of a narrow layer and runs
// one direction of a pair of sequences, so that a step needs one barrier and no exchange.
//
// A warp has 16 units. The product's 8 columns repeat the pair, which leaves every thread the sums
// of its own cell: unit threadIdx.x / 2 of member threadIdx.x % 2.
#pragma once

#include "cuda/recurrent/persistent/traffic.cuh"
#include "cuda/recurrent/persistent/weights.cuh"

namespace seqfuse::cuda::recurrent {

constexpr int kWarpUnits = kWarpSize / kPair;
constexpr int kSoloRing =
    8;  // steps of inputs on their way, which take as long as a load from memory

template <class K, int kChunks>
struct SoloShape {
  using Types = K;
  static constexpr int kUnits = kChunks * kChunk, kThreads = kUnits * kPair;
  using Thread = ThreadLayout<kUnits, kThreads, kPair>;
};

// Picks what is the thread's own, of the two units whose rows it holds. The compiler would turn a
// conditional into branches that split the warp.
class OwnUnit {
 public:
  __device__ float operator()(float of_first, float of_second) const {
    return __uint_as_float((__float_as_uint(of_first) & ~is_second_) |
                           (__float_as_uint(of_second) & is_second_));
  }

 private:
  uint32_t is_second_ = in_register(-(threadIdx.x / kPair % 2));
};

struct SoloTable {
  static constexpr int kLength = 256, kStretch = kLength - kSoloRing;
  static_assert(kStretch % kSoloRing == 0);
  using Row = Turn[kPair];

  Row rows[kLength];
};

// A block's way through its steps. It writes its own table of turns, a stretch at a time.
template <Pass kPass, class Thread>
class SoloSteps {
 public:
  // By the whole block. The first inputs then arrive while the weights load.
  template <class Traffic>
  __device__ SoloSteps(const Thread& thread, const Traffic& traffic, SoloTable& table,
                       int64_t state_stride)
      : thread_(thread), turns_(table.rows[0][thread.member]), state_stride_(state_stride) {
    const int64_t sequence = thread.sequence(0, thread.member);
    const int length = sequence < 0 ? 0 : thread.pass.batch.length(sequence);
    steps_ = largest_of_warp(length);
    write_table(0);
#pragma unroll
    for (int row = 0; row < kSoloRing; ++row) {
      traffic.fetch(*turns_[row], row);
      commit_copies();
    }
  }

  // A step is the block's `update`, which leaves the thread's operands in shared memory, a barrier,
  // and `multiply`. That comes last, so that the loads and stores overlap it: ptxas issues the
  // tensor cores' work first, and would put them between it and an update that followed.
  template <class Block, class Traffic>
  __device__ void run(Block& block, const Traffic& traffic) const {
    await_copies<kSoloRing - 2>();
    Turn turn = *turns_[0];
    auto input = block.read(turn, 0);
    for (int first = 0; first < steps_; first += SoloTable::kStretch) {
      if (first > 0) {
        __syncthreads();
        write_table(first);
      }
      const uint32_t rows = min(steps_ - first, SoloTable::kStretch);
#pragma unroll 1
      for (uint32_t row = 0; row < rows; ++row) {
        const auto result = block.update(turn, input, row % 2);
        __syncthreads();
        const Turn next = *turns_[row + 1], later = *turns_[row + kSoloRing];
        const auto next_input = block.read(next, (row + 1) % kSoloRing);
        block.multiply(turn, row % 2);
        block.store(turn, input, result);
        if constexpr (kCopiesAreAsync) {
          traffic.fetch(later, row % kSoloRing);
        } else {  // a copy that waits must find its data in the cache
          traffic.prefetch(later);
          traffic.fetch(*turns_[row + 2], (row + 2) % kSoloRing);
        }
        commit_copies();
        await_copies<kSoloRing - 2>();
        turn = next;
        input = next_input;
      }
    }
    await_copies<0>();
  }

 private:
  __device__ void write_table(int first) const {
    const int rows = min(steps_ - first + kSoloRing, SoloTable::kLength);
#pragma unroll 1
    for (int row = thread_.local_unit; row < rows; row += Thread::kCells / kPair) {
      const int step = kPass == Pass::kForward ? first + row : steps_ - 1 - first - row;
      *turns_[row] = Turn::of(thread_.pass, thread_.direction, thread_.slot(0, thread_.member),
                              step, state_stride_);
    }
    __syncthreads();
  }

  const Thread thread_;
  const SharedMember<Turn, SoloTable::Row> turns_;
  int64_t state_stride_;
  int steps_;
};

}  // namespace seqfuse::cuda::recurrent

// The forward exchange: every block gets the tile's whole hidden state.
//
// A packet is 8 units of one sequence. A mailbox is [chunk][sequence][4 packets], so that lane l of
// a warp finds its operand for a chunk in that chunk's packet l. kSplits warps share the chunks.
#pragma once

#include "core/integer.h"
#include "cuda/lstm/persistent/channels.cuh"
#include "cuda/lstm/persistent/seat.cuh"
#include "cuda/lstm/persistent/weights.cuh"

namespace seqfuse::cuda::lstm {

template <class Seat>
__device__ int own_packet(const Seat& seat) {
  return seat.unit / kChunk * kWarpSize + seat.member * 4 + seat.unit % kChunk / 8;
}

template <Exchange kExchange, int kUnits, int kChunks>
class AllGather;

template <int kUnits, int kChunks>
class AllGather<Exchange::kCluster, kUnits, kChunks>
    : public ClusterChannel<kChunks * 2 * kWarpSize> {
 public:
  static constexpr int kThreads = kUnits * kTile, kSplits = 2;
  using typename AllGather::ClusterChannel::Box;

  __device__ AllGather(const Seat<kUnits, kThreads>& seat, Box* boxes)
      : AllGather::ClusterChannel(boxes, seat.teams.tiles, own_packet(seat),
                                  seat.teams.blocks * kUnits * sizeof(uint4)),
        operands_(boxes->packets[threadIdx.x % (kSplits * kWarpSize)]),
        teams_(seat.teams),
        peer_(pinned(seat.lane % 8)) {}

  // The 8 lanes that hold one packet share out the blocks.
  __device__ void send(Round round, uint4 packet) const {
#pragma unroll
    for (int first = 0; first < kChunks * kSplits * kChunk / kUnits; first += 8) {
      if (first + peer_ < teams_.blocks) this->send_to(first + peer_, round, packet);
    }
  }

  __device__ uint4 operand(Round round, int chunk) const {
    return operands_[round.box][chunk * kSplits * kWarpSize];
  }

 private:
  SharedMember<uint4, Box> operands_;
  const Teams& teams_;
  int peer_;
};

template <int kUnits, int kChunks>
class AllGather<Exchange::kPolled, kUnits, kChunks>
    : public PolledChannel<kChunks * kPollingThreads, kChunks - 1, kChunks> {
 public:
  static constexpr int kThreads = kPollingThreads, kSplits = kThreads / kWarpSize;
  using typename AllGather::PolledChannel::Box;

  __device__ AllGather(const Seat<kUnits, kThreads>& seat, Box*)
      : AllGather::PolledChannel(
            seat.teams, seat.team_of_launch, own_packet(seat), threadIdx.x,
            ceil_div(seat.teams.blocks * kUnits - seat.warp * kChunk - seat.lane % 4 * 8,
                     kSplits * kChunk)),
        is_sender_(pinned(int(seat.lane % 8 == 0))) {}

  __device__ void send(Round round, uint4 packet) const {
    if (is_sender_) this->post(round, packet);
  }

  __device__ uint4 operand(Round, int chunk) const { return this->packet(chunk); }

 private:
  int is_sender_;
};

}  // namespace seqfuse::cuda::lstm

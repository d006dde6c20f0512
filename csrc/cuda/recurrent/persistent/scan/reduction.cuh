// Up to four reductions over a sequence's units, in one small exchange. Each block reduces its own
// units and sends every block a packet. All threads then combine those in the same order.
#pragma once

#include "cuda/recurrent/persistent/channels.cuh"
#include "cuda/recurrent/persistent/scan/team.cuh"

namespace seqfuse::cuda::recurrent::scan {

// These two pass NaN on.
__device__ inline float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// A spread is the sum of squared distances from the mean. It follows the sum of the same terms.
enum Kind { kNothing, kSum, kMaximum, kSpread };

struct Reduced {
  Kind kind = kNothing;
  int width = 0;
};

// Brings a thread the packets of blocks local_unit % kSpan, and kSpan further, and so on.
template <class Team, int kSpan, int kLoads, bool kIsPolled = Team::kIsPolled>
class PacketsOfBlocks : public ClusterChannel<kTile * kSpan> {
 public:
  using typename PacketsOfBlocks::ClusterChannel::Box;

  __device__ PacketsOfBlocks(const typename Team::Thread& thread, const Teams& teams, Box* boxes)
      : PacketsOfBlocks::ClusterChannel(boxes, 1, thread.member * kSpan + thread.block,
                                        teams.members * Team::kBlocks * sizeof(uint4)),
        incoming_(boxes->packets[thread.member * kSpan + thread.local_unit % kSpan]),
        peer_(in_register(thread.member < teams.members ? thread.local_unit : Team::kBlocks)) {}

  __device__ void send(Round round, uint4 packet) const {
    if (peer_ < Team::kBlocks) this->send_to(peer_, round, packet, 0);
  }

  __device__ uint4 received(Round round, int) const { return *incoming_[round.box]; }

 private:
  SharedMember<uint4, Box> incoming_;
  int peer_;
};

// An idle member reads the packets of the one before it, which is in the same warp.
template <class Team, int kSpan, int kLoads>
class PacketsOfBlocks<Team, kSpan, kLoads, true>
    : public PolledChannel<kLoads * kPollingThreads, kLoads - 1, kLoads> {
 public:
  using typename PacketsOfBlocks::PolledChannel::Box;

  __device__ PacketsOfBlocks(const typename Team::Thread& thread, const Teams& teams, Box*)
      : PacketsOfBlocks::PolledChannel(
            teams, thread.team_of_launch,
            thread.block / kSpan * kPollingThreads + thread.member * kSpan + thread.block % kSpan,
            min(thread.member, teams.members - 1) * kSpan, thread.local_unit % kSpan,
            ceil_div(Team::kBlocks - thread.local_unit % kSpan, kSpan)),
        is_sender_(in_register(int(thread.local_unit == 0 && thread.member < teams.members))) {}

  __device__ void send(Round round, uint4 packet) const {
    if (is_sender_) this->post(round, packet, 0);
  }

  __device__ uint4 received(Round, int i) const { return this->packet(i); }

 private:
  int is_sender_;
};

// Warps without a sequence take no part. Every other warp sends in each round, and only after it
// has read the round before, so two mailboxes are enough without a barrier.
template <class Team, Reduced kFirst, Reduced kSecond = Reduced{}, Reduced kThird = Reduced{},
          Reduced kFourth = Reduced{}>
class Reduction {
  static constexpr int kUnits = Team::kUnits, kBlocks = Team::kBlocks;
  static constexpr int kSpan = kBlocks <= 2 ? 2 : kBlocks <= 4 ? 4 : kBlocks <= 8 ? 8 : 16;
  static constexpr int kLoads = ceil_div(kBlocks, kSpan);
  using Channel = PacketsOfBlocks<Team, kSpan, kLoads>;
  using Four = Values<float, 4>;

 public:
  static constexpr int kMailBytes = Channel::kMailBytes;

  struct Shared {
    typename Channel::Box boxes[2];
  };

  __device__ Reduction(const typename Team::Thread& thread, const Teams& teams, Shared& shared)
      : thread_(thread),
        channel_(thread, teams, shared.boxes),
        takes_part_(in_register(int(thread.warp * kWarpSize < teams.members * kUnits))) {}

  __device__ void send(Round round, const Four& terms) const {
    if (!takes_part_) return;
    Four own{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto [kind, width] = reduced(i);
      if (kind == kNothing) continue;
      float term = terms[i];
      if (kind == kSpread) {
        term -= own[max(i - 1, 0)] * inverse(units_of(thread_.block, width));
        term *= term;
      }
      const bool is_real = width == Team::kHidden || thread_.unit < width;
      own[i] = across<kUnits>(kind, is_real ? term : neutral(kind));
    }
    channel_.send(round, {__float_as_uint(own[0]), __float_as_uint(own[1]), __float_as_uint(own[2]),
                          __float_as_uint(own[3])});
  }

  __device__ Four receive(Round round) {
    Four all{}, parts[kLoads];
    if (!takes_part_) return all;
    channel_.request(round);
    channel_.await(round);
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const uint4 packet = channel_.received(round, load);
      memcpy(&parts[load], &packet, sizeof(packet));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto [kind, width] = reduced(i);
      if (kind == kNothing) continue;
      float mine = 0;
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const int block = load * kSpan + thread_.local_unit % kSpan;
        float part = parts[load][i];
        if (kind == kSpread) {
          const float units = units_of(block, width);
          const float apart =
              parts[load][max(i - 1, 0)] * inverse(units) - all[max(i - 1, 0)] * (1.0f / width);
          part += units * apart * apart;
        }
        if (kBlocks % kSpan != 0 && block >= kBlocks) part = neutral(kind);
        mine = load == 0 ? part : combine(kind, mine, part);
      }
      all[i] = across<kSpan>(kind, mine);
    }
    return all;
  }

 private:
  __device__ static constexpr Reduced reduced(int i) {
    return i == 0 ? kFirst : i == 1 ? kSecond : i == 2 ? kThird : kFourth;
  }

  __device__ static float units_of(int block, int width) {
    return width == Team::kHidden ? kUnits : min(max(width - block * kUnits, 0), kUnits);
  }

  __device__ static float inverse(float units) { return 1 / fmaxf(units, 1); }
  __device__ static float neutral(Kind kind) {
    return kind == kMaximum ? __uint_as_float(0xff800000u) : 0;
  }

  __device__ static float combine(Kind kind, float a, float b) {
    return kind == kMaximum ? maximum(a, b) : __fadd_rn(a, b);
  }

  template <int kLanes>
  __device__ static float across(Kind kind, float value) {
#pragma unroll
    for (int apart = 1; apart < kLanes; apart *= 2)
      value = combine(kind, value, __shfl_xor_sync(kAllLanes, value, apart));
    return value;
  }

  const typename Team::Thread thread_;
  Channel channel_;
  const int takes_part_;
};

}  // namespace seqfuse::cuda::recurrent::scan

// A warp that moves frames between global and shared memory, and follows the sequences' lengths
// for the warps that compute.
//
// All members of a tile are at the same time, so that their rows lie together. In reverse, a short
// sequence therefore joins late.
#pragma once

#include <cuda/std/utility>

#include "cuda/common/ptx_barrier.cuh"
#include "cuda/common/ptx_bulk_copy.cuh"
#include "cuda/recurrent/throughput/frame.cuh"

namespace seqfuse::cuda::recurrent::throughput {

constexpr unsigned kAllFields = (1 << kFields) - 1;

// The rows of a tile at one time.
struct TileRows {
  int time, first_slot, first_row;
};

template <class K, Pass kPass>
class Mover {
 public:
  __device__ Mover(const Team<K>& team, std::byte* shared)
      : team_(team), batch_(team.pass.batch), shared_(shared), steps_(team.steps()) {}

  __device__ int steps() const { return steps_; }
  __device__ int stage() const { return ring_.stage; }
  __device__ uint32_t parity() const { return ring_.parity; }
  __device__ Signals& signals() const { return *reinterpret_cast<Signals*>(shared_); }

  // Calls `body(step)` for each tile in turn. Step -1 has no frames: it ends with the initial
  // state.
  template <class Body>
  __device__ __forceinline__ void for_each_turn(const Body& body) {
    Members other = members_of(1);
    members_ = members_of(0);
#pragma unroll 1
    for (int round = 0; round <= steps_; ++round) {
#pragma unroll 1
      for (tile_ = 0; tile_ < team_.teams.tiles; ++tile_) {
        body(kPass == Pass::kForward ? round - 1 : steps_ - 1 - round);
        ring_.advance(team_.teams.layout.stages);
        if (team_.teams.tiles > 1) ::cuda::std::swap(members_, other);
      }
    }
  }

  __device__ int tile() const { return tile_; }

  __device__ TileRows rows(int step) const {
    const int time = time_of(step), first_slot = team_.first_slot(tile_);
    if (batch_.offsets == nullptr) return {time, first_slot, time * int(batch_.size) + first_slot};
    const bool exists = unsigned(step) < unsigned(steps_);
    return {time, first_slot, exists ? int(batch_.offsets[time]) + first_slot : 0};
  }

  // In a tensor map.
  __device__ int4 box_at(int column, int direction, TileRows rows) const {
    if (batch_.offsets == nullptr) return {column, direction, rows.first_slot, rows.time};
    return {column, direction, rows.first_row, 0};
  }

  // Fills each stage as soon as it is free. `load(rows, stage, barrier)` starts copies of `bytes`.
  template <class Load>
  __device__ __forceinline__ void feed(int bytes, const Load& load) {
    constexpr int kOnward = kPass == Pass::kForward ? 1 : -1;
    for_each_turn([&](int step) {
      const TileRows own = rows(step);
      if (step == (kOnward > 0 ? -1 : steps_ - 1)) members_.reset = reset_after(step);
      const Boundary boundary{active(step), active(step + 1),
                              __ballot_sync(kAllLanes, members_.reset != 0)};
      members_.reset = reset_after(step + kOnward);
      await_phase(shared_address(&signals().freed[stage()]), parity() ^ 1);
      if (!is_elected()) return;
      const uint32_t barrier = shared_address(&signals().loaded[stage()]);
      signals().boundaries[stage()] = boundary;
      expect_bytes(barrier, step < 0 ? 0 : bytes);
      if (step >= 0) load(own, stage_at(team_.teams.layout, shared_, stage()), barrier);
    });
  }

  template <int kUnits, unsigned kMask>
  __device__ static int bytes_of(const Frames& frames) {
    int bytes = 0;
    for_each_field<kUnits, kMask>(frames, [&]<class B>(B) { bytes += B::kCount * B::kBoxBytes; });
    return bytes;
  }

  // By one thread: the fields in the mask, of kUnits units from `first_unit` on.
  template <int kUnits, unsigned kMask>
  __device__ __forceinline__ void load(std::byte* frame, const Frames& frames, int first_unit,
                                       TileRows rows, uint32_t barrier) const {
    for_each_field<kUnits, kMask>(frames, [&]<class B>(B) {
      for_each_box<B>(frame, first_unit, rows, [&](uint32_t address, int4 at) {
        load_box(address, frames.maps[B::kField], at, barrier);
      });
    });
  }

  // By the whole warp. With offsets, the rows of members that have ended belong to others.
  template <int kUnits, unsigned kMask>
  __device__ __forceinline__ void store(std::byte* frame, const Frames& frames, int first_unit,
                                        int step, TileRows rows) const {
    const bool is_whole = batch_.offsets == nullptr || active(step) == K::kEveryMember;
    for_each_field<kUnits, kMask>(frames, [&]<class B>(B) {
      const FieldRows& to = frames.rows[B::kField];
      if (is_whole && to.is_by_slot) {
        if (!is_elected()) return;
        for_each_box<B>(frame, first_unit, rows, [&](uint32_t address, int4 at) {
          store_box(frames.maps[B::kField], at, address);
        });
        return;
      }
      const int row = !has_frame(rows.time) ? -1
                      : to.is_by_slot       ? rows.first_row + team_.lane
                                            : rows.time * int(batch_.size) + members_.sequence;
      copy_rows<B>(frame, to, first_unit, row);
    });
  }

  // Until the warp's stores have read their frame.
  __device__ void finish_stores() const {
    if (is_elected()) {
      commit_stores();
      await_stores_read();
    }
    __syncwarp();
  }

 private:
  // What lane i knows of the tile's i-th member. `reset` is loaded a turn before its use.
  struct Members {
    int sequence, length, reset;
  };

  __device__ Members members_of(int tile) const {
    return {team_.sequence(tile), team_.length(tile)};
  }
  __device__ bool is_reversed() const { return team_.pass.runs_in_reverse(team_.direction); }
  __device__ int time_of(int step) const { return is_reversed() ? steps_ - 1 - step : step; }
  __device__ bool has_frame(int time) const { return unsigned(time) < unsigned(members_.length); }

  __device__ uint32_t active(int step) const {
    return __ballot_sync(kAllLanes, has_frame(time_of(step)));
  }

  __device__ int reset_after(int step) const {
    const int later = time_of(step) + (is_reversed() ? 0 : 1);
    if (batch_.resets == nullptr || !has_frame(later)) return 0;
    return reinterpret_cast<const uint8_t*>(batch_.resets)[later * batch_.size + members_.sequence];
  }

  // Calls `body(Boxes)` for the fields in the mask that the cell and `frames` have.
  template <int kUnits, unsigned kMask, int kField = 0, class Body>
  __device__ __forceinline__ static void for_each_field(const Frames& frames, const Body& body) {
    using B = Boxes<K, kUnits, kField>;
    if constexpr ((kMask >> kField & 1) != 0 && B::kCount > 0) {
      if (frames.rows[kField].data != nullptr) body(B());
    }
    if constexpr (kField + 1 < kFields) for_each_field<kUnits, kMask, kField + 1>(frames, body);
  }

  template <class B, class Body>
  __device__ __forceinline__ void for_each_box(std::byte* frame, int first_unit, TileRows rows,
                                               const Body& body) const {
    int4 at = box_at(first_unit * B::kUnitBytes, team_.direction, rows);
#pragma unroll 1
    for (int box = 0; box < B::kCount; ++box, at.x += B::kWidth)
      body(shared_address(frame) + B::kStart + box * B::kBoxBytes, at);
  }

  // Lane i knows the row of member i, or -1 if that has none.
  template <class B>
  __device__ __forceinline__ void copy_rows(const std::byte* frame, const FieldRows& to,
                                            int first_unit, int row) const {
    std::byte* start = to.data + team_.direction * to.direction_bytes + first_unit * B::kUnitBytes;
    const int width = (to.units - first_unit) * B::kUnitBytes;
    const unsigned first = held(team_.lane * sizeof(uint4));  // or its uses are hoisted, and spill
#pragma unroll 1
    for (int done = 0; done < K::kMembers * B::kRowBytes; done += kWarpSize * sizeof(uint4)) {
      const int member = (first + done) / B::kRowBytes, byte = (first + done) % B::kRowBytes;
      const int own = __shfl_sync(kAllLanes, row, member);
      const uint4 piece = *reinterpret_cast<const uint4*>(frame + B::offset(member, byte));
      if (own >= 0 && byte < width)
        *reinterpret_cast<uint4*>(start + own * to.row_bytes + byte) = piece;
    }
  }

  const Team<K>& team_;
  const Batch& batch_;
  std::byte* shared_;
  const int steps_;
  int tile_;
  Members members_;
  RingPlace ring_;
};

}  // namespace seqfuse::cuda::recurrent::throughput

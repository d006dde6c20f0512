// What the host hands to the persistent kernels.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/lstm/persistent/catalog.h"
#include "cuda/lstm/views.h"

namespace seqfuse::cuda::lstm {

// How many turns early a turn's inputs are fetched into shared memory, prefetched into L2, and
// found in the table.
constexpr int kInputsAhead = 3, kPrefetchesAhead = 8, kTurnsAhead = 16;
static_assert(kTurnsAhead > kPrefetchesAhead + kInputsAhead);

// One exchange of a tile. Its two mailboxes take turns, and each alternates between two phases.
struct Round {
  uint32_t box, phase;

  SEQFUSE_INLINE static Round of(uint32_t tile, uint32_t number) {
    return {2 * tile + number % 2, number / 2 % 2};
  }
  SEQFUSE_INLINE uint32_t tile() const { return box / 2; }
  SEQFUSE_INLINE Round next() const { return {box ^ 1, (phase ^ box) & 1}; }
};

// One sequence's part in one turn of a team. A turn is one step of one tile: its n-th receives
// round n and sends round n + 1. Reading their turns from a table keeps lengths, packing, resets
// and direction out of the kernels' loops.
struct alignas(16) Turn {
  enum Flag : uint8_t {
    kPhase = 1,
    kActive = 2,
    kCut = 4,
    kCutAfter = 8,
    kFirstStep = 16,
    kLastStep = 32
  };
  static constexpr int kFlagBits = 8;

  // Where the direction's unit 0 is: among all cells, among all outputs, and in the next step's
  // row of hidden_before.
  uint32_t cell, output, state_after;
  uint32_t box_and_flags;

  SEQFUSE_INLINE bool is(uint32_t flag) const { return (box_and_flags & flag) != 0; }
  SEQFUSE_INLINE Round round() const {
    return {box_and_flags >> kFlagBits, box_and_flags & kPhase};
  }
};

// Team d * groups + g runs direction d of the tiles g, g + groups, g + 2 * groups and so on.
struct Teams {
  int blocks, groups, tiles;  // blocks and tiles of each team
  int first;                  // team of this launch
  int64_t table_length;       // kTurnsAhead idle turns follow the last, then room to prefetch
  Turn* turns;                // [team][table_length][kTile], in the order of the pass
  int* tile_steps;            // [team][tiles] the length of the tile's longest sequence
  void* mail;                 // polled only: [team of this launch][tiles][2] mailboxes, zeroed
  bool prefetches;            // polled only
};

struct PersistentForward {
  Forward pass;
  Teams teams;
};

struct PersistentBackward {
  Backward pass;
  Teams teams;
  Matrix bias_sums;  // [groups * kTile][directions * H * 4] float32
};

// `state_stride` is the row stride of the backward pass's hidden_before.
void schedule_turns(const Recurrence& recurrence, Pass pass, int64_t state_stride,
                    const Teams& teams, cudaStream_t stream);

// `arguments` is a PersistentForward or PersistentBackward. Returns false, having launched nothing,
// if the device cannot hold the blocks that must run together.
bool launch_teams(const PersistentKernel& kernel, void* arguments, int teams, int blocks,
                  int shared_bytes, cudaStream_t stream);

}  // namespace seqfuse::cuda::lstm

// The sizes of the throughput kernels, for their planner and for themselves.
//
// A cluster of blocks owns one direction of one or two tiles of sequences. Two warpgroups of a
// block compute, and a third moves their data. The weights are wgmma's first operand, in fragments
// of 64 rows by one chunk of terms. The first fragments stay in registers, and the others in shared
// memory. In the streamed kernel one block owns a tile, and reads the same fragments.
#pragma once

#include <algorithm>
#include <array>

#include "core/cells/traits.h"
#include "core/integer.h"
#include "core/pass.h"

namespace seqfuse::cuda::recurrent::throughput {

constexpr int kGroups = 2, kGroupThreads = 128, kThreads = kGroups * kGroupThreads;
constexpr int kBlockThreads = kThreads + kGroupThreads;
constexpr int kChunkBytes = 32, kFragmentRows = 64, kFragmentBytes = kFragmentRows * kChunkBytes;
constexpr int kChunksOfStride = 2;  // a product has a multiple of them
constexpr int kBoxWidth = 128, kBoxAlignment = 1024;
constexpr int kWidest = 512, kMostFragments = 64;  // of the recurrent weights, for a warpgroup
constexpr int kMostTiles = 2, kMostStages = 4;

// What a unit has in a frame: its three runs of sums (see RunStarts), its state and its output.
enum Field : uint8_t { kWholeGates, kInputHalves, kRecurrentHalves, kState, kOutput, kFields };

using TileSizes = std::array<int, 3>;  // in sequences
inline constexpr TileSizes kTileSizes{16, 24, 32}, kStreamedSizes{16, 32, 64};

// Offsets in shared memory, and sizes, in bytes.
struct Layout {
  int hidden_chunks, input_chunks;  // forward. Without the latter, the input's sums come ready-made
  int fragments;                    // of a warpgroup
  int ring, stages, stage_bytes;    // what is loaded for the turns to come
  int exchange, exchange_bytes;     // two for each tile
  int weights, weight_bytes;        // one for each warpgroup
  int waiting;                      // the state of the tile whose turn it is not
  int end;
};

// The streamed kernel's shared memory starts with each member's place in the next few steps.
constexpr int kPlaceSteps = 3, kPlaceBytes = 16;

struct StreamedLayout {
  int bands, warps;               // a band is the units of one warp
  int operands, operand_bytes;    // two for each member
  int states, state_stride;       // the latter in elements
  int weights, resident_strides;  // the first strides of each band's product
  int end;
};

struct Geometry {
  CellTraits cell;
  int size;     // of an element
  int members;  // of a tile

  // Of units, for each warp.
  constexpr int octets() const { return cell.gates == 1 ? 2 : 1; }
  constexpr int units() const { return kFragmentRows * octets(); }
  constexpr int group_units() const { return units() / kGroups; }

  constexpr int unit_bytes(int field) const {
    if (field == kWholeGates) return cell.whole_gates() * size;
    if (field == kOutput) return size;
    if (field != kState) return cell.split_gates * size;
    return cell.has_own_state ? int(sizeof(float)) : int(cell.reads_state) * size;
  }

  // Of the fields before `end`, for a tile and so many units.
  constexpr int frame_bytes(int units, int end) const {
    int bytes = 0;
    for (int field = 0; field < end; ++field) bytes += unit_bytes(field) * units * members;
    return bytes;
  }

  constexpr int aligned_frame_bytes(int units, int end = kFields) const {
    return round_up(frame_bytes(units, end), kBoxAlignment);
  }

  // Forward, each half of a warp's 16 rows is one gate of one octet.
  constexpr int gate_tiles() const { return ceil_div(cell.gates * octets(), 2); }
  constexpr int held_chunks() const {
    const int widest = kWidest * size / kChunkBytes;
    return std::min(most_held(Pass::kForward) / gate_tiles(), widest) / kChunksOfStride *
           kChunksOfStride;
  }

  // Backward, the rows are all hidden units, and the terms the block's own gates.
  constexpr int gate_chunks() const { return cell.gates * units() * size / kChunkBytes; }
  constexpr int most_row_tiles() const {
    return std::min(kWidest / (kGroups * kFragmentRows), kMostFragments / gate_chunks());
  }

  constexpr int held_fragments(Pass pass) const {
    return pass == Pass::kForward ? held_chunks() * gate_tiles()
                                  : std::min(most_held(pass), most_row_tiles() * gate_chunks());
  }

  // Of a thread. The three warpgroups start with 168 each.
  constexpr int mover_registers(Pass pass) const {
    return pass == Pass::kBackward && size == 4 ? 56 : 40;
  }
  constexpr int registers(Pass pass) const { return (3 * 168 - mover_registers(pass)) / kGroups; }

  // A fragment takes four registers. What the cells need is found by trial.
  constexpr int most_held(Pass pass) const {
    const int cells = octets() * members / 4;
    const int others = pass == Pass::kForward ? 40 + 8 * std::min(cells, 10)
                                              : (cells < 8 ? 56 : 64) + 8 * std::min(cells, 12);
    return (registers(pass) - others) / 4;
  }

  // `features` is 0 unless the kernel multiplies the input.
  constexpr Layout layout(Pass pass, int padded_hidden, int features, int tiles, int stages) const {
    const int blocks = ceil_div(padded_hidden, units());
    Layout at{};
    at.ring = kBoxAlignment;  // after the barriers
    int held = held_fragments(pass);
    if (pass == Pass::kForward) {
      at.hidden_chunks = round_up(padded_hidden * size / kChunkBytes, kChunksOfStride);
      at.input_chunks = round_up(ceil_div(features * size, kChunkBytes), kChunksOfStride);
      at.fragments = (at.hidden_chunks + at.input_chunks) * gate_tiles();
      held = std::min(held, at.hidden_chunks * gate_tiles());
      at.ring += kGroups * aligned_frame_bytes(group_units());
      at.stage_bytes = features > 0
                           ? round_up(features * size, kBoxWidth) * members
                           : kGroups * aligned_frame_bytes(group_units(), kRecurrentHalves);
    } else {
      const int row_tiles = ceil_div(blocks * octets(), kGroups);  // of a warpgroup
      at.fragments = row_tiles * gate_chunks();
      at.stage_bytes = aligned_frame_bytes(units());
    }
    at.stages = stages;
    at.exchange = at.ring + stages * at.stage_bytes;
    at.exchange_bytes = blocks * units() * members * size;
    at.weights = at.exchange + 2 * tiles * at.exchange_bytes;
    at.weight_bytes = std::max(at.fragments - held, 0) * kFragmentBytes;
    at.waiting = at.weights + kGroups * at.weight_bytes;
    at.end = at.waiting + (tiles - 1) * units() * members * int(sizeof(float));
    return at;
  }

  constexpr int most_streaming_warps() const { return members > 32 ? 8 : 16; }

  // Its end is past `room` if the tile does not fit even without weights.
  constexpr StreamedLayout streamed_layout(const Layout& layout, int padded_hidden,
                                           int room) const {
    StreamedLayout at{};
    at.bands = padded_hidden / (8 * octets());
    at.warps = std::max(ceil_div(at.bands, ceil_div(at.bands, most_streaming_warps())), 2);
    // Both kinds of row are padded against bank conflicts.
    at.operands = kPlaceSteps * kPlaceBytes * members;
    at.operand_bytes = (layout.hidden_chunks + layout.input_chunks) * kChunkBytes + 16;
    at.states = at.operands + 2 * members * at.operand_bytes;
    at.state_stride = padded_hidden + 4;
    at.weights = at.states + members * at.state_stride * int(sizeof(float));
    const int of_stride = kChunksOfStride * gate_tiles();
    const int stride_bytes = ceil_div(at.bands, 4) * of_stride * kFragmentBytes;
    at.resident_strides =
        std::clamp((room - at.weights) / stride_bytes, 0, layout.fragments / of_stride);
    at.end = at.weights + at.resident_strides * stride_bytes;
    return at;
  }
};

}  // namespace seqfuse::cuda::recurrent::throughput

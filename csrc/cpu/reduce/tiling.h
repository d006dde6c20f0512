// Cuts a reduction into tiles or pieces, and brings their totals to the result.
#pragma once

#include <vector>

#include "cpu/common/parallel.h"
#include "cpu/reduce/lanes.h"

namespace seqfuse::cpu::reduce {
inline namespace SEQFUSE_ISA {

// Stores `count` results, rounded to their dtype.
inline void store_run(const Result& result, int64_t offset, const double* from, int64_t count,
                      int64_t stride = 1) {
  with_dtype(result.dtype, [&]<class T>() {
    T* to = static_cast<T*>(result.data) + offset;
    for (int64_t i = 0; stride != 1 && i < count; ++i) {
      store_one(to + i * stride, static_cast<Widened<T>>(from[i]));
    }
    for (int64_t i = 0; stride == 1 && i < count; i += kLanes<Widened<T>>) {
      store(to + i, load_as<Widened<T>>(from + i, count - i), count - i);
    }
  });
}

template <class Body>
void for_each_piece(int64_t pieces, const Body& body, int64_t grain = 1) {
  parallel_for(0, pieces, grain, [&](int64_t first, int64_t last) {
    for (int64_t piece = first; piece < last; ++piece) body(piece);
  });
}

// One result from `pieces` pieces, each of which `add_piece(piece, total)` adds.
template <class Total, class AddPiece>
void reduce_pieces(const Reduction& how, const Result& result, int64_t pieces,
                   const AddPiece& add_piece) {
  std::vector<Total> totals(pieces);
  for_each_piece(pieces, [&](int64_t piece) { add_piece(piece, totals[piece]); });
  for (int64_t piece = 1; piece < pieces; ++piece) totals[0].merge(how, totals[piece]);
  const double value = totals[0].finish(how);
  store_run(result, 0, &value, 1);
  if (result.unrounded != nullptr) *result.unrounded = value;
}

// `count` results from `first` on, over a range of the reduced index.
struct Tile {
  int64_t first, count;
  int64_t first_step, last_step;
};

// A reduction along axes.
struct Job {
  const AxisProblem& problem;
  Indexer kept{problem.kept}, steps{problem.reduced}, placed{problem.placed};

  template <class T>
  const T* at(int64_t offset) const {
    return static_cast<const T*>(problem.input) + offset;
  }

  // Calls `body(offset, size)` for the tile's steps, in runs along the fastest reduced axis.
  template <class Body>
  SEQFUSE_INLINE void for_each_run(const Tile& tile, int64_t longest, const Body& body) const {
    for (int64_t step = tile.first_step, size = 0; step < tile.last_step; step += size) {
      const Location where = steps.locate(step);
      size = std::min({steps.levels[0].size - where.position, tile.last_step - step, longest});
      body(where.offset, size);
    }
  }

  void store_results(int64_t first, const double* values, int64_t count) const {
    const Indexer::Level& fastest = placed.levels[0];
    for (int64_t done = 0, size = 0; done < count; done += size) {
      const auto [offset, position] = placed.locate(first + done);
      size = std::min(count - done, fastest.size - position);
      store_run(problem.result, offset, values + done, size, fastest.stride);
    }
  }

  // Calls `body(tile, totals)` for strips of each `run` results. It stores the tile's results, or
  // else, if the reduced index is cut into pieces, leaves its `totals`.
  template <class Total, class Body>
  void for_each_tile(int64_t run, int64_t longest_strip, const Body& body) const {
    const int64_t results = problem.kept.count(), all_steps = problem.reduced.count();
    const int64_t strip = std::min(longest_strip, run), strips = ceil_div(run, strip);
    const int64_t tiles = results / run * strips;
    // Few enough pieces that their totals are small beside the input, each aligned as its run is.
    const int64_t wanted = std::min({256 / tiles, all_steps / 256, all_steps * strip / kPiece});
    const int64_t length = wanted > 1 ? round_up(ceil_div(all_steps, wanted), 32) : all_steps;
    const int64_t pieces = ceil_div(all_steps, length);
    std::vector<Total> totals(pieces > 1 ? pieces * results : 0);
    const auto do_tile = [&](int64_t i) {
      // Tiles may be so small that a division counts.
      const int64_t piece = pieces > 1 ? i / tiles : 0, tile = i - piece * tiles;
      const int64_t row = strips > 1 ? tile / strips : tile, column = (tile - row * strips) * strip;
      const int64_t first = row * run + column, step = piece * length;
      body(Tile{first, std::min(strip, run - column), step, std::min(all_steps, step + length)},
           pieces > 1 ? &totals[piece * results + first] : nullptr);
    };
    for_each_piece(pieces * tiles, do_tile, ceil_div(kPiece, strip * length));
    if (pieces == 1) return;
    std::vector<double> values(results);
    for (int64_t i = 0; i < results; ++i) {
      for (int64_t at = i + results; at < std::ssize(totals); at += results) {
        totals[i].merge(problem.reduction, totals[at]);
      }
      values[i] = totals[i].finish(problem.reduction);
    }
    store_results(0, values.data(), results);
  }
};

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::reduce

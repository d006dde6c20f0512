// Cuts a reduction along axes into tiles, and brings their totals to the result.
#pragma once

#include "cpu/reduce/results.h"

namespace seqfuse::cpu::reduce {
inline namespace SEQFUSE_ISA {

// `count` results from `first` on, over a range of the reduced index.
struct Tile {
  int64_t first, count;
  int64_t first_step, last_step;
};

struct Job {
  const AxisProblem& problem;
  Indexer kept, steps;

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
};

// The order of tiles is (piece of the reduced index, run of results, strip of that run).
class Tiling {
 public:
  Tiling(const AxisProblem& problem, int64_t run, int64_t strip)
      : run_(run),
        strip_(std::min(strip, run_)),
        strips_(ceil_div(run_, strip_)),
        per_piece_(problem.kept.count() / run_ * strips_),
        steps_(problem.reduced.count()) {
    // Few enough that their totals are small beside the input.
    constexpr int64_t kEnoughTiles = 256, kFewestSteps = 256;
    const int64_t wanted =
        std::min({kEnoughTiles / per_piece_, steps_ / kFewestSteps, steps_ * strip_ / kPiece});
    // Each piece of a run is aligned as the run is.
    piece_ = wanted > 1 ? round_up(ceil_div(steps_, wanted), 32) : steps_;
  }

  int64_t pieces() const { return ceil_div(steps_, piece_); }

  // Calls `body(tile, piece)`.
  template <class Body>
  void for_each_tile(const Body& body) const {
    const int64_t grain = ceil_div(kPiece, strip_ * piece_);
    parallel_for(0, pieces() * per_piece_, grain, [&](int64_t first, int64_t last) {
      int64_t piece = first / per_piece_, row = first % per_piece_ / strips_;
      int64_t column = first % strips_ * strip_;
      for (int64_t index = first; index < last; ++index) {
        body(Tile{row * run_ + column, std::min(strip_, run_ - column), piece * piece_,
                  std::min(steps_, (piece + 1) * piece_)},
             piece);
        column += strip_;
        if (column < run_) continue;
        column = 0;
        ++row;
        if (row * strips_ < per_piece_) continue;
        row = 0;
        ++piece;
      }
    });
  }

 private:
  int64_t run_, strip_, strips_, per_piece_, steps_, piece_;
};

template <class Real>
void store_results(const Result& result, const Indexer& placed, int64_t first, const Real* values,
                   int64_t count) {
  const Indexer::Level& fastest = placed.levels[0];
  for (int64_t done = 0, size = 0; done < count; done += size) {
    const auto [offset, position] = placed.locate(first + done);
    size = std::min(count - done, fastest.size - position);
    if (fastest.stride == 1) {
      store_run(result, offset, values + done, size);
      continue;
    }
    for (int64_t i = 0; i < size; ++i) {
      store_result(result, offset + i * fastest.stride, values[done + i]);
    }
  }
}

// Merges and stores totals of shape (pieces, results).
template <class Total>
void merge_pieces(const AxisProblem& problem, const std::vector<Total>& totals) {
  const int64_t results = problem.kept.count();
  const Indexer placed(problem.placed);
  for (int64_t result = 0; result < results; ++result) {
    Total total;
    for (size_t at = result; at < totals.size(); at += results) {
      total.merge(problem.reduction, totals[at]);
    }
    store_result(problem.result, placed.offset(result), total.finish(problem.reduction));
  }
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::reduce

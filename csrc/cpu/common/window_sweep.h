// Cuts a convolution or a pooling into tiles, and slides its windows over one.
#pragma once

#include <vector>

#include "cpu/common/parallel.h"
#include "cpu/common/plane_tile.h"

namespace seqfuse::cpu {
inline namespace SEQFUSE_ISA {

// The work items of a pass: a bundle of planes and a region of their results each.
template <class Real>
class Sweep {
 public:
  Sweep(const WindowProblem& problem, Direction direction)
      : problem_(problem), rows_{problem.rows, direction}, columns_{problem.columns, direction} {
    // Three tiles stay in L2. Memory wants long runs, and a tile of whole pixels few overlaps.
    constexpr int64_t kPixels = (192 << 10) / sizeof(TilePixel<Real>);
    const bool copies_pixels = problem.input_channels_last && !works_in_place(problem);
    const int64_t widest = problem.rows.input == 1 ? kPixels : copies_pixels ? 64 : 256;
    width_ = columns_.piece_length(widest);
    height_ = rows_.piece_length(kPixels / (width_ * columns_.shift()));
    across_ = ceil_div(columns_.results(), width_);
    regions_ = across_ * ceil_div(rows_.results(), height_);
  }

  const SweepAxis& rows() const { return rows_; }
  const SweepAxis& columns() const { return columns_; }
  int64_t items() const { return regions_ * Bundle::count(problem_, kLanes<Real>); }

  // So many items are worth a thread.
  int64_t grain() const {
    return ceil_div(4096, std::min<int64_t>(width_ * height_, 4096) * (problem_.taps() + 4));
  }

  Bundle bundle(int64_t item) const { return {problem_, kLanes<Real>, item / regions_}; }

  Region results(int64_t item) const {
    const int64_t top = item % regions_ / across_ * height_, left = item % across_ * width_;
    return {{top, std::min(top + height_, rows_.results())},
            {left, std::min(left + width_, columns_.results())}};
  }

  Region sources(const Region& own) const {
    return {rows_.sources_of(own.rows), columns_.sources_of(own.columns)};
  }

  // Folds each result's sources, row by row, with an operation that has:
  //   the views `result` and `source`;
  //   State start(result index, first tap, v);  void add(State&, source index, tap, v);
  //   void finish(const State&, result index, v);
  // Indices are those of the views, and v < kVectors. About kChains states are under way at once.
  template <int kChains, int kVectors, class Operation>
  void fold(const Region& own, const Operation operation) {
    const PixelGrid result = operation.result.grid, source = operation.source.grid;
    constexpr int kRun = std::min(kChains / kVectors, 8);
    if (spans_.empty() || spans_[0].first != own.columns.first)
      columns_.find_spans(own.columns, spans_);
    const int64_t kernel_width = problem_.columns.kernel;
    const Steps steps{rows_.source_step() * source.row,
                      rows_.tap_step() * kernel_width,
                      columns_.source_step() * source.column,
                      columns_.tap_step(),
                      columns_.period() * result.column,
                      columns_.shift() * source.column,
                      look_ahead(result, source)};
    for (int64_t y = own.rows.first; y < own.rows.end; ++y) {
      const Terms down = rows_.terms_of(y);
      for (const auto& [first, length, across] : spans_) {
        Start start{result.at(y, first), source.at(down.source, across.source),
                    down.tap * kernel_width + across.tap, down.count, across.count};
        int64_t left = length;
        for (; kRun > 1 && left >= kRun; left -= kRun)
          fold_run<kRun, kVectors>(start, steps, operation);
        for (; left > 0; --left) fold_run<1, kVectors>(start, steps, operation);
      }
    }
  }

 private:
  // How far on the cache is filled, from each result and from the first sources of its last rows:
  // those that no earlier window has asked for.
  struct LookAhead {
    int64_t result = 0, source = 0;
    int64_t rows = 0, columns = 0;
  };

  struct Steps {
    int64_t row_source, row_tap, column_source, column_tap, next_result, next_source;
    LookAhead ahead;
  };

  struct Start {
    int64_t result, source, tap;
    int rows, columns;
  };

  // The processor's own prefetcher loses a window's interleaved rows: on an AMD EPYC, 3 x 3 pooling
  // of (8, 64, 112, 112) took 2.8 ms without this and 0.8 ms with it.
  LookAhead look_ahead(const PixelGrid& result, const PixelGrid& source) const {
    if (!works_in_place(problem_)) return {};
    const int64_t down = problem_.rows.input > 1 ? 1 : 0, across = down == 0 ? 24 : 0;
    return {down * result.row + across * result.column,
            down * rows_.shift() * source.row + across * columns_.shift() * source.column,
            rows_.shift(), columns_.shift()};
  }

  template <int kRun, int kVectors, class Operation>
  static SEQFUSE_INLINE void fold_run(Start& next, const Steps& steps, const Operation& operation) {
    Start at = next;
    next.result += kRun * steps.next_result;
    next.source += kRun * steps.next_source;
    typename Operation::State states[kRun * kVectors];
    SEQFUSE_UNROLL
    for (int i = 0; i < kRun * kVectors; ++i) {
      states[i] =
          operation.start(at.result + i / kVectors * steps.next_result, at.tap, i % kVectors);
    }
    for (int y = 0; y < at.rows; ++y, at.source += steps.row_source, at.tap += steps.row_tap) {
      int64_t source = at.source, tap = at.tap;
      for (int x = 0; x < at.columns; ++x, source += steps.column_source, tap += steps.column_tap) {
        const auto at_source = [&](int i) { return source + i / kVectors * steps.next_source; };
        if (at.rows - y <= steps.ahead.rows && x < steps.ahead.columns) {
          SEQFUSE_UNROLL
          for (int i = 0; i < kRun * kVectors; ++i) {
            operation.source.prefetch(at_source(i) + steps.ahead.source, i % kVectors);
          }
        }
        SEQFUSE_UNROLL
        for (int i = 0; i < kRun * kVectors; ++i) {
          operation.add(states[i], at_source(i), tap, i % kVectors);
        }
      }
    }
    SEQFUSE_UNROLL
    for (int i = 0; i < kRun * kVectors; ++i) {
      const int64_t result = at.result + i / kVectors * steps.next_result;
      operation.result.prefetch(result + steps.ahead.result, i % kVectors);
      operation.finish(states[i], result, i % kVectors);
    }
  }

  const WindowProblem& problem_;
  SweepAxis rows_, columns_;
  int64_t height_, width_, across_, regions_;
  std::vector<Span> spans_;  // of the last region, which makes a Sweep one thread's
};

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu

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
    // Three tiles stay in L2. Contiguous planes want long runs of memory, other ones few overlaps.
    constexpr int64_t kPixels = (192 << 10) / sizeof(TilePixel<Real>);
    const int64_t widest = problem.rows.input == 1       ? kPixels
                           : problem.input_channels_last ? 64
                                                         : 256;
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
  //   State start(result index, first tap, v);  void add(State&, source index, tap, v);
  //   void finish(const State&, result index, v);
  // Indices are those of the grids, and v < kVectors. About kChains states are under way at once.
  template <int kChains, int kVectors, class Operation>
  void fold(const Region& own, const PixelGrid result, const PixelGrid source,
            const Operation operation) {
    constexpr int kRun = std::min(kChains / kVectors, 8);
    if (spans_.empty() || spans_[0].first != own.columns.first)
      columns_.find_spans(own.columns, spans_);
    const int64_t kernel_width = problem_.columns.kernel;
    const Steps steps{rows_.source_step() * source.row,       rows_.tap_step() * kernel_width,
                      columns_.source_step() * source.column, columns_.tap_step(),
                      columns_.period() * result.column,      columns_.shift() * source.column};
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
  struct Steps {
    int64_t row_source, row_tap, column_source, column_tap, next_result, next_source;
  };

  struct Start {
    int64_t result, source, tap;
    int rows, columns;
  };

  template <int kRun, int kVectors, class Operation>
  static SEQFUSE_INLINE void fold_run(Start& next, const Steps& steps, const Operation& operation) {
    Start at = next;
    next.result += kRun * steps.next_result;
    next.source += kRun * steps.next_source;
    typename Operation::State states[kRun * kVectors];
#pragma GCC unroll 16
    for (int i = 0; i < kRun * kVectors; ++i) {
      states[i] =
          operation.start(at.result + i / kVectors * steps.next_result, at.tap, i % kVectors);
    }
    for (int y = 0; y < at.rows; ++y, at.source += steps.row_source, at.tap += steps.row_tap) {
      int64_t source = at.source, tap = at.tap;
      for (int x = 0; x < at.columns; ++x, source += steps.column_source, tap += steps.column_tap) {
#pragma GCC unroll 16
        for (int i = 0; i < kRun * kVectors; ++i) {
          operation.add(states[i], source + i / kVectors * steps.next_source, tap, i % kVectors);
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kRun * kVectors; ++i) {
      operation.finish(states[i], at.result + i / kVectors * steps.next_result, i % kVectors);
    }
  }

  const WindowProblem& problem_;
  SweepAxis rows_, columns_;
  int64_t height_, width_, across_, regions_;
  std::vector<Span> spans_;  // of the last region, which makes a Sweep one thread's
};

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu

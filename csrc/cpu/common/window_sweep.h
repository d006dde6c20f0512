// Cuts a convolution or a pooling into tiles, and slides its windows over one.
#pragma once

#include <vector>

#include "cpu/common/parallel.h"
#include "cpu/common/plane_tile.h"

namespace seqfuse::cpu {
inline namespace SEQFUSE_ISA {

// Forward, results are outputs and their sources inputs. Backward it is the other way round.
enum class Direction : uint8_t { kForward, kBackward };

// The sources of one result along one axis, in rising order.
struct Terms {
  int64_t source;
  int tap, count;
};

struct SweepAxis {
  const Window& window;
  Direction direction;

  bool is_forward() const { return direction == Direction::kForward; }
  int64_t results() const { return is_forward() ? window.output : window.input; }
  int64_t source_step() const { return is_forward() ? window.dilation : window.output_step; }
  int64_t tap_step() const { return is_forward() ? 1 : -window.tap_step; }
  int64_t reach() const { return int64_t{window.kernel - 1} * window.dilation; }

  // Results this far apart have the same taps, away from the edges, and sources `shift` apart.
  int64_t period() const { return is_forward() ? 1 : window.stride; }
  int64_t shift() const { return is_forward() ? window.stride : 1; }

  Terms terms_of(int64_t result) const {
    if (is_forward()) {
      const Taps taps = window.taps_of(result);
      return {taps.input, taps.first, taps.count};
    }
    const Readers readers = window.readers_of(result);
    const int last = std::max(readers.count - 1, 0);
    return {readers.output - last * source_step(), readers.tap + last * window.tap_step,
            readers.count};
  }

  // Backward: the windows that start within these inputs. The first and last inputs also get
  // those that start in the padding, so every window has one owner.
  Interval owned_windows(Interval inputs) const {
    return {inputs.first == 0 ? 0 : window.first_window_from(inputs.first, 0),
            inputs.end == window.input ? window.output : window.first_window_from(inputs.end, 0)};
  }

  Interval sources_of(Interval own) const {
    if (is_forward()) {
      const auto inside = [&](int64_t element) {
        return std::clamp<int64_t>(element, 0, window.input);
      };
      return {inside(window.position(own.first, 0)),
              inside(window.position(own.end - 1, window.kernel - 1) + 1)};
    }
    const Interval owned = owned_windows(own);
    return {std::min(owned.first, window.first_window_from(own.first, window.kernel - 1)),
            owned.end};
  }

  // Results for about `inputs` input elements, and enough of them to outweigh the overlap.
  int64_t piece_length(int64_t inputs) const {
    const int64_t most = ceil_div(std::max(inputs, 3 * reach()), is_forward() ? window.stride : 1);
    return ceil_div(results(), ceil_div(results(), std::max<int64_t>(most, 1)));
  }
};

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
  // Indices are those of the grids, and v is a vector of the bundle.
  // kRun results go at once where they can.
  template <int kRun, class Operation>
  void fold(const Region& own, const PixelGrid result, const PixelGrid source,
            const Operation operation) {
    const int64_t width = own.columns.size(), period = columns_.period();
    if (own.columns.first != terms_from_ || column_terms_.empty()) {
      column_terms_.clear();
      for (int64_t x = 0; x < width; ++x)
        column_terms_.push_back(columns_.terms_of(own.columns.first + x));
      terms_from_ = own.columns.first;
    }
    const int64_t kernel_width = problem_.columns.kernel;
    const Steps steps{rows_.source_step() * source.row,
                      rows_.tap_step() * kernel_width,
                      columns_.source_step() * source.column,
                      columns_.tap_step(),
                      period * result.column,
                      columns_.shift() * source.column};
    for (int64_t y = own.rows.first; y < own.rows.end; ++y) {
      const Terms down = rows_.terms_of(y);
      for (int64_t phase = 0; phase < std::min(period, width); ++phase) {
        for (int64_t x = phase; x < width;) {
          const Terms& across = column_terms_[x];
          const Start start{result.at(y, own.columns.first + x),
                            source.at(down.source, across.source),
                            down.tap * kernel_width + across.tap, down.count, across.count};
          const int64_t last = x + (kRun - 1) * period;
          const bool is_run = kRun > 1 && last < width && across.count > 0 &&
                              column_terms_[last].tap == across.tap &&
                              column_terms_[last].count == across.count;
          is_run ? fold_run<kRun>(start, steps, operation) : fold_run<1>(start, steps, operation);
          x += (is_run ? kRun : 1) * period;
        }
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

  template <int kRun, class Operation>
  static SEQFUSE_INLINE void fold_run(Start at, const Steps& steps, const Operation& operation) {
    typename Operation::State states[kRun * kBundle];
#pragma GCC unroll 16
    for (int i = 0; i < kRun * kBundle; ++i) {
      states[i] = operation.start(at.result + i / kBundle * steps.next_result, at.tap, i % kBundle);
    }
    for (int y = 0; y < at.rows; ++y, at.source += steps.row_source, at.tap += steps.row_tap) {
      int64_t source = at.source, tap = at.tap;
      for (int x = 0; x < at.columns; ++x, source += steps.column_source, tap += steps.column_tap) {
#pragma GCC unroll 16
        for (int i = 0; i < kRun * kBundle; ++i) {
          operation.add(states[i], source + i / kBundle * steps.next_source, tap, i % kBundle);
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kRun * kBundle; ++i) {
      operation.finish(states[i], at.result + i / kBundle * steps.next_result, i % kBundle);
    }
  }

  const WindowProblem& problem_;
  SweepAxis rows_, columns_;
  int64_t height_, width_, across_, regions_;
  std::vector<Terms> column_terms_;  // of the last region, which makes a Sweep one thread's
  int64_t terms_from_ = 0;
};

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu

// The sums of a depthwise convolution, on views. Weights and their sums lie kBundle vectors a tap.
#pragma once

#include "cpu/common/window_sweep.h"

namespace seqfuse::cpu::depthwise_conv {
inline namespace SEQFUSE_ISA {

// result = start + the sum of weight * source, where the start is a bias, zero or the result.
template <class T, class Real, int kVectors>
struct Accumulate {
  using State = Vec<Real>;

  PlaneView<T, Real, kVectors> result;
  PlaneView<const T, Real, kVectors> source;
  const Vec<Real>* weights;
  const Vec<Real>* bias;  // or null, to add to the result

  SEQFUSE_INLINE State start(int64_t at, int64_t /*tap*/, int v) const {
    return bias != nullptr ? bias[v] : result.read(at, v);
  }
  SEQFUSE_INLINE void add(State& sum, int64_t at, int64_t tap, int v) const {
    sum += weights[tap * kBundle + v] * source.read(at, v);
  }
  SEQFUSE_INLINE void finish(const State& sum, int64_t at, int v) const {
    result.write(at, v, sum);
  }
};

// Elements of a view: the first, and how far apart the ones of a row, and the rows, are.
struct Walk {
  int64_t at, step, next_row;
};

// For each of `rows` <= kRows rows of dy, adds its dot product with one row of x to a total. The
// totals are `next_total` apart.
template <int kRows, class T, class Real, int kVectors>
SEQFUSE_INLINE void add_dots(Vec<Real>* totals, int64_t next_total, int64_t rows, int64_t count,
                             const PlaneView<const T, Real, kVectors>& x, Walk x_walk,
                             const PlaneView<const T, Real, kVectors>& dy, Walk dy_walk) {
  if constexpr (kRows > 1) {
    if (rows < kRows)
      return add_dots<kRows - 1>(totals, next_total, rows, count, x, x_walk, dy, dy_walk);
  }
  Vec<Real> sums[kRows * kVectors] = {};
  for (; count > 0; --count, x_walk.at += x_walk.step, dy_walk.at += dy_walk.step) {
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int v = i / kRows;
      sums[i] += x.read(x_walk.at, v) * dy.read(dy_walk.at + i % kRows * dy_walk.next_row, v);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i) totals[i % kRows * next_total + i / kRows] += sums[i];
}

// Adds the products of a region's inputs, in pieces of a row that stay in L1 while every tap
// passes over them.
template <class T, class Real, int kVectors>
void add_weight_sums(const SweepAxis& rows, const Window& columns, const Region& own,
                     const PlaneView<const T, Real, kVectors> x,
                     const PlaneView<const T, Real, kVectors> dy, Vec<Real>* sums) {
  constexpr int64_t kPiece = (8 << 10) / (kVectors * sizeof(Vec<Real>));
  constexpr int kRows = 3;  // that share each load of x
  const int64_t next_total = rows.tap_step() * columns.kernel * kBundle;
  for (int64_t y = own.rows.first; y < own.rows.end; ++y) {
    const Terms down = rows.terms_of(y);
    for (int64_t left = own.columns.first; left < own.columns.end; left += kPiece) {
      const int64_t right = std::min(left + kPiece, own.columns.end);
      for (int tap = 0; tap < columns.kernel; ++tap) {
        const Interval windows{columns.first_window_from(left, tap),
                               columns.first_window_from(right, tap)};
        const Walk x_walk{x.grid.at(y, columns.position(windows.first, tap)),
                          columns.stride * x.grid.column, 0};
        Vec<Real>* totals = sums + (int64_t{down.tap} * columns.kernel + tap) * kBundle;
        for (int64_t row = 0; row < down.count; row += kRows) {
          const Walk dy_walk{dy.grid.at(down.source + row * rows.source_step(), windows.first),
                             dy.grid.column, rows.source_step() * dy.grid.row};
          add_dots<kRows>(totals + row * next_total, next_total, down.count - row, windows.size(),
                          x, x_walk, dy, dy_walk);
        }
      }
    }
  }
}

template <class T, class Real, int kVectors>
void add_bias_sums(const Region& windows, const PlaneView<const T, Real, kVectors> dy,
                   Vec<Real>* sums) {
  for (int64_t y = windows.rows.first; y < windows.rows.end; ++y) {
    Vec<Real> row_sums[kVectors] = {};
    for (int64_t x = windows.columns.first; x < windows.columns.end; ++x) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) row_sums[v] += dy.read(dy.grid.at(y, x), v);
    }
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums[v] += row_sums[v];
  }
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::depthwise_conv

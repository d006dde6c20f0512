// Adds one tile of a reduction along axes to its totals. Vectors lie along the reduced axes
// ("rows") or across the kept ones ("columns"); where neither are contiguous, elements are gathered
// first.
#pragma once

#include "cpu/reduce/runs.h"
#include "cpu/reduce/tiling.h"

namespace seqfuse::cpu::reduce {
inline namespace SEQFUSE_ISA {

constexpr int64_t kStrip = 1024;  // the most results of one tile
constexpr int kRowsAtOnce = 8;    // more would collide in the cache at strides of a power of two

// A tile's totals. All that is not huge or tiny stays in an array of its own, to be vectorised.
class Totals {
 public:
  explicit Totals(int64_t count) { std::fill_n(medium, round_up(count, kLanes<float>), 0.0); }

  void set(int64_t i, const WideTotal& total) {
    medium[i] = total.medium;
    if (total.huge == 0 && total.tiny == 0 && extremes_.empty()) return;
    extremes_.resize(kStrip);
    extremes_[i] = total;
  }

  WideTotal get(int64_t i) const {
    WideTotal total = extremes_.empty() ? WideTotal{} : extremes_[i];
    total.medium = medium[i];
    return total;
  }

  // Leaves the results in `medium`.
  void finish(const Reduction& how, int64_t count) {
    if (!extremes_.empty()) {
      for (int64_t i = 0; i < count; ++i) medium[i] = get(i).finish(how);
    } else if (how.takes_root) {
      finish_all({.takes_root = true}, count);
    } else if (how.divisor != 1 && how.is_precise) {
      finish_all({.is_precise = true, .divisor = how.divisor}, count);
    } else if (how.divisor != 1) {
      finish_all({.reciprocal = how.reciprocal}, count);
    }
  }

  alignas(64) double medium[kStrip];

 private:
  SEQFUSE_INLINE void finish_all(const Reduction& how, int64_t count) {
    for (double* at = medium; at < medium + count; at += kLanes<double>) {
      for (int i = 0; i < kLanes<double>; ++i) at[i] = NarrowTotal{at[i]}.finish(how);
    }
  }

  std::vector<WideTotal> extremes_;
};

template <class T>
void gather(const T* from, int64_t stride, int64_t count, T* to) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) to[i] = from[i * stride];
}

// The tile lies along the fastest kept axis.
template <class Reducer, class T>
void add_rows(const Job& job, const Tile& tile, Totals& totals) {
  using Real = Widened<T>;
  Adder<Reducer, T> adder(job.problem.reduction);
  const int64_t along = job.problem.reduced[0].stride, across = job.problem.kept[0].stride;
  const T* first = job.at<T>(job.kept.offset(tile.first));
  T buffer[kBlock<Real>];
  job.for_each_run(tile, along == 1 ? INT64_MAX : kBlock<Real>, [&](int64_t offset, int64_t size) {
    const auto add_each_to = [&](int64_t i) {
      return [&totals, i](const double* from, int64_t count) {
        totals.set(i, with_each<Reducer>(totals.get(i), from, count));
      };
    };
    const T* row = first + offset;
    if (along == 1 && size <= kBlock<Real>) {  // a loop of its own, as rows may be very short
      for (int64_t i = 0; i < tile.count; ++i, row += across) {
        adder.add_block(row, size, totals.medium[i], add_each_to(i));
      }
      return;
    }
    for (int64_t i = 0; i < tile.count; ++i, row += across) {
      if (along != 1) gather(row, along, size, buffer);
      adder.add_run(along == 1 ? row : buffer, size, totals.medium[i], add_each_to(i));
    }
  });
}

// `count` contiguous rows of `width` elements, `stride` apart.
template <class T>
struct Matrix {
  const T* first;
  int64_t count, width, stride;
};

template <class Reducer>
SEQFUSE_INLINE void join_into(double* totals, Vec<double> partials) {
  store(totals, Reducer::join(load(totals), partials));
}

// Adds rows whose partials are in doubt to the totals from `first` on.
template <class Reducer, class T>
[[gnu::noinline]] void add_doubtful(const T* rows, int64_t count, int64_t width, int64_t stride,
                                    int64_t first, Totals& totals) {
  if constexpr (std::is_same_v<T, double>) {
    for (int64_t c = 0; c < width; ++c) {
      WideTotal total = totals.get(first + c);
      for (int64_t r = 0; r < count; ++r) total.add<Reducer>(rows[r * stride + c]);
      totals.set(first + c, total);
    }
  } else {
    for (int64_t c = 0; c < width; c += kLanes<float>) {
      WidenedPartials<Reducer> partials;
      for (int64_t r = 0; r < count; ++r) partials.add(load(rows + r * stride + c, width - c));
      join_into<Reducer>(totals.medium + first + c, partials.lower);
      join_into<Reducer>(totals.medium + first + c + kLanes<double>, partials.upper);
    }
  }
}

// Adds a few rows to the totals from `first` on. They are kVectors wide, or less if that is one.
template <class Reducer, int kVectors, class T>
SEQFUSE_INLINE void add_vectors(bool has_partials, Matrix<T> rows, int64_t bytes_ahead,
                                int64_t first, Totals& totals) {
  using Real = Widened<T>;
  constexpr int kStep = kLanes<Real>;
  constexpr bool kMayUnderflow = Reducer::kFold == Fold::kSquares;
  Vec<Real> partials[kVectors] = {};
  IntVec<Real> bits[kVectors] = {};  // tell a partial of zeros from one that underflowed
  const T* row = rows.first;
  for (int64_t left = rows.count; left > 0; --left, row += rows.stride) {
    SEQFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (v * sizeof(Stored<T>) % 64 == 0) prefetch(row + v * kStep, bytes_ahead);
      const Vec<Real> x = kVectors > 1 ? load(row + v * kStep) : load(row, rows.width);
      if constexpr (kMayUnderflow) bits[v] |= bit_cast<IntVec<Real>>(x);
      partials[v] = with_term<Reducer>(partials[v], x);
    }
  }
  IntVec<Real> doubts{};
  SEQFUSE_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const IntVec<Real> doubt =
        kMayUnderflow ? bits[v] & std::numeric_limits<IntegerLike<Real>>::max() : ~IntVec<Real>{};
    doubts = Reducer::template trusts<Real>(partials[v]) ? doubts : doubts | doubt;
  }
  if (!has_partials || (!std::is_same_v<T, Float16> && any_lane(doubts))) {
    return add_doubtful<Reducer>(rows.first, rows.count, rows.width, rows.stride, first, totals);
  }
  SEQFUSE_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    double* to = totals.medium + first + v * kStep;
    if constexpr (std::is_same_v<Real, double>) {
      join_into<Reducer>(to, partials[v]);
    } else {
      join_into<Reducer>(to, as_doubles<0>(partials[v]));
      join_into<Reducer>(to + kLanes<double>, as_doubles<1>(partials[v]));
    }
  }
}

template <class Reducer, class T>
[[gnu::noinline]] void add_matrix(const Reduction& how, const T* first, int64_t count,
                                  int64_t width, int64_t stride, Totals& totals) {
  constexpr int64_t kStep = kLanes<Widened<T>>;
  const bool has_partials = is_accurate<Reducer, Widened<T>>(how);
  const int64_t stride_bytes = stride * int64_t{sizeof(T)};
  const int64_t at_once = stride_bytes <= 256 ? 4 * kRowsAtOnce : kRowsAtOnce;
  // Rows within a page of each other look like no stream to the hardware's prefetcher.
  const int64_t bytes_ahead = stride_bytes < 4096 ? at_once * stride_bytes : 512;
  for (int64_t row = 0; row < count; row += at_once) {
    const auto from = [&](int64_t column, int64_t most) {
      return Matrix<T>{first + row * stride + column, std::min(at_once, count - row),
                       std::min(width - column, most), stride};
    };
    int64_t column = 0;
    for (; column + 4 * kStep <= width; column += 4 * kStep) {
      add_vectors<Reducer, 4>(has_partials, from(column, 4 * kStep), bytes_ahead, column, totals);
    }
    for (; column < width; column += kStep) {
      add_vectors<Reducer, 1>(has_partials, from(column, kStep), bytes_ahead, column, totals);
    }
  }
}

// The tile lies along the fastest kept axis, which is contiguous.
template <class Reducer, class T>
void add_columns(const Job& job, const Tile& tile, Totals& totals) {
  const T* first = job.at<T>(job.kept.offset(tile.first));
  job.for_each_run(tile, INT64_MAX, [&](int64_t offset, int64_t size) {
    add_matrix<Reducer>(job.problem.reduction, first + offset, size, tile.count,
                        job.problem.reduced[0].stride, totals);
  });
}

// The narrow rows that count as one of whole vectors.
constexpr int64_t folded_rows(int64_t columns) { return columns <= 4 ? 32 : 16; }
constexpr int64_t kWidestFolded = 31;  // wider rows fill their vectors well enough

// The same for rows that follow each other, and are so narrow that several are read as one.
template <class Reducer, class T>
void add_folded_columns(const Job& job, const Tile& tile, Totals& totals) {
  const Reduction& how = job.problem.reduction;
  const int64_t fold = folded_rows(tile.count), width = fold * tile.count;
  const T* first = job.at<T>(job.kept.offset(tile.first));
  Totals wide(width);
  job.for_each_run(tile, INT64_MAX, [&](int64_t offset, int64_t size) {
    const T* rest = first + offset + size / fold * width;
    add_matrix<Reducer>(how, first + offset, size / fold, width, width, wide);
    add_matrix<Reducer>(how, rest, 1, size % fold * tile.count, 0, wide);
  });
  for (int64_t column = 0; column < tile.count; ++column) {
    WideTotal total;
    for (int64_t i = column; i < width; i += tile.count) total.merge(how, wide.get(i));
    totals.set(column, total);
  }
}

// What one row of such a tile brings to the cache is still there for the next.
constexpr int64_t kGatheredStrip = 256;

// The tile may span any kept axes.
template <class Reducer, class T>
void add_gathered_columns(const Job& job, const Tile& tile, Totals& totals) {
  const Axis across = job.problem.kept[0];
  int64_t offsets[kGatheredStrip];
  for (int64_t i = 0; i < tile.count;) {
    auto [offset, position] = job.kept.locate(tile.first + i);
    for (; position < across.size && i < tile.count; ++position, offset += across.stride) {
      offsets[i++] = offset;
    }
  }
  T buffer[kRowsAtOnce * kGatheredStrip];
  for (int64_t step = tile.first_step; step < tile.last_step; step += kRowsAtOnce) {
    const int64_t count = std::min<int64_t>(kRowsAtOnce, tile.last_step - step);
    for (int64_t r = 0; r < count; ++r) {
      const T* row = job.at<T>(job.steps.offset(step + r));
#pragma GCC unroll 4
      for (int64_t i = 0; i < tile.count; ++i) buffer[r * kGatheredStrip + i] = row[offsets[i]];
    }
    add_matrix<Reducer>(job.problem.reduction, buffer, count, tile.count, kGatheredStrip, totals);
  }
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::reduce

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

  void merge(const Reduction& how, int64_t i, const WideTotal& more) {
    WideTotal total = get(i);
    total.merge(how, more);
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
  SEQFUSE_INLINE void finish(const Reduction& how, int64_t count) {
    for (int64_t i = 0; i < count && !extremes_.empty(); ++i) medium[i] = get(i).finish(how);
    if (!extremes_.empty() || (!how.takes_root && how.divisor == 1)) return;
    for (double* at = medium; at < medium + count; at += kLanes<double>) {
      if (how.takes_root) {
        for (int i = 0; i < kLanes<double>; ++i) at[i] = std::sqrt(at[i]);
      } else {
        store(at, how.is_precise ? load(at) / how.divisor : load(at) * how.reciprocal);
      }
    }
  }

  alignas(64) double medium[kStrip];

 private:
  std::vector<WideTotal> extremes_;
};

// The tile lies along the fastest kept axis.
template <class Reducer, class T>
void add_rows(const Job& job, const Tile& tile, Totals& totals) {
  using Real = Widened<T>;
  const Reduction& how = job.problem.reduction;
  const int64_t along = job.problem.reduced[0].stride, across = job.problem.kept[0].stride;
  const T* first = job.at<T>(job.kept.offset(tile.first));
  T buffer[kBlock<float>];
  const auto add_run = [&](int64_t offset, int64_t size) __attribute__((always_inline)) {
    const bool is_block = along == 1 && size <= kBlock<Real> && is_accurate<Reducer, Real>(how);
    const int64_t gathered = along == 1 ? 0 : size;
    const T* row = first + offset;
    for (int64_t i = 0, count = tile.count; i < count; ++i, row += across) {
      if (is_block && add_block<Reducer>(row, size, totals.medium[i])) [[likely]]
        continue;
#pragma GCC unroll 4
      for (int64_t j = 0; j < gathered; ++j) buffer[j] = row[j * along];
      totals.merge(how, i, total_of<Reducer>(how, along == 1 ? row : buffer, size));
    }
  };
  job.for_each_run(tile, along == 1 ? INT64_MAX : kBlock<float>, add_run);
}

// `count` contiguous rows of `width` elements, `stride` apart.
template <class T>
struct Matrix {
  const T* first;
  int64_t count, width, stride;
};

// Adds a few rows to `totals`, unless a partial is in doubt. They are kVectors wide, or less if
// that is one.
template <class Reducer, class Real, int kVectors, class T>
SEQFUSE_INLINE bool add_vectors(Matrix<T> rows, int64_t bytes_ahead, double* totals) {
  constexpr int kStep = kLanes<Real>;
  constexpr bool kMayUnderflow = Reducer::kFold == Fold::kSquares;
  Vec<Real> partials[kVectors] = {};
  IntVec<Real> bits[kVectors] = {};  // tell a partial of zeros from one that underflowed
  const T* row = rows.first;
  for (int64_t left = rows.count; left > 0; --left, row += rows.stride) {
    SEQFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (v * kStep * sizeof(T) % 64 == 0) prefetch(row + v * kStep, bytes_ahead);
      const Vec<Real> x = load_as<Real>(row + v * kStep, kVectors > 1 ? kStep : rows.width);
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
  constexpr bool kIsInRange = std::is_same_v<T, Float16> || sizeof(Widened<T>) < sizeof(Real);
  if (!kIsInRange && any_lane(doubts)) return false;
  const auto join = [&](Vec<double> partial) {
    store(totals, Reducer::join(load(totals), partial));
    totals += kLanes<double>;
  };
  SEQFUSE_UNROLL
  for (const Vec<Real>& partial : partials) {
    if constexpr (std::is_same_v<Real, double>) {
      join(partial);
    } else {
      join(as_doubles<0>(partial));
      join(as_doubles<1>(partial));
    }
  }
  return true;
}

// Adds such rows to the totals from `first` on: in float64, or else element by element.
template <class Reducer, class T>
[[gnu::noinline]] void add_doubtful(const Reduction& how, Matrix<T> rows, int64_t first,
                                    Totals& totals) {
  for (; rows.width > 0;
       rows.width -= kLanes<double>, rows.first += kLanes<double>, first += kLanes<double>) {
    if (add_vectors<Reducer, double, 1>(rows, kBytesAhead, totals.medium + first)) continue;
    for (int64_t c = 0; c < std::min<int64_t>(rows.width, kLanes<double>); ++c) {
      WideTotal total;
      for (int64_t r = 0; r < rows.count; ++r)
        total.add<Reducer>(load_one(rows.first + r * rows.stride + c));
      totals.merge(how, first + c, total);
    }
  }
}

template <class Reducer, class T>
[[gnu::noinline]] void add_matrix(const Reduction& how, const Matrix<T>& all, Totals& totals) {
  using Real = Widened<T>;
  const bool has_partials = is_accurate<Reducer, Real>(how);
  const int64_t stride_bytes = all.stride * int64_t{sizeof(T)};
  const int64_t at_once = stride_bytes <= 256 ? 4 * kRowsAtOnce : kRowsAtOnce;
  // Rows within a page of each other look like no stream to the hardware's prefetcher.
  const int64_t ahead = stride_bytes < 4096 ? at_once * stride_bytes : 512;
  for (int64_t row = 0; row < all.count; row += at_once) {
    int64_t column = 0;
    const auto add = [&]<int kVectors>() __attribute__((always_inline)) {
      const Matrix<T> rows{
          all.first + row * all.stride + column, std::min(at_once, all.count - row),
          std::min<int64_t>(all.width - column, kVectors * kLanes<Real>), all.stride};
      if (!has_partials ||
          !add_vectors<Reducer, Real, kVectors>(rows, ahead, totals.medium + column)) {
        add_doubtful<Reducer>(how, rows, column, totals);
      }
      column += kVectors * kLanes<Real>;
    };
    while (column + 4 * kLanes<Real> <= all.width) add.template operator()<4>();
    while (column < all.width) add.template operator()<1>();
  }
}

// The tile lies along the fastest kept axis, which is contiguous. Narrow rows that follow each
// other are read kFold as one.
template <class Reducer, class T>
void add_columns(const Job& job, const Tile& tile, Totals& totals) {
  constexpr int64_t kFold = 32;
  const Reduction& how = job.problem.reduction;
  const Axis along = job.problem.reduced[0];
  const bool folds =
      along.stride == tile.count && tile.count < 12 && along.size >= 128 * tile.count;
  const int64_t width = folds ? kFold * tile.count : 0;
  const T* first = job.at<T>(job.kept.offset(tile.first));
  Totals wide(width);
  job.for_each_run(tile, INT64_MAX, [&](int64_t offset, int64_t size) {
    const int64_t folded = folds ? size / kFold : 0;
    if (folds) add_matrix<Reducer, T>(how, {first + offset, folded, width, width}, wide);
    const T* rest = first + offset + folded * width;
    add_matrix<Reducer, T>(how, {rest, size - folded * kFold, tile.count, along.stride}, totals);
  });
  for (int64_t i = 0; i < width; ++i) totals.merge(how, i % tile.count, wide.get(i));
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
    add_matrix<Reducer, T>(job.problem.reduction, {buffer, count, tile.count, kGatheredStrip},
                           totals);
  }
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::reduce

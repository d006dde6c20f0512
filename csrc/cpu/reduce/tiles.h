// Adds one tile of a reduction along axes to its totals. Vectors lie along the reduced axes
// ("rows") or across the kept ones ("columns"); where neither are contiguous, elements are gathered
// first.
#pragma once

#include "cpu/reduce/runs.h"

namespace seqfuse::cpu::reduce {
inline namespace SEQFUSE_ISA {

constexpr int64_t kStrip = 1024;  // the most results of one tile
constexpr int kRowsAtOnce = 8;    // more would collide in the cache at strides of a power of two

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

// The tile lies along the fastest kept axis.
template <class Reducer, class T>
void add_rows(const Job& job, const Tile& tile, Totals& totals) {
  using Real = Widened<T>;
  const bool has_partials = is_accurate<Reducer, Real>(job.problem.reduction);
  const int64_t along = job.problem.reduced[0].stride, across = job.problem.kept[0].stride;
  const T* first = job.at<T>(job.kept.offset(tile.first));
  T buffer[kBlock<Real>];
  job.for_each_run(tile, along == 1 ? INT64_MAX : kBlock<Real>, [&](int64_t offset, int64_t size) {
    for (int64_t i = 0; i < tile.count; ++i) {
      const T* row = first + offset + i * across;
      if (along != 1) gather(row, along, size, buffer);
      add_run<Reducer>(has_partials, along == 1 ? row : buffer, size, totals.medium[i],
                       [&](const T* from, int64_t count) {
                         totals.set(i, with_each<Reducer>(totals.get(i), from, count));
                       });
    }
  });
}

// Up to kRowsAtOnce contiguous rows. The next such rows lie `bytes_ahead` further on.
template <class T>
struct RowBatch {
  const T* rows[kRowsAtOnce];
  int count;
  int64_t width, bytes_ahead;
};

template <class Reducer, class T>
[[gnu::noinline]] void add_columns_singly(const RowBatch<T>& batch, int64_t first, Totals& totals) {
  for (int64_t c = first; c < std::min(first + kLanes<Widened<T>>, batch.width); ++c) {
    WideTotal total = totals.get(c);
    TotalOf<Widened<T>>& own = total;
    for (int r = 0; r < batch.count; ++r) own.template add<Reducer>(load_one(batch.rows[r] + c));
    totals.set(c, total);
  }
}

template <class Reducer, class T>
[[gnu::noinline]] void add_batch(const Reduction& how, const RowBatch<T>& given, Totals& totals) {
  using Real = Widened<T>;
  using V = Vec<Real>;
  constexpr int kWide = kLanes<double>;
  constexpr bool kMayUnderflow = Reducer::kFold == Fold::kSquares;
  const RowBatch<T> batch = given;  // which no store can then alias
  const bool has_partials = is_accurate<Reducer, Real>(how);
  for (int64_t column = 0; column < batch.width; column += kLanes<Real>) {
    V partial{};
    IntVec<Real> bits{};  // tell a partial of zeros from one that underflowed
    const auto add = [&](V x) {
      partial = with_term<Reducer>(partial, x);
      if constexpr (kMayUnderflow) bits |= bit_cast<IntVec<Real>>(x);
    };
    if (batch.count == kRowsAtOnce && column + kLanes<Real> <= batch.width) {
#pragma GCC unroll 8
      for (const T* row : batch.rows) {
        prefetch(row + column, batch.bytes_ahead);
        add(load(row + column));
      }
    } else {
      for (int r = 0; r < batch.count; ++r) {
        prefetch(batch.rows[r] + column, batch.bytes_ahead);
        add(load(batch.rows[r] + column, batch.width - column));
      }
    }
    auto is_doubtful = Reducer::template trusts<Real>(partial) == 0;
    if constexpr (kMayUnderflow)
      is_doubtful &= (bits & std::numeric_limits<IntegerLike<Real>>::max()) != 0;
    if (!has_partials || (!std::is_same_v<T, Float16> && any_lane(is_doubtful))) {
      add_columns_singly<Reducer>(given, column, totals);
      continue;
    }
    const auto keep = [&](double* to, auto part) {
      store(to, Reducer::join(load(to), convert<double>(part)));
    };
    keep(totals.medium + column, slice<0, kWide>(partial));
    if constexpr (kLanes < Real >> kWide)
      keep(totals.medium + column + kWide, slice<kWide, kWide>(partial));
  }
}

// Adds `count` rows of `width`, `stride` apart.
template <class Reducer, class T>
void add_matrix(const Reduction& how, const T* first, int64_t count, int64_t width, int64_t stride,
                Totals& totals) {
  RowBatch<T> batch{{}, 0, width, std::max(kRowsAtOnce * stride * int64_t{sizeof(T)}, kBytesAhead)};
  for (int64_t row = 0; row < count; row += kRowsAtOnce) {
    batch.count = static_cast<int>(std::min<int64_t>(kRowsAtOnce, count - row));
    for (int r = 0; r < batch.count; ++r) batch.rows[r] = first + (row + r) * stride;
    add_batch<Reducer>(how, batch, totals);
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
constexpr int64_t kWidestFolded = kStrip / 16;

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

// The tile may span any kept axes.
template <class Reducer, class T>
void add_gathered_columns(const Job& job, const Tile& tile, Totals& totals) {
  const Axis across = job.problem.kept[0];
  int64_t offsets[kStrip];
  for (int64_t i = 0; i < tile.count;) {
    auto [offset, position] = job.kept.locate(tile.first + i);
    for (; position < across.size && i < tile.count; ++position, offset += across.stride) {
      offsets[i++] = offset;
    }
  }
  T buffers[kRowsAtOnce][kStrip + kLanes<T>];
  RowBatch<T> batch{{}, 0, tile.count, 0};
  for (int64_t step = tile.first_step; step < tile.last_step; step += kRowsAtOnce) {
    batch.count = static_cast<int>(std::min<int64_t>(kRowsAtOnce, tile.last_step - step));
    for (int r = 0; r < batch.count; ++r) {
      const T* row = job.at<T>(job.steps.offset(step + r));
#pragma GCC unroll 4
      for (int64_t i = 0; i < batch.width; ++i) buffers[r][i] = row[offsets[i]];
      batch.rows[r] = buffers[r];
    }
    add_batch<Reducer>(job.problem.reduction, batch, totals);
  }
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::reduce

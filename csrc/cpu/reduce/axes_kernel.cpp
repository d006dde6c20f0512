// Reductions along axes. Vectors lie along the reduced axes ("rows") or across the kept ones
// ("columns"), whichever are contiguous; where neither are, elements are gathered first.
#include "cpu/reduce/runs.h"

namespace seqfuse::cpu::reduce {
namespace {

constexpr int64_t kStrip = 1024;  // the results of one tile
constexpr int kRowsAtOnce = 8;    // more would collide in the cache at strides of a power of two

// `count` neighbouring results along the fastest kept axis, over a range of the reduced index.
struct Tile {
  int64_t offset, count;
  int64_t first_step, last_step;
};

struct Job {
  const AxisProblem& problem;
  Indexer steps;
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

template <class Reducer, class T>
void add_rows(const Job& job, const Tile& tile, Totals& totals) {
  const Reduction how = job.problem.reduction;
  const Axis along = job.problem.reduced[0];
  const int64_t longest = along.stride == 1 ? along.size : kBlock<Widened<T>>;
  T buffer[kBlock<Widened<T>>];
  for (int64_t step = tile.first_step, size = 0; step < tile.last_step; step += size) {
    const Location where = job.steps.locate(step);
    size = std::min({along.size - where.position, tile.last_step - step, longest});
    const T* row = static_cast<const T*>(job.problem.input) + tile.offset + where.offset;
    for (int64_t i = 0; i < tile.count; ++i, row += job.problem.kept[0].stride) {
      if (along.stride != 1) gather(row, along.stride, size, buffer);
      WideTotal total = totals.get(i);
      add_run<Reducer>(how, along.stride == 1 ? row : buffer, size, total);
      totals.set(i, total);
    }
  }
}

// For `width` columns of `count` rows, from `column` on.
template <class Reducer, class T>
[[gnu::noinline]] void add_columns_singly(const T* const* rows, int count, int64_t column,
                                          int64_t width, Totals& totals) {
  for (int64_t c = column; c < column + width; ++c) {
    WideTotal total = totals.get(c);
    TotalOf<Widened<T>>& own = total;
    for (int r = 0; r < count; ++r) own.template add<Reducer>(load_one(rows[r] + c));
    totals.set(c, total);
  }
}

template <class Reducer, class T>
void add_columns(const Job& job, const Tile& tile, Totals& totals) {
  using Real = Widened<T>;
  using V = Vec<Real>;
  const bool has_partials = is_accurate<Reducer, Real>(job.problem.reduction);
  const int64_t stride = job.problem.kept[0].stride;
  T buffers[kRowsAtOnce][kStrip + kLanes<T>];
  for (int64_t step = tile.first_step; step < tile.last_step; step += kRowsAtOnce) {
    const int count = static_cast<int>(std::min<int64_t>(kRowsAtOnce, tile.last_step - step));
    const T* rows[kRowsAtOnce];
    for (int r = 0; r < count; ++r) {
      rows[r] = static_cast<const T*>(job.problem.input) + tile.offset + job.steps.offset(step + r);
      if (stride == 1) continue;
      gather(rows[r], stride, tile.count, buffers[r]);
      rows[r] = buffers[r];
    }
    for (int64_t column = 0; column < tile.count; column += kLanes<Real>) {
      const int64_t width = std::min<int64_t>(kLanes<Real>, tile.count - column);
      V partial{};
      Vec<IntegerLike<Real>> bits{};  // tell a partial of zeros from one that underflowed
      for (int r = 0; r < count; ++r) {
        const V x = load(rows[r] + column, width);
        partial = Reducer::join(partial, Reducer::term(x));
        if constexpr (Reducer::kFold == Fold::kSquares) bits |= bit_cast<decltype(bits)>(x);
      }
      auto is_doubtful = Reducer::template trusts<Real>(partial) == 0;
      if constexpr (Reducer::kFold == Fold::kSquares) is_doubtful &= (bits << 1) != 0;
      if (!has_partials || any_lane(is_doubtful)) {
        add_columns_singly<Reducer>(rows, count, column, width, totals);
        continue;
      }
      const auto add = [&](double* to, auto part) {
        store(to, Reducer::join(load(to), convert<double>(part)));
      };
      add(totals.medium + column, slice<0, kLanes<double>>(partial));
      if constexpr (kLanes < Real >> kLanes<double>) {
        add(totals.medium + column + kLanes<double>,
            slice<kLanes<double>, kLanes<double>>(partial));
      }
    }
  }
}

// The order of tiles is (piece of the reduced index, slower kept axes, strip of the fastest).
class Tiling {
 public:
  Tiling(const AxisProblem& problem, int64_t strip)
      : run_(problem.kept[0].size),
        strip_(std::min(strip, run_)),
        strips_(ceil_div(run_, strip_)),
        per_piece_(problem.kept.count() / run_ * strips_),
        steps_(problem.reduced.count()),
        kept_(problem.kept) {
    // Few enough that their totals are small beside the input.
    constexpr int64_t kEnoughTiles = 256, kFewestSteps = 256;
    const int64_t wanted =
        std::min({kEnoughTiles / per_piece_, steps_ / kFewestSteps, steps_ * strip_ / kPiece});
    piece_ = ceil_div(steps_, std::max<int64_t>(wanted, 1));
  }

  int64_t pieces() const { return ceil_div(steps_, piece_); }

  // Calls `body(tile, piece, first result)`.
  template <class Body>
  void for_each_tile(const Body& body) const {
    const int64_t grain = ceil_div(kPiece, strip_ * piece_);
    parallel_for(0, pieces() * per_piece_, grain, [&](int64_t first, int64_t last) {
      int64_t piece = first / per_piece_, row = first % per_piece_ / strips_;
      int64_t column = first % strips_ * strip_;
      for (int64_t index = first; index < last; ++index) {
        const int64_t result = row * run_ + column;
        body(Tile{kept_.offset(result), std::min(strip_, run_ - column), piece * piece_,
                  std::min(steps_, (piece + 1) * piece_)},
             piece, result);
        if ((column += strip_) < run_) continue;
        column = 0;
        if (++row * strips_ < per_piece_) continue;
        row = 0;
        ++piece;
      }
    });
  }

 private:
  int64_t run_, strip_, strips_, per_piece_, steps_, piece_;
  Indexer kept_;
};

void store_results(const Result& result, const Indexer& placed, int64_t first, const double* values,
                   int64_t count) {
  const Location where = placed.locate(first);
  const bool is_run =
      placed.levels[0].stride == 1 && where.position + count <= placed.levels[0].size;
  if (is_run && result.dtype == Dtype::kFloat32) {
    float* to = static_cast<float*>(result.data) + where.offset;
    int64_t i = 0;
    for (; i + kLanes<double> <= count; i += kLanes<double>) {
      const auto narrowed = convert<float>(load(values + i));
      __builtin_memcpy(to + i, &narrowed, sizeof(narrowed));
    }
    std::copy(values + i, values + count, to + i);
  } else if (is_run && result.dtype == Dtype::kFloat64) {
    std::copy_n(values, count, static_cast<double*>(result.data) + where.offset);
  } else {
    for (int64_t i = 0; i < count; ++i) store_result(result, placed.offset(first + i), values[i]);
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

void reduce_powers(const AxisProblem& problem) {
  const Tiling tiling(problem, 1);
  const Indexer steps(problem.reduced), placed(problem.placed);
  const int64_t results = problem.kept.count();
  std::vector<PowerTotal> pieces(tiling.pieces() > 1 ? tiling.pieces() * results : 0);
  tiling.for_each_tile([&](const Tile& tile, int64_t piece, int64_t result) {
    PowerTotal total;
    with_dtype(problem.dtype, [&]<class T>() {
      const T* base = static_cast<const T*>(problem.input) + tile.offset;
      for (int64_t step = tile.first_step; step < tile.last_step; ++step) {
        total.add(problem.reduction, load_one(base + steps.offset(step)));
      }
    });
    if (pieces.empty()) {
      store_result(problem.result, placed.offset(result), total.finish(problem.reduction));
    } else {
      pieces[piece * results + result] = total;
    }
  });
  if (!pieces.empty()) merge_pieces(problem, pieces);
}

bool prefers_rows(Axis along, Axis across) {
  if (along.stride == 1 && along.size >= 12) return true;
  if (across.stride == 1 && across.size >= 4) return false;
  return along.size > across.size || (along.size >= 32 && along.stride < across.stride);
}

}  // namespace

template <>
void reduce_axes<kIsa>(const AxisProblem& problem) {
  if (problem.reduction.fold == Fold::kPowers) return reduce_powers(problem);
  const bool by_rows = prefers_rows(problem.reduced[0], problem.kept[0]);
  void (*add)(const Job&, const Tile&, Totals&) = nullptr;
  with_dtype(problem.dtype, [&]<class T>() {
    with_reducer(problem.reduction.fold, [&]<class Reducer>(Reducer) {
      add = by_rows ? add_rows<Reducer, T> : add_columns<Reducer, T>;
    });
  });
  // Rows that are far apart share nothing, so a tile takes only as many as are worth a thread.
  const bool are_apart = by_rows && problem.reduced[0].stride < problem.kept[0].stride;
  const int64_t strip =
      are_apart ? std::min(ceil_div(kPiece, problem.reduced[0].size), kStrip) : kStrip;
  const Tiling tiling(problem, strip);
  const Job job{problem, Indexer(problem.reduced)};
  const Indexer placed(problem.placed);
  const int64_t results = problem.kept.count();
  std::vector<WideTotal> pieces(tiling.pieces() > 1 ? tiling.pieces() * results : 0);
  tiling.for_each_tile([&](const Tile& tile, int64_t piece, int64_t first) {
    Totals totals(tile.count);
    add(job, tile, totals);
    if (pieces.empty()) {
      totals.finish(problem.reduction, tile.count);
      store_results(problem.result, placed, first, totals.medium, tile.count);
    } else {
      for (int64_t i = 0; i < tile.count; ++i) pieces[piece * results + first + i] = totals.get(i);
    }
  });
  if (!pieces.empty()) merge_pieces(problem, pieces);
}

}  // namespace seqfuse::cpu::reduce

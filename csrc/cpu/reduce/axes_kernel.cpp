// Reductions along axes: the choice of a strategy, the tiles, and the merging of their totals.
#include "cpu/common/memory.h"
#include "cpu/reduce/tiles.h"

namespace seqfuse::cpu::reduce {
namespace {

enum class Strategy : uint8_t { kRows, kColumns, kFoldedColumns, kGatheredColumns };

Strategy choose_strategy(const AxisProblem& problem) {
  const Axis along = problem.reduced[0], across = problem.kept[0];
  if (along.stride == 1 && along.size >= (problem.dtype == Dtype::kFloat64 ? 6 : 12))
    return Strategy::kRows;
  if (across.stride == 1) {
    const bool are_dense = along.stride == across.size && across.size <= kWidestFolded;
    if (are_dense && along.size >= (across.size < 16 ? 8 : 64) * folded_rows(across.size)) {
      return Strategy::kFoldedColumns;
    }
    if (across.size >= 12 || (across.size >= 4 && along.size >= 16)) return Strategy::kColumns;
  }
  const bool is_long =
      along.size > problem.kept.count() || (along.size >= 32 && along.stride < across.stride);
  return is_long ? Strategy::kRows : Strategy::kGatheredColumns;
}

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
  const Tiling tiling(problem, problem.kept.count(), 1);
  const Indexer kept(problem.kept), steps(problem.reduced), placed(problem.placed);
  const int64_t results = problem.kept.count();
  std::vector<PowerTotal> pieces(tiling.pieces() > 1 ? tiling.pieces() * results : 0);
  tiling.for_each_tile([&](const Tile& tile, int64_t piece) {
    const int64_t result = tile.first;
    PowerTotal total;
    with_dtype(problem.dtype, [&]<class T>() {
      const T* base = static_cast<const T*>(problem.input) + kept.offset(result);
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

using AddTile = void (*)(const Job&, const Tile&, Totals&);

AddTile kernel_of(const AxisProblem& problem, Strategy strategy) {
  AddTile kernel = nullptr;
  with_dtype(problem.dtype, [&]<class T>() {
    with_reducer(problem.reduction.fold, [&]<class Reducer>(Reducer) {
      constexpr AddTile kKernels[] = {add_rows<Reducer, T>, add_columns<Reducer, T>,
                                      add_folded_columns<Reducer, T>,
                                      add_gathered_columns<Reducer, T>};
      kernel = kKernels[static_cast<int>(strategy)];
    });
  });
  return kernel;
}

Tiling tiling_of(const AxisProblem& problem, Strategy strategy) {
  const Axis along = problem.reduced[0], across = problem.kept[0];
  if (strategy == Strategy::kGatheredColumns)
    return {problem, problem.kept.count(), kGatheredStrip};
  // Rows that are far apart share nothing, so a tile takes only as many as are worth a thread.
  const bool are_apart = strategy == Strategy::kRows && along.stride < across.stride;
  return {problem, across.size,
          are_apart ? std::min(ceil_div(kPiece, along.size), kStrip) : kStrip};
}

}  // namespace

template <>
void reduce_axes<kIsa>(const AxisProblem& problem) {
  if (problem.reduction.fold == Fold::kPowers) return reduce_powers(problem);
  const Strategy strategy = choose_strategy(problem);
  const AddTile add = kernel_of(problem, strategy);
  const Tiling tiling = tiling_of(problem, strategy);
  const Job job{problem, Indexer(problem.kept), Indexer(problem.reduced)};
  const Indexer placed(problem.placed);
  const int64_t results = problem.kept.count();
  advise_huge_pages(problem.result.data, results * size_of(problem.result.dtype));
  std::vector<WideTotal> pieces(tiling.pieces() > 1 ? tiling.pieces() * results : 0);
  tiling.for_each_tile([&](const Tile& tile, int64_t piece) {
    const int64_t first = tile.first;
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

// Reductions along axes: the choice of a strategy, and its tiles.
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

// Whether the result is the magnitudes of a dense input, in the arithmetic's type.
bool are_magnitudes(const AxisProblem& problem) {
  const Reduction& how = problem.reduction;
  const bool is_norm =
      how.fold == Fold::kSquares ? how.takes_root : how.fold != Fold::kSum && how.order != 0;
  const Dtype natural = problem.dtype == Dtype::kFloat64 ? Dtype::kFloat64 : Dtype::kFloat32;
  return is_norm && problem.reduced.rank() == 0 && problem.kept.is_contiguous() &&
         problem.placed.is_contiguous() && problem.result.dtype == natural;
}

template <class T>
void store_magnitudes(const AxisProblem& problem) {
  parallel_for(0, problem.kept.count(), kPiece, [&](int64_t first, int64_t last) {
    const auto* from = static_cast<const T*>(problem.input);
    auto* to = static_cast<Widened<T>*>(problem.result.data);
    for (int64_t i = first; i < last; i += kLanes<Widened<T>>) {
      store(to + i, abs(load(from + i, last - i)), last - i);
    }
  });
}

}  // namespace

template <>
void reduce_axes<kIsa>(const AxisProblem& problem) {
  const int64_t results = problem.kept.count();
  advise_huge_pages(problem.result.data, results * size_of(problem.result.dtype));
  if (are_magnitudes(problem)) {
    return with_dtype(problem.dtype, [&]<class T>() { store_magnitudes<T>(problem); });
  }
  if (problem.reduction.fold == Fold::kPowers) return reduce_powers<kIsa>(problem);
  const Strategy strategy = choose_strategy(problem);
  const AddTile add = kernel_of(problem, strategy);
  const Tiling tiling = tiling_of(problem, strategy);
  const Job job{problem, Indexer(problem.kept), Indexer(problem.reduced)};
  const Indexer placed(problem.placed);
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

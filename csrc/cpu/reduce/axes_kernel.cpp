// Reductions along axes: the choice of a strategy, and its tiles.
#include "cpu/common/memory.h"
#include "cpu/reduce/tiles.h"

namespace seqfuse::cpu::reduce {
namespace {

enum class Strategy : uint8_t { kRows, kColumns, kGatheredColumns };

Strategy choose_strategy(const AxisProblem& problem) {
  const Axis along = problem.reduced[0], across = problem.kept[0];
  if (along.stride == 1 && along.size >= (problem.dtype == Dtype::kFloat64 ? 6 : 12))
    return Strategy::kRows;
  const int64_t fewest_rows = across.size >= 12 ? 0 : (across.size >= 4 ? 16 : 128);
  if (across.stride == 1 && along.size >= fewest_rows) return Strategy::kColumns;
  const bool is_long =
      along.size > problem.kept.count() || (along.size >= 32 && along.stride < across.stride);
  return is_long ? Strategy::kRows : Strategy::kGatheredColumns;
}

// Whether the result is the magnitudes of a dense input, in the arithmetic's type.
bool are_magnitudes(const AxisProblem& problem) {
  return problem.reduction.fold == Fold::kMagnitudes && problem.reduced.rank() == 0 &&
         problem.kept.is_contiguous() && problem.placed.is_contiguous() &&
         size_of(problem.result.dtype) == std::max(size_of(problem.dtype), 4);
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
  const Reduction& how = problem.reduction;
  advise_huge_pages(problem.result.data, problem.kept.count() * size_of(problem.result.dtype));
  if (are_magnitudes(problem)) {
    return with_dtype(problem.dtype, [&]<class T>() { store_magnitudes<T>(problem); });
  }
  if (how.fold == Fold::kPowers) return reduce_powers<kIsa>(problem);
  const Strategy strategy = choose_strategy(problem);
  void (*add)(const Job&, const Tile&, Totals&) = nullptr;
  with_dtype(problem.dtype, [&]<class T>() {
    with_reducer(how.fold, [&]<class Reducer>(Reducer) {
      add = std::array{add_rows<Reducer, T>, add_columns<Reducer, T>,
                       add_gathered_columns<Reducer, T>}[static_cast<int>(strategy)];
    });
  });
  const Axis along = problem.reduced[0], across = problem.kept[0];
  int64_t run = across.size, strip = kStrip;
  if (strategy == Strategy::kGatheredColumns) run = problem.kept.count(), strip = kGatheredStrip;
  // Rows that are far apart share nothing, so a tile takes only as many as are worth a thread.
  if (strategy == Strategy::kRows && along.stride < across.stride) {
    strip = std::min(ceil_div(kPiece, along.size), kStrip);
  }
  const Job job{problem};
  job.for_each_tile<WideTotal>(run, strip, [&](const Tile& tile, WideTotal* of_piece) {
    Totals totals(tile.count);
    add(job, tile, totals);
    if (of_piece == nullptr) {
      totals.finish(how, tile.count);
      return job.store_results(tile.first, totals.medium, tile.count);
    }
    for (int64_t i = 0; i < tile.count; ++i) of_piece[i] = totals.get(i);
  });
}

}  // namespace seqfuse::cpu::reduce

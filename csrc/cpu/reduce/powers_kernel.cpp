// Norms of orders other than 1, 2 and infinity. The powers cost more than a copy, so elements of
// any layout are first brought to dense rows.
#include "cpu/common/vector_math.h"
#include "cpu/reduce/tiling.h"
#include "cpu/reduce/widen.h"

namespace seqfuse::cpu::reduce {
namespace {

// The elements of one batch: 16 for each lane of two accumulators.
template <class Real>
constexpr int64_t kBatch = 32 * kLanes<Real>;

constexpr int64_t kStrip = 32;  // the most results of a tile: whole cache lines in any dtype

// The most elements behind each result for which vectors lie across the results.
constexpr int64_t kMostThinSteps = 64;
constexpr int64_t kThinStrip = 128;

// Longer than its row by a vector, which also keeps rows from colliding in the cache.
template <class Real, int64_t kLength>
constexpr int64_t kPitch = kLength + kLanes<Real>;

struct PowerMath {
  template <Vector V>
  static SEQFUSE_INLINE V power(V ratio, double order) {
    return power_of_ratio(ratio, V{} + 1, order);
  }
};

// A float batch that is refused gets another try in float64.
template <class Real>
void add_batch(const Reduction& how, const Real* from, int64_t count, PowerTotal& total) {
  const Real nothing = how.order < 0 ? INFINITY : 0;
  const auto fold = [&](const auto& term, const auto& join) {
    Vec<Real> partial = term(splat(nothing)), other = partial;
    for (int64_t i = 0; i < count; i += kLanes<Real>) {
      partial = std::exchange(other, join(partial, term(abs(load(from + i, count - i, nothing)))));
    }
    return reduce_lanes(join(partial, other), join);
  };
  if (total.add_batch<PowerMath, Real>(how, fold)) return;
  if constexpr (std::is_same_v<Real, float>) {
    alignas(64) double wide[kPitch<double, kBatch<float>>];
    widen_patch({from, Dtype::kFloat32, 0, {count, 1}, {}}, wide, 0);
    add_batch(how, wide, count, total);
  } else {
    PowerTotal batch;
    for (int64_t i = 0; i < count; ++i) batch.add(how, from[i]);
    total.merge(how, batch);
  }
}

// The tile lies along the fastest kept axis.
template <class Real>
void add_tile_in(const Job& job, const Tile& tile, PowerTotal* totals) {
  constexpr int64_t kRow = kPitch<Real, kBatch<Real>>;
  const AxisProblem& problem = job.problem;
  const int64_t first = job.kept.offset(tile.first), stride = problem.reduced[0].stride;
  const Axis results{tile.count, problem.kept[0].stride};
  alignas(64) Real rows[kStrip * kRow];
  for (Tile batch = tile; batch.first_step < tile.last_step; batch.first_step = batch.last_step) {
    batch.last_step = std::min(batch.first_step + kBatch<Real>, tile.last_step);
    int64_t count = 0;
    job.for_each_run(batch, INT64_MAX, [&](int64_t offset, int64_t size) {
      widen_patch({problem.input, problem.dtype, first + offset, {size, stride}, results},
                  rows + count, kRow);
      count += size;
    });
    for (int64_t i = 0; i < tile.count; ++i) {
      add_batch(problem.reduction, rows + i * kRow, count, totals[i]);
    }
  }
}

void add_tile(const Job& job, const Tile& tile, PowerTotal* totals) {
  const bool is_wide = job.problem.dtype == Dtype::kFloat64;
  (is_wide ? add_tile_in<double> : add_tile_in<float>)(job, tile, totals);
}

void reduce_long(const Job& job) {
  const AxisProblem& problem = job.problem;
  const Tiling tiling(problem, problem.kept[0].size, kStrip);
  const int64_t results = problem.kept.count();
  const Indexer placed(problem.placed);
  std::vector<PowerTotal> pieces(tiling.pieces() > 1 ? tiling.pieces() * results : 0);
  tiling.for_each_tile([&](const Tile& tile, int64_t piece) {
    PowerTotal totals[kStrip];
    add_tile(job, tile, totals);
    if (pieces.empty()) {
      double norms[kStrip];
      for (int64_t i = 0; i < tile.count; ++i) norms[i] = totals[i].finish(problem.reduction);
      store_results(problem.result, placed, tile.first, norms, tile.count);
    } else {
      std::copy_n(totals, tile.count, &pieces[piece * results + tile.first]);
    }
  });
  if (!pieces.empty()) merge_pieces(problem, pieces);
}

// The norms down a vector of columns, from powers relative to each column's leading element.
template <class Real>
SEQFUSE_INLINE Vec<Real> norms_down(double order, const Real* columns, int64_t count, int64_t pitch,
                                    int64_t width) {
  const auto size_at = [&](int64_t row) { return abs(load(columns + row * pitch, width)); };
  Vec<Real> lead = size_at(0), sum{};
  if (order == 0) {
    for (int64_t row = 0; row < count; ++row) sum = select(size_at(row) == 0, sum, sum + 1);
    return sum;
  }
  for (int64_t row = 1; row < count; ++row) {
    lead = order > 0 ? larger(lead, size_at(row)) : smaller(lead, size_at(row));
  }
  if (order == -INFINITY) return lead;
  for (int64_t row = 0; row < count; ++row) sum += power_of_ratio(size_at(row), lead, order);
  // The sum is NaN where the lead is 0, infinite or NaN, in which case the lead is the norm.
  return select(is_nan(sum), lead, lead * PowerMath::power(sum, 1 / order));
}

// A total for each of many short runs would cost more than their powers.
template <class Real>
void reduce_thin(const Job& job) {
  constexpr int64_t kRow = kPitch<Real, kThinStrip>;
  const AxisProblem& problem = job.problem;
  const Indexer placed(problem.placed);
  Tiling(problem, problem.kept[0].size, kThinStrip).for_each_tile([&](const Tile& tile, int64_t) {
    alignas(64) Real rows[kMostThinSteps * kRow], norms[kThinStrip];
    const int64_t first = job.kept.offset(tile.first), stride = problem.reduced[0].stride;
    const Axis results{tile.count, problem.kept[0].stride};
    int64_t count = 0;
    job.for_each_run(tile, INT64_MAX, [&](int64_t offset, int64_t size) {
      widen_patch({problem.input, problem.dtype, first + offset, results, {size, stride}},
                  rows + count * kRow, kRow);
      count += size;
    });
    for (int64_t i = 0; i < tile.count; i += kLanes<Real>) {
      store(norms + i, norms_down(problem.reduction.order, rows + i, count, kRow, tile.count - i));
    }
    store_results(problem.result, placed, tile.first, norms, tile.count);
  });
}

}  // namespace

template <>
void reduce_powers<kIsa>(const AxisProblem& problem) {
  const Job job{problem, Indexer(problem.kept), Indexer(problem.reduced)};
  const int64_t steps = problem.reduced.count();
  const double order = std::abs(problem.reduction.order);
  // The root of a low order magnifies the sum's error, and that of a lower one may overflow.
  const bool is_thin = steps <= std::min(kMostThinSteps, 4 * problem.kept[0].size) &&
                       (order == 0 || order >= 1.0 / 64);
  if (!is_thin) return reduce_long(job);
  const bool is_wide = problem.dtype == Dtype::kFloat64 ||
                       problem.result.dtype == Dtype::kFloat64 || (order > 0 && order < 1);
  (is_wide ? reduce_thin<double> : reduce_thin<float>)(job);
}

template <>
void add_powers<kIsa>(const Reduction& how, const Segment& segment, PowerTotal& total) {
  const AxisProblem problem{how, segment.input, segment.dtype, {}, {{segment.count, 1}}, {}, {}};
  const Job job{problem, Indexer(problem.kept), Indexer(problem.reduced)};
  add_tile(job, {0, 1, 0, segment.count}, &total);
}

}  // namespace seqfuse::cpu::reduce

// Norms of orders other than 1, 2 and infinity. The powers cost more than a copy, so elements of
// any layout are first brought to dense rows.
#include "cpu/common/vector_math.h"
#include "cpu/reduce/tiling.h"

namespace seqfuse::cpu::reduce {
namespace {

// The elements of one batch: 16 for each lane of two accumulators.
template <class Real>
constexpr int64_t kBatch = 32 * kLanes<Real>;

constexpr int64_t kStrip = 32;  // the most results of a tile: whole cache lines in any dtype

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
    alignas(64) double wide[kBatch<float>];
    std::copy_n(from, count, wide);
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
  // Longer than a batch by a vector, which also keeps rows from colliding in the cache.
  constexpr int64_t kPitch = kBatch<Real> + kLanes<Real>;
  const AxisProblem& problem = job.problem;
  const int64_t first = job.kept.offset(tile.first), stride = problem.reduced[0].stride;
  const Axis results{tile.count, problem.kept[0].stride};
  alignas(64) Real rows[kStrip * kPitch];
  for (Tile batch = tile; batch.first_step < tile.last_step; batch.first_step = batch.last_step) {
    batch.last_step = std::min(batch.first_step + kBatch<Real>, tile.last_step);
    int64_t count = 0;
    job.for_each_run(batch, INT64_MAX, [&](int64_t offset, int64_t size) {
      widen_patch(problem.input, problem.dtype, first + offset, {size, stride}, results,
                  rows + std::exchange(count, count + size), kPitch);
    });
    for (int64_t i = 0; i < tile.count; ++i) {
      add_batch(problem.reduction, rows + i * kPitch, count, totals[i]);
    }
  }
}

void add_tile(const Job& job, const Tile& tile, PowerTotal* totals) {
  const bool is_wide = job.problem.dtype == Dtype::kFloat64;
  (is_wide ? add_tile_in<double> : add_tile_in<float>)(job, tile, totals);
}

}  // namespace

template <>
void reduce_powers<kIsa>(const AxisProblem& problem) {
  const Job job{problem};
  const auto reduce = [&](const Tile& tile, PowerTotal* of_piece) {
    if (of_piece != nullptr) return add_tile(job, tile, of_piece);
    PowerTotal totals[kStrip];
    add_tile(job, tile, totals);
    double norms[kStrip];
    for (int64_t i = 0; i < tile.count; ++i) norms[i] = totals[i].finish(problem.reduction);
    job.store_results(tile.first, norms, tile.count);
  };
  job.for_each_tile<PowerTotal>(problem.kept[0].size, kStrip, reduce);
}

template <>
void add_powers<kIsa>(const Reduction& how, const Segment& segment, PowerTotal& total) {
  const AxisProblem problem{how, segment.input, segment.dtype, {}, {{segment.count, 1}}, {}, {}};
  add_tile({problem}, {0, 1, 0, segment.count}, &total);
}

}  // namespace seqfuse::cpu::reduce

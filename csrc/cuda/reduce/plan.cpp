#include "cuda/reduce/plan.h"

#include <algorithm>
#include <numeric>
#include <sstream>

#include "core/integer.h"

namespace seqfuse::cuda::reduce {
namespace {

constexpr int kLineBytes = 128;
constexpr int kTileBytes = kThreads * kBatch * kWordBytes;  // of slabs: one batch for each thread

class Planner {
 public:
  Planner(const AxisProblem& problem, const DeviceLimits& limits, const PlanOverrides& overrides)
      : problem_(problem),
        limits_(limits),
        overrides_(overrides),
        bytes_(size_of(problem.dtype)),
        width_(kWordBytes / bytes_),
        kept_(problem.kept[0]),
        reduced_(problem.reduced[0]) {}

  Plan choose() const {
    if (problem_.reduction.fold == Fold::kPowers) return elementwise(kBatch);
    const std::string& forced = overrides_.strategy;
    if (forced == "strided") return strided(problem_.kept, problem_.reduced);
    if (forced == "rows" && reduced_.stride == 1) return rows();
    if (forced == "columns" && kept_.stride == 1) return columns();
    if (forced == "columns" && has_dense_rows()) return columns_of_rows();
    if (forced == "bands" && has_bands()) return bands(kept_.size, reduced_);
    if (forced == "slabs" && fits_slab()) return slabs();
    if (forced == "thin" && is_thin()) return {Strategy::kThin};
    return reduced_.stride == 1 ? choose_along_rows() : choose_across_rows();
  }

  Plan elementwise(int batch) const {
    const PassPlanner planner(
        limits_, overrides_,
        {.batch = batch, .step_bytes = bytes_, .slot_bytes = bytes_, .resident = 4});
    return with_merge({Strategy::kStrided, planner.nearest(problem_.kept, problem_.reduced)});
  }

 private:
  Plan choose_along_rows() const {
    const int64_t row_bytes = reduced_.size * bytes_;
    const bool is_whole = row_bytes % kWordBytes == 0;
    if (is_thin() && row_bytes < 2 * kWordBytes) return {Strategy::kThin};
    if (row_bytes >= (is_whole ? 128 : 512)) return rows();
    if (fits_slab()) return slabs();
    if (has_dense_rows() && problem_.reduced.count() >= 64 * reduced_.size && !is_small()) {
      return columns_of_rows();
    }
    return row_bytes >= 2 * kWordBytes ? rows() : strided(problem_.kept, problem_.reduced);
  }

  Plan choose_across_rows() const {
    if (is_thin() && reduced_.size <= 8) return {Strategy::kThin};
    if (is_small()) return strided(problem_.kept, problem_.reduced);
    const int64_t row_bytes = kept_.size * bytes_;
    if (fits_slab() && row_bytes < 2 * kLineBytes && row_bytes * reduced_.size <= kTileBytes) {
      return slabs();
    }
    if (is_thin() && reduced_.size <= kTeeth) return {Strategy::kThin};
    return kept_.stride == 1 ? columns() : strided(problem_.kept, problem_.reduced);
  }

  // Where the latency of a launch is all that counts.
  bool is_small() const { return problem_.kept.count() * problem_.reduced.count() <= 1 << 16; }
  bool is_thin() const { return problem_.reduced.rank() <= 1 && reduced_.size <= kMostThinRows; }
  bool has_dense_rows() const { return reduced_.stride == 1 && kept_.stride == reduced_.size; }
  bool has_bands() const { return kept_.stride == 1 && problem_.reduced.rank() == 1; }
  int64_t slab_columns() const { return kept_.stride == 1 ? kept_.size : 1; }

  // Whether `run` contiguous elements are whole words, wherever the other axes put them.
  bool are_words(int64_t run, const Axes& others, const Axes& more) const {
    return reinterpret_cast<uintptr_t>(problem_.input) % kWordBytes == 0 && run % width_ == 0 &&
           others.strides_are_multiples(width_) && more.strides_are_multiples(width_);
  }

  bool fits_slab() const {
    const int64_t columns = slab_columns(), slab = reduced_.size * columns;
    const Axes slabs = columns > 1 ? problem_.kept.without_fastest() : problem_.kept;
    return problem_.reduced.rank() == 1 && reduced_.stride == columns &&
           slab * bytes_ <= kSlabBytes && slabs.rank() == 1 && slabs[0].stride == slab &&
           problem_.placed.is_contiguous();
  }

  // The first pass leaves totals of shape (splits, outer, folded, inner).
  Plan with_merge(Plan plan, int64_t folded = 1, int64_t inner = 1) const {
    if (plan.pass.is_cluster || (plan.pass.splits == 1 && folded == 1)) return plan;
    const int64_t results = problem_.kept.count();
    plan.totals = results * folded;
    plan.merge = plan_merge({{inner, 1}, {results / inner, folded * inner}},
                            {{folded, inner}, {plan.pass.splits, plan.totals}}, limits_);
    return plan;
  }

  Plan strided(const Axes& kept, const Axes& reduced, int64_t folded = 1) const {
    const PassPlanner planner(limits_, overrides_,
                              {.batch = 1,
                               .step_bytes = kTeeth * bytes_,
                               .slot_bytes = bytes_,
                               .resident = bytes_ == 8 ? 4 : 6});
    const int slowest = std::max(reduced.rank() - 1, 0);
    const int axis =
        reduced[0].size < std::min<int64_t>(kTeeth, reduced[slowest].size) ? slowest : 0;
    const Axis combed = reduced[axis];
    const int64_t spacing = ceil_div(combed.size, kTeeth);
    Plan plan{Strategy::kStrided,
              planner.nearest(kept, reduced.with(axis, {spacing, combed.stride}))};
    plan.comb = {
        .spacing_bytes = spacing * combed.stride * bytes_,
        .longer = combed.size % spacing * (axis == 0 ? 1 : reduced.count() / combed.size),
        .teeth = static_cast<int>(combed.size / spacing),
        .is_on_slowest = axis != 0,
        .reads_lines = kept.count() * reduced.count() > kept.last_offset() + reduced.last_offset()};
    return with_merge(plan, folded);
  }

  Plan rows() const {
    const bool is_ragged =
        !are_words(reduced_.size, problem_.kept, problem_.reduced.without_fastest());
    if (is_ragged && problem_.reduced.rank() > 1) return strided(problem_.kept, problem_.reduced);
    const PassPlanner planner(limits_, overrides_,
                              {.batch = kBatch,
                               .step_bytes = kWordBytes,
                               .slot_bytes = kWordBytes,
                               .resident = 4,
                               .most_threads = kMostThreads,
                               .fewest_lanes = is_ragged ? kFewestRaggedLanes : 1,
                               .fewest_batches = is_ragged || bytes_ == 8 ? 2 : 0,
                               .may_cluster = true});
    const Axes steps =
        problem_.reduced.with(0, {std::max<int64_t>(reduced_.size / width_, 1), width_});
    return with_merge({Strategy::kRows, planner.along_steps(problem_.kept, steps), is_ragged});
  }

  // `run` contiguous columns take the place of the fastest axis of `kept`.
  Plan columns_over(int64_t run, const Axes& kept, const Axes& steps) const {
    const PassPlanner planner(
        limits_, overrides_,
        {.batch = kBatch, .step_bytes = kWordBytes, .slot_bytes = kWordBytes, .resident = 4});
    return {Strategy::kColumns, planner.across_slots(kept.with(0, {run / width_, width_}), steps)};
  }

  // Rows that follow each other, but are not whole words, are folded: read so many at a time as
  // are.
  Plan columns() const {
    const int64_t fold = width_ / std::gcd(kept_.size, width_), run = fold * kept_.size;
    const bool can_fold = reduced_.stride == kept_.size && reduced_.size % fold == 0 &&
                          overrides_.value_or("fold", reduced_.size >= 512 * fold) != 0;
    const Axes steps = problem_.reduced.with(0, {reduced_.size / fold, reduced_.stride * fold});
    if ((fold > 1 && !can_fold) || !are_words(run, problem_.kept.without_fastest(), steps)) {
      return strided(problem_.kept, problem_.reduced);
    }
    return with_merge(columns_over(run, problem_.kept, steps), fold, kept_.size);
  }

  // Short reduced rows under another reduced axis count as columns, until the second pass.
  Plan columns_of_rows() const {
    const int64_t run = kept_.size * reduced_.size;
    const Axes steps = problem_.reduced.without_fastest();
    if (!are_words(run, problem_.kept.without_fastest(), steps)) {
      return strided(problem_.kept.with(0, {run, 1}), steps, reduced_.size);
    }
    return with_merge(columns_over(run, problem_.kept, steps), reduced_.size);
  }

  // `run` contiguous columns take the place of the fastest kept axis.
  Plan bands(int64_t run, Axis rows, int64_t folded = 1) const {
    const int64_t per_matrix =
        ceil_div(run, ceil_power(overrides_.value_or("slots", kThreads), kThreads));
    const int width = static_cast<int>(ceil_div(run, per_matrix)), row_bytes = width * bytes_;
    Bands bands{.rows = rows.size,
                .columns = run,
                .stride_bytes = rows.stride * bytes_,
                .per_matrix = grid_size(ceil_div(run, width)),
                .tile_rows = 0,
                .pitch_bytes = row_bytes};
    if (width != run || rows.stride != run) {
      bands.pitch_bytes += kWordBytes + ((bands.stride_bytes - row_bytes) & (kWordBytes - 1));
    }
    const int most_rows = std::max(tile_bytes(kSlabBytes) / bands.pitch_bytes, 1);
    Pass pass{.slots = problem_.kept.with(0, {int64_t{bands.per_matrix} * width, 1}),
              .steps = {rows},
              .slots_per_block = width};
    pass.lanes = static_cast<int>(std::clamp<int64_t>(
        overrides_.value_or("lanes", ceil_div(rows.size, 8)), 1, kThreads / width));
    const PassPlanner planner(limits_, overrides_,
                              {.batch = ceil_div(most_rows, pass.lanes),
                               .step_bytes = bytes_,
                               .slot_bytes = bytes_,
                               .resident = int(overrides_.value_or("resident", 4))});
    pass.splits = planner.splits(pass, /*is_long=*/true, /*fewest_batches=*/1);
    const int64_t tiles = round_up(ceil_div(rows.size, most_rows), pass.splits);
    bands.tile_rows = static_cast<int>(ceil_div(rows.size, tiles));
    return with_merge({.strategy = Strategy::kBands, .pass = pass, .bands = bands}, folded);
  }

  int tile_bytes(int usual) const {
    return static_cast<int>(std::clamp<int64_t>(overrides_.value_or("tile", usual), 1, kSlabBytes));
  }

  Plan slabs() const {
    Plan plan{Strategy::kSlabs};
    Slabs& slabs = plan.slabs;
    slabs.columns = static_cast<int>(slab_columns());
    slabs.rows = static_cast<int>(reduced_.size);
    slabs.count = problem_.kept.count() / slabs.columns;
    const int slab_bytes = slabs.rows * slabs.columns * bytes_;
    slabs.per_block = static_cast<int>(
        std::max<int64_t>(std::min<int64_t>(tile_bytes(kTileBytes) / slab_bytes,
                                            ceil_div(slabs.count, 2 * limits_.multiprocessors)),
                          1));
    const int results = slabs.per_block * slabs.columns;
    while (slabs.lanes < kWarpSize && 2 * slabs.lanes * results <= kThreads &&
           slabs.lanes * kBatch < slabs.rows) {
      slabs.lanes *= 2;
    }
    slabs.lanes = ceil_power(overrides_.value_or("lanes", slabs.lanes), kWarpSize);
    slabs.threads = std::min<int>(round_up(results * slabs.lanes, kWarpSize),
                                  overrides_.value_or("threads", kThreads));
    if (slab_bytes % kWordBytes == 0) {
      const int even_rows = slabs.rows & -slabs.rows;
      const int even_bytes = (slabs.columns & -slabs.columns) * bytes_;
      slabs.skew = std::min(even_rows * even_bytes, kLineBytes);
      slabs.skew_rows = std::max(slabs.lanes, 4 / even_bytes);
      slabs.skew_mask = even_rows - 1;
    }
    return plan;
  }

  const AxisProblem& problem_;
  const DeviceLimits& limits_;
  const PlanOverrides& overrides_;
  int bytes_;
  int64_t width_;        // elements in a word
  Axis kept_, reduced_;  // the fastest of each kind
};

std::ostream& operator<<(std::ostream& out, const Axes& axes) {
  out << '(';
  for (int i = axes.rank() - 1; i >= 0; --i) {
    out << axes[i].size << ':' << axes[i].stride << (i > 0 ? " " : "");
  }
  return out << ')';
}

}  // namespace

Plan make_plan(const AxisProblem& problem, const DeviceLimits& limits,
               const PlanOverrides& overrides) {
  return Planner(problem, limits, overrides).choose();
}

Plan plan_elementwise(const AxisProblem& problem, int batch, const DeviceLimits& limits,
                      const PlanOverrides& overrides) {
  return Planner(problem, limits, overrides).elementwise(batch);
}

std::string describe(const AxisProblem& problem, const Plan& plan) {
  constexpr const char* kNames[] = {"rows", "columns", "strided", "slabs", "thin", "bands"};
  std::ostringstream out;
  out << name_of(problem.dtype) << " kept=" << problem.kept << " reduced=" << problem.reduced
      << " -> " << kNames[static_cast<int>(plan.strategy)];
  if (plan.strategy == Strategy::kSlabs) {
    out << " per_block=" << plan.slabs.per_block << " lanes=" << plan.slabs.lanes;
  } else if (plan.strategy != Strategy::kThin) {
    out << " slots=" << plan.pass.slots_per_block << " lanes=" << plan.pass.lanes
        << (plan.pass.is_cluster ? " cluster=" : " splits=") << plan.pass.splits;
  }
  if (plan.totals > 0) out << " totals=" << plan.totals;
  return out.str();
}

}  // namespace seqfuse::cuda::reduce

#include "cuda/reduce/plan.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>
#include <sstream>

#include "core/integer.h"

namespace seqfuse::cuda::reduce {
namespace {

constexpr int kWarp = 32;
constexpr int kLineBytes = 128;

int ceil_power(int64_t value, int64_t most) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::min(value, most))));
}

class Planner {
 public:
  Planner(const DeviceLimits& limits, const PlanOverrides& overrides)
      : multiprocessors_(limits.multiprocessors), overrides_(overrides) {}

  // Lanes side by side, along the steps. `most_batches` is what a thread takes before a slot is
  // worth a second pass.
  Pass along_steps(const Axes& slots, const Axes& steps, bool may_split) const {
    Pass pass{.slots = slots, .steps = steps, .lanes_are_adjacent = true};
    const int64_t count = slots.count(), batches = ceil_div(steps.count(), kBatch);
    const int64_t full = int64_t{multiprocessors_} * kMostThreads;
    const bool is_long = may_split && count < full && batches > 4 * kMostThreads;
    pass.lanes = ceil_power(batches, kWarp);
    while (pass.lanes < (is_long ? kThreads : kMostThreads) && pass.lanes < batches &&
           count * pass.lanes <
               (pass.lanes * 4 <= batches && pass.lanes < kThreads ? 8 : 1) * full) {
      pass.lanes *= 2;
    }
    pass.lanes = ceil_power(value("lanes", pass.lanes), kMostThreads);
    const int threads = count * pass.lanes < full / 4 ? 2 * kWarp : kThreads;
    pass.slots_per_block = std::max(threads / pass.lanes, 1);
    if (may_split) pass.splits = splits(pass, is_long, /*resident=*/4);
    return pass;
  }

  // Slots side by side, each `slot_bytes` wide. Only a power of two suits shuffles.
  Pass across_slots(const Axes& slots, const Axes& steps, int slot_bytes, bool may_split,
                    bool shuffles) const {
    Pass pass{.slots = slots, .steps = steps};
    const int64_t count = slots.count(), batches = ceil_div(steps.count(), kBatch);
    const int64_t bytes = count * steps.count() * slot_bytes;
    const bool is_large = may_split && bytes > (int64_t{8} << 20);
    const int fewest = std::clamp((is_large ? 2 * kLineBytes : 32) / slot_bytes, 1, kWarp);
    const int64_t wanted = int64_t{multiprocessors_} * (is_large ? 24 : 2);
    int width = ceil_power(count, kThreads);
    while (width > fewest && ceil_div(count, width) < wanted &&
           kThreads / width * (is_large ? 8 : 1) < batches) {
      width /= 2;
    }
    width = ceil_power(value("slots", width), kThreads);
    if (!shuffles) width = static_cast<int>(ceil_div(count, ceil_div(count, width)));
    pass.slots_per_block = width;
    const int threads = shuffles && !may_split ? kMostThreads : kThreads;
    const int lanes = ceil_power(value("lanes", std::max<int64_t>(batches, ceil_div(kWarp, width))),
                                 kMostThreads);
    pass.lanes = std::clamp(lanes, shuffles ? ceil_div(kWarp, width) : 1, threads / width);
    if (may_split) pass.splits = splits(pass, batches > 6 * pass.lanes, /*resident=*/3);
    return pass;
  }

  Pass strided(const Axes& slots, const Axes& steps, int bytes, bool may_split) const {
    const auto distance = [](Axis axis) { return axis.size < 4 ? INT64_MAX : axis.stride; };
    const bool is_along = slots.count() == 1 || distance(steps[0]) < distance(slots[0]);
    return value("adjacent", is_along) != 0
               ? along_steps(slots, steps, may_split)
               : across_slots(slots, steps, bytes, may_split, /*shuffles=*/true);
  }

  int64_t value(std::string_view name, int64_t planned) const {
    return overrides_.value_or(name, planned);
  }

 private:
  // Enough to fill whole waves of blocks, at `resident` blocks a multiprocessor.
  int splits(const Pass& pass, bool is_long, int resident) const {
    const int64_t wave = int64_t{multiprocessors_} * resident, blocks = pass.blocks();
    int64_t splits = 1;
    for (int waves = 1; is_long && blocks < 8 * wave && waves <= 8; ++waves) {
      splits = std::max<int64_t>(waves * wave / blocks, 1);
      if (10 * splits * blocks >= 9 * round_up(splits * blocks, wave)) break;
    }
    const int64_t most = ceil_div(pass.steps.count(), int64_t{kBatch} * pass.lanes);
    return static_cast<int>(
        std::clamp<int64_t>(value("splits", splits), 1, std::min<int64_t>(most, 65535)));
  }

  int multiprocessors_;
  const PlanOverrides& overrides_;
};

class AxisPlanner {
 public:
  AxisPlanner(const AxisProblem& problem, const DeviceLimits& limits,
              const PlanOverrides& overrides)
      : problem_(problem),
        limits_(limits),
        overrides_(overrides),
        planner_(limits, overrides),
        bytes_(size_of(problem.dtype)),
        width_(kWordBytes / bytes_),
        kept_(problem.kept[0]),
        reduced_(problem.reduced[0]) {}

  Plan choose() const {
    if (problem_.reduction.fold == Fold::kPowers) return strided();
    // A strategy that is forced but does not apply leaves the choice to the planner.
    if (overrides_.strategy == "strided") return strided();
    if (overrides_.strategy == "rows" && reduced_.stride == 1) return rows();
    if (overrides_.strategy == "columns" && kept_.stride == 1) return columns();
    if (overrides_.strategy == "columns" && has_dense_rows()) return columns_of_rows();
    if (overrides_.strategy == "slabs" && fits_slab()) return slabs();

    if (reduced_.stride == 1) {
      const int64_t row_bytes = reduced_.size * bytes_;
      if (row_bytes >= (row_bytes % kWordBytes == 0 ? 128 : 512)) return rows();
      if (fits_slab()) return slabs();
      if (has_dense_rows() && problem_.reduced.count() >= 64 * reduced_.size && !is_small()) {
        return columns_of_rows();
      }
      return row_bytes >= 2 * kWordBytes ? rows() : strided();
    }
    if (kept_.stride != 1) return strided();
    const int64_t row_bytes = kept_.size * bytes_;
    if (row_bytes >= (row_bytes % kWordBytes == 0 ? 32 : 256)) return columns();
    if (fits_slab()) return slabs();
    return is_small() || (row_bytes < kWordBytes && !can_fold()) ? strided() : columns();
  }

 private:
  // Where a second pass costs more than narrow loads do.
  bool is_small() const { return problem_.kept.count() * problem_.reduced.count() <= 1 << 15; }
  bool starts_on_word() const {
    return reinterpret_cast<uintptr_t>(problem_.input) % kWordBytes == 0;
  }
  bool has_dense_rows() const { return reduced_.stride == 1 && kept_.stride == reduced_.size; }
  bool can_fold() const { return reduced_.stride == kept_.size && reduced_.size >= 16 * width_; }
  int64_t slab_columns() const { return kept_.stride == 1 ? kept_.size : 1; }

  bool fits_slab() const {
    const int64_t columns = slab_columns(), slab = reduced_.size * columns;
    const Axes slabs = columns > 1 ? problem_.kept.without_fastest() : problem_.kept;
    return problem_.reduced.rank() == 1 && reduced_.stride == columns &&
           slab * bytes_ <= kSlabBytes && slabs.rank() == 1 && slabs[0].stride == slab &&
           problem_.placed.is_contiguous();
  }

  // The first pass leaves totals of shape (splits, outer, folded, inner).
  Plan with_merge(Plan plan, int64_t folded = 1, int64_t inner = 1) const {
    if (plan.pass.splits == 1 && folded == 1) return plan;
    const int64_t results = problem_.kept.count();
    plan.totals = results * folded;
    const PlanOverrides none;
    plan.merge = Planner(limits_, none)
                     .strided({{inner, 1}, {results / inner, folded * inner}},
                              {{folded, inner}, {plan.pass.splits, plan.totals}}, sizeof(double),
                              /*may_split=*/false);
    return plan;
  }

  Plan strided() const {
    Plan plan;
    plan.pass = planner_.strided(problem_.kept, problem_.reduced, bytes_, /*may_split=*/true);
    return with_merge(plan);
  }

  Plan rows() const {
    Plan plan;
    plan.strategy = Strategy::kRows;
    plan.run = reduced_.size;
    plan.is_aligned = starts_on_word() && plan.run % width_ == 0 &&
                      problem_.kept.strides_are_multiples(width_) &&
                      problem_.reduced.strides_are_multiples(width_, 1);
    const int64_t words = ceil_div(plan.run + (plan.is_aligned ? 0 : width_ - 1), width_);
    plan.pass = planner_.along_steps(problem_.kept, problem_.reduced.with_fastest({words, width_}),
                                     /*may_split=*/true);
    return with_merge(plan);
  }

  // `run` columns along the fastest axis of `kept`.
  Plan columns_over(const Axes& kept, const Axes& steps, int64_t run, int64_t last_run) const {
    Plan plan;
    plan.strategy = Strategy::kColumns;
    plan.run = run;
    plan.last_run = last_run;
    plan.is_aligned = starts_on_word() && kept.strides_are_multiples(width_, 1) &&
                      steps.strides_are_multiples(width_);
    plan.pass = planner_.across_slots(kept.with_fastest({ceil_div(run, width_), width_}), steps,
                                      kWordBytes, /*may_split=*/true, /*shuffles=*/false);
    return plan;
  }

  // Short rows that follow each other are folded: read so many at a time as make whole words.
  Plan columns() const {
    const int64_t columns = kept_.size;
    const bool folds = reduced_.stride == columns &&
                       planner_.value("fold", can_fold() && !is_small() && columns * bytes_ < 256);
    const int64_t fold = folds ? std::min(width_ / std::gcd(columns, width_), reduced_.size) : 1;
    const int64_t steps = ceil_div(reduced_.size, fold);
    const Axes folded = problem_.reduced.with_fastest({steps, reduced_.stride * fold});
    const int64_t last_rows = reduced_.size - (steps - 1) * fold;
    return with_merge(columns_over(problem_.kept, folded, fold * columns, last_rows * columns),
                      fold, columns);
  }

  // Short reduced rows under another reduced axis count as columns, until the second pass.
  Plan columns_of_rows() const {
    const int64_t run = kept_.size * reduced_.size;
    return with_merge(columns_over(problem_.kept, problem_.reduced.without_fastest(), run, run),
                      reduced_.size);
  }

  Plan slabs() const {
    Plan plan;
    plan.strategy = Strategy::kSlabs;
    Slabs& slabs = plan.slabs;
    slabs.columns = static_cast<int>(slab_columns());
    slabs.rows = static_cast<int>(reduced_.size);
    slabs.count = problem_.kept.count() / slabs.columns;
    const int slab_bytes = slabs.rows * slabs.columns * bytes_;
    const int64_t tile_bytes =
        std::min<int64_t>(planner_.value("tile", kThreads * kBatch * kWordBytes), kSlabBytes);
    slabs.per_block = static_cast<int>(std::max<int64_t>(
        std::min(tile_bytes / slab_bytes, ceil_div(slabs.count, 2 * limits_.multiprocessors)), 1));
    const int results = slabs.per_block * slabs.columns;
    while (slabs.lanes < kWarp && 2 * slabs.lanes * results <= kThreads &&
           slabs.lanes * kBatch < slabs.rows) {
      slabs.lanes *= 2;
    }
    slabs.lanes = ceil_power(planner_.value("lanes", slabs.lanes), kWarp);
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
  Planner planner_;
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

int64_t Pass::blocks() const { return ceil_div(slots.count(), slots_per_block); }

Plan make_plan(const AxisProblem& problem, const DeviceLimits& limits,
               const PlanOverrides& overrides) {
  return AxisPlanner(problem, limits, overrides).choose();
}

Pass plan_merge(int64_t count, const DeviceLimits& limits) {
  const PlanOverrides none;
  return Planner(limits, none).along_steps({}, {{count, 1}}, /*may_split=*/false);
}

std::string describe(const AxisProblem& problem, const Plan& plan) {
  constexpr const char* kNames[] = {"rows", "columns", "slabs", "strided"};
  std::ostringstream out;
  out << name_of(problem.dtype) << " kept=" << problem.kept << " reduced=" << problem.reduced
      << " -> " << kNames[static_cast<int>(plan.strategy)];
  if (plan.strategy == Strategy::kSlabs) {
    out << " per_block=" << plan.slabs.per_block << " lanes=" << plan.slabs.lanes;
  } else {
    out << " slots=" << plan.pass.slots_per_block << " lanes=" << plan.pass.lanes
        << " splits=" << plan.pass.splits << " aligned=" << plan.is_aligned
        << " totals=" << plan.totals;
  }
  return out.str();
}

}  // namespace seqfuse::cuda::reduce

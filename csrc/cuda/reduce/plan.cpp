#include "cuda/reduce/plan.h"

#include <sstream>

#include "cuda/reduce/strategy_plan.h"

namespace seqfuse::cuda::reduce {
namespace {

// The thresholds are measured on an H100, over thousands of random shapes.
class Chooser : Strategies {
 public:
  using Strategies::Strategies;

  Plan choose() const {
    if (problem_.reduction.fold == Fold::kPowers) return elementwise();
    const std::string& forced = overrides_.strategy;
    const bool has_run = kept_.stride == 1 || has_dense_rows();
    if (forced == "strided") return strided();
    if (forced == "rows" && reduced_.stride == 1) return rows();
    if (forced == "columns" && has_run && fits_columns(matrices())) return columns(matrices());
    if (forced == "bands" && has_run && fits_bands(matrices())) return bands(matrices());
    if (forced == "slabs" && fits_slab()) return slabs();
    if (forced == "thin" && fits_thin()) return thin();
    return reduced_.stride == 1 ? along_rows() : across_rows();
  }

 private:
  Plan along_rows() const {
    const int64_t row_bytes = reduced_.size * bytes_;
    if (fits_thin() && row_bytes < 2 * kWordBytes) return thin();
    // Staged rows reach about 95% of a copy's speed at any length. Read in place they reach 100% if
    // they nearly fill the batches of a power of two of lanes, and otherwise as little as 75%.
    const bool fills_lanes =
        row_bytes > 900 && 10 * row_bytes > 9 * ceil_power(row_bytes, kSlabBytes);
    if (is_streamed() && fits_slab() && reduced_.size <= 4096 && !fills_lanes) return slabs();
    const bool is_whole = row_bytes % kWordBytes == 0,
               is_long = row_bytes >= (is_whole ? 128 : 512);
    if (is_long && (is_whole || !is_streamed())) return rows();
    if (!is_long && fits_slab()) return slabs();
    if (has_dense_rows() && problem_.reduced.count() >= 64 * reduced_.size && !is_small()) {
      return down_columns(matrices());
    }
    return row_bytes >= 2 * kWordBytes ? rows() : strided();
  }

  Plan across_rows() const {
    const int64_t row_bytes = kept_.size * bytes_;
    if (is_streamed() && fits_slab() && reduced_.size > (bytes_ == 2 ? 7 : 4)) return slabs();
    if (fits_thin() && reduced_.size <= 8) return thin();
    if (is_small()) return strided();
    const bool suits_thin = fits_thin() && problem_.kept.count() >= 1 << 17;
    if (fits_slab() && row_bytes < (suits_thin ? 2 * kWordBytes : 2 * kLineBytes) &&
        row_bytes * reduced_.size <= kTileBytes) {
      return slabs();
    }
    if (suits_thin) return thin();
    return kept_.stride == 1 ? down_columns(matrices()) : strided();
  }

  // The blocks of bands and columns take about 3 µs longer to start and end than strided ones. In
  // return they read 16-bit elements, or very long columns, up to a fifth faster.
  Plan down_columns(const Matrices& matrices) const {
    const Plan singly = strided(matrices);
    if (!is_streamed()) return singly;
    if (fits_bands(matrices) && (bytes_ == 2 || singly.pass.splits > 1)) return bands(matrices);
    if (!fits_columns(matrices) || (matrices.run() < 4 * width_ && !are_words(matrices)))
      return singly;
    const Plan in_words = columns(matrices);
    return in_words.pass.blocks() <= int64_t{limits_.multiprocessors} * kResident ? in_words
                                                                                  : singly;
  }

  // Where memory is all that counts, and where the latency of a launch is.
  bool is_streamed() const { return input_bytes() > kStreamedBytes; }
  bool is_small() const { return input_bytes() / bytes_ <= 1 << 16; }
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
  return Chooser(problem, limits, overrides).choose();
}

Plan plan_elementwise(const AxisProblem& problem, const DeviceLimits& limits,
                      const PlanOverrides& overrides) {
  return Strategies(problem, limits, overrides).elementwise();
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

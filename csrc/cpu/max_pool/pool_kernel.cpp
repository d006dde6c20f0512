// Max pooling of any shape, on tiles whose lanes are planes.
#include "cpu/common/window_sweep.h"
#include "cpu/max_pool/kernels.h"

namespace seqfuse::cpu::max_pool {
namespace {

constexpr int kRun = kIsa == Isa::kAvx512 ? 2 : 1;  // as many results as the registers hold

template <class Real>
SEQFUSE_INLINE IntVec<Real> position_lanes(int64_t tap) {
  return splat(static_cast<IntegerLike<Real>>(tap));
}

template <class Real>
struct TakeMaximum {
  struct State {
    Vec<Real> value;
    IntVec<Real> position;
  };

  TilePixel<Real>* outputs;
  TilePixel<Real>* positions;
  const TilePixel<Real>* inputs;

  SEQFUSE_INLINE State start(int64_t /*index*/, int64_t tap, int /*v*/) const {
    return {splat(-std::numeric_limits<Real>::infinity()), position_lanes<Real>(tap)};
  }
  SEQFUSE_INLINE void add(State& best, int64_t index, int64_t tap, int v) const {
    const Vec<Real> value = inputs[index].vectors[v];
    const auto wins = beats(value, best.value);
    best = {select(wins, value, best.value),
            select(wins, position_lanes<Real>(tap), best.position)};
  }
  SEQFUSE_INLINE void finish(const State& best, int64_t index, int v) const {
    outputs[index].vectors[v] = best.value;
    positions[index].vectors[v] = bit_cast<Vec<Real>>(best.position);
  }
};

// An input's gradient is that of the windows it won.
template <class Real>
struct CollectGradient {
  using State = Vec<Real>;

  TilePixel<Real>* grad_inputs;
  const TilePixel<Real>* positions;
  const TilePixel<Real>* grad_outputs;

  SEQFUSE_INLINE State start(int64_t /*index*/, int64_t /*tap*/, int /*v*/) const {
    return State{};
  }
  SEQFUSE_INLINE void add(State& sum, int64_t index, int64_t tap, int v) const {
    const auto won =
        bit_cast<IntVec<Real>>(positions[index].vectors[v]) == position_lanes<Real>(tap);
    sum += select(won, grad_outputs[index].vectors[v], State{});
  }
  SEQFUSE_INLINE void finish(const State& sum, int64_t index, int v) const {
    grad_inputs[index].vectors[v] = sum;
  }
};

template <class Real>
void store_indices(const Job& job, const Tile<Real>& positions, const Bundle& bundle) {
  const Window &rows = job.problem.rows, &columns = job.problem.columns;
  const ImageStrides strides = job.problem.output_strides();
  const Divisor kernel_width(columns.kernel);
  const Region& own = positions.region();
  for (int v = 0; v < kBundle; ++v) {
    for (int64_t y = own.rows.first; y < own.rows.end; ++y) {
      for (int64_t x = own.columns.first; x < own.columns.end; ++x) {
        const auto taps =
            bit_cast<IntVec<Real>>(positions.data()[positions.index(y, x)].vectors[v]);
        int64_t* to = job.indices + strides.offset(bundle.sample[v], bundle.channel[v], y, x);
        for (int lane = 0; lane < bundle.lanes[v]; ++lane) {
          to[lane * strides.channel] =
              index_of_position(rows, columns, kernel_width, y, x, taps[lane]);
        }
      }
    }
  }
}

template <class Real>
void run_items(const Job& job, int64_t first, int64_t end) {
  const WindowProblem& problem = job.problem;
  const ImageStrides input_strides = problem.input_strides(),
                     output_strides = problem.output_strides();
  const bool has_bytes = position_fits_byte(problem.taps());
  Sweep<Real> sweep(problem, job.is_forward ? Direction::kForward : Direction::kBackward);
  Tile<Real> result, source, positions;
  for (int64_t item = first; item < end; ++item) {
    const Bundle bundle = sweep.bundle(item);
    result.cover(sweep.results(item));
    source.cover(sweep.sources(result.region()));
    positions.cover(job.is_forward ? result.region() : source.region());
    source.load(problem.dtype, job.source, job.is_forward ? input_strides : output_strides, bundle);
    if (job.is_forward) {
      sweep.template fold<kRun>(result, source,
                                TakeMaximum<Real>{result.data(), positions.data(), source.data()});
      if (job.positions != nullptr) {
        positions.store_positions(has_bytes, job.positions, output_strides, bundle);
      }
      if (job.indices != nullptr) store_indices(job, positions, bundle);
    } else {
      positions.load_positions(has_bytes, job.positions, output_strides, bundle);
      sweep.template fold<2 * kRun>(
          result, source, CollectGradient<Real>{result.data(), positions.data(), source.data()});
    }
    result.store(problem.dtype, job.result, job.is_forward ? output_strides : input_strides,
                 bundle);
  }
}

template <class Real>
void run_all(const Job& job) {
  const Sweep<Real> sweep(job.problem, job.is_forward ? Direction::kForward : Direction::kBackward);
  parallel_for(0, sweep.items(), sweep.grain(),
               [&](int64_t first, int64_t end) { run_items<Real>(job, first, end); });
}

}  // namespace

template <>
void run<kIsa>(const Job& job) {
  // Contiguous planes all count as channels, so that they fill the lanes whatever the shape.
  Job planes = job;
  if (!job.problem.input_channels_last) {
    planes.problem.channels *= std::exchange(planes.problem.batch, 1);
  }
  job.problem.dtype == Dtype::kFloat64 ? run_all<double>(planes) : run_all<float>(planes);
}

}  // namespace seqfuse::cpu::max_pool

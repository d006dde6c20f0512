// Max pooling of any shape, on tiles whose lanes are planes.
#include "cpu/common/window_sweep.h"
#include "cpu/max_pool/kernels.h"

namespace seqfuse::cpu::max_pool {
namespace {

constexpr int kChains = kIsa == Isa::kAvx512 ? 8 : 4;  // as many as the registers hold

template <class Real>
SEQFUSE_INLINE IntVec<Real> position_lanes(int64_t tap) {
  return splat(static_cast<IntegerLike<Real>>(tap));
}

template <class T, class Position, class Real, int kVectors>
struct TakeMaximum {
  struct State {
    Vec<Real> value;
    IntVec<Real> position;
  };

  PlaneView<T, Real, kVectors> result;
  PlaneView<Position, Real, kVectors> positions;  // on the result's grid, or null
  PlaneView<const T, Real, kVectors> source;

  SEQFUSE_INLINE State start(int64_t /*at*/, int64_t tap, int /*v*/) const {
    return {splat(-std::numeric_limits<Real>::infinity()), position_lanes<Real>(tap)};
  }
  SEQFUSE_INLINE void add(State& best, int64_t at, int64_t tap, int v) const {
    const Vec<Real> value = source.read(at, v);
    const auto wins = beats(value, best.value);
    best = {select(wins, value, best.value),
            select(wins, position_lanes<Real>(tap), best.position)};
  }
  SEQFUSE_INLINE void finish(const State& best, int64_t at, int v) const {
    result.write(at, v, best.value);
    if (positions.planes[0] != nullptr) positions.write(at, v, bit_cast<Vec<Real>>(best.position));
  }
};

// An input's gradient is that of the windows it won.
template <class T, class Position, class Real, int kVectors>
struct CollectGradient {
  using State = Vec<Real>;

  PlaneView<T, Real, kVectors> result;
  PlaneView<Position, Real, kVectors> positions;
  PlaneView<const T, Real, kVectors> source;

  SEQFUSE_INLINE State start(int64_t /*at*/, int64_t /*tap*/, int /*v*/) const { return State{}; }
  SEQFUSE_INLINE void add(State& sum, int64_t at, int64_t tap, int v) const {
    const auto won = bit_cast<IntVec<Real>>(positions.read(at, v)) == position_lanes<Real>(tap);
    sum += select(won, source.read(at, v), State{});
  }
  SEQFUSE_INLINE void finish(const State& sum, int64_t at, int v) const {
    result.write(at, v, sum);
  }
};

// One thread's tiles.
template <class Real>
class Worker {
 public:
  explicit Worker(const Job& job)
      : job_(job),
        sweep_(job.problem, job.is_forward ? Direction::kForward : Direction::kBackward),
        output_strides_(job.problem.output_strides()),
        source_strides_(job.is_forward ? job.problem.input_strides() : output_strides_),
        result_strides_(job.is_forward ? output_strides_ : job.problem.input_strides()) {}

  void run(int64_t item) {
    const Bundle bundle = sweep_.bundle(item);
    const Region own = sweep_.results(item);
    if (job_.indices != nullptr || !works_in_place(job_.problem) ||
        !position_fits_byte(job_.problem.taps()))
      return run_on_tiles(bundle, own);
    with_dtype_of<Real>(job_.problem.dtype, [&]<class T>() {
      pool(bundle, /*is_tile=*/false, own,
           PlaneView<T, Real>::of(static_cast<T*>(job_.result), result_strides_, bundle),
           PlaneView<uint8_t, Real>::of(static_cast<uint8_t*>(job_.positions), output_strides_,
                                        bundle),
           PlaneView<const T, Real>::of(static_cast<const T*>(job_.source), source_strides_,
                                        bundle));
    });
  }

 private:
  template <class... Views>
  void pool(const Bundle& bundle, bool is_tile, const Region& own, const Views&... views) {
    const auto slice = [&]<class T, class Position, int kVectors>(
                           int /*first*/, const PlaneView<T, Real, kVectors>& result,
                           const PlaneView<Position, Real, kVectors>& positions,
                           const PlaneView<const T, Real, kVectors>& source) {
      const auto fold = [&](const auto& operation) {
        sweep_.template fold<kVectors == 1 ? 4 : kChains, kVectors>(own, operation);
      };
      job_.is_forward
          ? fold(TakeMaximum<T, Position, Real, kVectors>{result, positions, source})
          : fold(CollectGradient<T, Position, Real, kVectors>{result, positions, source});
    };
    for_each_slice<Real>(bundle, is_tile, slice, views...);
  }

  void run_on_tiles(const Bundle& bundle, const Region& own) {
    const bool has_bytes = position_fits_byte(job_.problem.taps());
    result_.cover(own);
    source_.cover(sweep_.sources(own));
    positions_.cover(job_.is_forward ? own : source_.region());
    source_.load(job_.problem.dtype, job_.source, source_strides_, bundle);
    if (!job_.is_forward)
      positions_.load_positions(has_bytes, job_.positions, output_strides_, bundle);
    pool(bundle, /*is_tile=*/true, own, result_.view(),
         positions_.template view<IntegerLike<Real>>(), source_.template view<const Real>());
    result_.store(job_.problem.dtype, job_.result, result_strides_, bundle);
    if (job_.is_forward && job_.positions != nullptr) {
      positions_.store_positions(has_bytes, job_.positions, output_strides_, bundle);
    }
    if (job_.indices != nullptr) store_indices(bundle, own);
  }

  void store_indices(const Bundle& bundle, const Region& own) const {
    const Window &rows = job_.problem.rows, &columns = job_.problem.columns;
    const Divisor kernel_width(columns.kernel);
    const auto positions = positions_.view();
    for (int v = 0; v < kBundle && bundle.lanes[v] > 0; ++v) {
      for (int64_t y = own.rows.first; y < own.rows.end; ++y) {
        for (int64_t x = own.columns.first; x < own.columns.end; ++x) {
          const auto taps = bit_cast<IntVec<Real>>(positions.read(positions.grid.at(y, x), v));
          int64_t* to =
              job_.indices + output_strides_.offset(bundle.sample[v], bundle.channel[v], y, x);
          for (int lane = 0; lane < bundle.lanes[v]; ++lane) {
            to[lane * output_strides_.channel] =
                index_of_position(rows, columns, kernel_width, y, x, taps[lane]);
          }
        }
      }
    }
  }

  const Job& job_;
  Sweep<Real> sweep_;
  ImageStrides output_strides_, source_strides_, result_strides_;
  Tile<Real> result_, source_, positions_;
};

template <class Real>
void run_all(const Job& job) {
  const Sweep<Real> sweep(job.problem, job.is_forward ? Direction::kForward : Direction::kBackward);
  parallel_for(0, sweep.items(), sweep.grain(), [&](int64_t first, int64_t end) {
    Worker<Real> worker(job);
    for (int64_t item = first; item < end; ++item) worker.run(item);
  });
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

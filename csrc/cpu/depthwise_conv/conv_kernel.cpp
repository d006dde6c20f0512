// Depthwise convolution of any shape, on tiles whose lanes are channels.
#include "cpu/common/window_sweep.h"
#include "cpu/depthwise_conv/kernels.h"
#include "cpu/depthwise_conv/tap_table.h"

namespace seqfuse::cpu::depthwise_conv {
namespace {

// Results that share each weight: as many as the registers hold.
constexpr int kRun = kIsa == Isa::kAvx512 ? 4 : 2;

// result = start + the sum of weight * source, where the start is a bias, zero or the result.
template <class T, class Real>
struct Accumulate {
  using State = Vec<Real>;

  PlaneView<T, Real> result;
  PlaneView<const T, Real> source;
  const TilePixel<Real>* weights;  // by tap
  const TilePixel<Real>* bias;     // or null, to add to the result

  SEQFUSE_INLINE State start(int64_t at, int64_t /*tap*/, int v) const {
    return bias != nullptr ? bias->vectors[v] : result.read(at, v);
  }
  SEQFUSE_INLINE void add(State& sum, int64_t at, int64_t tap, int v) const {
    sum += weights[tap].vectors[v] * source.read(at, v);
  }
  SEQFUSE_INLINE void finish(const State& sum, int64_t at, int v) const {
    result.write(at, v, sum);
  }
};

// Elements of a view: the first, and how far apart the ones of a row, and the rows, are.
struct Walk {
  int64_t at, step, next_row;
};

// For each of `rows` <= kRows rows of dy, adds its dot product with one row of x to a total. The
// totals are `next_total` apart.
template <int kRows, class T, class Real>
SEQFUSE_INLINE void add_dots(TilePixel<Real>* totals, int64_t next_total, int64_t rows,
                             int64_t count, const PlaneView<const T, Real>& x, Walk x_walk,
                             const PlaneView<const T, Real>& dy, Walk dy_walk) {
  if constexpr (kRows > 1) {
    if (rows < kRows)
      return add_dots<kRows - 1>(totals, next_total, rows, count, x, x_walk, dy, dy_walk);
  }
  Vec<Real> sums[kRows * kBundle] = {};
  for (; count > 0; --count, x_walk.at += x_walk.step, dy_walk.at += dy_walk.step) {
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kBundle; ++i) {
      const int v = i / kRows;
      sums[i] += x.read(x_walk.at, v) * dy.read(dy_walk.at + i % kRows * dy_walk.next_row, v);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kBundle; ++i)
    totals[i % kRows * next_total].vectors[i / kRows] += sums[i];
}

// One thread's tiles.
template <class Real>
class Worker {
 public:
  template <class T>
  using View = PlaneView<T, Real>;

  Worker(const Job& job, TapTable<Real>& table, Direction direction)
      : job_(job),
        table_(table),
        sweep_(job.problem, direction),
        input_strides_(job.problem.input_strides()),
        copy_strides_(job.problem.output_strides()),
        copy_bytes_(copy_strides_.channel * size_of(job.problem.dtype)),
        taps_(job.problem.taps() + 1) {
    copy_strides_.channel *= job.problem.multiplier;
  }

  void forward(int64_t item) {
    const Dtype dtype = job_.problem.dtype;
    const Bundle bundle = sweep_.bundle(item);
    const Region own = sweep_.results(item);
    if (works_in_place<Real>(job_.problem, bundle)) {
      return with_dtype_of<Real>(dtype, [&]<class T>() {
        convolve(bundle, 0, own, View<T>::of(static_cast<T*>(job_.output), copy_strides_, bundle),
                 View<const T>::of(static_cast<const T*>(job_.input), input_strides_, bundle),
                 &taps_.back());
      });
    }
    outputs_.cover(own);
    inputs_.cover(sweep_.sources(own));
    inputs_.load(dtype, job_.input, input_strides_, bundle);
    for (int64_t copy = 0; copy < job_.problem.multiplier; ++copy) {
      convolve(bundle, copy, own, outputs_.view(), inputs_.template view<const Real>(),
               &taps_.back());
      outputs_.store(dtype, static_cast<char*>(job_.output) + copy * copy_bytes_, copy_strides_,
                     bundle);
    }
  }

  // `sums` is null if neither the weight nor the bias needs a gradient.
  void backward(int64_t item, TapTable<Real>* sums) {
    const Dtype dtype = job_.problem.dtype;
    const Bundle bundle = sweep_.bundle(item);
    const Region own = sweep_.results(item);
    const TilePixel<Real> zero{};
    const auto take_copy = [&]<class T>(int64_t copy, View<const T> x, View<const T> dy,
                                        View<T> dx) {
      if (sums != nullptr) add_sums(bundle, copy, own, x, dy, *sums);
      if (job_.grad_input != nullptr)
        convolve(bundle, copy, own, dx, dy, copy == 0 ? &zero : nullptr);
    };
    if (works_in_place<Real>(job_.problem, bundle)) {
      return with_dtype_of<Real>(dtype, [&]<class T>() {
        take_copy(0, View<const T>::of(static_cast<const T*>(job_.input), input_strides_, bundle),
                  View<const T>::of(static_cast<const T*>(job_.grad_output), copy_strides_, bundle),
                  View<T>::of(static_cast<T*>(job_.grad_input), input_strides_, bundle));
      });
    }
    outputs_.cover(sweep_.sources(own));
    inputs_.cover(own);
    if (job_.grad_weight != nullptr) inputs_.load(dtype, job_.input, input_strides_, bundle);
    // With one copy, the input's gradient can overwrite the input, which is done with by then.
    Tile<Real>& gradients = job_.problem.multiplier == 1 ? inputs_ : gradients_;
    gradients.cover(own);
    for (int64_t copy = 0; copy < job_.problem.multiplier; ++copy) {
      outputs_.load(dtype, static_cast<const char*>(job_.grad_output) + copy * copy_bytes_,
                    copy_strides_, bundle);
      take_copy(copy, inputs_.template view<const Real>(), outputs_.template view<const Real>(),
                gradients.view());
    }
    if (job_.grad_input != nullptr) gradients.store(dtype, job_.grad_input, input_strides_, bundle);
  }

 private:
  template <class T>
  void convolve(const Bundle& bundle, int64_t copy, const Region& own, View<T> result,
                View<const T> source, const TilePixel<Real>* bias) {
    for (int v = 0; v < kBundle; ++v) {
      const Vec<Real>* line = table_.line(bundle.channel[v], copy);
      for (TilePixel<Real>& tap : taps_) tap.vectors[v] = *line++;
    }
    sweep_.template fold<kRun>(own, result.grid, source.grid,
                               Accumulate<T, Real>{result, source, taps_.data(), bias});
  }

  // A region's sums join the running ones only when complete, which keeps rounding errors small.
  template <class T>
  void add_sums(const Bundle& bundle, int64_t copy, const Region& own, View<const T> x,
                View<const T> dy, TapTable<Real>& sums) {
    std::fill(taps_.begin(), taps_.end(), TilePixel<Real>{});
    if (job_.grad_weight != nullptr) sum_weight_gradient(own, x, dy);
    const Interval rows = sweep_.rows().owned_windows(own.rows);
    const Interval columns = sweep_.columns().owned_windows(own.columns);
    for (int64_t y = rows.first; y < rows.end && job_.grad_bias != nullptr; ++y) {
      Vec<Real> row_sums[kBundle] = {};
      for (int64_t column = columns.first; column < columns.end; ++column) {
#pragma GCC unroll 4
        for (int v = 0; v < kBundle; ++v) row_sums[v] += dy.read(dy.grid.at(y, column), v);
      }
#pragma GCC unroll 4
      for (int v = 0; v < kBundle; ++v) taps_.back().vectors[v] += row_sums[v];
    }
    for (int v = 0; v < kBundle && bundle.lanes[v] > 0; ++v) {
      Vec<Real>* line = sums.line(bundle.channel[v], copy);
      for (const TilePixel<Real>& tap : taps_) *line++ += tap.vectors[v];
    }
  }

  // Over the region's inputs, in pieces of a row that stay in L1 while every tap passes over them.
  template <class T>
  void sum_weight_gradient(const Region& own, View<const T> x, View<const T> dy) {
    constexpr int64_t kPiece = (8 << 10) / sizeof(TilePixel<Real>);
    const Window& columns = job_.problem.columns;
    const SweepAxis& rows = sweep_.rows();
    constexpr int kRows = 3;  // that share each load of x
    for (int64_t y = own.rows.first; y < own.rows.end; ++y) {
      const Terms down = rows.terms_of(y);
      for (int64_t left = own.columns.first; left < own.columns.end; left += kPiece) {
        const int64_t right = std::min(left + kPiece, own.columns.end);
        for (int tap = 0; tap < columns.kernel; ++tap) {
          const Interval windows{columns.first_window_from(left, tap),
                                 columns.first_window_from(right, tap)};
          const Walk x_walk{x.grid.at(y, columns.position(windows.first, tap)),
                            columns.stride * x.grid.column, 0};
          for (int64_t row = 0; row < down.count; row += kRows) {
            const Walk dy_walk{dy.grid.at(down.source + row * rows.source_step(), windows.first),
                               dy.grid.column, rows.source_step() * dy.grid.row};
            add_dots<kRows>(&taps_[(down.tap + row * rows.tap_step()) * columns.kernel + tap],
                            rows.tap_step() * columns.kernel, down.count - row, windows.size(), x,
                            x_walk, dy, dy_walk);
          }
        }
      }
    }
  }

  const Job& job_;
  TapTable<Real>& table_;
  Sweep<Real> sweep_;
  // Output number m of every input channel is an image of its own, m * copy_bytes_ on.
  ImageStrides input_strides_, copy_strides_;
  int64_t copy_bytes_;
  Tile<Real> inputs_, outputs_, gradients_;
  std::vector<TilePixel<Real>> taps_;  // the weights and the bias, or their gradients
};

template <class Real>
void forward(const Job& job, TapTable<Real>& table) {
  const Sweep<Real> sweep(job.problem, Direction::kForward);
  parallel_for(0, sweep.items(), sweep.grain(), [&](int64_t first, int64_t end) {
    Worker<Real> worker(job, table, Direction::kForward);
    for (int64_t item = first; item < end; ++item) worker.forward(item);
  });
}

// Each share of the items has sums of its own, which are added in order.
template <class Real>
std::vector<TapTable<Real>> backward(const Job& job, TapTable<Real>& table) {
  const Sweep<Real> sweep(job.problem, Direction::kBackward);
  const int64_t items = sweep.items();
  const int64_t shares = std::min<int64_t>(thread_count(), ceil_div(items, sweep.grain()));
  std::vector<TapTable<Real>> sums;
  if (job.grad_weight != nullptr || job.grad_bias != nullptr)
    sums.assign(shares, TapTable<Real>(job.problem));
  parallel_for(0, shares, 1, [&](int64_t first, int64_t end) {
    Worker<Real> worker(job, table, Direction::kBackward);
    for (int64_t share = first; share < end; ++share) {
      for (int64_t item = items * share / shares; item < items * (share + 1) / shares; ++item) {
        worker.backward(item, sums.empty() ? nullptr : &sums[share]);
      }
    }
  });
  for (size_t share = 1; share < sums.size(); ++share) sums[0].add(sums[share]);
  return sums;
}

}  // namespace

template <>
void run<kIsa>(const Job& job) {
  with_dtype(job.problem.dtype, [&]<class T>() {
    using Real = Widened<T>;
    TapTable<Real> table(job.problem);
    for_each_parameter(job.problem, static_cast<const T*>(job.weight),
                       static_cast<const T*>(job.bias), table,
                       [](const T* element, Real& number) { number = load_one(element); });
    if (job.output != nullptr) return forward(job, table);
    std::vector<TapTable<Real>> sums = backward(job, table);
    if (sums.empty()) return;
    for_each_parameter(job.problem, static_cast<T*>(job.grad_weight),
                       static_cast<T*>(job.grad_bias), sums[0],
                       [](T* element, Real number) { store_one(element, number); });
  });
}

}  // namespace seqfuse::cpu::depthwise_conv

// Depthwise convolution of any shape, on tiles whose lanes are channels.
#include "cpu/common/window_sweep.h"
#include "cpu/depthwise_conv/arithmetic.h"
#include "cpu/depthwise_conv/kernels.h"
#include "cpu/depthwise_conv/tap_table.h"

namespace seqfuse::cpu::depthwise_conv {
namespace {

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
        in_place_(works_in_place(job.problem)),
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
    if (in_place_) {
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
    if (in_place_) {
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
  // `bias` is as in Accumulate.
  template <class T>
  void convolve(const Bundle& bundle, int64_t copy, const Region& own, View<T> results,
                View<const T> sources, const TilePixel<Real>* bias) {
    constexpr int kChains = kIsa == Isa::kAvx512 ? 16 : 8;  // as many as the registers hold
    for (int v = 0; v < kBundle; ++v) {
      int64_t number = 0;
      for (TilePixel<Real>& tap : taps_)
        tap.vectors[v] = load(table_.at(bundle.channel[v], copy, number++));
    }
    const auto slice = [&]<int kVectors>(int v, const PlaneView<T, Real, kVectors>& result,
                                         const PlaneView<const T, Real, kVectors>& source) {
      const Accumulate<T, Real, kVectors> sums{result, source, taps_[0].vectors + v,
                                               bias != nullptr ? bias->vectors + v : nullptr};
      sweep_.template fold<kChains, kVectors>(own, sums);
    };
    for_each_slice<Real>(bundle, !in_place_, slice, results, sources);
  }

  // A region's sums join the running ones only when complete, which keeps rounding errors small.
  template <class T>
  void add_sums(const Bundle& bundle, int64_t copy, const Region& own, View<const T> inputs,
                View<const T> gradients, TapTable<Real>& sums) {
    std::fill(taps_.begin(), taps_.end(), TilePixel<Real>{});
    const Region windows{sweep_.rows().owned_windows(own.rows),
                         sweep_.columns().owned_windows(own.columns)};
    const auto slice = [&](int v, const auto& x, const auto& dy) {
      if (job_.grad_weight != nullptr)
        add_weight_sums(sweep_.rows(), job_.problem.columns, own, x, dy, taps_[0].vectors + v);
      if (job_.grad_bias != nullptr) add_bias_sums(windows, dy, taps_.back().vectors + v);
    };
    for_each_slice<Real>(bundle, !in_place_, slice, inputs, gradients);
    for (int v = 0; v < kBundle && bundle.lanes[v] > 0; ++v) {
      const auto is_new = iota<IntegerLike<Real>>() >= bundle.repeated[v];
      int64_t number = 0;
      for (const TilePixel<Real>& tap : taps_) {
        Real* totals = sums.at(bundle.channel[v], copy, number++);
        store(totals, load(totals) + select(is_new, tap.vectors[v], Vec<Real>{}));
      }
    }
  }

  const Job& job_;
  TapTable<Real>& table_;
  Sweep<Real> sweep_;
  bool in_place_;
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

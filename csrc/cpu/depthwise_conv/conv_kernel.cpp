// Depthwise convolution of any shape, on tiles whose lanes are channels.
#include "cpu/common/window_sweep.h"
#include "cpu/depthwise_conv/kernels.h"

namespace seqfuse::cpu::depthwise_conv {
namespace {

// Results that share each weight: as many as the registers hold.
constexpr int kRun = kIsa == Isa::kAvx512 ? 4 : 2;

// One number for each tap of each output channel, and last one for its bias, in lanes.
template <class Real>
class TapTable {
 public:
  static constexpr int kWidth = kLanes<Real>;

  explicit TapTable(const WindowProblem& problem)
      : multiplier_(problem.multiplier),
        length_(problem.taps() + 1),
        vectors_(ceil_div(problem.channels, kWidth) * multiplier_ * length_) {}

  // For the input channels from `channel` on, and their outputs number `copy`.
  Vec<Real>* line(int64_t channel, int64_t copy) {
    return &vectors_[(channel / kWidth * multiplier_ + copy) * length_].lanes;
  }

  // An output channel's numbers are kWidth apart.
  Real* of_channel(int64_t output_channel) {
    const int64_t channel = output_channel / multiplier_;
    return reinterpret_cast<Real*>(line(channel, output_channel % multiplier_)) + channel % kWidth;
  }

  void add(const TapTable& other) {
    for (size_t i = 0; i < vectors_.size(); ++i) vectors_[i].lanes += other.vectors_[i].lanes;
  }

 private:
  struct Aligned {
    Vec<Real> lanes;
  };

  int64_t multiplier_, length_;
  std::vector<Aligned> vectors_;
};

// result = start + the sum of weight * source, where the start is a bias, zero or the result.
template <class Real>
struct Accumulate {
  using State = Vec<Real>;

  TilePixel<Real>* result;
  const TilePixel<Real>* source;
  const TilePixel<Real>* weights;  // by tap
  const TilePixel<Real>* bias;     // or null, to add to the result

  SEQFUSE_INLINE State start(int64_t index, int64_t /*tap*/, int v) const {
    return (bias != nullptr ? bias : result + index)->vectors[v];
  }
  SEQFUSE_INLINE void add(State& sum, int64_t index, int64_t tap, int v) const {
    sum += weights[tap].vectors[v] * source[index].vectors[v];
  }
  SEQFUSE_INLINE void finish(const State& sum, int64_t index, int v) const {
    result[index].vectors[v] = sum;
  }
};

// The sum of a[i * step] * b[i], with two sets of chains to hide their latency.
template <class Real>
SEQFUSE_INLINE void add_dot(TilePixel<Real>& total, const TilePixel<Real>* a, int64_t step,
                            const TilePixel<Real>* b, int64_t count) {
  TilePixel<Real> even{}, odd{};
  for (; count > 0; count -= 2, a += 2 * step, b += 2) {
#pragma GCC unroll 4
    for (int v = 0; v < kBundle; ++v) even.vectors[v] += a[0].vectors[v] * b[0].vectors[v];
    if (count == 1) break;
#pragma GCC unroll 4
    for (int v = 0; v < kBundle; ++v) odd.vectors[v] += a[step].vectors[v] * b[1].vectors[v];
  }
#pragma GCC unroll 4
  for (int v = 0; v < kBundle; ++v) total.vectors[v] += even.vectors[v] + odd.vectors[v];
}

// One thread's tiles.
template <class Real>
class Worker {
 public:
  Worker(const Job& job, TapTable<Real>& table, Direction direction)
      : job_(job), table_(table), sweep_(job.problem, direction), taps_(job.problem.taps() + 1) {}

  void forward(int64_t item) {
    const Bundle bundle = sweep_.bundle(item);
    outputs_.cover(sweep_.results(item));
    inputs_.cover(sweep_.sources(outputs_.region()));
    inputs_.load(job_.problem.dtype, job_.input, job_.problem.input_strides(), bundle);
    for (int64_t copy = 0; copy < job_.problem.multiplier; ++copy) {
      gather_weights(bundle, copy);
      convolve(outputs_, inputs_, &taps_.back());
      outputs_.store(job_.problem.dtype, copy_of(job_.output, copy), copy_strides(), bundle);
    }
  }

  // `sums` is null if neither the weight nor the bias needs a gradient.
  void backward(int64_t item, TapTable<Real>* sums) {
    const Bundle bundle = sweep_.bundle(item);
    const Region own = sweep_.results(item);
    outputs_.cover(sweep_.sources(own));
    inputs_.cover(own);
    if (job_.grad_weight != nullptr)
      inputs_.load(job_.problem.dtype, job_.input, job_.problem.input_strides(), bundle);
    // With one copy, the input's gradient can overwrite the input, which is done with by then.
    Tile<Real>& gradients = job_.problem.multiplier == 1 ? inputs_ : gradients_;
    gradients.cover(own);
    const TilePixel<Real> zero{};
    for (int64_t copy = 0; copy < job_.problem.multiplier; ++copy) {
      outputs_.load(job_.problem.dtype, copy_of(job_.grad_output, copy), copy_strides(), bundle);
      if (sums != nullptr) add_sums(bundle, copy, *sums);
      if (job_.grad_input == nullptr) continue;
      gather_weights(bundle, copy);
      convolve(gradients, outputs_, copy == 0 ? &zero : nullptr);
    }
    if (job_.grad_input != nullptr)
      gradients.store(job_.problem.dtype, job_.grad_input, job_.problem.input_strides(), bundle);
  }

 private:
  void convolve(const Tile<Real>& result, const Tile<Real>& source, const TilePixel<Real>* bias) {
    sweep_.template fold<kRun>(result, source,
                               Accumulate<Real>{result.data(), source.data(), taps_.data(), bias});
  }

  void gather_weights(const Bundle& bundle, int64_t copy) {
    for (int v = 0; v < kBundle; ++v) {
      const Vec<Real>* line = table_.line(bundle.channel[v], copy);
      for (TilePixel<Real>& tap : taps_) tap.vectors[v] = *line++;
    }
  }

  // A tile's sums join the running ones only when complete, which keeps rounding errors small.
  void add_sums(const Bundle& bundle, int64_t copy, TapTable<Real>& sums) {
    std::fill(taps_.begin(), taps_.end(), TilePixel<Real>{});
    if (job_.grad_weight != nullptr) sum_weight_gradient();
    const Interval rows = sweep_.rows().owned_windows(inputs_.region().rows);
    const Interval columns = sweep_.columns().owned_windows(inputs_.region().columns);
    for (int64_t y = rows.first; y < rows.end && job_.grad_bias != nullptr; ++y) {
      TilePixel<Real> sum{};
      const TilePixel<Real>* pixel = outputs_.data() + outputs_.index(y, columns.first);
      for (int64_t x = 0; x < columns.size(); ++x) {
#pragma GCC unroll 4
        for (int v = 0; v < kBundle; ++v) sum.vectors[v] += pixel[x].vectors[v];
      }
      for (int v = 0; v < kBundle; ++v) taps_.back().vectors[v] += sum.vectors[v];
    }
    for (int v = 0; v < kBundle && bundle.lanes[v] > 0; ++v) {
      Vec<Real>* line = sums.line(bundle.channel[v], copy);
      for (const TilePixel<Real>& tap : taps_) *line++ += tap.vectors[v];
    }
  }

  // Over the tile's inputs, in pieces of a row that stay in L1 while every tap passes over them.
  void sum_weight_gradient() {
    constexpr int64_t kPiece = (16 << 10) / sizeof(TilePixel<Real>);
    const Window& columns = job_.problem.columns;
    const SweepAxis& rows = sweep_.rows();
    const Region& own = inputs_.region();
    for (int64_t y = own.rows.first; y < own.rows.end; ++y) {
      const Terms down = rows.terms_of(y);
      for (int64_t left = own.columns.first; left < own.columns.end; left += kPiece) {
        const int64_t right = std::min(left + kPiece, own.columns.end);
        for (int tap = 0; tap < columns.kernel; ++tap) {
          const Interval windows{columns.first_window_from(left, tap),
                                 columns.first_window_from(right, tap)};
          for (int64_t i = 0; i < down.count && windows.size() > 0; ++i) {
            add_dot(taps_[(down.tap + i * rows.tap_step()) * columns.kernel + tap],
                    inputs_.data() + inputs_.index(y, columns.position(windows.first, tap)),
                    columns.stride,
                    outputs_.data() +
                        outputs_.index(down.source + i * rows.source_step(), windows.first),
                    windows.size());
          }
        }
      }
    }
  }

  // Output number `copy` of every input channel, as an image with the input's channels.
  template <class Void>
  Void* copy_of(Void* output, int64_t copy) const {
    using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
    return static_cast<Byte*>(output) +
           copy * job_.problem.output_strides().channel * size_of(job_.problem.dtype);
  }

  ImageStrides copy_strides() const {
    ImageStrides strides = job_.problem.output_strides();
    strides.channel *= job_.problem.multiplier;
    return strides;
  }

  const Job& job_;
  TapTable<Real>& table_;
  Sweep<Real> sweep_;
  Tile<Real> inputs_, outputs_, gradients_;
  std::vector<TilePixel<Real>> taps_;  // the weights and the bias, or their gradients
};

// Calls `body(element, number)` for the weight and the bias, either of which may be null.
template <class T, class Real, class Body>
void for_each_parameter(const WindowProblem& problem, T* weight, T* bias, TapTable<Real>& table,
                        const Body& body) {
  const int64_t taps = problem.taps();
  for (int64_t c = 0; c < problem.output_channels(); ++c) {
    Real* numbers = table.of_channel(c);
    for (int64_t tap = 0; tap < taps && weight != nullptr; ++tap) {
      body(weight + c * taps + tap, numbers[tap * kLanes<Real>]);
    }
    if (bias != nullptr) body(bias + c, numbers[taps * kLanes<Real>]);
  }
}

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

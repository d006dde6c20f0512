// Square kernels of 1, 3, 5 and 7, forward. Each step takes S input rows and finishes one output
// row.
#include "cuda/depthwise_conv/rolling.cuh"

namespace seqfuse::cuda::depthwise_conv {
namespace {

template <class T, int K, int S, Access kAccess>
struct ForwardStrip {
  static constexpr RollingShape kShape{K, S, kAccess, Pass::kForward};
  static constexpr int kCells = kShape.cells(), kChannels = kShape.channels(), kHalf = K / 2;
  static constexpr int kOpen = ceil_div(K, S);  // output rows that a step adds to
  static constexpr int kLead = kOpen * S - K;   // rows of the first step above the first window
  using Real = Accumulator<T>;
  using Input = StripRow<T, kAccess, S * kCells, kHalf, kHalf + 1 - S>;
  using Output = StripRow<T, kAccess, kCells>;

  Real weights[kChannels][K * K];
  Real bias[kChannels];
  typename Output::Values sums[kOpen];  // sums[a] was begun a steps ago

  // Moves every open row one place on, and with kAdd adds the step's rows on the way.
  template <bool kAdd>
  __device__ void advance(const typename Input::Values (&x)[S]) {
#pragma unroll
    for (int a = kOpen - 1; a >= 0; --a) {
#pragma unroll
      for (int i = 0; i < kCells * kChannels; ++i) {
        const int cell = i / kChannels, c = i % kChannels;
        Real sum = a == 0 ? bias[c] : sums[a - 1][cell][c];
#pragma unroll
        for (int j = 0; j < (kAdd ? S * K : 0); ++j) {
          const int tap = (S * a - kLead) * K + j;
          if (tap >= 0) sum += weights[c][tap] * x[j / K][S * cell + j % K][c];
        }
        sums[a][cell][c] = sum;
      }
    }
  }

  __device__ void run(const RollingJob& job, int64_t channel, int64_t input_channel,
                      const Strip& strip) {
    const WindowProblem& p = job.problem;
    const int ahead = S * job.plan.prefetch;
    RowCursor<const T, Input> input(
        job,
        static_cast<const T*>(job.input) +
            job.input_strides.offset(strip.sample, input_channel, 0, 0),
        job.input_strides, job.input_steps,
        {int(p.rows.position(strip.row, 0)), int(p.columns.position(strip.column, kHalf)),
         int(p.rows.input), int(p.columns.input), 0, S * (strip.cells - 1) + K},
        -kLead, ahead);
    RowCursor<T, Output> output(
        job, static_cast<T*>(job.output) + job.output_strides.offset(strip.sample, channel, 0, 0),
        job.output_strides, job.output_steps,
        {strip.row, strip.column, int(p.rows.output), int(p.columns.output), 0, strip.cells},
        1 - kOpen);

    Input next[S];
    const auto fetch = [&] {
      bool exists = false;
#pragma unroll
      for (int s = 0; s < S; ++s) exists |= input.fetch(next[s], ahead);
      return exists;
    };
#pragma unroll
    for (int i = 0; i < kOpen * kCells * kChannels; ++i) {
      sums[i / kChannels / kCells][i / kChannels % kCells][i % kChannels] = bias[i % kChannels];
    }
    bool has_data = fetch();
    take_steps<(K > 3)>(strip.cells + kOpen - 1, has_data, [&](auto adds) {
      typename Input::Values x[S];
#pragma unroll
      for (int s = 0; s < S; ++s) next[s].unpack(x[s]);
      has_data = fetch();
      advance<adds()>(x);
      output.store(sums[kOpen - 1]);
    });
  }

  __device__ static void work(const RollingJob& job) {
    __shared__ Real shared[kShape.max_threads() * kChannels * K * K];
    const Member me(job.plan.team, blockIdx.x);
    const int64_t channel = (me.first_slot + me.slot) * kChannels;
    const bool has_bias = job.bias && channel < job.problem.output_channels();
    ForwardStrip thread;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      thread.bias[c] = has_bias ? Real(static_cast<const T*>(job.bias)[channel + c]) : Real(0);
    }
    load_weights<T>(job, me, shared, thread.weights);
    const int input_channel = unsigned(channel) / unsigned(job.problem.multiplier);
    for_each_strip(job, me, channel,
                   [&](const Strip& strip) { thread.run(job, channel, input_channel, strip); });
  }
};

}  // namespace

void rolling_forward(const Job& job, cudaStream_t stream) {
  launch_rolling<ForwardStrip>(job, stream);
}

}  // namespace seqfuse::cuda::depthwise_conv

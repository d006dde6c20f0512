// The general kernel for the gradients of weight and bias. A block sums a patch of the taps: some
// of one phase of the rows, by a few columns. A work item is one run of outputs in a few samples.
#include "cuda/depthwise_conv/general.cuh"
#include "cuda/depthwise_conv/team.cuh"

namespace seqfuse::cuda::depthwise_conv {
namespace {

constexpr int kColumns = GeneralShape::kColumns, kPatch = kChunkTaps * kColumns;

// Without the second bound, the compiler saves registers by waiting for each load in turn.
template <class T, class Index>
__global__ void __launch_bounds__(Team::kThreads, sizeof(T) == 8 ? 5 : 8)
    general_sums_kernel(const __grid_constant__ GeneralJob job, Divisor by_runs,
                        Divisor by_columns) {
  using Real = Accumulator<T>;

  constexpr int kSumPitch = Team::kThreads + 1;
  __shared__ Real shared[(kPatch + 1) * kSumPitch];
  await_dependency();
  allow_dependent();
  const WindowProblem& problem = job.problem;
  const Window &rows = problem.rows, &columns = problem.columns;
  const auto in = job.input_strides.as<Index>(), out = job.output_strides.as<Index>();
  const Team& team = job.plan.team;
  const GeneralShape& shape = job.plan.general;
  const Member me(team, blockIdx.x / shape.patches);
  const Index channel = me.first_slot + me.slot,
              input_channel = job.by_multiplier.divide<Index>(channel);

  const int patch = blockIdx.x % shape.patches, across = ceil_div(columns.kernel, kColumns);
  const int phases = min(rows.tap_step, rows.kernel), left_tap = patch % across * kColumns;
  const Index top_tap =
      patch / across % phases + Index(patch / across / phases) * kChunkTaps * rows.tap_step;
  if (top_tap >= rows.kernel) return;
  const int patch_rows = min(taps_from(rows, int(top_tap)), kChunkTaps);
  const int patch_columns = min(columns.kernel - left_tap, kColumns);

  Real sums[kPatch + 1] = {};  // by column, then by row; last the bias's
  const Index items = channel < problem.output_channels() ? shape.items : 0;
#pragma unroll 1
  for (Index item = me.part * team.workers + me.worker; item < items;
       item += team.parts * team.workers) {
    Index sample = item;
    const Index column = by_columns.take_digit(sample);
    const Index row = job.output_rows.first_of(by_runs.take_digit(sample));
    sample *= shape.samples;
    const Index top = rows.position(row, top_tap), left = columns.position(column, left_tap);
    const T* x = static_cast<const T*>(job.input) + in.offset(sample, input_channel, top, left);
    const T* dy = static_cast<const T*>(job.grad_output) + out.offset(sample, channel, row, column);
    const unsigned dy_bits = job.output_rows.inside<Index>(row, rows.output);
    const unsigned row_bits =
        job.input_rows.inside<Index>(top, rows.input) & ((1u << (kRunLength + patch_rows - 1)) - 1);
    unsigned x_bits[kColumns];
#pragma unroll
    for (int k = 0; k < kColumns; ++k) {
      x_bits[k] = std::make_unsigned_t<Index>(left + Index(k) * columns.dilation) <
                          std::make_unsigned_t<Index>(columns.input)
                      ? row_bits
                      : 0;
    }
#pragma unroll 1
    for (int n = int(min(Index(problem.batch) - sample, Index(shape.samples))); n > 0;
         --n, x += in.sample, dy += out.sample) {
      Packed<T> gradients[kRunLength];
      load_run(gradients, dy, rows.output_step * out.row, dy_bits);
#pragma unroll
      for (int k = 0; k < kColumns; ++k) {
        if (k > 0 && k >= patch_columns) break;
        Packed<T> values[kRunLength + kChunkTaps - 1];
        load_run(values, x + k * (columns.dilation * in.column),
                 Index(job.input_rows.spacing.value()) * in.row, x_bits[k]);
#pragma unroll
        for (int i = 0; i < kChunkTaps * kRunLength; ++i) {
          const int tap = i % kChunkTaps, j = i / kChunkTaps;
          sums[k * kChunkTaps + tap] += gradients[j].get() * values[j + tap].get();
        }
      }
#pragma unroll
      for (const Packed<T>& gradient : gradients) sums[kPatch] += gradient.get();
    }
  }

  sum_over_workers<kPatch + 1, kSumPitch>(team, sums, shared, [&](int slot, int i, Real sum) {
    const int down = i % kChunkTaps, right = i / kChunkTaps;
    if (me.first_slot + slot >= problem.output_channels()) return;
    if (i == kPatch ? patch != 0 : down >= patch_rows || right >= patch_columns) return;
    const int64_t tap = i == kPatch
                            ? problem.taps()
                            : (top_tap + down * rows.tap_step) * columns.kernel + left_tap + right;
    const int64_t line = me.part * problem.output_channels() + me.first_slot + slot;
    static_cast<Real*>(job.sums)[line * (problem.taps() + 1) + tap] = sum;
  });
}

}  // namespace

void general_weight_sums(const Job& given, cudaStream_t stream) {
  const GeneralJob job(given);
  const Window &rows = job.problem.rows, &columns = job.problem.columns;
  with_dtype_and_index(job, [&]<class T, class Index>() {
    launch_dependent(
        general_sums_kernel<T, Index>, team_launch(job.plan.team, job.plan.general.patches, stream),
        job, Divisor(GeneralShape::runs(rows.output, rows.output_step)), Divisor(columns.output));
  });
}

}  // namespace seqfuse::cuda::depthwise_conv

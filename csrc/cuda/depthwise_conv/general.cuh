// What the general kernels share. They serve any kernel size, stride, dilation and multiplier,
// straight from global memory, on a problem whose rows are its long axis.
//
// Taps `tap_step` apart form a phase. Within one, moving on a tap reaches the same input as moving
// on `output_step` windows. So a run of kRun such windows and a few taps read overlapping inputs.
#pragma once

#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/packed.cuh"
#include "cuda/depthwise_conv/direct.cuh"

namespace seqfuse::cuda::depthwise_conv {

constexpr int kRunLength = GeneralShape::kRun, kChunkTaps = GeneralShape::kTaps;

// Rows `spacing` apart, cut into runs. Neighbouring runs interleave.
struct Lattice {
  Divisor spacing;

  template <class Index>
  __device__ Index first_of(Index run) const {
    const Index offset = spacing.take_digit(run);
    return offset + run * kRunLength * Index(spacing.value());
  }

  // A bit for each of the 16 rows from `first` on that lies in [0, length).
  template <class Index>
  __device__ unsigned inside(Index first, Index length) const {
    const auto bits_before = [&](Index row) {
      const Index count = row <= first ? 0 : spacing.divide<Index>(row - first - 1) + 1;
      return (1u << int(min(count, Index(16)))) - 1;
    };
    return bits_before(length) & ~bits_before(0);
  }
};

// The problem with its axes swapped where the plan wants that, and its lattices.
struct GeneralJob : Job {
  ImageStrides weight_strides;  // as an image of (1, C M, kernel height, kernel width)
  Lattice input_rows, output_rows;
  Divisor by_multiplier;

  explicit GeneralJob(const Job& job) : Job(job), by_multiplier(problem.multiplier) {
    const int64_t width = problem.columns.kernel, channels = problem.output_channels();
    weight_strides = wants_transposed_weight(problem)
                         ? ImageStrides{0, 1, width * channels, channels}
                         : ImageStrides{0, problem.taps(), width, 1};
    if (GeneralShape::swaps_axes(problem)) {
      std::swap(problem.rows, problem.columns);
      for (ImageStrides* strides : {&input_strides, &output_strides, &weight_strides}) {
        std::swap(strides->row, strides->column);
      }
    }
    input_rows = {Divisor(int64_t(problem.rows.tap_step) * problem.rows.dilation)};
    output_rows = {Divisor(problem.rows.output_step)};
  }
};

// Calls `body.operator()<T, Index>()`. Much of a thread's time goes to its offsets, which are
// cheaper in 32 bits.
template <class Body>
void with_dtype_and_index(const Job& job, const Body& body) {
  with_dtype(job.problem.dtype, [&]<class T>() {
    if (job.plan.general.is_wide) return body.template operator()<T, int64_t>();
    body.template operator()<T, int>();
  });
}

// Starts loading kCount elements `step` apart, with zeros where `bits` has none.
template <class T, int kCount>
__device__ void load_run(Packed<T> (&run)[kCount], const T* from, int64_t step, unsigned bits) {
#pragma unroll
  for (int i = 0; i < kCount; ++i, from = step_by(from, step * sizeof(T))) {
    run[i] = Packed<T>::load(bits & 1u << i, from);
  }
}

// Taps in the phase that starts at `first`, which is a tap.
__device__ inline int taps_from(const Window& axis, int first) {
  return axis.by_tap_step.divide<int>(axis.kernel - 1 - first) + 1;
}

}  // namespace seqfuse::cuda::depthwise_conv

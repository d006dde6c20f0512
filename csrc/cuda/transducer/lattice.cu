// A block sweeps one sample's lattice in one direction, a diagonal t + u at a time, with a thread
// for each column. Then a thread a cell joins the two directions.
#include "cuda/common/packed.cuh"
#include "cuda/transducer/kernels.h"
#include "cuda/transducer/launch.cuh"

namespace seqfuse::cuda::transducer {
namespace {

constexpr int kMostColumnsAtOnce = 512, kStepsAhead = 8;

struct ExactMath {
  static __device__ double exp(double x) { return ::exp(x); }
  static __device__ double log1p(double x) { return ::log1p(x); }
};

// The sums stay in float64, and each step is good to 2^-22.
struct CoarseMath {
  static __device__ float exp(double x) { return ctc::quick_exp(float(x)); }
  static __device__ float log1p(float x) {
    return approximate_log2(1 + x) * std::numbers::ln2_v<float>;
  }
};

// One sample's cells, and the weights of the paths into each and onward from each. Those lie by
// diagonals, which wrap around at the number of frames.
struct Lattice {
  const double2* scores;
  double *into, *onward;
  int frames, columns, stride;

  __device__ Lattice(const TransducerProblem& problem, double* paths, int sample)
      : frames(problem.grid.frames_of(sample)),
        columns(problem.grid.columns_of(sample)),
        stride(problem.grid.columns) {
    const int first = problem.grid.index_of(sample, 0, 0);
    scores = reinterpret_cast<const double2*>(problem.scores) + first;
    into = paths + first;
    onward = into + problem.grid.cells();
  }

  __device__ int place(int t, int u) const { return (t + u) % frames * stride + u; }

  // By the blank and by the label.
  __device__ double2 leaving(int t, int u) const {
    const double2 own = scores[t * stride + u];
    const bool has_label = u + 1 < columns;
    const int next = place(t + 1, u);
    return {own.x + (t + 1 < frames ? onward[next] : (has_label ? kNoPath : 0)),
            own.y + (has_label ? onward[next + 1] : kNoPath)};
  }
};

using Passed = double[2][kMostColumnsAtOnce + 1];  // to the next column, at even and odd steps

// Sweeps the block's columns from `first` on. Backward, both axes count from their ends. It gives
// the weight of the paths that leave the thread's last cell by the blank. Steps have no branch: no
// path reaches a cell before the first frame, and no frame sees what comes after the last.
template <class Math, bool kForward, bool kIsFirst>
__device__ double sweep_columns(const Lattice& lattice, int first, Passed& passed) {
  using Scores = Packed<double, 2>;
  const int lane = threadIdx.x, width = min(blockDim.x, lattice.columns - first);
  const unsigned frames = lane < width ? lattice.frames : 0;
  const int u = kForward ? first + lane : lattice.columns - 1 - first - lane;
  const int start = kForward ? 0 : lattice.frames - 1, sign = kForward ? 1 : -1;
  const int stride = sign * lattice.stride, wrap = lattice.frames * lattice.stride;
  double* const paths = (kForward ? lattice.into : lattice.onward) + u;
  const double2* next = lattice.scores + (start - sign * lane) * int64_t{lattice.stride} + u;
  // All at once, since a wait for one load is a wait for the later ones too.
  Scores ahead[kStepsAhead];
  const auto load_ahead = [&](int frame) {
#pragma unroll
    for (int i = 0; i < kStepsAhead; ++i, next = step_by(next, stride * int64_t{sizeof(double2)}))
      ahead[i] = Scores::load(unsigned(frame + i) < frames, &next->x);
  };
  load_ahead(-lane);
  int diagonal = (start + u - sign * lane) % lattice.frames * lattice.stride;
  double own = kIsFirst && lane == 0 ? 0 : kNoPath, leaving = kNoPath;
  passed[0][lane] = passed[1][lane] = kNoPath;
  __syncthreads();
  for (int before = 0; before < lattice.frames + width - 1; before += kStepsAhead) {
    Scores current[kStepsAhead];
#pragma unroll
    for (int i = 0; i < kStepsAhead; ++i) current[i] = ahead[i];
    load_ahead(before + kStepsAhead - lane);
#pragma unroll
    for (int i = 0; i < kStepsAhead; ++i) {
      const unsigned frame = before + i - lane;
      const double blank = current[i].get(0), label = current[i].get(1);
      double beside = passed[i % 2][lane];
      if (!kIsFirst && lane == 0 && frame < frames) {
        const int t = start + sign * int(frame);
        beside = kForward ? lattice.into[lattice.place(t, u - 1)] +
                                lattice.scores[t * lattice.stride + u - 1].y
                          : lattice.onward[lattice.place(t, u + 1)];
      }
      const double sum =
          kForward ? add_paths<Math>(own, beside) : add_paths<Math>(own + blank, beside + label);
      passed[1 - i % 2][lane + 1] = kForward ? sum + label : sum;
      __syncthreads();
      own = kForward ? sum + blank : sum;
      leaving = frame + 1 == frames ? own : leaving;
      Packed<double>::round(&sum).store(frame < frames, paths + diagonal);
      diagonal += stride;
      if (kForward ? diagonal == wrap : diagonal < 0) diagonal -= sign * wrap;
    }
  }
  return leaving;
}

template <class Math, bool kForward>
__device__ void sweep(const Lattice& lattice, Passed& passed, double& loss) {
  for (int first = 0; first < lattice.columns; first += blockDim.x) {
    const double leaving = first == 0
                               ? sweep_columns<Math, kForward, true>(lattice, 0, passed)
                               : sweep_columns<Math, kForward, false>(lattice, first, passed);
    if (kForward && first + threadIdx.x == lattice.columns - 1) loss = -leaving;
  }
}

template <class Math>
__global__ void __launch_bounds__(kMostColumnsAtOnce, 1)
    sweep_lattice(const TransducerProblem problem, double* paths) {
  __shared__ Passed passed;
  const int sample = blockIdx.x;
  const Lattice lattice(problem, paths, sample);
  if (lattice.frames == 0) {
    if (threadIdx.x == 0 && blockIdx.y == 0)
      problem.losses[sample] = problem.loss_without_frames(sample);
    return;
  }
  blockIdx.y == 0 ? sweep<Math, true>(lattice, passed, problem.losses[sample])
                  : sweep<Math, false>(lattice, passed, problem.losses[sample]);
}

template <class Math>
__global__ void __launch_bounds__(kMaxThreads)
    join_sweeps(const TransducerProblem problem, double* paths) {
  const int64_t index = thread_in_grid();
  if (index >= problem.grid.cells()) return;
  const ArcCell cell = problem.grid.cell(int(index));
  double2 gradient{0, 0};
  if (cell.index >= 0) {
    const Lattice lattice(problem, paths, cell.sample);
    const double2 ways = lattice.leaving(cell.frame, cell.column);
    const double into = lattice.into[lattice.place(cell.frame, cell.column)],
                 likelihood = -problem.losses[cell.sample];
    gradient = {arc_gradient<Math>(into + ways.x, likelihood),
                arc_gradient<Math>(into + ways.y, likelihood) * problem.label_factor};
  }
  reinterpret_cast<double2*>(problem.gradient)[index] = gradient;
}

template <class Math>
void sweep_and_join(const TransducerProblem& problem, double* paths, cudaStream_t stream) {
  const ArcGrid& grid = problem.grid;
  const bool saves = problem.gradient != nullptr;
  const unsigned threads = round_up(std::min(grid.columns, kMostColumnsAtOnce), kWarpSize);
  launch(sweep_lattice<Math>, {dim3(grid.batch, saves ? 2 : 1), threads, 0, stream}, problem,
         paths);
  if (saves) launch(join_sweeps<Math>, with_threads(grid.cells(), stream), problem, paths);
}

}  // namespace

void run(const TransducerProblem& problem, double* paths, cudaStream_t stream) {
  problem.is_coarse ? sweep_and_join<CoarseMath>(problem, paths, stream)
                    : sweep_and_join<ExactMath>(problem, paths, stream);
}

}  // namespace seqfuse::cuda::transducer

// Reduces a few elements of any strides to each result. There is so little to each that a thread
// takes several, and finishes them from their partials.
#include "cuda/reduce/totals.cuh"

namespace seqfuse::cuda::reduce {
namespace {

constexpr int kResults = 4;  // of a thread

struct Thin {
  int rows;
  bool is_plain;  // the result is of the accumulator type, and in the order of `kept`
  Indexer kept;
  int64_t row_bytes[kMostThinRows];  // from a result's first element to each
};

template <class T>
__device__ __noinline__ void conclude_slowly(const T* first, const Thin& thin, const Sink& sink,
                                             int64_t index, double partial, bool is_accepted) {
  TotalFor<T> total;
  if (is_accepted) total.medium = partial;
#pragma unroll 1
  for (int row = 0; row < thin.rows && !is_accepted; ++row) {
    const Accumulator<T> x = *step_by(first, thin.row_bytes[row]);
    with_reducer(sink.reduction.fold,
                 [&](auto reducer) { total.template add<decltype(reducer)>(x); });
  }
  deliver(sink, 0, index, total);
}

// Gives whether all partials may stand for their elements.
template <class Reducer, class T>
__device__ __forceinline__ bool fold_rows(const Thin& thin, const Reduction& how,
                                          const T* (&at)[kResults],
                                          Accumulator<T> (&partials)[kResults]) {
  constexpr int kRows = sizeof(T) == 8 ? 4 : 8;  // in flight
  bool has_value[kResults] = {}, are_accepted = true;
#pragma unroll 1
  for (int first = 0; first < thin.rows; first += kRows) {
    Packed<T> loads[kRows][kResults];
#pragma unroll
    for (int row = 0; row < kRows && first + row < thin.rows; ++row) {
      for (int i = 0; i < kResults; ++i) {
        loads[row][i] = Packed<T>::load(true, step_by(at[i], thin.row_bytes[first + row]));
      }
    }
#pragma unroll
    for (int row = 0; row < kRows && first + row < thin.rows; ++row) {
      for (int i = 0; i < kResults; ++i) {
        partials[i] = Reducer::join(partials[i], Reducer::term(loads[row][i].get()));
        has_value[i] |= loads[row][i].get() != 0;
      }
    }
  }
  // Zeros are common, and their squares have not underflowed.
  constexpr bool kDoubtsZero = Reducer::kFold == Fold::kSquares && !std::is_same_v<T, __half>;
  for (int i = 0; i < kResults; ++i) {
    are_accepted &= accepts<Reducer, T>(how, partials[i]) || (kDoubtsZero && !has_value[i]);
  }
  return are_accepted;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    thin_kernel(const T* input, const __grid_constant__ Thin thin,
                const __grid_constant__ Sink sink) {
  using Real = Accumulator<T>;
  await_dependency();
  const Reduction& how = sink.reduction;
  const int64_t first = int64_t(blockIdx.x) * kResults * kThreads + threadIdx.x;
  const int left = int(min(sink.results - first, int64_t{kResults * kThreads}));
  if (left <= 0) return;
  Location where[kResults];
  for (int i = 0; i < kResults; ++i) where[i].position = first + min(i * kThreads, left - 1);
  thin.kept.locate(where);
  const T* at[kResults];
  for (int i = 0; i < kResults; ++i) at[i] = input + where[i].offset;

  Real partials[kResults] = {};
  bool are_accepted;
  with_reducer(how.fold, [&](auto reducer) {
    are_accepted = fold_rows<decltype(reducer)>(thin, how, at, partials);
  });
  if (!are_accepted || !thin.is_plain) {
#pragma unroll
    for (int i = 0; i < kResults && i * kThreads < left; ++i) {
      conclude_slowly(at[i], thin, sink, first + i * kThreads, partials[i], are_accepted);
    }
    return;
  }
  Real* to = static_cast<Real*>(sink.result.data) + first;
  for (Real& partial : partials) partial *= Real(how.reciprocal);
  if (how.takes_root) {
    for (Real& partial : partials) partial = sqrt(partial);
  }
  for (int i = 0; i < kResults; ++i) {
    if (i * kThreads < left) to[i * kThreads] = partials[i];
  }
}

}  // namespace

void reduce_thin(const AxisProblem& problem, const Sink& sink, cudaStream_t stream) {
  const Dtype accumulator = problem.dtype == Dtype::kFloat64 ? Dtype::kFloat64 : Dtype::kFloat32;
  const bool is_plain = problem.result.dtype == accumulator && problem.placed.is_contiguous();
  Thin thin{int(problem.reduced.count()), is_plain, Indexer(problem.kept), {}};
  const Indexer rows(problem.reduced);
  with_dtype(problem.dtype, [&]<class T>() {
    for (int row = 0; row < thin.rows; ++row) thin.row_bytes[row] = rows.offset(row) * sizeof(T);
    const unsigned blocks = grid_size(ceil_div(sink.results, kResults * kThreads));
    launch_dependent(thin_kernel<T>, {blocks, kThreads, 0, stream},
                     static_cast<const T*>(problem.input), thin, sink);
  });
}

}  // namespace seqfuse::cuda::reduce

// Reduces one short axis or two, of any strides. There is so little to each result that a thread
// takes several, and finishes them from their partials.
#include "core/integer.h"
#include "cuda/reduce/narrow_offsets.cuh"
#include "cuda/reduce/totals.cuh"

namespace seqfuse::cuda::reduce {
namespace {

struct Thin {
  int64_t results;
  int64_t stride_bytes, carry_bytes;  // to the next row, and from past the last to the next layer
  int rows, layers;
  bool is_plain;  // the result is of the accumulator type, and in the order of `kept`
  Indexer kept;
};

template <class T>
__device__ __noinline__ void conclude_slowly(const T* input, const Thin& thin, const Sink& sink,
                                             int64_t index, Accumulator<T> partial,
                                             bool is_accepted) {
  TotalFor<T> total;
  if (is_accepted) {
    total.medium = partial;
  } else {
    const T* at = input + thin.kept.offset(index);
#pragma unroll 1
    for (int row = 1; row <= thin.rows * thin.layers; ++row) {
      with_reducer(sink.reduction.fold, [&](auto reducer) {
        total.template add<decltype(reducer)>(Packed<T>::load(true, at).get());
      });
      at = step_by(at, thin.stride_bytes + (row % thin.rows == 0 ? thin.carry_bytes : 0));
    }
  }
  store_result(sink, sink.placed.offset(index), total);
}

template <class Reducer, class T, int kResults>
__device__ __forceinline__ void fold_rows(const Thin& thin, const Reduction& how,
                                          const T* (&at)[kResults],
                                          Accumulator<T> (&partials)[kResults],
                                          bool (&is_accepted)[kResults]) {
  constexpr int kRows = kResults > 4 ? 3 : sizeof(T) == 8 ? 4 : 8;  // in flight
  bool has_value[kResults] = {};
#pragma unroll 1
  for (int left = thin.rows, layers = thin.layers;;) {
    Packed<T> loads[kRows][kResults];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row == left) break;
      for (int i = 0; i < kResults; ++i) {
        loads[row][i] = Packed<T>::load(true, at[i]);
        at[i] = step_by(at[i], thin.stride_bytes);
      }
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row == left) break;
      for (int i = 0; i < kResults; ++i) {
        partials[i] = Reducer::join(partials[i], Reducer::term(loads[row][i].get()));
        has_value[i] |= loads[row][i].get() != 0;
      }
    }
    left -= kRows;
    if (left > 0) continue;
    if (--layers == 0) break;
    left = thin.rows;
    for (const T*& own : at) own = step_by(own, thin.carry_bytes);
  }
  // Zeros are common, and their squares have not underflowed.
  constexpr bool kDoubtsZero = Reducer::kFold == Fold::kSquares && !std::is_same_v<T, __half>;
  for (int i = 0; i < kResults; ++i) {
    is_accepted[i] = accepts<Reducer, T>(how, partials[i]) || (kDoubtsZero && !has_value[i]);
  }
}

// A thread takes kResults results.
template <class T, int kResults>
__global__ void __launch_bounds__(kThreads, 4)
    thin_kernel(const T* input, const __grid_constant__ Thin thin,
                const __grid_constant__ Sink sink) {
  using Real = Accumulator<T>;
  await_dependency();
  const Reduction& how = sink.reduction;
  const int64_t first = int64_t(blockIdx.x) * kResults * kThreads + threadIdx.x;
  const int left = int(min(thin.results - first, int64_t{kResults * kThreads}));
  if (left <= 0) return;
  const auto index = [&](int i) { return first + min(i * kThreads, left - 1); };
  const T* at[kResults];
  if constexpr (kResults > 4) {
    uint32_t offsets[kResults];
    for (int i = 0; i < kResults; ++i) offsets[i] = uint32_t(index(i));
    narrow_offsets(thin.kept, offsets);
    for (int i = 0; i < kResults; ++i) at[i] = input + offsets[i];
  } else {
    Location where[kResults];
    for (int i = 0; i < kResults; ++i) where[i].position = index(i);
    thin.kept.locate(where);
    for (int i = 0; i < kResults; ++i) at[i] = input + where[i].offset;
  }

  Real partials[kResults] = {};
  bool is_accepted[kResults];
  with_reducer(how.fold, [&](auto reducer) {
    fold_rows<decltype(reducer)>(thin, how, at, partials, is_accepted);
  });
  bool is_plain = thin.is_plain;
  for (const bool accepted : is_accepted) is_plain &= accepted;
  Real* to = static_cast<Real*>(sink.result.data) + first;
  if (is_plain) {
    const Real reciprocal = Real(how.reciprocal);
    for (int i = 0; i < kResults; ++i) partials[i] *= reciprocal;
    if (how.takes_root) {
      for (int i = 0; i < kResults; ++i) partials[i] = sqrt(partials[i]);
    }
    for (int i = 0; i < kResults; ++i) {
      if (i * kThreads < left) to[i * kThreads] = partials[i];
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kResults; ++i) {
    if (i * kThreads >= left) break;
    conclude_slowly(input, thin, sink, first + i * kThreads, partials[i], is_accepted[i]);
  }
}

}  // namespace

void reduce_thin(const AxisProblem& problem, const Plan& plan, const Sink& sink,
                 cudaStream_t stream) {
  const Dtype accumulator = problem.dtype == Dtype::kFloat64 ? Dtype::kFloat64 : Dtype::kFloat32;
  const Axes& reduced = problem.reduced;
  const int longer = reduced[1].size > reduced[0].size ? 1 : 0,
            bytes = seqfuse::size_of(problem.dtype);
  const Axis rows = reduced[longer], layers = reduced[1 - longer];
  const Thin thin{problem.kept.count(),
                  rows.stride * bytes,
                  (layers.stride - rows.size * rows.stride) * bytes,
                  int(rows.size),
                  int(layers.size),
                  problem.result.dtype == accumulator && problem.placed.is_contiguous(),
                  Indexer(problem.kept)};
  with_dtype(problem.dtype, [&]<class T>() {
    constexpr int kFew = 4, kMany = sizeof(T) == 2 ? 8 : kFew;
    const unsigned blocks =
        grid_size(ceil_div(thin.results, (plan.has_many ? kMany : kFew) * kThreads));
    launch_dependent(plan.has_many ? thin_kernel<T, kMany> : thin_kernel<T, kFew>,
                     {blocks, kThreads, 0, stream}, static_cast<const T*>(problem.input), thin,
                     sink);
  });
}

}  // namespace seqfuse::cuda::reduce

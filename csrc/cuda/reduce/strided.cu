// Reduces element by element: inputs without a contiguous axis, norms of untuned orders, and the
// totals of a first pass.
#include "cuda/reduce/totals.cuh"

namespace seqfuse::cuda::reduce {
namespace {

template <class T, class Total, class Add>
__device__ __forceinline__ void walk_elements(const T* input, const Walk& walk, const Sink& sink,
                                              Add add) {
  Total total;
  if (walk.slot() < walk.slot_count) {
    const T* base = input + walk.slots.offset(walk.slot());
    walk.for_each_batch([&](const Location(&steps)[kBatch], int count) {
      T batch[kBatch];
      for (int i = 0; i < kBatch; ++i) batch[i] = i < count ? base[steps[i].offset] : T{};
      add(total, batch);
    });
  }
  walk.conclude(sink, total);
}

template <class T>
__global__ void __launch_bounds__(kMostThreads)
    strided_kernel(const T* input, const __grid_constant__ Walk walk,
                   const __grid_constant__ Sink sink) {
  announce_merge(sink);
  walk_elements<T, TotalFor<T>>(input, walk, sink, [&](auto& total, const T(&batch)[kBatch]) {
    with_reducer(sink.reduction.fold, [&](auto reducer) {
      add_batch<decltype(reducer), T, kBatch>(sink.reduction, total,
                                              [&](int i) { return batch[i]; });
    });
  });
}

template <class Total>
__global__ void __launch_bounds__(kMostThreads)
    merge_kernel(const Total* totals, const __grid_constant__ Walk walk,
                 const __grid_constant__ Sink sink) {
  await_dependency();
  walk_elements<Total, Total>(totals, walk, sink, [&](Total& total, const Total(&batch)[kBatch]) {
    for (const Total& other : batch) total.merge(sink.reduction, other);
  });
}

__global__ void __launch_bounds__(kMostThreads)
    powers_kernel(const void* input, const Dtype dtype, const __grid_constant__ Walk walk,
                  const __grid_constant__ Sink sink) {
  announce_merge(sink);
  PowerTotal total;
  if (walk.slot() < walk.slot_count) {
    const int64_t base = walk.slots.offset(walk.slot());
#pragma unroll 1
    for (int64_t step = int64_t(blockIdx.y) * walk.lanes + walk.lane(); step < walk.step_count;
         step += int64_t(gridDim.y) * walk.lanes) {
      total.add(sink.reduction, load_as<double>(input, dtype, base + walk.steps.offset(step)));
    }
  }
  walk.conclude(sink, total);
}

}  // namespace

void reduce_strided(const AxisProblem& problem, const Plan& plan, const Sink& sink,
                    cudaStream_t stream) {
  const Launch how = launch_of(plan.pass, stream);
  if (problem.reduction.fold == Fold::kPowers) {
    return launch(powers_kernel, how, problem.input, problem.dtype, Walk(plan.pass), sink);
  }
  with_dtype(problem.dtype, [&]<class T>() {
    launch(strided_kernel<T>, how, static_cast<const T*>(problem.input), Walk(plan.pass), sink);
  });
}

void merge_totals(TotalKind kind, const Pass& pass, const Sink& sink, cudaStream_t stream) {
  Sink last = sink;
  last.totals = nullptr;
  const auto merge = [&]<class Total>(const Total* totals) {
    launch_dependent(merge_kernel<Total>, launch_of(pass, stream), totals, Walk(pass), last);
  };
  if (kind == TotalKind::kNarrow) return merge(static_cast<const NarrowTotal*>(sink.totals));
  if (kind == TotalKind::kWide) return merge(static_cast<const WideTotal*>(sink.totals));
  merge(static_cast<const PowerTotal*>(sink.totals));
}

}  // namespace seqfuse::cuda::reduce

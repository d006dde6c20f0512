// Reductions along axes whose threads share a Partition, and the second pass of every reduction.
#include "cuda/common/occupancy.cuh"
#include "cuda/reduce/walk.cuh"
#include "cuda/reduce/words.cuh"

namespace seqfuse::cuda::reduce {
namespace {

// Contiguous runs, such as a whole tensor or its last axis, in words.
template <class T>
__global__ void __launch_bounds__(kMostThreads)
    rows_kernel(const T* input, const int64_t ragged_run, const __grid_constant__ Walk walk,
                const __grid_constant__ Sink sink) {
  begin_pass(sink);
  const T* base = input + walk.slots.offset(walk.slot());
  int64_t word_count = walk.step_count;
  Packed<T> loose[kLooseElements / kFewestRaggedLanes] = {};
  if (ragged_run > 0) {
    const Cut<T> cut(base, ragged_run);
    const bool has_loose = blockIdx.y == 0 && walk.slot() < walk.slot_count;
    for (int i = 0; i < int(std::size(loose)); ++i) {
      const int64_t at = cut.loose(walk.lane() + i * walk.lanes());
      loose[i] = Packed<T>::load(has_loose && at < ragged_run, base + at);
    }
    base += cut.head;
    word_count = cut.words;
  }
  TotalFor<T> total;
  walk.for_each_batch<kBatch>(word_count, [&](const auto& steps, int count, int64_t /*index*/) {
    Word<T> words[kBatch];
    for (int i = 0; i < kBatch; ++i) words[i] = Word<T>::load(i < count, base + steps[i].offset);
    add_loads(sink.reduction, total, words);
  });
  if (ragged_run > 0 && walk.lane() < kLooseElements) add_loads(sink.reduction, total, loose);
  walk.conclude<kMostThreads>(sink, total);
}

// Element by element: columns, inputs without a contiguous axis, and norms of untuned orders. A
// slot is kEach results.
template <class T, class Total, int kEach = 1>
__global__ void __launch_bounds__(
    kThreads, blocks_that_fit(kThreads, resident_strided(sizeof(T), kEach > 1 || kIsPower<Total>)))
    strided_kernel(const T* input, const Stripe stripe, const __grid_constant__ Walk walk,
                   const __grid_constant__ Sink sink) {
  begin_pass(sink);
  const T* base = input + walk.slots.offset(walk.slot());
  Total totals[kEach];
  walk.for_each_batch<1>(walk.step_count, [&](const auto& step, int /*count*/, int64_t index) {
    const int count =
        stripe.items + ((stripe.is_on_slowest ? index : step[0].position) < stripe.longer);
    const T* at = base + step[0].offset;
    Packed<T> loads[kStripe] = {};
    for (int i = 0; i < kStripe; ++i, at = step_by(at, stripe.spacing_bytes)) {
      load_if<kEach * sizeof(T)>(i < count, loads[i].words, at);
    }
#pragma unroll
    for (Total& total : totals) {
      add_loads(sink.reduction, total, loads, count);
      for (Packed<T>& pair : loads) pair.words[0] >>= 16;  // on to the second of each
    }
  });
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (i > 0) __syncthreads();  // for the shared memory of the merge
    walk.conclude<kThreads>(sink, totals[i], kEach, i);
  }
}

template <class Total>
__global__ void __launch_bounds__(kMostThreads)
    merge_kernel(const Total* totals, const __grid_constant__ Walk walk,
                 const __grid_constant__ Sink sink) {
  await_dependency();
  Total total;
  walk.for_each_batch<kBatch>(
      walk.step_count, [&](const auto& steps, int count, int64_t /*index*/) {
        Total others[kBatch];
        for (int i = 0; i < kBatch; ++i) {
          others[i] = i < count ? totals[walk.slot() + steps[i].offset] : Total{};
        }
        for (const Total& other : others) total.merge(sink.reduction, other);
      });
  walk.conclude<kMostThreads>(sink, total);
}

}  // namespace

void reduce_axes(const AxisProblem& problem, const Plan& plan, const Sink& sink,
                 cudaStream_t stream) {
  if (plan.strategy == Strategy::kThin) return reduce_thin(problem, sink, stream);
  with_dtype(problem.dtype, [&]<class T>() {
    const auto run = [&](auto kernel, const auto& layout) {
      launch_dependent(kernel, launch_of(plan.partition, stream),
                       static_cast<const T*>(problem.input), layout, Walk(plan.partition), sink);
    };
    if (plan.strategy == Strategy::kRows) return run(rows_kernel<T>, plan.ragged_run);
    if (problem.reduction.fold == Fold::kPowers) {
      return run(strided_kernel<T, PowerTotal>, plan.stripe);
    }
    constexpr int kPair = sizeof(T) == 2 ? 2 : 1;
    run(plan.has_pairs ? strided_kernel<T, TotalFor<T>, kPair> : strided_kernel<T, TotalFor<T>>,
        plan.stripe);
  });
}

void merge_totals(Dtype dtype, const Partition& partition, Sink sink, cudaStream_t stream) {
  void* totals = std::exchange(sink.totals, nullptr);
  with_total(sink.reduction, dtype, [&]<class Total>(Total) {
    launch_dependent(merge_kernel<Total>, launch_of(partition, stream), static_cast<Total*>(totals),
                     Walk(partition), sink);
  });
}

}  // namespace seqfuse::cuda::reduce

// Reduces across rows of whole, aligned words: a thread keeps a total for each column of one word.
#include "cuda/reduce/walk.cuh"
#include "cuda/reduce/words.cuh"

namespace seqfuse::cuda::reduce {
namespace {

constexpr int kPitch = kThreads + 2;  // of the totals in shared memory, against bank conflicts

// `shared` is (column of the word, lane, slot). All threads merge lanes until few are left; the
// last round then leaves neighbouring results with neighbouring threads.
template <int kColumns, class Total>
__device__ __forceinline__ void conclude_columns(Total* shared, const Walk& walk,
                                                 const Sink& sink) {
  const int slots = blockDim.x;
  int lanes = blockDim.y;
  while (lanes > 2 * kColumns) {
    const int left = lanes / kColumns, lane = threadIdx.y / kColumns;
    if (lane < left) {
      Total* own = shared + threadIdx.y % kColumns * kPitch + threadIdx.x;
      Total total = own[lane * slots];
      for (int other = lane + left; other < lanes; other += left) {
        total.merge(sink.reduction, own[other * slots]);
      }
      own[lane * slots] = total;
    }
    lanes = left;
    __syncthreads();
  }
  const int64_t first_slot = int64_t(blockIdx.x) * slots;
  const int results = int(min(walk.slot_count - first_slot, int64_t{slots})) * kColumns;
#pragma unroll 1
  for (int index = threadIdx.y * slots + threadIdx.x; index < results;
       index += slots * blockDim.y) {
    const Total* own = shared + index % kColumns * kPitch + index / kColumns;
    Total total = own[0];
    for (int lane = 1; lane < lanes; ++lane) total.merge(sink.reduction, own[lane * slots]);
    deliver(sink, blockIdx.y, first_slot * kColumns + index, total);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    columns_kernel(const T* input, const __grid_constant__ Walk walk,
                   const __grid_constant__ Sink sink) {
  begin_pass(sink);
  constexpr int kColumns = kWidth<T>;
  TotalFor<T> totals[kColumns];
  const int64_t slot = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (slot < walk.slot_count) {
    const T* base = input + walk.slots.offset(slot);
    walk.for_each_batch<kBatch>(
        walk.step_count, [&](const Location(&steps)[kBatch], int count, int64_t /*index*/) {
          Word<T> words[kBatch];
          for (int i = 0; i < kBatch; ++i)
            words[i] = Word<T>::load(i < count, base + steps[i].offset);
          with_reducer(sink.reduction.fold, [&](auto reducer) {
#pragma unroll
            for (int c = 0; c < kColumns; ++c) {
              add_batch<decltype(reducer), T, kBatch>(sink.reduction, totals[c],
                                                      [&](int i) { return words[i].get(c); });
            }
          });
        });
  }
  auto* shared = shared_totals<TotalFor<T>, kColumns * kPitch>();
  for (int c = 0; c < kColumns; ++c) {
    shared[c * kPitch + threadIdx.y * blockDim.x + threadIdx.x] = totals[c];
  }
  __syncthreads();
  conclude_columns<kColumns>(shared, walk, sink);
}

}  // namespace

void reduce_columns(const AxisProblem& problem, const Plan& plan, const Sink& sink,
                    cudaStream_t stream) {
  with_dtype(problem.dtype, [&]<class T>() {
    launch_dependent(columns_kernel<T>, launch_of(plan.pass, stream),
                     static_cast<const T*>(problem.input), Walk(plan.pass), sink);
  });
}

}  // namespace seqfuse::cuda::reduce

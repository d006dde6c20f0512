// Reduces contiguous runs, such as a whole tensor or its last axis. A run of any alignment is read
// as the aligned words that cover it, less the bytes of its neighbours.
#include "cuda/common/ptx_cluster.cuh"
#include "cuda/reduce/walk.cuh"
#include "cuda/reduce/words.cuh"

namespace seqfuse::cuda::reduce {
namespace {

struct Rows {
  Span input;
  int64_t run_bytes;
  bool is_aligned, is_cluster;
};

// Zeroes all but the bytes from `begin` up to `end`.
__device__ __forceinline__ void keep_bytes(uint32_t (&parts)[4], int begin, int end) {
  for (int i = 0; i < 4; ++i) {
    parts[i] &= __funnelshift_lc(0, ~0u, max(begin - 4 * i, 0) * 8) &
                __funnelshift_rc(~0u, 0, max(4 * i + 4 - end, 0) * 8);
  }
}

template <class T>
__device__ __forceinline__ void load_ragged(const Rows& rows, const T* base,
                                            const Location (&steps)[kBatch], int count,
                                            Word<T> (&words)[kBatch]) {
  const char* at[kBatch];
  int begin[kBatch], end[kBatch];  // the run's part of each word
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int shift = misalignment(base + steps[i].offset);
    const int64_t left = rows.run_bytes + shift - steps[i].position * kWordBytes;
    at[i] = reinterpret_cast<const char*>(base + steps[i].offset) - shift;
    begin[i] = steps[i].position == 0 ? shift : 0;
    end[i] = i < count ? int(min(left, int64_t{kWordBytes})) : 0;
    words[i] = Word<T>::load(end[i] > 0 && rows.input.holds(at[i], kWordBytes),
                             reinterpret_cast<const T*>(at[i]));
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (end[i] <= 0 || end[i] - begin[i] == kWordBytes) continue;
    if (!rows.input.holds(at[i], kWordBytes)) words[i] = as_word<T>(load_edge(at[i], rows.input));
    keep_bytes(words[i].words, begin[i], end[i]);
  }
}

// Merges the totals of a cluster, of 32 or 64 warps, into its first thread.
template <class Total>
__device__ __forceinline__ void merge_in_cluster([[maybe_unused]] const Reduction& how,
                                                 [[maybe_unused]] Total& total) {
#if __CUDA_ARCH__ >= 900
  Total* all = shared_totals<Total, 2 * kWarpSize>();
  const unsigned warps = blockDim.x / kWarpSize;
  merge_in_warp(how, total, kWarpSize);
  __cluster_barrier_wait();  // for the kernel's arrival: the first block has started
  if (threadIdx.x % kWarpSize == 0) {
    Total* own = all + blockIdx.y * warps + threadIdx.x / kWarpSize;
    *static_cast<Total*>(__cluster_map_shared_rank(own, 0)) = total;
  }
  sync_cluster();
  if (blockIdx.y != 0 || threadIdx.x >= kWarpSize) return;
  total = all[threadIdx.x];
  if (gridDim.y * warps > kWarpSize) total.merge(how, all[kWarpSize + threadIdx.x]);
  merge_in_warp(how, total, kWarpSize);
#endif
}

template <class T>
__global__ void __launch_bounds__(kMostThreads)
    rows_kernel(const Rows rows, const __grid_constant__ Walk walk,
                const __grid_constant__ Sink sink) {
  begin_pass(sink);
#if __CUDA_ARCH__ >= 900
  if (rows.is_cluster) __cluster_barrier_arrive_relaxed();
#endif
  const int64_t slot = int64_t(blockIdx.x) * blockDim.y + threadIdx.y;
  TotalFor<T> total;
  if (slot < walk.slot_count) {
    const T* base = reinterpret_cast<const T*>(rows.input.begin) + walk.slots.offset(slot);
    walk.for_each_batch<kBatch>([&](const Location(&steps)[kBatch], int count, int64_t /*index*/) {
      Word<T> words[kBatch];
      if (rows.is_aligned) {
        for (int i = 0; i < kBatch; ++i)
          words[i] = Word<T>::load(i < count, base + steps[i].offset);
      } else {
        load_ragged(rows, base, steps, count, words);
      }
      add_loads(sink.reduction, total, words);
    });
  }
  if (rows.is_cluster) {
    merge_in_cluster(sink.reduction, total);
    if (blockIdx.y != 0) return;
  } else {
    merge_along_x(sink.reduction, total);
  }
  if (threadIdx.x == 0 && slot < walk.slot_count) deliver(sink, blockIdx.y, slot, total);
}

}  // namespace

void reduce_rows(const AxisProblem& problem, const Plan& plan, const Sink& sink,
                 cudaStream_t stream) {
  const Rows rows{span_of(problem), problem.reduced[0].size * seqfuse::size_of(problem.dtype),
                  plan.is_aligned, plan.pass.is_cluster};
  const auto kernel = with_dtype(problem.dtype, [&]<class T>() { return &rows_kernel<T>; });
  const Launch how = launch_of(plan.pass, stream);
  if (rows.is_cluster) return launch_dependent<true>(kernel, how, rows, Walk(plan.pass), sink);
  launch_dependent(kernel, how, rows, Walk(plan.pass), sink);
}

}  // namespace seqfuse::cuda::reduce

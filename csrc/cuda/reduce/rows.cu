// Reduces contiguous runs, such as a whole tensor or its last axis. A run of any alignment is read
// as the aligned words that cover it, less the bytes of its neighbours.
#include "cuda/reduce/words.cuh"

namespace seqfuse::cuda::reduce {
namespace {

struct Rows {
  Span input;
  int64_t run_bytes;
  bool is_aligned;
};

// Zeroes all but the bytes from `begin` up to `end`.
__device__ __forceinline__ uint4 keep_bytes(uint4 word, int begin, int end) {
  const auto mask = [&](int first) {
    return __funnelshift_lc(0, ~0u, max(begin - first, 0) * 8) &
           __funnelshift_rc(~0u, 0, max(first + 4 - end, 0) * 8);
  };
  return {word.x & mask(0), word.y & mask(4), word.z & mask(8), word.w & mask(12)};
}

template <class T>
__device__ __forceinline__ void load_ragged(const Rows& rows, const T* base,
                                            const Location (&steps)[kBatch], int count,
                                            uint4 (&words)[kBatch]) {
  const char* at[kBatch];
  int begin[kBatch], end[kBatch];  // the run's part of each word
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int shift = misalignment(base + steps[i].offset);
    const int64_t left = rows.run_bytes + shift - steps[i].position * kWordBytes;
    at[i] = reinterpret_cast<const char*>(base + steps[i].offset) - shift;
    begin[i] = steps[i].position == 0 ? shift : 0;
    end[i] = i < count ? int(min(left, int64_t{kWordBytes})) : 0;
    words[i] = load_word(at[i], end[i] > 0 && rows.input.holds(at[i], kWordBytes));
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (end[i] <= 0 || end[i] - begin[i] == kWordBytes) continue;
    if (!rows.input.holds(at[i], kWordBytes)) words[i] = load_edge(at[i], rows.input);
    words[i] = keep_bytes(words[i], begin[i], end[i]);
  }
}

template <class T>
__global__ void __launch_bounds__(kMostThreads)
    rows_kernel(const Rows rows, const __grid_constant__ Walk walk,
                const __grid_constant__ Sink sink) {
  announce_merge(sink);
  TotalFor<T> total;
  if (walk.slot() < walk.slot_count) {
    const T* base = reinterpret_cast<const T*>(rows.input.begin) + walk.slots.offset(walk.slot());
    walk.for_each_batch([&](const Location(&steps)[kBatch], int count) {
      uint4 words[kBatch];
      if (rows.is_aligned) {
        for (int i = 0; i < kBatch; ++i) words[i] = load_word(base + steps[i].offset, i < count);
      } else {
        load_ragged(rows, base, steps, count, words);
      }
      add_words<T>(sink.reduction, total, words);
    });
  }
  walk.conclude(sink, total);
}

}  // namespace

void reduce_rows(const AxisProblem& problem, const Plan& plan, const Sink& sink,
                 cudaStream_t stream) {
  with_dtype(problem.dtype, [&]<class T>() {
    const Rows rows{span_of(problem), plan.run * int64_t(sizeof(T)), plan.is_aligned};
    launch(rows_kernel<T>, launch_of(plan.pass, stream), rows, Walk(plan.pass), sink);
  });
}

}  // namespace seqfuse::cuda::reduce

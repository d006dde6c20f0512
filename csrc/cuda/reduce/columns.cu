// Reduces across rows: a thread keeps a total for each column of one word. A word of any alignment
// is cut from the two aligned ones around it.
#include "cuda/reduce/words.cuh"

namespace seqfuse::cuda::reduce {
namespace {

constexpr int kPitch = kThreads + 2;  // of the totals in shared memory, against bank conflicts

struct Columns {
  Span input;
  int64_t run, last_run;
  int64_t last_position;  // along the steps' fastest axis, where rows have `last_run` columns
  bool is_aligned;
};

// The 16 bytes that start `shift` bytes into `low`.
__device__ __forceinline__ uint4 shifted(uint4 low, uint4 high, int shift) {
  uint32_t parts[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  for (int i = 0; i < 6; ++i) parts[i] = shift & 8 ? parts[i + 2] : parts[i];
  for (int i = 0; i < 5; ++i) parts[i] = shift & 4 ? parts[i + 1] : parts[i];
  for (int i = 0; i < 4; ++i) parts[i] = __funnelshift_r(parts[i], parts[i + 1], shift * 8);
  return {parts[0], parts[1], parts[2], parts[3]};
}

// `last_bytes` of a word in a last row belong to it. Columns past `run` are read, but not stored.
template <class T>
__device__ __forceinline__ void load_rows(const Columns& columns, const T* base, int last_bytes,
                                          const Location (&steps)[kBatch], int count,
                                          uint4 (&words)[kBatch]) {
  const char* at[kBatch];
  bool is_short[kBatch], is_plain[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    at[i] = reinterpret_cast<const char*>(base + steps[i].offset);
    is_short[i] = last_bytes < kWordBytes && steps[i].position == columns.last_position;
    is_plain[i] = i < count && !is_short[i];
  }
  if (columns.is_aligned) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      is_plain[i] = is_plain[i] && at[i] + kWordBytes <= columns.input.end;
      words[i] = load_word(at[i], is_plain[i]);
    }
  } else {
    uint4 next[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const char* aligned = at[i] - misalignment(at[i]);
      is_plain[i] = is_plain[i] && columns.input.holds(aligned, 2 * kWordBytes);
      words[i] = load_word(aligned, is_plain[i]);
      next[i] = load_word(aligned + kWordBytes, is_plain[i]);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) words[i] = shifted(words[i], next[i], misalignment(at[i]));
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (i >= count || is_plain[i]) continue;
    words[i] = load_edge(at[i], {at[i], is_short[i] ? at[i] + last_bytes : columns.input.end});
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    columns_kernel(const Columns columns, const __grid_constant__ Walk walk,
                   const __grid_constant__ Sink sink) {
  using Total = TotalFor<T>;
  constexpr int kColumns = kWidth<T>;
  __shared__ double storage[kColumns * kPitch * sizeof(Total) / sizeof(double)];
  __shared__ int64_t first_result[kThreads];  // of each slot
  __shared__ int result_count[kThreads];
  const Reduction& how = sink.reduction;
  announce_merge(sink);

  Total totals[kColumns];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int64_t slot = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (slot < walk.slot_count) {
    const Location where = walk.slots.locate(slot);
    const int64_t column = where.position * kColumns;
    if (threadIdx.y == 0) {
      const int64_t row = walk.slots.slowest == 0 ? 0 : walk.slots.levels[0].divide(slot);
      first_result[thread] = row * columns.run + column;
      result_count[thread] = int(min(columns.run - column, int64_t{kColumns}));
    }
    const int64_t left = columns.last_run == columns.run ? kColumns : columns.last_run - column;
    const int last_bytes = int(max(min(left, int64_t{kColumns}), int64_t{0}) * sizeof(T));
    const T* base = reinterpret_cast<const T*>(columns.input.begin) + where.offset;
    walk.for_each_batch([&](const Location(&steps)[kBatch], int count) {
      uint4 words[kBatch];
      load_rows(columns, base, last_bytes, steps, count, words);
      with_reducer(how.fold, [&](auto reducer) {
#pragma unroll
        for (int c = 0; c < kColumns; ++c) {
          add_batch<decltype(reducer), T, kBatch>(
              how, totals[c], [&](int i) { return element_of<T>(words[i], c); });
        }
      });
    });
  } else if (threadIdx.y == 0) {
    result_count[thread] = 0;
  }

  // (column of the word, lane, slot). Lanes are merged `factor` at a time, by all threads, and the
  // last round leaves neighbouring results with neighbouring threads.
  Total* shared = reinterpret_cast<Total*>(storage);
  for (int c = 0; c < kColumns; ++c) shared[c * kPitch + thread] = totals[c];
  __syncthreads();
  const int slots = blockDim.x, threads = blockDim.x * blockDim.y;
  int lanes = blockDim.y;
  while (lanes > 2 * kColumns) {
    const int left = lanes / kColumns, c = threadIdx.y % kColumns, lane = threadIdx.y / kColumns;
    if (lane < left) {
      Total* own = shared + c * kPitch + threadIdx.x;
      Total total = own[lane * slots];
      for (int other = lane + left; other < lanes; other += left)
        total.merge(how, own[other * slots]);
      own[lane * slots] = total;
    }
    lanes = left;
    __syncthreads();
  }
#pragma unroll 1
  for (int index = thread; index < slots * kColumns; index += threads) {
    const int owner = index / kColumns, c = index % kColumns;
    if (c >= result_count[owner]) continue;
    const Total* own = shared + c * kPitch + owner;
    Total total = own[0];
    for (int lane = 1; lane < lanes; ++lane) total.merge(how, own[lane * slots]);
    deliver(sink, blockIdx.y, first_result[owner] + c, total);
  }
}

}  // namespace

void reduce_columns(const AxisProblem& problem, const Plan& plan, const Sink& sink,
                    cudaStream_t stream) {
  const Columns columns{span_of(problem), plan.run, plan.last_run, plan.pass.steps[0].size - 1,
                        plan.is_aligned};
  with_dtype(problem.dtype, [&]<class T>() {
    launch(columns_kernel<T>, launch_of(plan.pass, stream), columns, Walk(plan.pass), sink);
  });
}

}  // namespace seqfuse::cuda::reduce

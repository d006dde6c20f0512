// Reduces the middle axis of a dense (A, R, C) whose slabs of R·C are small. A block copies several
// slabs to shared memory in whole words, where any order of reading them is cheap.
#include "core/integer.h"
#include "cuda/reduce/words.cuh"

namespace seqfuse::cuda::reduce {
namespace {

// Copies the aligned words that cover `bytes` bytes at `from`, and gives where those bytes begin.
__device__ __forceinline__ const char* stage(const char* from, int bytes, const Span& input) {
  extern __shared__ uint4 tile[];
  const int shift = misalignment(from), count = ceil_div(shift + bytes, kWordBytes);
  const char* aligned = from - shift;
  const int first_whole = aligned < input.begin;
  const int end_whole = max(count - (aligned + count * kWordBytes > input.end), first_whole);
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kBatch * kThreads) {
    Word<float> words[kBatch];
    bool is_whole[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int word = first + i * kThreads;
      is_whole[i] = word >= first_whole && word < end_whole;
      words[i] = Word<float>::load(is_whole[i], reinterpret_cast<const float*>(aligned) + 4 * word);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (is_whole[i]) tile[first + i * kThreads] = as_bits(words[i]);
    }
  }
  // Only the tensor's own first and last word can reach outside it.
  const int edge = threadIdx.x == 0 ? first_whole - 1 : end_whole;
  if (threadIdx.x < 2 && edge >= 0 && edge < count) {
    tile[edge] = load_edge(aligned + edge * kWordBytes, input);
  }
  __syncthreads();
  return reinterpret_cast<const char*>(tile) + shift;
}

// `by_columns` is 2^31 / C, rounded up.
template <class T>
__global__ void __launch_bounds__(kThreads, 6)
    slabs_kernel(const Span input, const Slabs slabs, const uint32_t by_columns,
                 const __grid_constant__ Sink sink) {
  await_dependency();
  const Reduction& how = sink.reduction;
  const int64_t first_slab = int64_t(blockIdx.x) * slabs.per_block;
  const int count = int(min(int64_t{slabs.per_block}, slabs.count - first_slab));
  const int size = slabs.rows * slabs.columns, results = count * slabs.columns;
  const T* tile = reinterpret_cast<const T*>(
      stage(input.begin + first_slab * size * sizeof(T), count * size * sizeof(T), input));

  const int lane_bits = __ffs(slabs.lanes) - 1, lane = threadIdx.x & (slabs.lanes - 1);
  const int stride = slabs.lanes * slabs.columns;  // between a lane's elements
  const int64_t first_result = first_slab * slabs.columns;
  with_reducer(how.fold, [&](auto reducer) {
#pragma unroll 1
    for (int first = 0; first < results; first += kThreads >> lane_bits) {
      const int result = first + (threadIdx.x >> lane_bits);
      const int slab = __umulhi(2 * result, by_columns);
      const T* column = tile + result + slab * (size - slabs.columns);
      const int skew =
          ((slab * slabs.skew >> 7) * slabs.skew_rows & slabs.skew_mask) * slabs.columns;
      TotalFor<T> total;
#pragma unroll 1
      for (int at = result < results ? lane * slabs.columns : size; at < size;
           at += kBatch * stride) {
        T batch[kBatch];
        for (int i = 0; i < kBatch; ++i) {
          const unsigned skewed = at + i * stride + skew;
          batch[i] = at + i * stride < size ? column[min(skewed, skewed - size)] : T{};  // wraps
        }
        add_batch<decltype(reducer), T, kBatch>(how, total,
                                                [&](int i) { return Accumulator<T>(batch[i]); });
      }
      merge_in_warp(how, total, slabs.lanes);
      if (lane == 0 && result < results) store_result(sink, first_result + result, total);
    }
  });
}

}  // namespace

void reduce_slabs(const AxisProblem& problem, const Plan& plan, const Sink& sink,
                  cudaStream_t stream) {
  const Slabs& slabs = plan.slabs;
  const unsigned blocks = grid_size(ceil_div(slabs.count, slabs.per_block));
  const auto by_columns = uint32_t(ceil_div(int64_t{1} << 31, slabs.columns));
  const auto* begin = static_cast<const char*>(problem.input);
  const size_t slab_bytes = slabs.rows * slabs.columns * seqfuse::size_of(problem.dtype);
  const size_t tile = slabs.per_block * slab_bytes;
  with_dtype(problem.dtype, [&]<class T>() {
    launch_dependent(slabs_kernel<T>, {blocks, kThreads, tile + 2 * kWordBytes, stream},
                     Span{begin, begin + slabs.count * slab_bytes}, slabs, by_columns, sink);
  });
}

}  // namespace seqfuse::cuda::reduce

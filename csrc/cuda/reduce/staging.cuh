// Tiles that go through shared memory: copied in whole aligned words, wherever their rows begin,
// and then read element by element, in any order.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/reduce/words.cuh"

namespace seqfuse::cuda::reduce {

// Where the byte at `from` is staged. Both places are aligned alike.
__device__ __forceinline__ char* tile_for(const char* from) {
  extern __shared__ uint4 tile[];
  return reinterpret_cast<char*>(tile) + misalignment(from);
}

// Starts to copy an aligned word. Only the input's first and last can reach outside it.
__device__ __forceinline__ void stage_word(char* to, const char* from, const Span& input) {
  if (input.holds(from, kWordBytes)) return __pipeline_memcpy_async(to, from, kWordBytes);
  *reinterpret_cast<uint4*>(to) = load_edge(from, input);
}

// The same for the words that cover `bytes` bytes, shared among `threads` threads.
__device__ __forceinline__ void stage_run(const char* from, int bytes, const Span& input,
                                          int thread, int threads) {
  char* to = tile_for(from);
#pragma unroll 1
  for (int at = thread * kWordBytes - misalignment(from); at < bytes; at += threads * kWordBytes) {
    stage_word(to + at, from + at, input);
  }
}

// The whole block calls it.
__device__ __forceinline__ void await_tile() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
}

template <class Reducer, class T, int N, class Next>
__device__ __forceinline__ void fold_next(Accumulator<T>& partial, Next& next) {
  T elements[N];
  for (T& element : elements) element = next();
  auto folded = Reducer::term(Accumulator<T>(elements[0]));
  for (int i = 1; i < N; ++i) {
    folded = Reducer::join(folded, Reducer::term(Accumulator<T>(elements[i])));
  }
  partial = Reducer::join(partial, folded);
}

// Adds the `count` elements that calls of `next` give. A copy of it gives the same ones again.
template <class Reducer, class T, class Next>
__device__ __forceinline__ void add_staged(const Reduction& how, TotalFor<T>& total, int count,
                                           Next next) {
  constexpr int kMostInPartial = 128;
#pragma unroll 1
  for (; count > 0; count -= kMostInPartial) {
    const int size = min(count, kMostInPartial);
    Next again = next;
    Accumulator<T> partial = 0;
#pragma unroll 1
    for (int left = size; left >= 8; left -= 8) fold_next<Reducer, T, 8>(partial, next);
    if (size & 4) fold_next<Reducer, T, 4>(partial, next);
    if (size & 2) fold_next<Reducer, T, 2>(partial, next);
    if (size & 1) fold_next<Reducer, T, 1>(partial, next);
    if (accepts<Reducer, T>(how, partial)) {
      total.medium = Reducer::join(total.medium, double(partial));
      continue;
    }
#pragma unroll 1
    for (int i = 0; i < size; ++i) total.template add<Reducer>(Accumulator<T>(again()));
  }
}

inline Span span_of(const AxisProblem& problem) {
  const auto* begin = static_cast<const char*>(problem.input);
  const int64_t elements = problem.kept.last_offset() + problem.reduced.last_offset() + 1;
  return {begin, begin + elements * seqfuse::size_of(problem.dtype)};
}

}  // namespace seqfuse::cuda::reduce

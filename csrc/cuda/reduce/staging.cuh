// Tiles that go through shared memory: copied in whole aligned words, wherever their rows begin,
// and then read element by element, in any order.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "core/integer.h"
#include "cuda/reduce/words.cuh"

namespace seqfuse::cuda::reduce {

// The shared memory for the lines that cover `bytes` bytes.
constexpr int tile_room(size_t bytes) { return int(round_up(bytes, kLineBytes)) + kLineBytes; }

__device__ __forceinline__ int place_in_line(const char* at) {
  return int(reinterpret_cast<uintptr_t>(at) % kLineBytes);
}

// Where the byte at `from` is staged, in the tile `offset` bytes into shared memory. Both places
// are aligned alike.
__device__ __forceinline__ char* tile_for(const char* from, int offset = 0) {
  extern __shared__ __align__(kLineBytes) char tiles[];
  return tiles + offset + place_in_line(from);
}

// Starts to copy the aligned words that cover a run of bytes, which `threads` threads share. Each
// whole warp takes whole lines: these copies bypass L1, so a line cut in two is asked for twice.
__device__ __forceinline__ void stage_run(char* to, const char* from, int bytes, const Span& input,
                                          int thread, int threads) {
  const int copiers = threads / kWarpSize * kWarpSize;
  if (thread >= copiers) return;
  const auto for_each_word = [&](auto copy) {
#pragma unroll 1
    for (int at = thread * kWordBytes - place_in_line(from); at < bytes;
         at += copiers * kWordBytes) {
      if (at > -kWordBytes) copy(at);
    }
  };
  const auto copy_whole = [&](int at) { __pipeline_memcpy_async(to + at, from + at, kWordBytes); };
  if (input.holds(from - kWordBytes, bytes + 2 * kWordBytes)) return for_each_word(copy_whole);
  // Only the input's first and last word reach outside it.
  for_each_word([&](int at) {
    if (input.holds(from + at, kWordBytes)) return copy_whole(at);
    *reinterpret_cast<uint4*>(to + at) = load_edge(from + at, input);
  });
}

template <class Reducer, class T, int N, class Next>
__device__ __forceinline__ void fold_next(Accumulator<T>& partial, Next& next) {
  T elements[N];
  for (T& element : elements) element = next();
  const auto element = [&](int i) { return Accumulator<T>(elements[i]); };
  partial = Reducer::join(partial, partial_of<Reducer, T, N>(element));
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

}  // namespace seqfuse::cuda::reduce

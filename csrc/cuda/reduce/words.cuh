// Loads of 16 bytes from tensors of any alignment, which never touch a byte outside the tensor.
#pragma once

#include "cuda/reduce/totals.cuh"

namespace seqfuse::cuda::reduce {

template <class T>
constexpr int kWidth = kWordBytes / sizeof(T);

template <class T>
using Word = Packed<T, kWidth<T>>;

__device__ __forceinline__ int misalignment(const void* at) {
  return int(reinterpret_cast<uintptr_t>(at) % kWordBytes);
}

// A run of elements as a head, then whole aligned words, then a tail. The head and the tail are
// the loose elements, fewer than kLooseElements.
template <class T>
struct Cut {
  __device__ Cut(const void* start, int64_t count)
      : head(int(min(count, int64_t((kWordBytes - misalignment(start)) % kWordBytes / sizeof(T))))),
        words(uint64_t(count - head) / kWidth<T>) {}

  // The index of the i-th loose element; past the run's end if there is none.
  __device__ int64_t loose(int i) const { return i < head ? i : i + words * kWidth<T>; }

  int head;
  int64_t words;
};

}  // namespace seqfuse::cuda::reduce

// Loads of 16 bytes from tensors of any alignment, which never touch a byte outside the tensor.
#pragma once

#include "cuda/reduce/totals.cuh"

namespace seqfuse::cuda::reduce {

template <class T>
constexpr int kWidth = kWordBytes / sizeof(T);

template <class T>
using Word = Packed<T, kWidth<T>>;

// The bytes from a tensor's first element to its last.
struct Span {
  const char *begin, *end;

  __device__ bool holds(const char* at, int bytes) const {
    return at >= begin && at + bytes <= end;
  }
};

inline Span span_of(const AxisProblem& problem) {
  const auto* begin = static_cast<const char*>(problem.input);
  const int64_t elements = problem.kept.last_offset() + problem.reduced.last_offset() + 1;
  return {begin, begin + elements * seqfuse::size_of(problem.dtype)};
}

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

template <class T>
__device__ __forceinline__ Word<T> as_word(uint4 bits) {
  return {{bits.x, bits.y, bits.z, bits.w}};
}

template <class T, int N>
__device__ __forceinline__ uint4 as_bits(const Packed<T, N>& word) {
  return {word.words[0], word.words[1], word.words[2], word.words[3]};
}

// The slow way, for a word at any even address. Bytes outside `span` are zero.
inline __device__ __noinline__ uint4 load_edge(const char* at, Span span) {
  Vector<uint16_t, kWordBytes / 2> halves;
#pragma unroll
  for (int i = 0; i < kWordBytes / 2; ++i) {
    halves[i] = span.holds(at + 2 * i, 2) ? __ldg(reinterpret_cast<const uint16_t*>(at) + i) : 0;
  }
  uint4 word;
  memcpy(&word, &halves, kWordBytes);
  return word;
}

}  // namespace seqfuse::cuda::reduce

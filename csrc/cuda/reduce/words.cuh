// Loads of 16 bytes from tensors of any alignment, which never touch a byte outside the tensor.
#pragma once

#include "cuda/reduce/totals.cuh"

namespace seqfuse::cuda::reduce {

template <class T>
constexpr int kWidth = kWordBytes / sizeof(T);

// The bytes from a tensor's first element to its last.
struct Span {
  const char *begin, *end;

  __device__ bool holds(const char* at, int bytes) const {
    return at >= begin && at + bytes <= end;
  }
};

inline Span span_of(const AxisProblem& problem) {
  const auto* begin = static_cast<const char*>(problem.input);
  const int64_t last = problem.kept.last_offset() + problem.reduced.last_offset();
  return {begin, begin + (last + 1) * seqfuse::size_of(problem.dtype)};
}

__device__ __forceinline__ int misalignment(const void* at) {
  return int(reinterpret_cast<uintptr_t>(at) % kWordBytes);
}

// Gives zeros unless `wanted`.
__device__ __forceinline__ uint4 load_word(const void* aligned, bool wanted = true) {
  return wanted ? __ldg(static_cast<const uint4*>(aligned)) : uint4{};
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

// Element `i` of a word. Spelled out, so that the word stays in four registers.
template <class T>
__device__ __forceinline__ T element_of(const uint4& word, int i) {
  const uint32_t parts[] = {word.x, word.y, word.z, word.w};
  T element;
  if constexpr (sizeof(T) == 2) {
    const uint16_t bits = i % 2 == 0 ? parts[i / 2] : parts[i / 2] >> 16;
    memcpy(static_cast<void*>(&element), &bits, sizeof(T));
  } else {
    memcpy(&element, parts + i * (sizeof(T) / 4), sizeof(T));
  }
  return element;
}

template <class T, class Total>
__device__ __forceinline__ void add_words(const Reduction& how, Total& total,
                                          const uint4 (&words)[kBatch]) {
  with_reducer(how.fold, [&](auto reducer) {
    add_batch<decltype(reducer), T, kBatch * kWidth<T>>(
        how, total, [&](int i) { return element_of<T>(words[i / kWidth<T>], i % kWidth<T>); });
  });
}

}  // namespace seqfuse::cuda::reduce

// What the CPU's reduction kernels share: runs of elements, and their totals.
#pragma once

#include <algorithm>
#include <vector>

#include "core/integer.h"
#include "cpu/common/parallel.h"
#include "cpu/common/simd.h"
#include "cpu/reduce/kernels.h"

namespace seqfuse::cpu::reduce {
inline namespace SEQFUSE_ISA {

constexpr int64_t kPiece = 1 << 15;  // elements: worth a thread, and within its cache

// The elements of one partial: 16 for each lane of four accumulators.
template <class Real>
constexpr int64_t kBlock = 64 * kLanes<Real>;

// Asks for memory this far ahead of a stream, which the hardware's prefetcher drops at each page.
constexpr int64_t kBytesAhead = 4096;

SEQFUSE_INLINE void prefetch(const void* from, int64_t bytes_ahead) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(from) + bytes_ahead;  // may lie outside
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
}

template <class T>
void gather(const T* from, int64_t stride, int64_t count, T* to) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) to[i] = from[i * stride];
}

template <class Reducer, class V>
SEQFUSE_INLINE V with_term(V partial, V x) {
  return Reducer::join(partial, Reducer::term(x));
}

template <class Reducer, class V>
SEQFUSE_INLINE Lane<V> join_lanes(V partial) {
  return reduce_lanes(partial, [](auto a, auto b) { return Reducer::join(a, b); });
}

// Folds `rounds` times four vectors.
template <class Reducer, class T>
SEQFUSE_INLINE Vec<Widened<T>> fold_fours(const T* from, int64_t rounds) {
  constexpr int64_t kStep = kLanes<Widened<T>>, kRoundBytes = 4 * kStep * sizeof(T);
  Vec<Widened<T>> a{}, b{}, c{}, d{};
  for (const T* end = from + rounds * 4 * kStep; from != end; from += 4 * kStep) {
    SEQFUSE_UNROLL
    for (int64_t line = 0; line < kRoundBytes; line += 64) prefetch(from, kBytesAhead + line);
    a = with_term<Reducer>(a, load(from));
    b = with_term<Reducer>(b, load(from + kStep));
    c = with_term<Reducer>(c, load(from + 2 * kStep));
    d = with_term<Reducer>(d, load(from + 3 * kStep));
  }
  return Reducer::join(Reducer::join(a, b), Reducer::join(c, d));
}

template <class Reducer, class T>
SEQFUSE_INLINE Widened<T> partial_of(const T* from, int64_t count) {
  constexpr int64_t kStep = kLanes<Widened<T>>;
  const int64_t rounds = count / (4 * kStep);
  Vec<Widened<T>> partial{};
  if (rounds > 0) partial = fold_fours<Reducer>(from, rounds);
  int64_t i = rounds * 4 * kStep;
  for (; i + kStep <= count; i += kStep) partial = with_term<Reducer>(partial, load(from + i));
  if (i < count) partial = with_term<Reducer>(partial, load(from + i, count - i));
  return join_lanes<Reducer>(partial);
}

// `total` with a block added element by element.
template <class Reducer, class T>
[[gnu::noinline]] WideTotal with_each(WideTotal total, const T* from, int64_t count) {
  if (partial_of<Largest>(from, count) == 0) return total;
  TotalOf<Widened<T>>& own = total;
  for (int64_t i = 0; i < count; ++i) own.template add<Reducer>(load_one(from + i));
  return total;
}

// Adds a partial to `medium`, unless it is in doubt.
template <class Reducer, class Real>
SEQFUSE_INLINE bool keeps(bool has_partials, Real partial, double& medium) {
  const bool is_kept = has_partials && Reducer::template trusts<Real>(partial);
  if (is_kept) medium = Reducer::join(medium, static_cast<double>(partial));
  return is_kept;
}

// Adds the run's partials to `medium`, and leaves each doubtful block to `add_each(from, count)`.
template <class Reducer, class T, class AddEach>
SEQFUSE_INLINE void add_run(bool has_partials, const T* from, int64_t count, double& medium,
                            const AddEach& add_each) {
  using Real = Widened<T>;
  for (int64_t first = 0; first < count; first += kBlock<Real>) {
    const int64_t size = std::min(kBlock<Real>, count - first);
    if (!keeps<Reducer>(has_partials, partial_of<Reducer>(from + first, size), medium))
      add_each(from + first, size);
  }
}

template <class Reducer, class T>
void add_run(const Reduction& how, const T* from, int64_t count, WideTotal& total) {
  add_run<Reducer>(
      is_accurate<Reducer, Widened<T>>(how), from, count, total.medium,
      [&](const T* block, int64_t size) { total = with_each<Reducer>(total, block, size); });
}

inline void store_result(const Result& result, int64_t offset, double value) {
  with_dtype(result.dtype, [&]<class T>() {
    store_one(static_cast<T*>(result.data) + offset, static_cast<Widened<T>>(value));
  });
  if (result.unrounded != nullptr) *result.unrounded = value;
}

// One result from `pieces` pieces, each of which `add_piece(piece, total)` adds.
template <class AddPiece>
void reduce_pieces(const Reduction& how, const Result& result, int64_t pieces,
                   const AddPiece& add_piece) {
  WideTotal total;
  if (pieces == 1) add_piece(0, total);
  std::vector<WideTotal> totals(pieces == 1 ? 0 : pieces);
  parallel_for(0, std::ssize(totals), 1, [&](int64_t first, int64_t last) {
    for (int64_t piece = first; piece < last; ++piece) add_piece(piece, totals[piece]);
  });
  for (const WideTotal& other : totals) total.merge(how, other);
  store_result(result, 0, total.finish(how));
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::reduce

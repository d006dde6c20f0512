// Folds runs of elements with the tuned reducers.
#pragma once

#include "cpu/reduce/lanes.h"

namespace seqfuse::cpu::reduce {
inline namespace SEQFUSE_ISA {

// The elements of one partial: 16 for each lane of four accumulators.
template <class Real>
constexpr int64_t kBlock = 64 * kLanes<Real>;

template <class Reducer, class V>
SEQFUSE_INLINE V with_term(V partial, V x) {
  return Reducer::join(partial, Reducer::term(x));
}

template <class Reducer, class Real, class T>
SEQFUSE_INLINE Real partial_of(const T* from, int64_t count) {
  constexpr int64_t kStep = kLanes<Real>;
  Vec<Real> a{}, b{}, c{}, d{};
  const bool is_long = count >= 4 * kStep;
  for (; count >= 4 * kStep; count -= 4 * kStep, from += 4 * kStep) {
    SEQFUSE_UNROLL
    for (size_t at = 0; at < 4 * kStep; at += 64 / sizeof(T)) prefetch(from + at);
    a = with_term<Reducer>(a, load_as<Real>(from));
    b = with_term<Reducer>(b, load_as<Real>(from + kStep));
    c = with_term<Reducer>(c, load_as<Real>(from + 2 * kStep));
    d = with_term<Reducer>(d, load_as<Real>(from + 3 * kStep));
  }
  if (is_long) a = Reducer::join(Reducer::join(a, b), Reducer::join(c, d));
  for (; count >= kStep; count -= kStep, from += kStep) {
    prefetch(from);
    a = with_term<Reducer>(a, load_as<Real>(from));
  }
  prefetch(from);
  if (count > 0) a = with_term<Reducer>(a, load_as<Real>(from, count));
  return reduce_lanes(a, [](auto x, auto y) { return Reducer::join(x, y); });
}

// A run whose partial was in doubt: in float64 or, if it was that already, element by element.
template <class Reducer, class T>
[[gnu::noinline]] WideTotal doubtful_total(const T* from, int64_t count) {
  WideTotal total;
  if constexpr (!std::is_same_v<T, double>) {
    total.medium = partial_of<Reducer, double>(from, count);
  } else if (partial_of<Magnitudes, double>(from, count) != 0) {  // zeros are common
    for (int64_t i = 0; i < count; ++i) total.add<Reducer>(from[i]);
  }
  return total;
}

// Adds the partial of up to a block, unless it is in doubt.
template <class Reducer, class T>
SEQFUSE_INLINE bool add_block(const T* from, int64_t count, double& medium) {
  using Real = Widened<T>;
  const Real partial = partial_of<Reducer, Real>(from, count);
  if (!std::is_same_v<T, Float16> && !Reducer::template trusts<Real>(partial)) return false;
  medium = Reducer::join(medium, static_cast<double>(partial));
  return true;
}

template <class Reducer, class T>
[[gnu::noinline]] WideTotal total_of(const Reduction& how, const T* from, int64_t count) {
  const bool has_partials = is_accurate<Reducer, Widened<T>>(how);
  WideTotal total;
  for (int64_t size = 0; count > 0; count -= size, from += size) {
    size = std::min(count, kBlock<Widened<T>>);
    if (has_partials && add_block<Reducer>(from, size, total.medium)) continue;
    size = std::min(count, 8 * size);  // zeros and tiny values come in stretches
    total.merge(how, doubtful_total<Reducer>(from, size));
  }
  return total;
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::reduce

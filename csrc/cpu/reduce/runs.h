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

template <class Reducer, class V>
SEQFUSE_INLINE Lane<V> join_lanes(V partial) {
  return reduce_lanes(partial, [](auto a, auto b) { return Reducer::join(a, b); });
}

// Folds `rounds` times four vectors.
template <class Reducer, class T>
SEQFUSE_INLINE Vec<Widened<T>> fold_fours(const T* from, int64_t rounds) {
  constexpr int64_t kStep = kLanes<Widened<T>>;
  Vec<Widened<T>> a{}, b{}, c{}, d{};
  for (const T* end = from + rounds * 4 * kStep; from != end; from += 4 * kStep) {
    prefetch_stream<4 * kStep>(from);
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
  for (; i + kStep <= count; i += kStep) {
    prefetch(from + i, kBytesAhead);
    partial = with_term<Reducer>(partial, load(from + i));
  }
  if (i < count) {
    prefetch(from + i, kBytesAhead);
    partial = with_term<Reducer>(partial, load_rest(from, i, count));
  }
  return join_lanes<Reducer>(partial);
}

// Partials of float lanes in float64, where no term of theirs is out of range.
template <class Reducer>
struct WidenedPartials {
  Vec<double> lower{}, upper{};

  SEQFUSE_INLINE void add(Vec<float> x) {
    lower = with_term<Reducer>(lower, as_doubles<0>(x));
    upper = with_term<Reducer>(upper, as_doubles<1>(x));
  }

  SEQFUSE_INLINE Vec<double> joined() const { return Reducer::join(lower, upper); }
};

// May miss a run that is shorter than a vector.
template <class T>
SEQFUSE_INLINE bool are_zeros(const T* from, int64_t count) {
  constexpr int64_t kStep = sizeof(Vec<uint64_t>) / sizeof(T);
  constexpr uint64_t kSigns = sizeof(T) == 2   ? 0x8000'8000'8000'8000
                              : sizeof(T) == 4 ? 0x8000'0000'8000'0000
                                               : 0x8000'0000'0000'0000;
  if (count < kStep || load_one(from) != 0) return false;
  const auto bits_at = [&](int64_t i) { return load(reinterpret_cast<const uint64_t*>(from + i)); };
  Vec<uint64_t> bits = bits_at(count - kStep);
#pragma GCC unroll 4
  for (int64_t i = 0; i < count - kStep; i += kStep) {
    prefetch(from + i, kBytesAhead);
    bits |= bits_at(i);
  }
  return !any_lane(bits & ~kSigns);
}

template <class Reducer, class T>
[[gnu::noinline]] double widened_partial_of(const T* from, int64_t count) {
  if (are_zeros(from, count)) return 0;
  constexpr int64_t kStep = kLanes<float>;
  WidenedPartials<Reducer> a, b;
  int64_t i = 0;
  for (; i + 2 * kStep <= count; i += 2 * kStep) {
    prefetch_stream<2 * kStep>(from + i);
    a.add(load(from + i));
    b.add(load(from + i + kStep));
  }
  for (; i < count; i += kStep) a.add(load(from + i, count - i));
  return join_lanes<Reducer>(Reducer::join(a.joined(), b.joined()));
}

// `total` with a block added element by element.
template <class Reducer>
[[gnu::noinline]] WideTotal with_each(WideTotal total, const double* from, int64_t count) {
  if (are_zeros(from, count)) return total;
  for (int64_t i = 0; i < count; ++i) total.add<Reducer>(from[i]);
  return total;
}

// Adds partials to `medium`. A doubtful one is folded again in float64 or, if it was that already,
// left to `add_each(from, count)`.
template <class Reducer, class T>
class Adder {
 public:
  explicit Adder(const Reduction& how)
      : is_accurate_(is_accurate<Reducer, Real>(how)), widens_(!is_accurate_) {}

  template <class AddEach>
  SEQFUSE_INLINE void add_block(const T* from, int64_t count, double& medium,
                                const AddEach& add_each) {
    if (std::is_same_v<T, double> || !widens_) {
      const Real partial = partial_of<Reducer>(from, count);
      if (Reducer::template trusts<Real>(partial)) {
        medium = Reducer::join(medium, static_cast<double>(partial));
        return;
      }
    }
    if constexpr (std::is_same_v<T, double>) {
      add_each(from, count);
    } else {
      const double partial = widened_partial_of<Reducer>(from, count);
      medium = Reducer::join(medium, partial);
      // Zeros and tiny values come in stretches.
      widens_ = !is_accurate_ || !Reducer::template trusts<Real>(partial);
    }
  }

  template <class AddEach>
  SEQFUSE_INLINE void add_run(const T* from, int64_t count, double& medium,
                              const AddEach& add_each) {
    for (int64_t first = 0; first < count; first += kBlock<Real>) {
      add_block(from + first, std::min(kBlock<Real>, count - first), medium, add_each);
    }
  }

 private:
  using Real = Widened<T>;

  bool is_accurate_, widens_;
};

template <class Reducer, class T>
void add_run(const Reduction& how, const T* from, int64_t count, WideTotal& total) {
  Adder<Reducer, T>(how).add_run(from, count, total.medium, [&](const double* block, int64_t size) {
    total = with_each<Reducer>(total, block, size);
  });
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::reduce

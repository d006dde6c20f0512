// The arithmetic of a norm of any order p but 1, 2 and infinity. As in reducers.h, a batch is
// folded in its own type if that is accurate, and otherwise added element by element.
#pragma once

#include "core/reducers.h"
#include "core/wide.h"

namespace seqfuse::reduce {

// Keeps a NaN on either side.
template <class V>
SEQFUSE_INLINE V smaller(V a, V b) {
  return ((b < a) | (b != b)) ? b : a;  // NOLINT(misc-redundant-expression)
}

// The sum of |x|^p as sum * 2^exponent, so that no order overflows. Order 0 counts the elements
// that are not zero, and for order -infinity, the exponent is minus the least magnitude.
struct PowerTotal {
  double sum = 0, exponent = -INFINITY;

  // `fold(term, join)` joins `term(|x|)` of a batch's elements into one Real. Math::power(ratio, p)
  // may flush denormals. Adds nothing and returns false if the elements have to be added singly.
  template <class Math, class Real, class Fold>
  SEQFUSE_INLINE bool add_batch(const Reduction& how, const Fold& fold) {
    using Limits = std::numeric_limits<Real>;
    const auto itself = [](auto size) { return size; };
    const auto plus = [](auto a, auto b) { return a + b; };
    if (how.order == 0) {
      const auto is_counted = [](auto size) { return size == 0 ? size : decltype(size){} + 1; };
      merge(how, {fold(is_counted, plus), 0});
      return true;
    }
    const Real lead = how.order > 0 ? fold(itself, [](auto a, auto b) { return larger(a, b); })
                                    : fold(itself, [](auto a, auto b) { return smaller(a, b); });
    if (how.order == -INFINITY || !(lead > 0 && lead <= Limits::max())) {
      add(how, lead);  // beside which the others do not count
      return true;
    }
    // Lower orders would notice the ratios that underflow, and higher ones overflow.
    constexpr double kRange = Limits::max_exponent;
    const bool is_moderate =
        magnitude(how.order) >= 32 / kRange && magnitude(how.order) <= kRange / 2;
    if (!is_moderate || (how.is_precise && !std::is_same_v<Real, double>) || lead < Limits::min() ||
        lead > Limits::max() / 2) {
      return false;
    }
    const Real scale = ScalarWideMath<Real>::binade(lead);
    const Real unit = std::exp2(-scale), order = Real(how.order);
    const Real partial = fold([=](auto size) { return Math::power(size * unit, order); }, plus);
    const double whole = std::floor(how.order * scale);
    merge(how, {partial * std::exp2(Real(std::fma(how.order, double{scale}, -whole))), whole});
    return true;
  }

  SEQFUSE_INLINE void add(const Reduction& how, double x) {
    if (how.order == 0) return merge(how, {x == 0 ? 0.0 : 1.0, 0});
    if (how.order == -INFINITY) return merge(how, {1, -magnitude(x)});
    int scale = 0;
    const double fraction = how.order * std::log2(std::frexp(magnitude(x), &scale));
    const double whole = std::floor(how.order * scale + fraction);
    // Outside [0, 1] only where `whole` is so large that it alone decides.
    const double rest = within(std::fma(how.order, double(scale), -whole) + fraction, -1, 2);
    merge(how, {std::exp2(rest), whole});
  }

  SEQFUSE_INLINE void merge(const Reduction& /*how*/, const PowerTotal& other) {
    const double top = larger(exponent, other.exponent);
    const auto share = [top](double own) {
      return ScalarWideMath<double>::power_of_two(within(own - top, -800, 0));
    };
    sum = sum * share(exponent) + other.sum * share(other.exponent);
    exponent = top;
  }

  SEQFUSE_INLINE double finish(const Reduction& how) const {
    if (how.order == 0) return sum;
    if (how.order == -INFINITY) return -exponent;
    // The result's own exponent is taken out first, so that it costs the rest no digits.
    const double fraction = std::log2(sum);
    const double whole = std::rint(within((exponent + fraction) / how.order, -2000, 2000));
    const double rest = (std::fma(-whole, how.order, exponent) + fraction) / how.order;
    return std::ldexp(std::exp2(rest), int(whole));
  }

 private:
  // NaN gives `most`.
  static SEQFUSE_INLINE double within(double x, double least, double most) {
    return x < least ? least : (x < most ? x : most);
  }
};

}  // namespace seqfuse::reduce

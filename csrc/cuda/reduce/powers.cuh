// From a thread's elements to its total, for a norm of any order.
#pragma once

#include "cuda/common/ptx_math.cuh"
#include "cuda/reduce/totals.cuh"

namespace seqfuse::cuda::reduce {

template <class Total>
constexpr bool kIsPower = std::is_same_v<Total, PowerTotal>;

struct PowerMath {
  static __device__ float power(float ratio, float order) {
    return approximate_exp2(order * approximate_log2(ratio));
  }
  static __device__ __noinline__ double power(double ratio, double order) {
    return exp2(order * log2(ratio));
  }
};

inline __device__ __noinline__ PowerTotal with_element(const Reduction& how, PowerTotal total,
                                                       double x) {
  total.add(how, x);
  return total;
}

// Adds those of element(0) to element(N - 1) that lie below a positive `count`.
template <class T, int N, class Element>
__device__ __forceinline__ void add_powers(const Reduction& how, PowerTotal& total, int count,
                                           Element element) {
  const auto fold = [&](auto term, auto join) {
    Accumulator<T> partial = term(magnitude(element(0)));
#pragma unroll
    for (int i = 1; i < N; ++i) {
      if (i < count) partial = join(partial, term(magnitude(element(i))));
    }
    return partial;
  };
  if (total.add_batch<PowerMath, Accumulator<T>>(how, fold)) return;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < count) total = with_element(how, total, element(i));
  }
}

}  // namespace seqfuse::cuda::reduce

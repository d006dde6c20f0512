// The forward pass multiplies by transposed weights: it packs them so, or reads them as they lie.
#include <algorithm>
#include <array>
#include <utility>

#include "cpu/common/transpose.h"
#include "cpu/lstm/transposed.h"

namespace seqfuse::cpu::lstm {
inline namespace SEQFUSE_ISA {
namespace {

// Lane i of the result is the sum of the lanes of `sums[i]`.
template <int run = 1, Vector V, size_t count>
SEQFUSE_INLINE auto sum_each(V (&sums)[count]) {
  if constexpr (run < count) {
    SEQFUSE_UNROLL for (size_t i = 0; i < count; i += 2 * run) {
      swap_blocks<run>(sums[i], sums[i + run], std::make_integer_sequence<int, kLanesOf<V>>{});
      sums[i] += sums[i + run];
    }
    return sum_each<run * 2>(sums);
  } else if constexpr (constexpr int kHalf = kLanesOf<V> / 2; kHalf >= count) {
    Vec<Lane<V>, kHalf> halved[count] = {slice<0, kHalf>(sums[0]) + slice<kHalf, kHalf>(sums[0])};
    return sum_each<run>(halved);
  } else {
    return sums[0];
  }
}

// Rows past `columns` repeat the last, so that the lanes they fill are harmless.
template <class T, int count>
std::array<const T*, count> pointers(const WeightRows& weights, int64_t first, int64_t columns) {
  std::array<const T*, count> rows{};
  for (int i = 0; i < count; ++i) {
    rows[i] = reinterpret_cast<const T*>(weights[std::min(first + i, columns - 1)].data);
  }
  return rows;
}

template <class Real>
constexpr int kDotColumns = std::min(4, kLanes<Real>);
constexpr int kDotRows = kIsa == Isa::kAvx512 ? 4 : 2;

template <int rows, class Real, class T, size_t columns>
void dot_tile(Matrix<Real> out, Matrix<Real> addend, Matrix<Real> left,
              const std::array<const T*, columns>& weights, int64_t depth) {
  Vec<Real> sums[rows][columns] = {};
  const auto accumulate = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
    SEQFUSE_UNROLL for (int r = 0; r < rows; ++r) {
      const Vec<Real> factors = load(left[r] + k, count);
      SEQFUSE_UNROLL for (size_t c = 0; c < columns; ++c) {
        sums[r][c] += factors * load(weights[c] + k, count);
      }
    }
  };
  int64_t k = 0;
  for (; k + kLanes<Real> <= depth; k += kLanes<Real>) accumulate(k, kLanes<Real>);
  if (k < depth) accumulate(k, (depth - k) % kLanes<Real>);
  SEQFUSE_UNROLL for (int r = 0; r < rows; ++r) {
    Vec<Real, columns> total{};
    if (addend.data != nullptr) __builtin_memcpy(&total, addend[r], sizeof(total));
    total += sum_each(sums[r]);
    __builtin_memcpy(out[r], &total, sizeof(total));
  }
}

}  // namespace

template <class Real>
void multiply_unpacked(Matrix<Real> out, Matrix<Real> addend, Matrix<Real> left,
                       const WeightRows& weights, Extent extent) {
  with_elements<Real>(weights.matrix.first, [&]<class T>(T*) {
    for (int64_t column = 0; column < extent.columns; column += kDotColumns<Real>) {
      const auto rows = pointers<T, kDotColumns<Real>>(weights, column, extent.columns);
      int64_t r = 0;
      for (; r + kDotRows <= extent.rows; r += kDotRows) {
        dot_tile<kDotRows>(out.from(r, column), addend.from(r, column), left.from(r), rows,
                           extent.depth);
      }
      for (; r < extent.rows; ++r) {
        dot_tile<1>(out.from(r, column), addend.from(r, column), left.from(r), rows, extent.depth);
      }
    }
  });
}

template <class Real>
void pack_transposed(Panels<Real> to, const WeightRows& weights, int64_t columns, int64_t depth) {
  constexpr int kSide = kLanes<Real>;
  with_elements<Real>(weights.matrix.first, [&]<class T>(T*) {
    for (int64_t column = 0; column < columns; column += kSide) {
      const auto rows = pointers<T, kSide>(weights, column, columns);
      for (int64_t k = 0; k < depth; k += kSide) {
        Vec<Real> square[kSide];
        SEQFUSE_UNROLL for (int i = 0; i < kSide; ++i) square[i] = load(rows[i] + k, depth - k);
        transpose(square);
        Real* const corner = to.at(k, column);
        SEQFUSE_UNROLL for (int i = 0; i < kSide; ++i) {
          if (k + i < depth) store(corner + i * Panels<Real>::kWidth, square[i]);
        }
      }
    }
  });
}

template void multiply_unpacked(Matrix<float>, Matrix<float>, Matrix<float>, const WeightRows&,
                                Extent);
template void multiply_unpacked(Matrix<double>, Matrix<double>, Matrix<double>, const WeightRows&,
                                Extent);
template void pack_transposed(Panels<float>, const WeightRows&, int64_t, int64_t);
template void pack_transposed(Panels<double>, const WeightRows&, int64_t, int64_t);

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::lstm

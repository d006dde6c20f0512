// Matrix products on one thread. They are the project's own because a recurrence multiplies by the
// same weights at every step, and a BLAS call would pack them anew each time.
#pragma once

#include <cstdint>

#include "cpu/common/memory.h"
#include "cpu/lstm/rows.h"

namespace seqfuse::cpu::lstm {
inline namespace SEQFUSE_ISA {

template <class Real>
struct Matrix {
  Real* data = nullptr;
  int64_t stride = 0;

  // Rows are padded to whole vectors, and to an odd number of cache lines so that they spread over
  // the cache's sets.
  static Matrix take(Arena& arena, int64_t rows, int64_t columns) {
    constexpr int64_t kLine = 64 / sizeof(Real);
    const int64_t stride = (ceil_div(round_up(columns, kBlockUnits), kLine) | 1) * kLine;
    return {arena.take<Real>(rows * stride), stride};
  }

  Real* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row, int64_t column = 0) const {
    return {data == nullptr ? nullptr : (*this)[row] + column, stride};
  }
};

// A right operand, [depth, columns], cut into contiguous panels of kWidth columns.
template <class Real>
struct Panels {
  static constexpr int64_t kVectors = 4;
  static constexpr int64_t kWidth = kVectors * kLanes<Real>;

  Real* data = nullptr;
  int64_t stride = 0;  // from a panel to the next

  static Panels take(Arena& arena, int64_t depth, int64_t columns) {
    const int64_t stride = (depth | 1) * kWidth;
    return {arena.take<Real>(ceil_div(round_up(columns, kBlockUnits), kWidth) * stride), stride};
  }

  Real* at(int64_t row, int64_t column) const {
    return data + column / kWidth * stride + row * kWidth + column % kWidth;
  }
  // For a column at which a panel starts.
  Panels from(int64_t column) const { return {at(0, column), stride}; }

  void set_row(int64_t row, const Row& values, int64_t count) const {
    for_each_vector<Real>(values, count, [&](int64_t i, Vec<Real> v) { store(at(row, i), v); });
  }
};

struct Extent {
  int64_t rows, columns, depth;
};

// Taking the panels in the opposite order at every other step finds the latest still in the cache.
enum class Order : uint8_t { kAscending, kDescending };

// An `addend` may be absent, or `out` itself, or have stride 0.
template <class Real>
struct Products {
  // out = addend + left * right. Reads and writes whole vectors of columns.
  static void multiply(Matrix<Real> out, Matrix<Real> addend, Matrix<Real> left, Panels<Real> right,
                       Extent extent, Order order = Order::kAscending);

  // out = addend + left^T * right. Touches only the columns of the extent.
  static void multiply_transposed(Matrix<Real> out, Matrix<Real> addend, Matrix<Real> left,
                                  Panels<Real> right, Extent extent);
};

extern template struct Products<float>;
extern template struct Products<double>;

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::lstm

// Products with the transpose of a weight matrix, as the forward pass needs them.
#pragma once

#include <cstdint>

#include "cpu/lstm/product.h"

namespace seqfuse::cpu::lstm {
inline namespace SEQFUSE_ISA {

// Rows of a weight matrix, which stand for the columns of a right operand.
struct WeightRows {
  View matrix;
  const int64_t* indices;  // or null for consecutive rows
  int64_t first;

  Row operator[](int64_t i) const {
    return matrix(indices == nullptr ? first + i : indices[first + i]);
  }
  WeightRows from(int64_t i) const { return {matrix, indices, first + i}; }
};

// out = addend + left * weights^T, by dot products. May write up to whole vectors of columns.
template <class Real>
void multiply_unpacked(Matrix<Real> out, Matrix<Real> addend, Matrix<Real> left,
                       const WeightRows& weights, Extent extent);

template <class Real>
void pack_transposed(Panels<Real> to, const WeightRows& weights, int64_t columns, int64_t depth);

// A right operand that is packed only if the plan says that it pays.
template <class Real>
class TransposedWeights {
 public:
  TransposedWeights(Arena& arena, bool packs, int64_t depth, int64_t most_columns)
      : panels_(Panels<Real>::take(arena, depth, packs ? most_columns : 0)),
        depth_(depth),
        packs_(packs) {}

  void assign(const WeightRows& weights, int64_t columns) {
    weights_ = weights;
    if (packs_) pack_transposed(panels_, weights, columns, depth_);
  }

  // out = addend + left * (`columns` columns of this, from `first`, where a panel starts)
  void multiply(Matrix<Real> out, Matrix<Real> addend, Matrix<Real> left, int64_t rows,
                int64_t columns, int64_t first = 0, Order order = Order::kAscending) const {
    const Extent extent{rows, columns, depth_};
    if (packs_) {
      Products<Real>::multiply(out, addend, left, panels_.from(first), extent, order);
    } else {
      multiply_unpacked(out, addend, left, weights_.from(first), extent);
    }
  }

 private:
  Panels<Real> panels_;
  WeightRows weights_{};
  int64_t depth_;
  bool packs_;
};

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::lstm

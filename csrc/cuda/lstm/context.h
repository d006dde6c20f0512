// What a pass borrows from its caller: a stream, memory and cuBLAS.
#pragma once

#include <cublas_v2.h>

#include <functional>

#include "cuda/lstm/views.h"

namespace seqfuse::cuda::lstm {

struct Context {
  cudaStream_t stream;
  cublasHandle_t blas;
  bool allows_tf32;
  std::function<void*(int64_t bytes)> allocate;  // uninitialised; lasts until the pass returns

  template <class T>
  T* array(int64_t count) const {
    return static_cast<T*>(allocate(count * int64_t(sizeof(T))));
  }

  Matrix matrix(Dtype dtype, int64_t rows, int64_t columns) const {
    return {allocate(rows * columns * size_of(dtype)), dtype, rows, columns, columns};
  }

  void clear(void* data, int64_t bytes) const;

  // result = left * right, summed in float32 or wider. `result` may be wider than 16-bit operands.
  void multiply(const Matrix& result, const Matrix& left, const Matrix& right) const;

  // One product for each direction, whose matrices are bands of these rows.
  struct StepProduct {
    Matrix result, left, weight;
    int directions;
    bool transposes_weight, accumulates;
  };

  // Of the first `rows` rows of each band.
  void multiply(const StepProduct& product, int64_t rows) const;
};

}  // namespace seqfuse::cuda::lstm

// What a pass borrows from its caller: a stream, memory and cuBLAS.
#pragma once

#include <cublas_v2.h>

#include <functional>

#include "cuda/common/workspace.h"
#include "cuda/recurrent/views.h"

namespace seqfuse::cuda::recurrent {

void check_blas(cublasStatus_t status);

struct Context {
  cudaStream_t stream;
  cublasHandle_t blas;
  bool allows_tf32;
  Workspace* memory;
  // If any: the event after which the state that enters a persistent kernel is there.
  cudaEvent_t state_is_ready = nullptr;

  // Calls `work` with a context for that stream, which is also the one that it allocates for.
  void on_stream(cudaStream_t other, const std::function<void(const Context&)>& work) const;

  // What `work` allocates ends with it. Anything else lasts until the pass returns.
  template <class Work>
  void scoped(const Work& work) const {
    const size_t before = memory->allocations();
    work();
    memory->free_after(before);
  }

  template <class T>
  T* array(int64_t count) const {
    return static_cast<T*>(memory->allocate(count * int64_t(sizeof(T))));
  }

  Matrix matrix(Dtype dtype, int64_t rows, int64_t columns) const {
    return {memory->allocate(rows * columns * size_of(dtype)), dtype, rows, columns, columns};
  }

  // A work matrix with that many columns for each direction.
  Matrix rows_like(const Recurrence& pass, int64_t columns) const {
    return matrix(pass.dtype, pass.gates.rows, pass.directions * columns);
  }

  void clear(void* data, int64_t bytes) const;
  void clear(const Matrix& contiguous) const;

  // result = left * right, summed in float32 or wider. `result` may be wider than 16-bit operands.
  void multiply(const Matrix& result, const Matrix& left, const Matrix& right,
                bool accumulates = false) const;

  // Each direction's columns of a work matrix, times its rows of `weight`.
  void multiply_rows(const Recurrence& pass, const Matrix& result, const Matrix& rows,
                     const Matrix& weight, bool transposes_weight) const;

  // A weight's gradient: for each direction, its columns of `left`, transposed, times those of
  // `right`. It takes as many of the former as its band of `result` has rows.
  void sum_outer_products(int directions, const Matrix& result, const Matrix& left,
                          const Matrix& right, bool accumulates = false) const;

  // One product for each direction, whose matrices are bands of these rows.
  struct StepProduct {
    Matrix result, left, weight;
    int directions;
    bool transposes_weight, accumulates;
  };

  // Of the first `rows` rows of each band.
  void multiply(const StepProduct& product, int64_t rows) const;
};

}  // namespace seqfuse::cuda::recurrent

#pragma once

#include <cuda_runtime_api.h>

#include "cuda/lstm/views.h"

namespace seqfuse::cuda::lstm {

// A whole forward pass of one step, with no lengths, no projection and nothing to save. The weight
// matrices are the caller's own, all of one dtype and with contiguous rows.
struct SingleStep {
  Recurrence pass;
  Array3 input;
  Parameters parameters[2];
  Matrix output;
  State final;
};

void run_single_step(const SingleStep& step, cudaStream_t stream);

}  // namespace seqfuse::cuda::lstm

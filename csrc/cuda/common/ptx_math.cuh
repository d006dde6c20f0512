// Approximate maths of the special function unit.
#pragma once

namespace seqfuse::cuda {

// Good to 2^-11 relative, and exactly 1 for large arguments.
__device__ inline float approximate_tanh(float value) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace seqfuse::cuda

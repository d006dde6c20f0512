// The throughput kernels and their arguments.
#pragma once

#include <cuda_runtime_api.h>

#include <array>

#include "cuda/common/tensor_map.h"
#include "cuda/recurrent/throughput/geometry.h"
#include "cuda/recurrent/views.h"

namespace seqfuse::cuda::recurrent::throughput {

// One field of all frames, in global memory and aligned to 16 bytes. Null data stands for one that
// is absent.
struct FieldRows {
  std::byte* data = nullptr;
  int64_t row_bytes = 0, direction_bytes = 0;
  int units = 0;
  bool is_by_slot = true;  // as the work matrices are, and as a map needs
};

// A map's axes are a direction's bytes, the direction, the slot and the time. With offsets, the
// third is the row and the fourth has one element.
struct Frames {
  CUtensorMap maps[kFields];
  FieldRows rows[kFields];
};

struct Teams {
  int members, blocks, groups, tiles;
  Layout layout;
  uint4* weights;  // [direction][block][warpgroup][fragment][thread]
  float* biases;   // forward: [direction][unit of any block][sum]
  bool is_streamed;
};

struct ForwardArguments {
  Frames frames;
  CUtensorMap input;
  Forward pass;
  Teams teams;
};

// As the output, `loaded` has its gradient, and `stored` has hidden_before.
struct BackwardArguments {
  Frames loaded, stored;
  Backward pass;
  Teams teams;
  Matrix bias_sums;  // a row for each group
};

struct StreamedArguments {
  Forward pass;
  Matrix input;
  Teams teams;
  StreamedLayout layout;
};

// Fills teams.weights and teams.biases.
void arrange_weights(const Recurrence& recurrence, Pass pass,
                     const std::array<Parameters, 2>& parameters, const Teams& teams,
                     cudaStream_t stream);

const void* forward_kernel(CellKind cell, Dtype dtype, int members);
const void* streamed_kernel(CellKind cell, Dtype dtype, int members);
const void* backward_kernel(CellKind cell, Dtype dtype, int members);

}  // namespace seqfuse::cuda::recurrent::throughput

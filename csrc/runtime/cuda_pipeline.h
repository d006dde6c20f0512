// Where a stack of recurrent layers asks the CUDA backend whether to hand it all layers at once.
#pragma once

#include <cstdint>

#include "core/cells/traits.h"
#include "core/dtype.h"

namespace seqfuse {

struct StackSizes {
  CellKind cell;
  Dtype dtype;
  int device;
  int64_t steps, batch, hidden, layers;
  bool trains = false;
};

using PipelinePays = bool (*)(const StackSizes& stack);

// The backend sets it as it loads. It is null in a build for the CPU alone.
PipelinePays& cuda_pipeline_pays();

}  // namespace seqfuse

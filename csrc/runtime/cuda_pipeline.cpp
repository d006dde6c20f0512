#include "runtime/cuda_pipeline.h"

namespace seqfuse {

PipelinePays& cuda_pipeline_pays() {
  static PipelinePays pays = nullptr;
  return pays;
}

}  // namespace seqfuse

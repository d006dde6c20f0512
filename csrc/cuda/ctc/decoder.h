#pragma once

#include <cuda_runtime_api.h>

#include "cuda/ctc/decoder_plan.h"

namespace seqfuse::cuda::ctc {

// On the current device. `job` still lacks its scorer and its offers. Only the first call for a
// decoder on a device waits, for the copy of its tables.
void decode(const CtcSearchSettings& settings, DecoderJob job, const DecoderPlan& plan,
            cudaStream_t stream);

}  // namespace seqfuse::cuda::ctc

// A launch of clusters, which a part of a device may be too small for.
#pragma once

#include "cuda/common/launch.cuh"

namespace seqfuse::cuda::recurrent {

// Each row of the grid is a cluster. False if the device refuses the launch.
bool launch_clusters(const void* kernel, const Launch& how, void* arguments);

}  // namespace seqfuse::cuda::recurrent

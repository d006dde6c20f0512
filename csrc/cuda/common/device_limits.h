#pragma once

namespace seqfuse::cuda {

constexpr int kWarpSize = 32;

// What a planner may know of a GPU. The defaults are an H100's.
struct DeviceLimits {
  int architecture = 90;  // of the code that runs, which is older than the GPU when it is PTX
  int multiprocessors = 132;
  int shared_bytes_per_block = 227 * 1024;
  int shared_bytes_per_multiprocessor = 228 * 1024;
  bool has_wgmma = true;  // only sm_90a has
};

// The current device's, read once.
const DeviceLimits& device_limits();

}  // namespace seqfuse::cuda

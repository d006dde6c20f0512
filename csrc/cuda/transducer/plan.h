// Chooses the pieces of the fused path, and the tiles of its products.
// docs/internals/transducer-kernels.md describes it.
#pragma once

#include <cstdint>
#include <string>

#include "core/dtype.h"
#include "core/plan_overrides.h"
#include "cuda/common/device_limits.h"

namespace seqfuse::cuda::transducer {

constexpr int kTileRows = 128, kWidestTile = 256, kTileDepth = 64;

// How the blocks share a product.
struct Tiling {
  int width;    // of a tile: a multiple of 16
  int run;      // neighbouring tiles that a block takes in a row
  int splits;   // of the sum
  int cluster;  // 1, or 2 blocks that take tiles above each other, and share the second factor
};

struct LayerShape {
  int64_t cells;   // in the grid
  int64_t listed;  // at most
  int features, classes, arcs;
  bool is_transducer;
};

struct Plan {
  int64_t forward_rows, backward_rows;  // of a piece: multiples of kTileRows
  Tiling scores, grad_logits, grad_weight, grad_features;
};

bool can_fuse(Dtype dtype, const DeviceLimits& limits, const PlanOverrides& overrides);
Plan make_plan(const LayerShape& shape, const DeviceLimits& limits, const PlanOverrides& overrides);
std::string describe(const Plan& plan);

}  // namespace seqfuse::cuda::transducer

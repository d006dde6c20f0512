// Chooses how one pass runs its time steps.
#pragma once

#include <array>
#include <limits>
#include <optional>
#include <span>
#include <string>

#include "core/plan_overrides.h"
#include "cuda/common/device_limits.h"
#include "cuda/recurrent/persistent/catalog.h"

namespace seqfuse::cuda::recurrent {

struct Problem {
  CellTraits cell;
  Pass pass;
  Dtype dtype;
  bool allows_tf32;
  int64_t steps, batch, frames, features, padded_hidden;
  int64_t projection;  // its size, or 0
  int directions;
  std::optional<Dtype> direct_weights =
      std::nullopt;              // their dtype, if the pass is as direct.h asks
  bool has_whole_octets = true;  // 8 divides the features and the hidden size, unpadded

  bool needs_exact_products() const { return dtype == Dtype::kFloat32 && !allows_tf32; }
};

constexpr int kMostStacked = 4;

struct Device {
  DeviceLimits limits;
  // By size, and by the blocks that share a multiprocessor.
  std::array<std::array<int, kMostStacked + 1>, kLargestCluster + 1> resident_clusters{};
  // Multiprocessors that other kernels may hold for long. Blocks that must start together would
  // wait for those kernels to end, so they have to fit the rest.
  int reserved = 0;

  // How many teams of so many blocks run at once, with `stacked` blocks on a multiprocessor.
  int resident_teams(Exchange exchange, int blocks, int stacked) const;
};

constexpr int64_t kLongestScaledRow = 32768;

enum class Strategy : uint8_t {
  kStepwise,    // a cuBLAS product and a cell kernel a step
  kFused,       // one kernel a step
  kSingle,      // one kernel for a whole forward pass of one step
  kDirect,      // a few steps, with products of the caller's own weights
  kPersistent,  // one kernel for all steps
  kThroughput   // the same for large batches
};

struct Plan {
  Strategy strategy = Strategy::kStepwise;
  const PersistentKernel* kernel = nullptr;            // if persistent
  int blocks = 0, groups = 0, tiles = 0, members = 0;  // as in Teams
  int teams_of_launch = 0;
  int shared_bytes = 0;
  int stages = 0;  // for throughput: turns whose frames are in shared memory at once
  bool fuses_input = false, is_streamed = false;

  // Whether float32 takes float16 operands: for each step's product, and for the large gradients.
  bool scales_steps = false, scales_gradients = false;
  bool groups_products = false;  // if direct: in place of cuBLAS
  bool declines_tf32 = false;

  double microseconds = std::numeric_limits<double>::infinity();  // an estimate, if it can run
};

struct CostModel;

// The plan with the least estimated time. The overrides are the strategy ("solo", "cluster",
// "polled", "throughput", "streamed", "fused", "single", "direct" or "stepwise"), `units`, `tiles`,
// `members`, `fused_input`, `stages`, `scaled`, `grouped`, and for a smaller device `architecture`,
// `multiprocessors`, `reserved` and `shared_bytes`. A strategy that cannot run the problem gives
// way to "stepwise".
Plan choose_plan(const Problem& problem, Device device, const PlanOverrides& overrides,
                 const CostModel& model);

std::string describe(const Problem& problem, const Plan& plan);

}  // namespace seqfuse::cuda::recurrent

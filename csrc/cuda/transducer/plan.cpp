#include "cuda/transducer/plan.h"

#include <algorithm>
#include <limits>

#include "core/integer.h"

namespace seqfuse::cuda::transducer {
namespace {

constexpr int64_t kMiB = 1 << 20;

struct Product {
  const char* name;
  int64_t rows, columns, depth;
  bool is_transposed;  // its second factor, which then comes in boxes of 64 columns
  bool has_runs, has_splits;
};

// In cycles, roughly.
int64_t tile_cost(const Product& product, int64_t width, int64_t steps, int cluster) {
  constexpr int64_t kBytesPerCycle = 48;
  const int64_t loaded = round_up(width, product.is_transposed ? 64 : 16);
  const int64_t step = std::max(4 * round_up(width, 16),
                                (kTileRows + loaded / cluster) * kTileDepth * 2 / kBytesPerCycle);
  return steps * (step + 50) + 8 * width + 1000;
}

int64_t cost_of(const Product& product, const Tiling& tiling, int multiprocessors) {
  constexpr int64_t kRunCost = 600;
  const int64_t tiles = ceil_div(product.columns, tiling.width);
  const int64_t parts = ceil_div(tiles, tiling.run);
  const int64_t steps = ceil_div(ceil_div(product.depth, kTileDepth), tiling.splits);
  const int64_t full = tile_cost(product, tiling.width, steps, tiling.cluster),
                last = tile_cost(product, product.columns - (tiles - 1) * tiling.width, steps,
                                 tiling.cluster);
  const int64_t longest = (tiling.run - 1) * full + (parts == 1 ? last : full) + kRunCost;
  const int64_t units =
      round_up(ceil_div(product.rows, kTileRows), tiling.cluster) * parts * tiling.splits;
  return ceil_div(units, multiprocessors) * longest;
}

Tiling choose_tiling(const Product& product, int multiprocessors, const PlanOverrides& overrides) {
  const auto forced = [&](const char* key, int64_t planned) {
    return int(overrides.value_or(product.name + ("_" + std::string(key)),
                                  overrides.value_or(key, planned)));
  };
  const int64_t row_tiles = ceil_div(product.rows, kTileRows);
  const int cluster =
      std::clamp(forced("cluster", row_tiles % 2 == 0 || row_tiles > 16 ? 2 : 1), 1, 2);
  // A run reads its tile of the first factor again and again, which has to stay in the L2 cache.
  const int64_t least_parts = ceil_div(multiprocessors * kTileRows * product.depth * 2, 20 * kMiB);
  Tiling best{};
  int64_t least = std::numeric_limits<int64_t>::max();
  const int widest = int(std::min<int64_t>(round_up(product.columns, 16), kWidestTile));
  for (int width = widest; width > 0; width -= 16) {
    if (std::clamp(forced("width", width) / 16 * 16, 16, widest) != width) continue;
    const int64_t tiles = ceil_div(product.columns, width);
    const int64_t splits = std::clamp<int64_t>(
        forced("splits", multiprocessors / (tiles * round_up(row_tiles, cluster))), 1,
        product.has_splits ? ceil_div(product.depth, 4 * kTileDepth) : 1);
    for (int64_t parts = least_parts; parts < least_parts + (product.has_runs ? 32 : 1); ++parts) {
      const int64_t run = std::clamp<int64_t>(forced("run", ceil_div(tiles, parts)), 1,
                                              product.has_runs ? tiles : 1);
      const Tiling tiling{width, int(run), int(splits), cluster};
      const int64_t cost = cost_of(product, tiling, multiprocessors);
      if (cost < least) best = tiling, least = cost;
    }
  }
  return best;
}

// A piece takes a few launches even if it is empty, so a large problem gets large ones.
int64_t piece_rows(const LayerShape& shape, int64_t row_bytes, const PlanOverrides& overrides) {
  const int64_t logit_bytes = shape.cells * shape.classes * 2;
  const int64_t feature_bytes = shape.cells * shape.features * 2;
  // CTC's cells are few, so the gradients take a good part of what it may use.
  const int64_t wanted = shape.is_transducer ? (logit_bytes + feature_bytes) / 6
                                             : logit_bytes * 11 / 20 - feature_bytes -
                                                   int64_t{6} * shape.classes * shape.features;
  const int64_t bytes = std::clamp(wanted, 80 * kMiB, 512 * kMiB);
  const int64_t most = std::max<int64_t>(overrides.value_or("rows", bytes / row_bytes), 1);
  const int64_t count = std::max<int64_t>(shape.listed, 1);
  return round_up(ceil_div(count, ceil_div(count, most)), kTileRows);
}

std::string describe(const char* name, const Tiling& tiling) {
  return std::string(" ") + name + ": width=" + std::to_string(tiling.width) +
         " run=" + std::to_string(tiling.run) + " splits=" + std::to_string(tiling.splits) +
         " cluster=" + std::to_string(tiling.cluster);
}

}  // namespace

bool can_fuse(Dtype dtype, const DeviceLimits& limits, const PlanOverrides& overrides) {
  return (dtype == Dtype::kFloat16 || dtype == Dtype::kBFloat16) && limits.has_wgmma &&
         overrides.allows("fused");
}

Plan make_plan(const LayerShape& shape, const DeviceLimits& limits,
               const PlanOverrides& overrides) {
  const int64_t features = shape.features, classes = shape.classes;
  const int64_t forward =
      piece_rows(shape, 2 * round_up(features, 64) + 4 * int64_t{shape.arcs}, overrides);
  const int64_t backward =
      piece_rows(shape, 2 * (round_up(features, 64) + round_up(classes, 64)), overrides);
  const auto choose = [&](const Product& product) {
    return choose_tiling(product, limits.multiprocessors, overrides);
  };
  return {forward,
          backward,
          choose({"scores", forward, classes, features, false, true, false}),
          choose({"grad_logits", backward, classes, features, false, false, false}),
          choose({"grad_weight", features, classes, backward, true, false, true}),
          choose({"grad_features", backward, features, classes, true, false, false})};
}

std::string describe(const Plan& plan) {
  return "fused rows=" + std::to_string(plan.forward_rows) + "," +
         std::to_string(plan.backward_rows) + describe("scores", plan.scores) +
         describe("grad_logits", plan.grad_logits) + describe("grad_weight", plan.grad_weight) +
         describe("grad_features", plan.grad_features);
}

}  // namespace seqfuse::cuda::transducer

// A tensor-core product whose size lies on the device, and whose result goes to an epilogue. It
// needs sm_90a. One warp of each block copies the factors through a ring of stages. Two warpgroups
// multiply them, each for 64 of a tile's rows. A `Product` has
//
//   kTransposedA, kTransposedB    whether the sum runs down that factor's columns
//   kHasBias, bias                whether the sums start at a bias, and at -inf past the columns
//   shape()                       a ProductShape
//   Epilogue(product, unit)       with `take(sums, first column, width, staging)` for each tile,
//                                 and `finish()`. It sees each stage of B in `watch(stage, step)`
#pragma once

#include "core/integer.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/ptx_barrier.cuh"
#include "cuda/common/ptx_bulk_copy.cuh"
#include "cuda/common/ptx_mma.cuh"
#include "cuda/common/ptx_wgmma_wide.cuh"
#include "cuda/common/tensor_map.h"
#include "cuda/transducer/kernels.h"

namespace seqfuse::cuda::transducer {

constexpr int kMostStages = 10, kProductWarps = 8, kProductThreads = 384;
constexpr int kRowBytes = kTileDepth * 2, kBoxBytes = 64 * kRowBytes,
              kBytesOfA = kTileRows * kRowBytes;

using Sums = float[kWidestTile / 2];

struct ProductShape {
  int rows, columns, depth;
};

// A run of tiles, and its share of the sum in steps of kTileDepth.
struct Unit {
  int row, first_column, end_column, first_step, end_step;
  int part, split;
};

struct ProductMemory {
  char stages[4 * (kTileRows + kWidestTile) * kRowBytes];  // each has A, then B
  uint4 staging[kProductWarps][16 * 8];
  float bias[kMostStages][kWidestTile];
  uint64_t filled[kMostStages], emptied[kMostStages];
};

// The first of this thread's two rows in a tile. The other is 8 further.
__device__ inline int own_row() {
  return threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / 4;
}

// Rounds `value(sum, 0 or 1 for its row)` to T, and stores the warp's part of a tile, up to the
// next multiple of 8 columns. Each lane passes the starts of rows lane / 8 + 4 * i, or null.
template <class T, class Value>
__device__ void store_tile(const Sums& sums, int width, uint4* staging, T* const (&rows)[4],
                           const Value& value) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int first = 0; first < kWidestTile; first += 64) {
    if (first >= width) break;
#pragma unroll
    for (int group = 0; group < 4; ++group) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = first / 2 + 8 * group + 2 * i;
        words[i] = pack_pair<T>(value(sums[at], i % 2), value(sums[at + 1], i % 2));
      }
      store_matrices(shared_address(staging + lane % 16 * 8 + ((2 * group + lane / 16) ^ lane % 8)),
                     words);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = lane / 8 + 4 * i, column = first + lane % 8 * 8;
      const uint4 vector = staging[row * 8 + (lane % 8 ^ row % 8)];
      if (rows[i] != nullptr && column < width)
        __stwb(reinterpret_cast<uint4*>(rows[i] + column), vector);
    }
    __syncwarp();
  }
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Blocks that run together take 8 rows of tiles, so that they share both factors in the L2 cache.
template <class Body>
__device__ __forceinline__ void for_each_unit(const ProductShape& shape, const Tiling& tiling,
                                              const Body& body) {
  constexpr unsigned kBand = 8;
  const unsigned rows = round_up(ceil_div(shape.rows, kTileRows), tiling.cluster);
  const int span = tiling.run * tiling.width, steps = ceil_div(shape.depth, kTileDepth);
  const unsigned parts = ceil_div(shape.columns, span), share = ceil_div(steps, tiling.splits);
  for (unsigned index = blockIdx.x; index < rows * parts * tiling.splits; index += gridDim.x) {
    const unsigned split = tiling.splits == 1 ? 0 : index / (rows * parts);
    const unsigned own = index - split * rows * parts, band = own / (kBand * parts);
    const unsigned within = own - band * kBand * parts, height = min(kBand, rows - band * kBand);
    const int part = within / height, row = band * kBand + within - part * height;
    body(Unit{row * kTileRows, part * span, min((part + 1) * span, shape.columns),
              int(split * share), min(int((split + 1) * share), steps), part, int(split)});
  }
}

// A place in the ring of stages. Narrow tiles have more of them, since they leave less time to
// wait.
struct Turn {
  unsigned stage_bytes, stages, stage = 0, previous = 0, parity = 0;

  __device__ Turn(bool has_boxes, const Tiling& tiling)
      : stage_bytes(kBytesOfA + round_up(tiling.width, has_boxes ? 64 : 16) * kRowBytes),
        stages(min(unsigned(sizeof(ProductMemory::stages)) / stage_bytes, kMostStages)) {}

  __device__ char* start(ProductMemory& memory) const {
    return memory.stages + stage * stage_bytes;
  }
  __device__ void advance() {
    previous = stage++;
    if (stage == stages) stage = 0, parity ^= 1;
  }
};

__device__ inline int4 box_at(int row, int column) { return {2 * column, row, 0, 0}; }

// For one warp. Each block of a pair fetches half of B for both.
template <class T, class Product>
__device__ void fill_stages(ProductMemory& memory, const CUtensorMap& a, const CUtensorMap& b,
                            const Product& product, const ProductShape& shape,
                            const Tiling& tiling) {
  const int lane = threadIdx.x % kWarpSize, rank = blockIdx.x & (tiling.cluster - 1);
  const auto copy_b = [&](char* box, int rows, int row, int column, uint32_t barrier) {
    if (tiling.cluster == 1) return load_box(shared_address(box), b, box_at(row, column), barrier);
    const int skipped = rank * rows / 2;
    load_box_for_pair(shared_address(box + skipped * kRowBytes), b, box_at(row + skipped, column),
                      barrier);
  };
  Turn turn(Product::kTransposedB, tiling);
  for_each_unit(shape, tiling, [&](const Unit& unit) {
    for (int column = unit.first_column; column < unit.end_column; column += tiling.width) {
      const int width = min(tiling.width, unit.end_column - column), boxes = ceil_div(width, 64);
      [[maybe_unused]] T bias[kWidestTile / kWarpSize];
      if constexpr (Product::kHasBias) {
#pragma unroll
        for (int i = 0; i < kWidestTile / kWarpSize; ++i) {
          const int own = i * kWarpSize + lane;
          bias[i] = T(own < width ? 0.f : -INFINITY);
          if (own < width && product.bias != nullptr) bias[i] = product.bias[column + own];
        }
      }
      for (int step = unit.first_step; step < unit.end_step; ++step, turn.advance()) {
        await_phase(shared_address(&memory.emptied[turn.stage]), turn.parity ^ 1);
        if constexpr (Product::kHasBias) {
          if (step == unit.first_step) {
#pragma unroll
            for (int i = 0; i < kWidestTile / kWarpSize; ++i)
              memory.bias[turn.stage][i * kWarpSize + lane] = float(bias[i]);
          }
        }
        __syncwarp();
        if (lane > 0) continue;
        char *const own_a = turn.start(memory), *const own_b = own_a + kBytesOfA;
        const uint32_t filled = shared_address(&memory.filled[turn.stage]);
        const int term = step * kTileDepth;
        expect_bytes(filled,
                     kBytesOfA + (Product::kTransposedB ? boxes * 64 : tiling.width) * kRowBytes);
        if constexpr (Product::kTransposedA) {
          load_box(shared_address(own_a), a, box_at(term, unit.row), filled);
          load_box(shared_address(own_a + kBoxBytes), a, box_at(term, unit.row + 64), filled);
        } else {
          load_box(shared_address(own_a), a, box_at(unit.row, term), filled);
        }
        if constexpr (Product::kTransposedB) {
#pragma unroll 1
          for (int box = 0; box < boxes; ++box)
            copy_b(own_b + box * kBoxBytes, 64, term, column + box * 64, filled);
        } else {
          copy_b(own_b, tiling.width, column, term, filled);
        }
      }
    }
  });
}

template <class T, class Product>
__device__ void multiply_stages(ProductMemory& memory, const Product& product,
                                const ProductShape& shape, const Tiling& tiling) {
  const int lane = threadIdx.x % kWarpSize;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const uint32_t emptied =
      address_in_block(shared_address(memory.emptied), lane & (tiling.cluster - 1));
  Turn turn(Product::kTransposedB, tiling);
  const auto release_previous = [&] {
    if (lane < tiling.cluster) arrive(emptied + turn.previous * sizeof(uint64_t));
  };
  const auto await_stage = [&] {
    await_phase(shared_address(&memory.filled[turn.stage]), turn.parity);
  };
  for_each_unit(shape, tiling, [&](const Unit& unit) {
    typename Product::Epilogue epilogue(product, unit);
    for (int column = unit.first_column; column < unit.end_column; column += tiling.width) {
      const int width = min(tiling.width, unit.end_column - column);
      Sums sums{};
      if constexpr (Product::kHasBias) {
        await_stage();
        const auto* bias = reinterpret_cast<const float2*>(memory.bias[turn.stage]) + lane % 4;
#pragma unroll
        for (int i = 0; i < kWidestTile / 2; i += 4) {
          const float2 pair = bias[i];
          sums[i] = sums[i + 2] = pair.x, sums[i + 1] = sums[i + 3] = pair.y;
        }
      }
      pin(sums);
      with_wide_product<T, Product::kTransposedA, Product::kTransposedB>(
          sums, width, [&](const auto& start) {
#pragma unroll 1
            for (int step = unit.first_step; step < unit.end_step; ++step, turn.advance()) {
              await_stage();
              const char *const a = turn.start(memory), *const b = a + kBytesOfA;
              start(shared_address(a) + warp / 4 * kBoxBytes, shared_address(b));
              await_products<1>();
              if (step > unit.first_step) release_previous();
              epilogue.watch(b, step);
            }
            await_products<0>();
          });
      pin(sums);
      if (unit.end_step > unit.first_step) release_previous();
      if (unit.row < shape.rows) epilogue.take(sums, column, width, memory.staging[warp]);
    }
    if (unit.row < shape.rows) epilogue.finish();
  });
}

#endif

template <class T, class Product>
__global__ void __launch_bounds__(kProductThreads, 1)
    multiply(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap b,
             const __grid_constant__ Product product, const __grid_constant__ Tiling tiling) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char product_memory[];
  auto& memory = *reinterpret_cast<ProductMemory*>(product_memory);
  const ProductShape shape = product.shape();
  if (shape.rows == 0) return;
  if (threadIdx.x < kMostStages) {
    init_barrier(shared_address(&memory.filled[threadIdx.x]), 1);
    init_barrier(shared_address(&memory.emptied[threadIdx.x]), kProductWarps * tiling.cluster);
  }
  sync_cluster();
  if (threadIdx.x >= kProductWarps * kWarpSize) {
    give_up_registers<72>();
    if (threadIdx.x / kWarpSize == kProductWarps)
      fill_stages<T>(memory, a, b, product, shape, tiling);
    sync_cluster();  // the other block may still arrive on this one's barriers
  } else {
    take_registers<216>();
    multiply_stages<T>(memory, product, shape, tiling);
    sync_cluster();
  }
#endif
}

// For boxes of `rows` by 64 elements.
inline CUtensorMap map_of(const Matrix& matrix, int rows) {
  const int64_t stride = matrix.stride * 2;
  return map_tensor(
      {matrix.data, {matrix.columns * 2, matrix.rows, 1, 1}, {stride, stride, stride}},
      {kRowBytes, uint32_t(rows), 1, 1});
}

template <class T, class Product>
void launch_product(const Matrix& a, const Matrix& b, const Product& product, const Tiling& tiling,
                    cudaStream_t stream) {
  const auto kernel = multiply<T, Product>;
  allow_all_shared_memory(kernel);
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension, {}, {}};
  cluster.val.clusterDim = {unsigned(tiling.cluster), 1, 1};
  const unsigned blocks = device_limits().multiprocessors / tiling.cluster * tiling.cluster;
  const cudaLaunchConfig_t config{blocks, kProductThreads, sizeof(ProductMemory),
                                  stream, &cluster,        1};
  check(cudaLaunchKernelEx(&config, kernel, map_of(a, Product::kTransposedA ? 64 : kTileRows),
                           map_of(b, (Product::kTransposedB ? 64 : tiling.width) / tiling.cluster),
                           product, tiling));
}

}  // namespace seqfuse::cuda::transducer

// One kernel for every copy with padding, conversion or reordering. A mover lays a grid of octets
// over each of its jobs, and its `route` says where an octet comes from and goes to.
#pragma once

#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/lstm/octet.cuh"

namespace seqfuse::cuda::lstm {

constexpr int kMoverThreads = 256;

struct Grid {
  int64_t rows, columns;

  __host__ __device__ int64_t octets_in_row() const { return ceil_div(columns, kOctet); }
};

struct Route {
  OctetPlace from, to;
  bool adds = false;
};

template <class Real, class Mover>
__global__ void __launch_bounds__(kMoverThreads) move_octets(const __grid_constant__ Mover mover) {
  const Grid grid = mover.grid(blockIdx.y);
  const int64_t index = int64_t(blockIdx.x) * kMoverThreads + threadIdx.x;
  if (index >= grid.rows * grid.octets_in_row()) return;
  const Route route =
      mover.route(blockIdx.y, index / grid.octets_in_row(), index % grid.octets_in_row() * kOctet);
  if (route.to.count <= 0) return;
  auto values = load_octet<Real>(route.from);
  if (route.adds) {
    const auto before = load_octet<Real>(route.to);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values[i] += before[i];
  }
  store_octet(route.to, values);
}

template <class Mover>
void run_mover(const Mover& mover, size_t jobs, Dtype dtype, cudaStream_t stream) {
  int64_t most = 0;
  for (size_t job = 0; job < jobs; ++job) {
    most = std::max(most, mover.grid(job).rows * mover.grid(job).octets_in_row());
  }
  launch(dtype == Dtype::kFloat64 ? move_octets<double, Mover> : move_octets<float, Mover>,
         {dim3(ceil_div(most, kMoverThreads), jobs), kMoverThreads, 0, stream}, mover);
}

}  // namespace seqfuse::cuda::lstm

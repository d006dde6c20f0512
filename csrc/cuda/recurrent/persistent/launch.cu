// Launches teams as clusters or as a cooperative grid: either way, blocks that wait for each other
// are on the device together.
#include <algorithm>
#include <array>
#include <iterator>
#include <set>
#include <utility>

#include "cuda/recurrent/clusters.h"
#include "cuda/recurrent/persistent/entry.cuh"
#include "cuda/recurrent/persistent/kernels.h"

namespace seqfuse::cuda::recurrent {
namespace {

__global__ void occupancy_probe() {}

void prepare(const void* kernel) {
  thread_local std::set<std::pair<const void*, int>> prepared;
  if (!prepared.emplace(kernel, current_device()).second) return;
  allow_all_shared_memory(kernel);
  if (device_limits().architecture < 90) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
}

cudaLaunchAttribute cluster_of(int blocks) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {unsigned(blocks), 1, 1};
  return attribute;
}

cudaLaunchAttribute cooperative() {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeCooperative;
  attribute.val.cooperative = 1;
  return attribute;
}

// Clears the error if it only says that the blocks do not fit.
bool fits(cudaError_t status) {
  if (status == cudaErrorCooperativeLaunchTooLarge || status == cudaErrorInvalidClusterSize ||
      status == cudaErrorLaunchOutOfResources) {
    cudaGetLastError();
    return false;
  }
  check(status);
  return true;
}

}  // namespace

std::span<const PersistentKernel> persistent_kernels(CellKind cell, Pass pass, Dtype dtype) {
  constexpr int kDtypes = 4;
  static const auto lists = [] {
    std::array<std::array<KernelList, 2 * kDtypes>, std::size(kCells)> lists;
    for (const CellTraits& cell : kCells) {
      for (int i = 0; i < 2 * kDtypes; ++i) {
        const auto pass = Pass(i / kDtypes);
        const auto dtype = Dtype(i % kDtypes);
        KernelList& list = lists[int(cell.kind)][i];
        list = (pass == Pass::kForward ? forward_kernels : backward_kernels)(cell.kind, dtype);
        std::ranges::copy(solo_kernels(cell.kind, pass, dtype), std::back_inserter(list));
      }
    }
    return lists;
  }();
  return lists.at(int(cell)).at(int(pass) * kDtypes + int(dtype));
}

int resident_clusters(int blocks, int stacked) {
  const auto* probe = reinterpret_cast<const void*>(occupancy_probe);
  prepare(probe);
  cudaLaunchAttribute attribute = cluster_of(blocks);
  // The driver rounds shared memory up, to a unit that divides a KiB.
  const size_t share = device_limits().shared_bytes_per_multiprocessor / stacked / 1024 * 1024 -
                       kReservedSharedBytes;
  const cudaLaunchConfig_t config{dim3(blocks), kWarpSize, share, nullptr, &attribute, 1};
  int clusters = 0;
  return fits(cudaOccupancyMaxActiveClusters(&clusters, probe, &config)) ? clusters : 0;
}

bool launch_clusters(const void* kernel, const Launch& how, void* arguments) {
  prepare(kernel);
  cudaLaunchAttribute attribute = cluster_of(how.grid.x);
  const cudaLaunchConfig_t config{how.grid, how.block, how.shared_bytes, how.stream, &attribute, 1};
  return fits(cudaLaunchKernelExC(&config, kernel, &arguments));
}

bool launch_teams(const PersistentKernel& kernel, void* arguments, int teams, int blocks,
                  int shared_bytes, cudaStream_t stream) {
  prepare(kernel.entry);
  cudaLaunchAttribute attribute =
      kernel.exchange == Exchange::kCluster ? cluster_of(blocks) : cooperative();
  const unsigned attributes = kernel.exchange == Exchange::kSolo ? 0 : 1;
  const cudaLaunchConfig_t config{dim3(teams * blocks), dim3(kernel.threads),
                                  size_t(shared_bytes), stream,
                                  &attribute,           attributes};
  return fits(cudaLaunchKernelExC(&config, kernel.entry, &arguments));
}

}  // namespace seqfuse::cuda::recurrent

// Puts the caller's weights in the order in which the throughput kernels read them.
#include "cuda/common/launch.cuh"
#include "cuda/common/ptx_mma.cuh"
#include "cuda/recurrent/throughput/kernels.h"

namespace seqfuse::cuda::recurrent::throughput {
namespace {

constexpr int kFragmentWords = kFragmentBytes / 4, kWordsOfThread = kFragmentWords / kThreads;

struct Arrangement {
  Geometry geometry;
  Pass pass;
  Dtype dtype;
  int hidden;
  Parameters parameters[2];
  Teams teams;
};

// A block of the grid has one fragment.
struct Fragment {
  const Arrangement& all;
  int index = blockIdx.x, group = blockIdx.y % kGroups, block = blockIdx.y / kGroups;
  const Parameters& parameters = all.parameters[blockIdx.z];

  __device__ float read(const Matrix& weight, int gate, int unit, int column) const {
    if (weight.data == nullptr || unit >= all.hidden || column >= weight.columns) return 0;
    return load_as<float>(
        weight.data, weight.dtype,
        (gate * all.hidden + unit) * weight.row_stride + column * weight.column_stride);
  }

  __device__ bool is_held() const {
    const Geometry& geometry = all.geometry;
    if (all.teams.is_streamed) return true;
    return index < geometry.held_fragments(all.pass) &&
           (all.pass == Pass::kBackward ||
            index < all.teams.layout.hidden_chunks * geometry.gate_tiles());
  }

  __device__ float forward(int row, int term) const {
    const Geometry& geometry = all.geometry;
    const int octets = geometry.octets(), tiles = geometry.gate_tiles();
    const int half = index % tiles * 2 + row / 8 % 2, gate = half / octets;
    const int octet = ((block * kGroups + group) * 4 + row / 16) * octets + half % octets;
    if (gate >= geometry.cell.gates) return 0;
    const int chunk = index / tiles, of_input = chunk - all.teams.layout.hidden_chunks;
    return read(of_input < 0 ? parameters.hidden : parameters.input, gate, octet * 8 + row % 8,
                (of_input < 0 ? chunk : of_input) * (kChunkBytes / geometry.size) + term);
  }

  __device__ float backward(int row, int term) const {
    const Geometry& geometry = all.geometry;
    const int chunks = geometry.gate_chunks(), whole = geometry.cell.whole_gates();
    const int column = index % chunks * (kChunkBytes / geometry.size) + term;
    const int of_split = column - whole * geometry.units(), split = geometry.cell.split_gates;
    const int gate = of_split < 0 ? column % whole : whole + of_split % split;
    const int unit = of_split < 0 ? column / whole : of_split / split;
    return read(parameters.hidden, gate, block * geometry.units() + unit,
                (index / chunks * kGroups + group) * kFragmentRows + row);
  }

  // As a thread's four registers, or in wgmma's blocks of 8 rows by 16 bytes.
  __device__ uint32_t word(int place) const {
    const int thread = place / 4, word = place % 4;
    const int row = is_held() ? thread / 32 * 16 + word % 2 * 8 + thread % 32 / 4 : thread % 64;
    const int byte = is_held() ? word / 2 * 16 + thread % 4 * 4 : thread / 64 * 16 + word * 4;
    const auto value = [&](int term) {
      return all.pass == Pass::kForward ? forward(row, term) : backward(row, term);
    };
    if (all.dtype == Dtype::kFloat32) return to_tf32(value(byte / 4));
    const float low = value(byte / 2), high = value(byte / 2 + 1);
    return all.dtype == Dtype::kFloat16 ? pack_pair<__half>(low, high)
                                        : pack_pair<__nv_bfloat16>(low, high);
  }

  __device__ float bias(int unit, int sum) const {
    const CellTraits& cell = all.geometry.cell;
    if (sum >= cell.gates) return read(parameters.hidden_bias, sum - cell.split_gates, unit, 0);
    return read(parameters.input_bias, sum, unit, 0) +
           (sum < cell.whole_gates() ? read(parameters.hidden_bias, sum, unit, 0) : 0);
  }
};

__global__ void __launch_bounds__(kThreads) arrange(const __grid_constant__ Arrangement all) {
  const Fragment fragment{all};
  const int group = blockIdx.z * gridDim.y + blockIdx.y;
  auto* words = reinterpret_cast<uint32_t*>(all.teams.weights) +
                (group * gridDim.x + blockIdx.x) * kFragmentWords;
#pragma unroll
  for (int i = 0; i < kWordsOfThread; ++i) {
    const int place = i * kThreads + threadIdx.x;
    words[place] = fragment.word(place);
  }
  const int units = all.geometry.group_units(), sums = all.geometry.cell.sums();
  if (all.pass == Pass::kForward && blockIdx.x == 0 && threadIdx.x < units * sums) {
    all.teams.biases[group * units * sums + threadIdx.x] =
        fragment.bias(blockIdx.y * units + threadIdx.x / sums, threadIdx.x % sums);
  }
}

}  // namespace

void arrange_weights(const Recurrence& recurrence, Pass pass,
                     const std::array<Parameters, 2>& parameters, const Teams& teams,
                     cudaStream_t stream) {
  const Arrangement all{{recurrence.cell, size_of(recurrence.dtype), teams.members},
                        pass,
                        recurrence.dtype,
                        int(recurrence.hidden),
                        {parameters[0], parameters[1]},
                        teams};
  const dim3 grid(teams.layout.fragments, teams.blocks * kGroups, recurrence.directions);
  launch(arrange, {grid, kThreads, 0, stream}, all);
}

}  // namespace seqfuse::cuda::recurrent::throughput

// A warp a pair of sequences. Each lane holds a few rows and runs one column behind the lane above
// them in the table; the last lane leaves its carries in global memory for the next strip of rows.
#include "cuda/ctc/device.cuh"

namespace seqfuse::cuda::ctc {
namespace {

constexpr int kThreads = 128;

// Returns the sum of the steps along the table's last row.
template <int kRows>
__device__ int sweep_rows(const EditDistanceProblem& problem, int64_t sample, int rows, int columns,
                          int8_t* carries) {
  const int lane = lane_index();
  int growth = 0;
  for (int strip = 0; strip < rows; strip += kRows * kWarpSize) {
    const int first = strip + lane * kRows, own_rows = min(rows - first, kRows);
    const int lanes = min(ceil_div(rows - strip, kRows), kWarpSize);
    int64_t tokens[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      tokens[i] = i < own_rows ? problem.a.tokens.at(sample, first + i) : 0;

    EditColumn<unsigned> column;
    int64_t token = 0;
    int carry = 0;
    for (int base = 0; base < columns + lanes - 1; base += kWarpSize) {
      // The next 32 columns enter at lane 0.
      const bool exists = base + lane < columns;
      const int64_t new_token = exists ? problem.b.tokens.at(sample, base + lane) : 0;
      const int new_carry = exists && strip > 0 ? carries[base + lane] : 1;
      __syncwarp();
      for (int i = 0; i < min(kWarpSize, columns + lanes - 1 - base); ++i) {
        const int64_t entering_token = __shfl_sync(kAllLanes, new_token, i);
        const int entering_carry = __shfl_sync(kAllLanes, new_carry, i);
        token = __shfl_up_sync(kAllLanes, token, 1);
        carry = __shfl_up_sync(kAllLanes, carry, 1);
        if (lane == 0) token = entering_token, carry = entering_carry;
        const int at = base + i - lane;
        if (own_rows <= 0 || at < 0 || at >= columns) continue;
        unsigned matches = 0;
#pragma unroll
        for (int row = 0; row < kRows; ++row) matches |= unsigned(tokens[row] == token) << row;
        carry = column.advance(matches, carry, own_rows - 1);
        if (first + own_rows == rows) {
          growth += carry;
        } else if (lane == kWarpSize - 1) {
          carries[at] = int8_t(carry);
        }
      }
    }
    __syncwarp();
  }
  return int(sum_over_warp(unsigned(growth)));
}

__global__ void __launch_bounds__(kThreads)
    edit_distance(const EditDistanceProblem problem, int8_t* carries) {
  const int64_t sample = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpSize;
  if (sample >= problem.batch) return;
  if (lane_index() == 0) {
    const DeviceAssert fail{"edit_distance"};
    check_length(problem.a.lengths, "a_lengths", sample, problem.a.capacity, fail);
    check_length(problem.b.lengths, "b_lengths", sample, problem.b.capacity, fail);
  }
  const int rows = problem.a.length(sample), columns = problem.b.length(sample);
  carries += sample * problem.b.capacity;
  const int growth = rows <= 8 * kWarpSize
                         ? sweep_rows<8>(problem, sample, rows, columns, carries)
                         : sweep_rows<32>(problem, sample, rows, columns, carries);
  if (lane_index() == 0) problem.distances[sample] = rows == 0 ? columns : rows + growth;
}

}  // namespace

void measure_edit_distance(const EditDistanceProblem& problem, int8_t* carries,
                           cudaStream_t stream) {
  launch(edit_distance,
         {blocks(ceil_div(problem.batch * kWarpSize, kThreads)), kThreads, 0, stream}, problem,
         carries);
}

}  // namespace seqfuse::cuda::ctc

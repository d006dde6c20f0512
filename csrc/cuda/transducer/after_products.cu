// What the fused path's products leave to be done.
#include <bit>

#include "cuda/common/packed.cuh"
#include "cuda/ctc/rows.cuh"
#include "cuda/transducer/kernels.h"
#include "cuda/transducer/launch.cuh"

namespace seqfuse::cuda::transducer {
namespace {

// Of threads that share a row's arcs.
int lanes_for(const ArcGrid& grid) {
  return std::min<int>(std::bit_ceil(unsigned(ceil_div(grid.arcs, 4))), kWarpSize);
}

// Calls `body(row, cell, lane)` with whole warps. Past the live rows there is no cell.
template <class Body>
__device__ void for_each_row(const ListPiece& rows, const ArcGrid& grid, int lanes,
                             const Body& body) {
  const int shift = __ffs(lanes) - 1;
  const int64_t count = int64_t{round_up(rows.live_rows(), kWarpSize)} << shift;
  for (int64_t item = thread_in_grid(); item < count; item += threads_in_grid()) {
    const int row = int(item >> shift);
    body(row, grid.cell(rows.cells()[row]), int(item) & (lanes - 1));
  }
}

__global__ void __launch_bounds__(kMaxThreads)
    score_rows(const ListPiece rows, const LogitDigest digest, const ArcScores problem, int lanes) {
  for_each_row(rows, problem.grid, lanes, [&](int row, const ArcCell& cell, int lane) {
    ctc::Summary<float, false> summary;
    for (int part = lane; part < digest.parts; part += lanes) {
      const float2 own = digest.summaries[int64_t{part} * rows.size + row];
      const float top = fmaxf(summary.top, own.x);
      summary.sum =
          summary.sum * ctc::quick_exp(summary.top - top) + own.y * ctc::quick_exp(own.x - top);
      summary.top = top;
    }
    summary.share(lanes);
    if (cell.index < 0) return;
    const float* logits = digest.arc_logits + int64_t{row} * problem.grid.arcs;
    problem.write_scores<float>(cell, summary.top, summary.sum, lane, lanes,
                                [=](int arc, int /*own*/) { return logits[arc]; });
  });
}

// Near certainty, an arc's gradient is a small difference, so it is taken before any rounding.
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    push_rows(const ListPiece rows, const ArcGradient problem, const ArcScores forward,
              const Matrix result, int lanes) {
  for_each_row(rows, problem.grid, lanes, [&](int row, const ArcCell& cell, int lane) {
    if (cell.index < 0) return;
    const float scale = 1 / rows.list.totals->unit, factor = problem.softmax<float>(cell).factor;
    const float pull = factor == 0 ? 0 : rows.list.pulls[rows.first + row].factor / factor;
    T* const gradient = static_cast<T*>(result.data) + row * result.stride;
    // CTC's arcs are four ascending runs. Taken side by side, more of the stores share a sector.
    const int quarter = ceil_div(problem.grid.arcs, 4);
    for (int i = lane; i < 4 * quarter; i += lanes) {
      const int arc = i % 4 * quarter + i / 4;
      const int own = arc < problem.grid.arcs ? problem.grid.class_of(cell, arc) : -1;
      if (own < 0) continue;
      gradient[own] = T(float(problem.score<float>(cell.index, arc)) * scale +
                        pull * ctc::quick_exp(float(forward.score<float>(cell.index, arc))));
    }
  });
}

struct AllSums {
  PartialSums arrays[4];
};

template <class T, int kCount>
__device__ void round_array(const PartialSums& sums, float unit) {
  for (int64_t first = thread_in_grid() * kCount; first < sums.size;
       first += threads_in_grid() * kCount) {
    float totals[kCount] = {};
#pragma unroll 8
    for (int part = 0; part < sums.count; ++part) {
      const auto own =
          *reinterpret_cast<const Vector<float, kCount>*>(sums.parts + part * sums.size + first);
#pragma unroll
      for (int i = 0; i < kCount; ++i) totals[i] += own[i];
    }
#pragma unroll
    for (float& total : totals) total *= unit;
    Packed<T, kCount>::round(totals).store(true, static_cast<T*>(sums.result) + first);
  }
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    round_arrays(const __grid_constant__ AllSums all, const ListTotals* totals) {
  const PartialSums& sums = all.arrays[blockIdx.y];
  sums.size % 4 == 0 ? round_array<T, 4>(sums, totals->unit)
                     : round_array<T, 1>(sums, totals->unit);
}

}  // namespace

void score_digest(const ListPiece& rows, const LogitDigest& digest, const ArcScores& problem,
                  cudaStream_t stream) {
  const int lanes = lanes_for(problem.grid);
  launch(score_rows, with_at_most(int64_t{rows.size} * lanes, stream), rows, digest, problem,
         lanes);
}

void push_arcs(const LayerPiece& piece, const ArcGradient& problem, const void* scores,
               const Matrix& grad_logits, cudaStream_t stream) {
  const int lanes = lanes_for(problem.grid);
  ArcScores forward = problem;
  forward.scores = const_cast<void*>(scores);
  with_16_bits(piece.dtype, [&]<class T>() {
    launch(push_rows<T>, with_at_most(int64_t{piece.rows.size} * lanes, stream), piece.rows,
           problem, forward, grad_logits, lanes);
  });
}

void round_sums(const std::array<PartialSums, 4>& sums, Dtype dtype, const CellList& list,
                cudaStream_t stream) {
  AllSums all{};
  unsigned count = 0;
  int64_t largest = 0;
  for (const PartialSums& own : sums) {
    if (own.size == 0) continue;
    all.arrays[count++] = own;
    largest = std::max(largest, own.size);
  }
  Launch how = with_at_most(ceil_div(largest, 4), stream);
  how.grid.y = count;
  with_16_bits(dtype, [&]<class T>() { launch(round_arrays<T>, how, all, list.totals); });
}

}  // namespace seqfuse::cuda::transducer

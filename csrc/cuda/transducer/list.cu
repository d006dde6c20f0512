// Lists the cells to compute. A block takes a range of frames, and a warp one of them at a time.
// The first kernel measures their spans, if a gradient decides them, and the second places them.
#include <cfloat>

#include "cuda/transducer/kernels.h"
#include "cuda/transducer/launch.cuh"

namespace seqfuse::cuda::transducer {
namespace {

using ctc::lane_index;

constexpr int kWarps = kMaxThreads / kWarpSize;

struct Listing : ArcGradient {
  bool is_measured;
  CellList list;
  int block_frames;

  __device__ int columns_in_use(int frame) const {
    const int sample = frame / grid.frames;
    return frame - sample * grid.frames < grid.frames_of(sample) ? grid.columns_of(sample) : 0;
  }
  __device__ FrameSpan span_of(int frame) const {
    return is_measured ? list.spans[frame] : FrameSpan{0, 0, columns_in_use(frame)};
  }
  __device__ int first_frame() const { return blockIdx.x * block_frames; }
  __device__ int end_frame() const {
    return min(first_frame() + block_frames, grid.batch * grid.frames);
  }
};

// Until the end, `unit` is the largest finite gradient of a cell.
__device__ ListTotals merge(ListTotals a, ListTotals b) {
  return {a.count + b.count, fmaxf(a.unit, b.unit)};
}

__device__ ListTotals merge_block(ListTotals own) {
  __shared__ ListTotals warps[kWarps];
  own = ctc::combine_lanes(own, kWarpSize, merge);
  if (lane_index() == 0) warps[threadIdx.x / kWarpSize] = own;
  __syncthreads();
  return ctc::combine_lanes(warps[threadIdx.x % kWarps], kWarps, merge);
}

// How many of `count` sizes, from the first on, stay within the allowance together. NaN does not.
template <class Size>
__device__ int count_negligible(int count, double allowance, const Size& size) {
  for (int first = 0; first < count; first += kWarpSize) {
    double sum = first + lane_index() < count ? size(first + lane_index()) : 0;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const double below = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane_index() >= distance) sum += below;
    }
    const unsigned beyond = __ballot_sync(kAllLanes, !(sum <= allowance));
    if (beyond != 0) return min(first + __ffs(beyond) - 1, count);
    allowance -= __shfl_sync(kAllLanes, sum, kWarpSize - 1);
  }
  return count;
}

__global__ void __launch_bounds__(kMaxThreads)
    measure_spans(const __grid_constant__ Listing listing) {
  const ArcGrid& grid = listing.grid;
  ListTotals totals{0, 0};
  const auto note = [&](float size) {
    totals.unit = size <= FLT_MAX ? fmaxf(totals.unit, size) : totals.unit;
  };
  for (int frame = listing.first_frame() + ctc::warp_index(); frame < listing.end_frame();
       frame += kWarps) {
    const int sample = frame / grid.frames, frames = grid.frames_of(sample);
    const int start = frame * grid.columns;
    int first = 0, end = listing.columns_in_use(frame);
    if (end > 0 && listing.is_transducer) {
      const auto size = [&](int column) { return listing.size_of(start + column); };
      const double allowance = listing.negligible * listing.weight_of(sample) / (2.0 * frames);
      for (int column = lane_index(); column < end; column += kWarpSize) note(float(size(column)));
      first = count_negligible(end, allowance, size);
      end -= count_negligible(end - first, allowance, [&](int i) { return size(end - 1 - i); });
    } else if (end > 0) {
      for (int arc = lane_index(); arc < grid.arcs; arc += kWarpSize)
        note(fabsf(float(listing.score<float>(start, arc))));
    }
    if (lane_index() > 0) continue;
    listing.list.spans[frame] = {0, first, end - first};
    totals.count += end - first;
  }
  totals = merge_block(totals);
  if (threadIdx.x == 0) listing.list.totals[1 + blockIdx.x] = totals;
}

__global__ void __launch_bounds__(kMaxThreads)
    place_spans(const __grid_constant__ Listing listing) {
  const ArcGrid& grid = listing.grid;
  const CellList& list = listing.list;
  ListTotals all{0, 0}, before{0, 0};
  if (listing.is_measured) {
    for (unsigned block = threadIdx.x; block < gridDim.x; block += kMaxThreads) {
      const ListTotals own = list.totals[1 + block];
      all = merge(all, own);
      if (block < blockIdx.x) before.count += own.count;
    }
  } else {
    all.unit = 1;
    for (int sample = threadIdx.x; sample < grid.batch; sample += kMaxThreads) {
      const int frames = grid.frames_of(sample), columns = grid.columns_of(sample);
      all.count += frames * columns;
      before.count += clamp_to(listing.first_frame() - sample * grid.frames, frames) * columns;
    }
  }
  all = merge_block(all);
  __syncthreads();
  int entry = merge_block(before).count;
  all.unit = ldexpf(1, ilogbf(fmaxf(all.unit, 1e-30f)) - 3);
  if (thread_in_grid() == 0) list.totals[0] = all;
  for (int64_t i = all.count + thread_in_grid(); i < list.size; i += threads_in_grid()) {
    list.cells[i] = -1;
    if (list.pulls != nullptr && i < all.count + kTileRows) list.pulls[i] = {INFINITY, 0};
  }

  const int lane = lane_index();
  for (int passed = listing.first_frame(), frame = passed + ctc::warp_index();
       frame < listing.end_frame(); passed = frame, frame += kWarps) {
    entry += ctc::sum_over_warp(
        unsigned(passed + lane < frame ? listing.span_of(passed + lane).count : 0));
    const auto [unplaced, first, count] = listing.span_of(frame);
    if (lane == 0 && listing.is_measured) list.spans[frame].entry = entry;
    if (lane == 0 && !listing.is_measured) list.spans[frame] = {entry, first, count};
    const int sample = frame / grid.frames;
    // The lanes share the cells, or the arcs of a lone one.
    const int lanes = grid.columns > 1 ? 1 : kWarpSize;
    for (int i = lanes == 1 ? lane : 0; i < count && entry + i < list.size; i += kWarpSize) {
      const ArcCell cell{frame * grid.columns + first + i, sample, 0, first + i};
      list.cells[entry + i] = cell.index;
      if (list.pulls == nullptr) continue;
      const Softmax<float> softmax = listing.softmax<float>(cell);
      float sum = float(listing.sum_of_arcs<float>(cell, lane & (lanes - 1), lanes));
      if (lanes > 1) sum = ctc::sum_over_warp(sum);
      list.pulls[entry + i] = {softmax.top, -sum / all.unit * softmax.factor};
    }
  }
}

}  // namespace

void list_cells(const ArcGrid& grid, const ArcGradient* gradient, const CellList& list,
                bool needs_unit, cudaStream_t stream) {
  const int frames = std::max(grid.batch * grid.frames, 1);
  Listing listing{gradient == nullptr ? ArcGradient{} : *gradient,
                  gradient != nullptr && (gradient->is_transducer || needs_unit), list,
                  round_up(ceil_div(frames, CellList::kMostBlocks), kWarps)};
  listing.grid = grid;
  const Launch how{unsigned(ceil_div(frames, listing.block_frames)), kMaxThreads, 0, stream};
  if (listing.is_measured) launch(measure_spans, how, listing);
  launch(place_spans, how, listing);
}

}  // namespace seqfuse::cuda::transducer

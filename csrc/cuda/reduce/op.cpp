#include <c10/cuda/CUDAStream.h>

#include <algorithm>

#include "core/integer.h"
#include "cuda/common/upload.h"
#include "cuda/common/workspace.h"
#include "cuda/reduce/kernels.h"
#include "drivers/reduce.h"
#include "runtime/plan_hooks.h"

namespace seqfuse::cuda::reduce {
namespace {

cudaStream_t stream() { return c10::cuda::getCurrentCUDAStream(); }

// Runs `first_pass(sink)` on elements of `dtype`, and then merges the totals of its splits.
template <class FirstPass>
void in_passes(Sink sink, Dtype dtype, int64_t splits, const FirstPass& first_pass) {
  if (splits == 1) return first_pass(sink);
  Workspace workspace;
  with_total(sink.reduction, dtype, [&](auto total) {
    sink.totals = workspace.allocate(splits * sink.results * int64_t{sizeof(total)});
  });
  first_pass(sink);
  merge_totals(dtype, plan_merge(sink.results, splits, device_limits()), sink, stream());
}

Sink sink_of(const AxisProblem& problem) {
  return {problem.reduction, problem.result, problem.kept.count(), Indexer(problem.placed)};
}

int elementwise_blocks(const MapProblem& problem, int64_t most) {
  const int64_t tiles = ceil_div(problem.count * (problem.is_wide() ? 8 : 4), kElementwiseBytes);
  return static_cast<int>(grid_size(std::min(tiles, most)));
}

// A list as the kernels read it, cut into at most `most_blocks` blocks.
struct DeviceList {
  DeviceList(std::span<const Segment> list, int64_t most_blocks) {
    entries.reserve(list.size());
    for (const Segment& segment : list) {
      table.chunks += ceil_div(segment.count * size_of(segment.dtype), kChunkBytes);
      entries.push_back(
          {segment.input, segment.output, table.chunks, segment.count, segment.dtype});
    }
    table.size = static_cast<int>(list.size());
    table.chunks_per_block = round_up(ceil_div(table.chunks, most_blocks), kThreads / 32);
    table.is_uploaded = list.size() > kMostInArguments;
    table.entries = entries.data();
    if (!table.is_uploaded) return;
    const size_t bytes = std::span(entries).size_bytes();
    void* uploaded = workspace.allocate(int64_t(bytes));
    upload(uploaded, entries.data(), bytes, stream());
    table.entries = static_cast<const ListEntry*>(uploaded);
  }

  ListTable table{};
  std::vector<ListEntry> entries;
  Workspace workspace;
};

struct Backend {
  static void reduce_axes(const AxisProblem& problem) {
    const Plan plan = make_plan(problem, device_limits(), plan_overrides("reduce"));
    report_plan("reduce", [&] { return describe(problem, plan); });
    in_passes(sink_of(problem), problem.dtype, plan.partition.splits,
              [&](const Sink& sink) { reduce::reduce_axes(problem, plan, sink, stream()); });
  }

  static bool reduce_differences(const MapProblem& terms, const AxisProblem& layout) {
    const int blocks = elementwise_blocks(terms, int64_t{device_limits().multiprocessors} * 4);
    const Partition partition = layout.reduction.fold == Fold::kSquares
                                    ? Partition{.slots = {}, .steps = {}, .splits = blocks}
                                    : plan_differences(layout, device_limits());
    in_passes(sink_of(layout), terms.x.dtype, partition.splits, [&](const Sink& sink) {
      reduce::reduce_differences(terms, partition, sink, stream());
    });
    return true;
  }

  static void map(const MapProblem& problem) {
    // Memory is busiest if each block of a large map reads about 16 KB.
    const int64_t read =
        problem.count + problem.y.axes.last_offset() + problem.g.axes.last_offset();
    const int64_t most = std::max<int64_t>(device_limits().multiprocessors * 32,
                                           ceil_div(read * size_of(problem.x.dtype), 16 * 1024));
    reduce::map(problem, elementwise_blocks(problem, most), stream());
  }

  static void reduce_list(std::span<const Segment> list, const Reduction& how,
                          const Result& result) {
    const DeviceList device(list, device_limits().multiprocessors * 4);
    in_passes({how, result}, Dtype::kFloat64, device.table.blocks(),
              [&](const Sink& sink) { reduce::reduce_list(device.table, sink, stream()); });
  }

  static void map_list(std::span<const Segment> list, const ListMap& map) {
    const DeviceList device(list, device_limits().multiprocessors * (map.clips ? 16 : 256));
    reduce::map_list(device.table, map, stream());
  }

  static constexpr int64_t kFewestForAbs = 1025;  // for fewer, calling it is the cost
};

}  // namespace

TORCH_LIBRARY_IMPL(seqfuse, CUDA, m) { drivers::ReduceKernels<Backend>::register_in(m); }

}  // namespace seqfuse::cuda::reduce

// The reductions' kernels.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/reduce/plan.h"

namespace seqfuse::cuda::reduce {

// Calls `body(total)` with the kind of total that a kernel keeps for elements of `dtype`.
template <class Body>
void with_total(const Reduction& how, Dtype dtype, const Body& body) {
  if (how.fold == Fold::kPowers) return body(PowerTotal{});
  dtype == Dtype::kFloat64 ? body(WideTotal{}) : body(NarrowTotal{});
}

// Where a kernel's totals go: finished, into the result, or else into `totals` for a second pass.
struct Sink {
  Reduction reduction;
  Result result;
  int64_t results = 1;
  Indexer placed = {};
  void* totals = nullptr;  // (splits, results)
};

void reduce_axes(const AxisProblem& problem, const Plan& plan, const Sink& sink,
                 cudaStream_t stream);
void reduce_thin(const AxisProblem& problem, const Sink& sink, cudaStream_t stream);
// The second pass, launched right after the kernel that filled `sink.totals`.
void merge_totals(Dtype dtype, const Partition& partition, Sink sink, cudaStream_t stream);

// A block takes kElementwiseBytes of accumulators at a time, and leaves one total of x's kind.
constexpr int kElementwiseBytes = kThreads * 32;
void reduce_differences(const MapProblem& terms, const Partition& partition, const Sink& sink,
                        cudaStream_t stream);
void map(const MapProblem& problem, int blocks, cudaStream_t stream);

// A list is cut into chunks, each of one tensor and for one warp.
constexpr int kChunkBytes = 32 * kBatch * kWordBytes;

struct ListEntry {
  const void* input;
  void* output;
  int64_t end_chunk;  // counted over the whole list
  int64_t count : 56;
  Dtype dtype : 8;
};

// A list of up to this many travels in the kernel's arguments, and a longer one is uploaded.
constexpr size_t kMostInArguments = 256;

struct ListTable {
  int64_t chunks, chunks_per_block;
  int size;
  bool is_uploaded;
  const ListEntry* entries;  // on the device, or else on the host

  unsigned blocks() const {
    return static_cast<unsigned>((chunks + chunks_per_block - 1) / chunks_per_block);
  }
};

// A block leaves one WideTotal, or one PowerTotal.
void reduce_list(const ListTable& table, const Sink& sink, cudaStream_t stream);
void map_list(const ListTable& table, const ListMap& map, cudaStream_t stream);

}  // namespace seqfuse::cuda::reduce

// A sweep through the lattice, as a wavefront. A thread keeps one pair of states in registers and
// gets the label below by shuffle. Weight only moves up, so each warp runs one chunk behind the
// warp below and takes its last lane's labels from shared memory: one barrier a chunk. A target too
// long for one block continues in further blocks, which poll those labels in global memory.
//
// The backward sweep is the forward sweep of the reversed frames and the reversed target.
#pragma once

#include <cuda_pipeline.h>

#include "cuda/ctc/device.cuh"

namespace seqfuse::cuda::ctc {

// A block's part of the work.
struct Strip {
  int64_t sample;
  int64_t first_edge;  // of its sample and direction
  int index;
  bool reversed;

  // For the whole block. Strips are handed out in the order in which blocks start, so the one that
  // a block waits for is already running.
  __device__ explicit Strip(const Lattice& lattice) {
    __shared__ unsigned ticket;
    unsigned own = blockIdx.x;
    if (lattice.plan.strips > 1) {
      if (threadIdx.x == 0) ticket = atomicAdd(lattice.next_strip(), 1) + 1;
      __syncthreads();
      own = ticket;
    }
    const unsigned sweep = own / lattice.plan.strips;
    index = own % lattice.plan.strips;
    sample = sweep / lattice.plan.directions;
    reversed = sweep % lattice.plan.directions == 1;
    first_edge = int64_t{sweep} * (lattice.plan.strips - 1);
  }

  __device__ int first_pair() const { return index * blockDim.x; }
  __device__ int pair() const { return first_pair() + threadIdx.x; }
  __device__ bool is_first_of_sample() const { return index == 0 && !reversed; }

  // Sets the edges to their marker, and gives the sweep's launch.
  static Launch prepare(const Lattice& lattice, int64_t batch, cudaStream_t stream) {
    const SweepPlan& plan = lattice.plan;
    if (plan.strips > 1) {
      check(cudaMemsetAsync(lattice.edges, 0xff, lattice.edge_bytes + sizeof(unsigned), stream));
    }
    return {blocks(batch * plan.directions * plan.strips), unsigned(plan.warps * kWarpSize),
            plan.shared_bytes(), stream};
  }
};

// A warp's emissions, copied from the table some chunks ahead of their use.
template <class Weight>
class EmissionRing {
 public:
  __device__ EmissionRing(const Lattice& lattice, const Strip& strip, int chunks, int label_column,
                          int blank_column)
      : chunks_(chunks) {
    extern __shared__ __align__(16) char dynamic_shared[];
    stages_ = reinterpret_cast<Stage*>(dynamic_shared) + warp_index() * kStages;
    stride_ = strip.reversed ? -lattice.plan.columns : lattice.plan.columns;
    const int64_t first =
        strip.sample * lattice.rows + (strip.reversed ? chunks * kCtcChunk - 1 : 0);
    const Weight* row =
        static_cast<const Weight*>(lattice.emissions) + first * lattice.plan.columns;
    label_ = row + label_column;
    blank_ = row + blank_column + int64_t{stride_} * lane_index();
  }

  __device__ void start() {
    for (int chunk = 0; chunk < kStages - 1; ++chunk) request(chunk);
  }

  __device__ void take(int chunk, CtcPair<Weight> (&emissions)[kCtcChunk]) {
    __pipeline_wait_prior(kStages - 2);
    __syncwarp();
    const Stage& stage = stages_[unsigned(chunk) % kStages];
#pragma unroll
    for (int i = 0; i < kCtcChunk; ++i)
      emissions[i] = {stage.blanks[i], stage.labels[i][lane_index()]};
    request(chunk + kStages - 1);
  }

 private:
  struct Stage {
    Weight labels[kCtcChunk][kWarpSize];
    Weight blanks[kCtcChunk];
  };

  __device__ void request(int chunk) {
    if (chunk < chunks_) {
      Stage& stage = stages_[unsigned(chunk) % kStages];
#pragma unroll
      for (int i = 0; i < kCtcChunk; ++i, label_ += stride_) {
        __pipeline_memcpy_async(&stage.labels[i][lane_index()], label_, sizeof(Weight));
      }
      if (lane_index() < kCtcChunk) {
        __pipeline_memcpy_async(&stage.blanks[lane_index()], blank_, sizeof(Weight));
      }
      blank_ += int64_t{stride_} * kCtcChunk;
    }
    __pipeline_commit();
  }

  Stage* stages_;
  const Weight *label_, *blank_;
  int stride_, chunks_;
};

// The edge between two strips, a 64-bit word a lane. A word with all bits set, which is a NaN and
// so no weight, has not been written yet.
template <class Weight>
class StripEdge {
 public:
  __device__ StripEdge(const Lattice& lattice, int64_t index)
      : words_(static_cast<Word*>(lattice.edges) + index * (lattice.rows / kCtcChunk) * kWords +
               lane_index()) {}

  __device__ void send(int chunk, const Weight* weights) const {
    if (lane_index() < kWords) at(chunk) = reinterpret_cast<const Word*>(weights)[lane_index()];
  }

  // Also starts reading the next chunk's.
  __device__ void receive(int chunk, int chunks, Weight* weights) {
    if (lane_index() >= kWords) return;
    while (ahead_ == kUnwritten) ahead_ = at(chunk);
    reinterpret_cast<Word*>(weights)[lane_index()] = ahead_;
    if (chunk + 1 < chunks) ahead_ = at(chunk + 1);
  }

 private:
  using Word = unsigned long long;
  static constexpr int kWords = kCtcChunk * sizeof(Weight) / sizeof(Word);
  static constexpr Word kUnwritten = ~Word{0};

  __device__ volatile Word& at(int chunk) const { return words_[int64_t{chunk} * kWords]; }

  volatile Word* words_;
  Word ahead_ = kUnwritten;
};

// For a whole block whose strip holds part of the target. Returns the thread's pair after the last
// frame. The observer sees `begin_chunk(chunk, pair)`, `step(frame in the chunk, pair, advanced)`
// and `end_chunk(chunk)`, also in lanes past the last pair.
template <class Weight, class Observer>
__device__ CtcPair<Weight> sweep(const Lattice& lattice, const Strip& strip,
                                 const CtcTarget& target, int chunks, Observer& observer) {
  // [chunk % 2][warp]: the labels below a warp, before each frame of the chunk.
  __shared__ Weight edges[2][kMaxThreads / kWarpSize + 1][kCtcChunk];
  const int warp = warp_index(), pairs = target.count + 1 - strip.first_pair();
  const int warps = min(lattice.plan.warps, ceil_div(pairs, kWarpSize));
  const bool receives = warp == 0 && strip.index > 0;
  const bool sends = warp == warps - 1 && pairs > int(blockDim.x);

  const int position = strip.reversed ? target.count - 1 - strip.pair() : strip.pair();
  const int label = target.label(position);
  const bool may_skip = label != target.label(strip.reversed ? position + 1 : position - 1);
  const bool by_class = lattice.plan.by_class;
  EmissionRing<Weight> ring(
      lattice, strip, chunks,
      by_class ? label : (strip.pair() < target.count ? position : target.count),
      by_class ? target.blank : target.count);
  if (warp < warps) ring.start();
  StripEdge<Weight> lower(lattice, strip.first_edge + strip.index - 1);
  const StripEdge<Weight> upper(lattice, strip.first_edge + strip.index);
  if (threadIdx.x < 2 * kCtcChunk) {
    edges[threadIdx.x / kCtcChunk][0][threadIdx.x % kCtcChunk] = Weight::zero();
  }
  __syncwarp();

  auto pair = CtcPair<Weight>::start(strip.pair() == 0);
  for (int chunk = -warp; chunk < chunks + warps - 1 - warp; ++chunk) {
    if (warp < warps && chunk >= 0 && chunk < chunks) {
      Weight(*edge)[kCtcChunk] = &edges[chunk & 1][warp];
      if (receives) lower.receive(chunk, chunks, edge[0]);
      CtcPair<Weight> emissions[kCtcChunk];
      ring.take(chunk, emissions);  // its __syncwarp also orders what was received
      Weight below[kCtcChunk];
#pragma unroll
      for (int i = 0; i < kCtcChunk; ++i) below[i] = edge[0][i];

      observer.begin_chunk(chunk, pair);
#pragma unroll
      for (int i = 0; i < kCtcChunk; ++i) {
        if (lane_index() == kWarpSize - 1) edge[1][i] = pair.label;
        const auto advanced = ctc_advance(pair, from_lane_below(pair.label, below[i]), may_skip);
        observer.step(i, pair, advanced);
        pair = advanced * emissions[i];
      }
      pair = pair.normalized();
      observer.end_chunk(chunk);
      if (sends) {
        __syncwarp();
        upper.send(chunk, edge[1]);
      }
    }
    __syncthreads();
  }
  return pair;
}

}  // namespace seqfuse::cuda::ctc

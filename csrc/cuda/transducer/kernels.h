// The transducer's CUDA kernels, which CTC with its output layer shares.
#pragma once

#include <cuda_runtime_api.h>

#include <array>

#include "core/arc_classes.h"
#include "core/arc_scores.h"
#include "core/joiner.h"
#include "core/transducer_lattice.h"
#include "cuda/transducer/plan.h"

namespace seqfuse::cuda::transducer {

void run(const ArcClassesProblem& problem, cudaStream_t stream);

void run(const ArcScores& problem, cudaStream_t stream);
void run(const ArcGradient& problem, cudaStream_t stream);

// `paths` has room for a number a cell, or for two if there is a gradient.
void run(const TransducerProblem& problem, double* paths, cudaStream_t stream);

// A frame's listed cells are neighbours, in the grid and in the list.
struct alignas(16) FrameSpan {
  int32_t entry, column, count;
};

// What the listing found. The fused path takes the gradient in `unit`s, since in float16 most of a
// softmax's gradient would underflow before the products have summed it.
struct ListTotals {
  int32_t count;
  float unit;
};

// The cells to compute, in order. Only the device knows how many they are.
struct CellList {
  static constexpr int kMostBlocks = 1024;

  int64_t size;        // a multiple of kTileRows
  int32_t* cells;      // [size], ending in -1s
  FrameSpan* spans;    // [batch, frames]
  ListTotals* totals;  // [1 + kMostBlocks]: the whole list's, then room to work
  // [size], with a gradient. Outside the arcs, a logit's gradient is e^(logit - top) * factor.
  Softmax<float>* pulls;
};

// Lists the cells in use. With a gradient, it leaves out what is negligible at a frame's two ends.
void list_cells(const ArcGrid& grid, const ArcGradient* gradient, const CellList& list,
                bool needs_unit, cudaStream_t stream);

// Entries `first` to `first + size` of a list.
struct ListPiece {
  CellList list;
  int64_t first;
  int size;

  SEQFUSE_INLINE const int32_t* cells() const { return list.cells + first; }
  SEQFUSE_INLINE int live_rows() const {
    return int(clamp_to<int64_t>(list.totals->count - first, size));
  }
};

// Makes the features of the live rows, then zeros to the end of a tile, or if it `fills`, of the
// piece.
void join(const JoinerPiece& piece, const ListPiece& rows, bool fills, cudaStream_t stream);
// It spoils the piece.
void run(const JoinerGradient& piece, const ListPiece& rows, cudaStream_t stream);

// The rest is the fused path.

// Of 16-bit elements, with rows that start at multiples of 16 bytes.
struct Matrix {
  void* data;
  int64_t rows, columns, stride;
};

struct LayerPiece {
  ListPiece rows;
  Dtype dtype;
  Matrix features, weight;
  const void* bias;  // or null
};

// What is left of a piece's logits.
struct LogitDigest {
  int parts;          // runs of tiles in a row
  float2* summaries;  // [parts, size]: the largest logit, and the sum of e^(logit - top)
  float* arc_logits;  // [size, arcs]
};

void digest_logits(const LayerPiece& piece, const Tiling& tiling, const ArcGrid& grid,
                   const LogitDigest& digest, cudaStream_t stream);
void score_digest(const ListPiece& rows, const LogitDigest& digest, const ArcScores& problem,
                  cudaStream_t stream);

// The logits' gradient: first as if there were no arcs, then at the arcs, from their `scores`.
void pull_logits(const LayerPiece& piece, const Tiling& tiling, const Matrix& grad_logits,
                 cudaStream_t stream);
void push_arcs(const LayerPiece& piece, const ArcGradient& problem, const void* scores,
               const Matrix& grad_logits, cudaStream_t stream);

// Sums that the first piece sets, and the others add to.
struct WeightSums {
  float* weight;  // [splits, classes, features]
  float* bias;    // [splits * tiles of features, classes], or null
};

void sum_weight_gradient(const LayerPiece& piece, const Tiling& tiling, const Matrix& grad_logits,
                         const WeightSums& sums, cudaStream_t stream);

// Overwrites the piece's features with their gradient. If `frames` has data, it gets them instead:
// a cell is then a frame.
void differentiate_features(const LayerPiece& piece, const Tiling& tiling,
                            const Matrix& grad_logits, const ArcGrid& grid,
                            const FeatureRows& frames, cudaStream_t stream);

// A gradient as `count` arrays of `size` floats, to be summed, taken out of units and rounded.
struct PartialSums {
  const float* parts;
  int count;
  int64_t size;
  void* result;
};

void round_sums(const std::array<PartialSums, 4>& sums, Dtype dtype, const CellList& list,
                cudaStream_t stream);

}  // namespace seqfuse::cuda::transducer

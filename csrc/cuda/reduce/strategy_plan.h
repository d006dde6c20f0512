// Which strategies can take a problem, and the plan of each. plan.cpp chooses among them.
#pragma once

#include "cuda/reduce/plan.h"

namespace seqfuse::cuda::reduce {

constexpr int kTileBytes = 16 * 1024;  // of slabs: 24 and 32 KB are 1 to 2% slower
constexpr int kBandBytes = 20 * 1024;  // two fit a block's shared memory
constexpr int kFewBytes = 1 << 20;     // up to here, only latency counts
constexpr int kResident = 4;           // blocks of rows or columns on a multiprocessor

// A problem as matrices whose columns are contiguous. Short reduced rows under another reduced axis
// count as columns too, until a second pass adds up each `folded` neighbours.
struct Matrices {
  Axes kept, rows;
  int64_t folded;

  int64_t run() const { return kept[0].size; }
};

class Strategies {
 public:
  Strategies(const AxisProblem& problem, const DeviceLimits& limits, const Tuning& tuning)
      : problem_(problem),
        limits_(limits),
        tuning_(tuning),
        bytes_(size_of(problem.dtype)),
        width_(kWordBytes / bytes_),
        kept_(problem.kept[0]),
        reduced_(problem.reduced[0]) {}

  // For a kernel whose step is one element.
  Plan elementwise() const;
  // Of rows, columns, bands or strided.
  Plan plan(Strategy strategy, const Matrices& matrices) const;

 protected:
  int64_t input_bytes() const { return problem_.kept.count() * problem_.reduced.count() * bytes_; }
  // Where memory is all that counts.
  bool is_streamed() const { return input_bytes() > kStreamedBytes; }
  bool has_dense_rows() const { return reduced_.stride == 1 && kept_.stride == reduced_.size; }
  // For a contiguous kept axis, or else dense rows.
  Matrices matrices() const;
  bool are_words(const Matrices& matrices) const;

  bool fits_thin() const {
    return problem_.reduced.rank() <= 2 && problem_.reduced.count() <= kMostThinRows;
  }
  bool fits_slab() const;
  bool fits_columns(const Matrices& matrices) const;
  static bool fits_bands(const Matrices& matrices);

  Plan rows() const;
  Plan thin() const;
  Plan slabs() const;
  Plan columns(const Matrices& matrices) const;
  Plan bands(const Matrices& matrices) const;
  Plan strided(const Matrices& matrices) const;
  Plan strided() const { return strided({problem_.kept, problem_.reduced, 1}); }

  const AxisProblem& problem_;
  const DeviceLimits& limits_;
  Tuning tuning_;
  int bytes_;
  int64_t width_;        // elements in a word
  Axis kept_, reduced_;  // the fastest of each kind

 private:
  int64_t slab_columns() const { return kept_.stride == 1 ? kept_.size : 1; }
  bool is_dense() const;  // or nearly
  int tile_bytes(int usual) const;
  bool are_words(int64_t run, const Axes& others, const Axes& more, int64_t width) const;

  Plan with_merge(Plan plan, int64_t folded = 1) const;
};

}  // namespace seqfuse::cuda::reduce

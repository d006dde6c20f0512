// The fused path's four products, as epilogues of product.cuh.
#include "core/divisor.h"
#include "cuda/ctc/rows.cuh"
#include "cuda/transducer/launch.cuh"
#include "cuda/transducer/product.cuh"

namespace seqfuse::cuda::transducer {
// With a name, since nvcc would warn that other architectures use none of it.
inline namespace epilogues {

using ctc::lane_index;

struct PlainEpilogue {
  __device__ void watch(const char* /*stage*/, int /*step*/) {}
  __device__ void finish() {}
};

template <class T>
struct Logits {
  static constexpr bool kTransposedA = false, kTransposedB = false, kHasBias = true;

  ListPiece rows;
  int classes, features;
  const T* bias;

  explicit Logits(const LayerPiece& piece)
      : rows(piece.rows),
        classes(int(piece.weight.rows)),
        features(int(piece.weight.columns)),
        bias(static_cast<const T*>(piece.bias)) {}

  __device__ ProductShape shape() const { return {rows.live_rows(), classes, features}; }
};

// Goes through those of a cell's arcs whose logits this lane gets, by their `arc_key`.
struct ArcCursor {
  const int32_t* classes;
  int blank = -1, label = -1;
  int arc = 1;  // the label's

  // Where a column lies among the lane's keys.
  static __device__ unsigned key_at(int column) { return (threadIdx.x % 4 << 29) + column; }

  __device__ void open(const int32_t* own, int arcs) {
    classes = own;
    if (classes != nullptr) blank = classes[0];
    if (classes != nullptr && arcs > 1) label = classes[1];
  }

  __device__ void start_at(int column, int arcs) {
    if (arc_key(blank) < key_at(column)) blank = -1;
    if (arc_key(label) >= key_at(column)) return;
    label = -1, ++arc;
    for (int end = arcs; arc < end;) {
      const int middle = (arc + end) / 2, found = classes[middle];
      arc_key(found) < key_at(column) ? void(arc = middle + 1)
                                      : void((end = middle, label = found));
    }
  }

  __device__ unsigned next() const { return min(arc_key(blank), arc_key(label)); }

  // Gives the arc of the next class.
  __device__ int advance(int arcs) {
    if (arc_key(blank) <= arc_key(label)) return blank = -1, 0;
    label = arc + 1 < arcs ? classes[arc + 1] : -1;
    return arc++;
  }
};

// The lane's sum at a column of its row `r`. A register has no address, so each bit of the column
// halves the candidates.
template <int kColumns = kWidestTile>
__device__ __forceinline__ float sum_at(const Sums& sums, int r, unsigned column, int first = 0) {
  if constexpr (kColumns == 8) {
    const float even = sums[first / 2 + 2 * r], odd = sums[first / 2 + 2 * r + 1];
    return column % 2 == 0 ? even : odd;
  } else {
    const float low = sum_at<kColumns / 2>(sums, r, column, first);
    const float high = sum_at<kColumns / 2>(sums, r, column, first + kColumns / 2);
    return (column & kColumns / 2) == 0 ? low : high;
  }
}

template <class T>
struct DigestLogits : Logits<T> {
  ArcGrid grid;
  LogitDigest digest;
  Divisor frames, columns;

  __device__ const int32_t* classes_of(int cell) const {
    if (cell < 0) return nullptr;
    const int column = columns.take_digit(cell), sample = frames.divide<int>(cell);
    return grid.classes + int64_t{sample * grid.columns + column} * grid.arcs;
  }

  struct Epilogue : PlainEpilogue {
    const DigestLogits& product;
    const Unit& unit;
    int row, cells[2];
    ArcCursor cursors[2];
    ctc::Summary<float, false> summaries[2];

    __device__ Epilogue(const DigestLogits& own, const Unit& given)
        : product(own), unit(given), row(unit.row + own_row()) {
#pragma unroll
      for (int r = 0; r < 2; ++r)
        cells[r] = row < product.rows.size ? product.rows.cells()[row + 8 * r] : -1;
    }

    __device__ void take(const Sums& sums, int column, int width, uint4* /*staging*/) {
      const bool is_first = column == unit.first_column;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (is_first) cursors[r].open(product.classes_of(cells[r]), product.grid.arcs);
      }
      summarize(sums, width);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (is_first) cursors[r].start_at(column, product.grid.arcs);
      }
      keep_arcs(sums, column, ArcCursor::key_at(column + width));
      __syncwarp();
    }

    __device__ void summarize(const Sums& sums, int width) {
      float tops[4] = {summaries[0].top, summaries[0].top, summaries[1].top, summaries[1].top};
#pragma unroll
      for (int i = 0; i < kWidestTile / 2; ++i) {
        if (i == 32 && width <= 64) break;
        tops[i % 4] = fmaxf(tops[i % 4], sums[i]);
      }
      float totals[4] = {};
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float top = fmaxf(tops[2 * r], tops[2 * r + 1]);
        totals[2 * r] = summaries[r].sum * ctc::quick_exp(summaries[r].top - top);
        summaries[r].top = top;
      }
#pragma unroll
      for (int i = 0; i < kWidestTile / 2; ++i) {
        if ((i == 16 || i % 32 == 0) && 2 * i >= width) break;
        totals[i % 4] += ctc::quick_exp(sums[i] - summaries[i / 2 % 2].top);
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) summaries[r].sum = totals[2 * r] + totals[2 * r + 1];
    }

    __device__ void keep_arcs(const Sums& sums, unsigned column, unsigned end) {
      const int arcs = product.grid.arcs;
      while (min(cursors[0].next(), cursors[1].next()) < end) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const float logit = sum_at(sums, r, cursors[r].next() - column);
          if (cursors[r].next() >= end) continue;
          product.digest.arc_logits[int64_t{row + 8 * r} * arcs + cursors[r].advance(arcs)] = logit;
        }
      }
    }

    __device__ void finish() {
      float2* const kept = product.digest.summaries + int64_t{unit.part} * product.rows.size + row;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        summaries[r].share(4);
        if (lane_index() % 4 == 0) kept[8 * r] = {summaries[r].top, summaries[r].sum};
      }
    }
  };
};

// The rows that a lane passes to store_tile.
__device__ int stored_row(const Unit& unit, int i) {
  return unit.row + threadIdx.x / kWarpSize * 16 + lane_index() / 8 + 4 * i;
}

template <class T>
struct PullLogits : Logits<T> {
  Matrix result;

  struct Epilogue : PlainEpilogue {
    const PullLogits& product;
    const Unit& unit;
    Softmax<float> pulls[2]{};

    __device__ Epilogue(const PullLogits& own, const Unit& given) : product(own), unit(given) {
      const ListPiece& rows = product.rows;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (unit.row < rows.size)
          pulls[r] = rows.list.pulls[rows.first + unit.row + own_row() + 8 * r];
      }
    }

    __device__ void take(const Sums& sums, int column, int width, uint4* staging) {
      T* rows[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        rows[i] = static_cast<T*>(product.result.data) +
                  stored_row(unit, i) * product.result.stride + column;
      store_tile<T>(sums, width, staging, rows, [&](float logit, int r) {
        return ctc::quick_exp(logit - pulls[r].top) * pulls[r].factor;
      });
    }
  };
};

// The weight's gradient is made as its transpose, so that the classes get the tiles' finer steps.
template <class T>
struct SumWeightGradient {
  static constexpr bool kTransposedA = true, kTransposedB = true, kHasBias = false;

  ListPiece rows;
  int classes, features;
  WeightSums sums;

  __device__ ProductShape shape() const {
    const int depth = rows.live_rows();
    return {depth == 0 && rows.first > 0 ? 0 : features, classes, depth};
  }

  struct Epilogue {
    const SumWeightGradient& product;
    const Unit& unit;
    // The tiles above each other take turns at summing the bias's gradient. A thread has 8 classes.
    int sharers, next_step;
    float bias[8] = {};

    __device__ Epilogue(const SumWeightGradient& own, const Unit& given)
        : product(own), unit(given), sharers(ceil_div(product.features, kTileRows)) {
      next_step = product.sums.bias == nullptr ? -1 : unit.first_step + unit.row / kTileRows;
    }

    __device__ void watch(const char* stage, int step) {
      if (step != next_step) return;
      next_step += sharers;
      const int row = threadIdx.x % 8,
                vector = min(threadIdx.x, unit.end_column - unit.first_column - 1) / 8;
      const auto* box = reinterpret_cast<const uint4*>(stage + vector / 8 * kBoxBytes);
#pragma unroll 2
      for (int first = 0; first < kTileDepth; first += 8) {
        const uint4 loaded = box[(first + row) * 8 + (vector % 8 ^ row)];
        const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 pair = unpack_pair<T>(words[i]);
          bias[2 * i] += pair.x, bias[2 * i + 1] += pair.y;
        }
      }
      __syncwarp();
    }

    // Nobody else has this sum, so the order is fixed. The atomic only spares waiting for a load.
    __device__ void add(float* total, float value) const {
      product.rows.first == 0 ? void(*total = value) : void(atomicAdd(total, value));
    }

    __device__ void take(const Sums& sums, int column, int width, uint4* /*staging*/) {
      const int row = unit.row + own_row(), first = lane_index() % 4 * 2;
      float* totals = product.sums.weight +
                      (int64_t{unit.split} * product.classes + column + first) * product.features +
                      row;
#pragma unroll
      for (int i = 0; i < kWidestTile / 2; ++i) {
        if (first + i / 4 * 8 + i % 2 < width && row + i / 2 % 2 * 8 < product.features)
          add(totals + i % 2 * product.features + i / 2 % 2 * 8, sums[i]);
        if (i % 4 == 3) totals += 8 * product.features;
      }
    }

    __device__ void finish() {
      if (product.sums.bias == nullptr) return;
      float own = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float sum = ctc::combine_lanes(bias[i], 8, [](float a, float b) { return a + b; });
        if (threadIdx.x % 8 == i) own = sum;
      }
      const int column = unit.first_column + threadIdx.x;
      const int64_t part = unit.split * sharers + unit.row / kTileRows;
      if (column < unit.end_column) add(product.sums.bias + part * product.classes + column, own);
    }
  };
};

template <class T>
struct DifferentiateFeatures {
  static constexpr bool kTransposedA = false, kTransposedB = true, kHasBias = false;

  ListPiece rows;
  int classes;
  Matrix features;
  int frame_count;
  FeatureRows frames;

  __device__ ProductShape shape() const {
    return {rows.live_rows(), int(features.columns), classes};
  }

  struct Epilogue : PlainEpilogue {
    const DifferentiateFeatures& product;
    const Unit& unit;
    int cells[4] = {};
    float scale = 1;

    __device__ Epilogue(const DifferentiateFeatures& own, const Unit& given)
        : product(own), unit(given) {
      if (product.frames.data == nullptr || unit.row >= product.rows.size) return;
      scale = product.rows.list.totals->unit;
#pragma unroll
      for (int i = 0; i < 4; ++i) cells[i] = product.rows.cells()[stored_row(unit, i)];
    }

    __device__ void take(const Sums& sums, int column, int width, uint4* staging) {
      T* rows[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        rows[i] = static_cast<T*>(product.features.data) +
                  stored_row(unit, i) * product.features.stride + column;
        if (product.frames.data == nullptr) continue;
        const int sample = cells[i] / product.frame_count;
        rows[i] = cells[i] < 0 ? nullptr
                               : product.frames.template at<T>(
                                     sample, cells[i] - sample * product.frame_count) +
                                     column;
      }
      store_tile<T>(sums, width, staging, rows, [&](float sum, int) { return sum * scale; });
    }
  };
};

}  // namespace epilogues

void digest_logits(const LayerPiece& piece, const Tiling& tiling, const ArcGrid& grid,
                   const LogitDigest& digest, cudaStream_t stream) {
  with_16_bits(piece.dtype, [&]<class T>() {
    launch_product<T>(piece.features, piece.weight,
                      DigestLogits<T>{Logits<T>(piece), grid, digest, Divisor(grid.frames),
                                      Divisor(grid.columns)},
                      tiling, stream);
  });
}

void pull_logits(const LayerPiece& piece, const Tiling& tiling, const Matrix& grad_logits,
                 cudaStream_t stream) {
  with_16_bits(piece.dtype, [&]<class T>() {
    launch_product<T>(piece.features, piece.weight, PullLogits<T>{Logits<T>(piece), grad_logits},
                      tiling, stream);
  });
}

void sum_weight_gradient(const LayerPiece& piece, const Tiling& tiling, const Matrix& grad_logits,
                         const WeightSums& sums, cudaStream_t stream) {
  with_16_bits(piece.dtype, [&]<class T>() {
    const SumWeightGradient<T> product{piece.rows, int(piece.weight.rows),
                                       int(piece.weight.columns), sums};
    launch_product<T>(piece.features, grad_logits, product, tiling, stream);
  });
}

void differentiate_features(const LayerPiece& piece, const Tiling& tiling,
                            const Matrix& grad_logits, const ArcGrid& grid,
                            const FeatureRows& frames, cudaStream_t stream) {
  with_16_bits(piece.dtype, [&]<class T>() {
    const DifferentiateFeatures<T> product{piece.rows, int(piece.weight.rows), piece.features,
                                           grid.frames, frames};
    launch_product<T>(grad_logits, piece.weight, product, tiling, stream);
  });
}

}  // namespace seqfuse::cuda::transducer

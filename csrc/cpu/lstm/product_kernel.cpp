// The products whose right operand is packed.
#include <algorithm>
#include <array>
#include <utility>

#include "cpu/lstm/product.h"

namespace seqfuse::cpu::lstm {
namespace {

// A tile's sums stay in registers, beside a row of the right operand and one factor of the left.
constexpr int kTileRows = 6;
constexpr int kRegisters = kIsa == Isa::kAvx512 ? 32 : 16;
// Longer runs are 2% faster than runs that fit the L1 cache; this much fits any L2 cache.
constexpr int64_t kMostDepth = 512;

template <class Real>
struct Tile {
  const Real* left;
  int64_t left_row_stride, left_depth_stride;
  const Real* right;
  int64_t depth;
  Matrix<Real> out, addend;
  // A share of the right operand's next piece, to be fetched into the L2 cache meanwhile. An
  // integer, because after the last piece it points outside the operand.
  uintptr_t ahead;
  int64_t ahead_step;
};

template <class Real, int rows, int vectors>
void multiply_tile(const Tile<Real>& tile) {
  constexpr int64_t kStep = kLanes<Real>;
  Vec<Real> sums[rows][vectors] = {};
  const Real* left = tile.left;
  const Real* right = tile.right;
  uintptr_t ahead = tile.ahead;
  const int64_t row_stride = tile.left_row_stride;
  const int64_t depth_stride = tile.left_depth_stride;
  const int64_t ahead_step = tile.ahead_step;
#pragma GCC unroll 2
  for (int64_t k = tile.depth; k > 0; --k) {
    if constexpr (rows > 3) {
      __builtin_prefetch(bit_cast<const void*>(ahead), 0, 2);
      if constexpr (kIsa == Isa::kAvx512)
        __builtin_prefetch(bit_cast<const void*>(ahead + 64), 0, 2);
      ahead += ahead_step;
    }
    SEQFUSE_UNROLL for (int r = 0; r < rows; ++r) {
      const Vec<Real> factor = splat(left[r * row_stride]);
      SEQFUSE_UNROLL for (int v = 0; v < vectors; ++v) {
        sums[r][v] += factor * load(right + v * kStep);
      }
    }
    left += depth_stride;
    right += Panels<Real>::kWidth;
  }
  const Matrix<Real> out = tile.out;
  const Matrix<Real> addend = tile.addend;
  if (addend.data != nullptr) {
    SEQFUSE_UNROLL for (int r = 0; r < rows; ++r) {
      SEQFUSE_UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] += load(addend[r] + v * kStep);
    }
  }
  SEQFUSE_UNROLL for (int r = 0; r < rows; ++r) {
    SEQFUSE_UNROLL for (int v = 0; v < vectors; ++v) store(out[r] + v * kStep, sums[r][v]);
  }
}

// Up to a panel's width, in two halves if there are not registers enough.
template <class Real, int rows, int vectors>
void multiply_across(const Tile<Real>& tile) {
  if constexpr (rows * vectors + vectors + 1 <= kRegisters) {
    multiply_tile<Real, rows, vectors>(tile);
  } else {
    multiply_tile<Real, rows, 2>(tile);
    Tile<Real> rest = tile;
    rest.right += 2 * kLanes<Real>;
    rest.out = tile.out.from(0, 2 * kLanes<Real>);
    rest.addend = tile.addend.from(0, 2 * kLanes<Real>);
    multiply_tile<Real, rows, vectors - 2>(rest);
  }
}

template <class Real>
void multiply_any(const Tile<Real>& tile, int64_t rows, int64_t columns) {
  constexpr int kVectors = Panels<Real>::kVectors;
  static constexpr auto kKernels = []<int... i>(std::integer_sequence<int, i...>) {
    return std::array{&multiply_across<Real, i / kVectors + 1, i % kVectors + 1>...};
  }
  (std::make_integer_sequence<int, kTileRows * kVectors>{});
  kKernels[(rows - 1) * kVectors + (columns - 1) / kLanes<Real>](tile);
}

// For columns that end inside a vector.
template <class Real>
void multiply_exactly(const Tile<Real>& tile, int64_t rows, int64_t columns) {
  constexpr int64_t kWidth = Panels<Real>::kWidth;
  alignas(64) Real sums[kTileRows * kWidth];
  Tile<Real> buffered = tile;
  buffered.out = {sums, kWidth};
  buffered.addend = {};
  multiply_any(buffered, rows, columns);
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t i = 0; i < columns; i += kLanes<Real>) {
      Vec<Real> sum = load(buffered.out[r] + i);
      if (tile.addend.data != nullptr) sum += load(tile.addend[r] + i, columns - i);
      store(tile.out[r] + i, sum, columns - i);
    }
  }
}

// Cuts `total` into the fewest pieces of at most `most`, as equal as they can be.
struct Pieces {
  int64_t count, size, larger;

  Pieces(int64_t total, int64_t most)
      : count(std::max<int64_t>(ceil_div(total, most), 1)),
        size(total / count),
        larger(total % count) {}
  int64_t operator[](int64_t i) const { return size + (i < larger ? 1 : 0); }
};

}  // namespace

template <class Real>
void Products<Real>::multiply(Matrix<Real> out, Matrix<Real> addend, Matrix<Real> left,
                              Panels<Real> right, Extent extent, Order order) {
  constexpr int64_t kWidth = Panels<Real>::kWidth;
  constexpr int64_t kRowBytes = kWidth * sizeof(Real);
  if (extent.rows == 0) return;
  const Pieces tiles(extent.rows, kTileRows);
  const Pieces depths(extent.depth, kMostDepth);
  const int64_t panels = ceil_div(extent.columns, kWidth);
  const int64_t advance = order == Order::kAscending ? 1 : -1;
  Tile<Real> tile{};
  tile.left_row_stride = left.stride;
  tile.left_depth_stride = 1;
  tile.ahead_step = ceil_div(kRowBytes, std::max<int64_t>(tiles.count, 2));
  for (int64_t p = advance > 0 ? 0 : panels - 1; p >= 0 && p < panels; p += advance) {
    const int64_t column = p * kWidth;
    for (int64_t d = 0, k = 0; d < depths.count; k += depths[d++]) {
      tile.right = right.at(k, column);
      tile.depth = depths[d];
      const int64_t next =
          d + 1 < depths.count ? tile.depth * kWidth : advance * right.stride - k * kWidth;
      tile.ahead = reinterpret_cast<uintptr_t>(tile.right) + next * sizeof(Real);
      for (int64_t t = 0, row = 0; t < tiles.count; row += tiles[t++]) {
        tile.left = left[row] + k;
        tile.out = out.from(row, column);
        tile.addend = d == 0 ? addend.from(row, column) : tile.out;
        multiply_any(tile, tiles[t], std::min(kWidth, extent.columns - column));
        tile.ahead += tile.ahead_step * tile.depth;
      }
    }
  }
}

template <class Real>
void Products<Real>::multiply_transposed(Matrix<Real> out, Matrix<Real> addend, Matrix<Real> left,
                                         Panels<Real> right, Extent extent) {
  constexpr int64_t kWidth = Panels<Real>::kWidth;
  const Pieces tiles(extent.rows, kTileRows);
  Tile<Real> tile{};
  tile.left_row_stride = 1;
  tile.left_depth_stride = left.stride;
  tile.depth = extent.depth;
  for (int64_t column = 0; column < extent.columns; column += kWidth) {
    const int64_t columns = std::min(kWidth, extent.columns - column);
    tile.right = right.at(0, column);
    tile.ahead = reinterpret_cast<uintptr_t>(tile.right);
    for (int64_t t = 0, row = 0; t < tiles.count; row += tiles[t++]) {
      tile.left = left.data + row;
      tile.out = out.from(row, column);
      tile.addend = addend.from(row, column);
      for (int64_t r = 0; r < tiles[t]; ++r) {
        for (int64_t i = 0; i < columns; i += 64 / sizeof(Real)) {
          __builtin_prefetch(tile.out[r] + i, 1, 2);
        }
      }
      if (columns % kLanes<Real> == 0) {
        multiply_any(tile, tiles[t], columns);
      } else {
        multiply_exactly(tile, tiles[t], columns);
      }
    }
  }
}

template struct Products<float>;
template struct Products<double>;

}  // namespace seqfuse::cpu::lstm

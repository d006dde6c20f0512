// Operands of any dtypes that broadcast to one flat index. A block takes a tile of it at a time,
// and a thread a group of that: neighbouring elements, if each operand has them in a vector, or
// else evenly spaced ones.
#pragma once

#include <algorithm>

#include "core/integer.h"
#include "cuda/common/ptx_memory.cuh"
#include "cuda/reduce/narrow_offsets.cuh"
#include "cuda/reduce/totals.cuh"

namespace seqfuse::cuda::reduce {

template <class Real>
constexpr int kGroup = kElementwiseBytes / kThreads / sizeof(Real);

struct Source {
  explicit Source(const Operand& operand)
      : data(static_cast<const char*>(operand.data)),
        dtype(operand.dtype),
        bytes(seqfuse::size_of(operand.dtype)),
        is_flat(operand.data != nullptr && operand.axes.is_contiguous()),
        is_narrow(are_narrow(operand.axes)),
        indexer(operand.axes) {}

  __device__ void prefetch(int64_t index, int64_t count) const {
    if (is_flat && index < count) prefetch_to_l2(data + index * bytes);
  }

  const char* data;
  Dtype dtype;
  int bytes;
  bool is_flat;
  bool is_narrow;
  Indexer indexer;
};

inline __device__ __noinline__ int64_t wide_offset(const Indexer& indexer, int64_t index) {
  return indexer.offset(index);
}

// Whether each `group` neighbours are one aligned vector, or one element.
inline bool has_vectors(const Operand& operand, int group) {
  if (operand.data == nullptr) return true;
  const Axis fastest = operand.axes[0];
  if (fastest.size % group != 0 || fastest.stride > 1) return false;
  return fastest.stride == 0 || (reinterpret_cast<uintptr_t>(operand.data) % kWordBytes == 0 &&
                                 operand.axes.without_fastest().strides_are_multiples(group));
}

// How the flat index is cut into tiles. If an operand is transposed, it is seen as rows of `width`
// elements, down whose columns that operand lies. A warp then takes a patch of them at a time, so
// that all operands are read in whole sectors.
struct Tiles {
  static constexpr int kColumns = 32, kRows = kThreads / kColumns, kPatchColumns = 8;
  static constexpr int64_t kWidest = 1 << 24;  // keeps the span of a tile within an int

  Tiles(int64_t count, std::initializer_list<Operand> operands) : count(count) {
    for (const Operand& operand : operands) {
      int64_t below = operand.axes[0].size;
      for (int i = 1; i < operand.axes.rank() && operand.axes[0].stride > 1; ++i) {
        const Axis axis = operand.axes[i];
        const bool fills_tiles = below >= kColumns && below <= std::min(count / 32, kWidest);
        if (axis.stride == 1 && axis.size >= 4 && fills_tiles) width = int(below);
        below *= axis.size;
      }
    }
  }

  int64_t count;
  int width = 0;
};

// Calls `body(T{})` with the element type of `dtype`, which is no wider than Real.
template <class Real, class Body>
__device__ __forceinline__ void with_element_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat16) return body(__half{});
  if (dtype == Dtype::kBFloat16) return body(__nv_bfloat16{});
  if (dtype == Dtype::kFloat32) return body(float{});
  body(Real{});
}

template <class Real, bool kInVectors, int kCount = kGroup<Real>>
struct Group {
  static constexpr int kWordsEach = sizeof(Real) / 4;

  // Elements as they were loaded. Nothing touches them, so all operands are in flight together.
  struct Loads {
    uint32_t words[kCount * kWordsEach] = {};
  };

  __device__ bool has(int i) const { return kInVectors || i * apart < left; }

  __device__ __forceinline__ Loads load(const Source& source) const {
    Loads loads;
    if (source.data == nullptr) return loads;
    constexpr int kPlaces = kInVectors ? 1 : kCount;
    const int64_t stride = source.indexer.levels[0].stride;
    int64_t offsets[kPlaces];
    if (source.indexer.slowest == 0) {
      for (int i = 0; i < kPlaces; ++i) offsets[i] = first * stride + i * (apart * stride);
    } else if (source.is_narrow) {
      uint32_t narrow[kPlaces];
      for (int i = 0; i < kPlaces; ++i) narrow[i] = uint32_t(first) + i * apart;
      narrow_offsets(source.indexer, narrow);
      for (int i = 0; i < kPlaces; ++i) offsets[i] = narrow[i];
    } else {
#pragma unroll
      for (int i = 0; i < kPlaces; ++i) offsets[i] = wide_offset(source.indexer, first + i * apart);
    }
    const auto load_each = [&](auto bytes) {
      if (kInVectors && stride != 0) {
        return load_if<bytes * kCount>(true, loads.words, source.data + offsets[0] * bytes);
      }
      for (int i = 0; i < kPlaces; ++i) {
        load_if<bytes>(has(i), loads.words + i * kWordsEach, source.data + offsets[i] * bytes);
      }
    };
    if (source.bytes == 2) {
      load_each(std::integral_constant<int, 2>{});
    } else if (source.bytes == 4) {
      load_each(std::integral_constant<int, 4>{});
    } else {
      load_each(std::integral_constant<int, sizeof(Real)>{});
    }
    return loads;
  }

  // Elements past the end are zeros.
  __device__ __forceinline__ void widen(const Source& source, const Loads& loads,
                                        Real (&values)[kCount]) const {
    if (source.data == nullptr) {
      for (Real& value : values) value = 1;
      return;
    }
    with_element_type<Real>(source.dtype, [&](auto zero) {
      using T = decltype(zero);
      const auto at = [&]<int N>(Packed<T, N> packed, int word) {
        memcpy(&packed, loads.words + word, sizeof(packed));
        return packed;
      };
      for (int i = 0; i < kCount; ++i) {
        values[i] =
            kInVectors ? at(Packed<T, kCount>{}, 0).get(i) : at(Packed<T>{}, i * kWordsEach).get();
      }
    });
    if (kInVectors && source.indexer.levels[0].stride == 0) {
      for (Real& value : values) value = values[0];
    }
  }

  __device__ __forceinline__ void store(const Result& result, const Real (&values)[kCount]) const {
    with_element_type<Real>(result.dtype, [&](auto zero) {
      using T = decltype(zero);
      constexpr int kEach = kInVectors ? std::min<int>(kCount, kWordBytes / sizeof(T)) : 1;
      Accumulator<T> rounded[kCount];
      for (int i = 0; i < kCount; ++i) rounded[i] = Accumulator<T>(values[i]);
      for (int i = 0; i < kCount; i += kEach) {
        Packed<T, kEach>::round(rounded + i)
            .store(has(i), static_cast<T*>(result.data) + first + i * apart);
      }
    });
  }

  // Calls `body(group)` for each of this thread's groups, and asks early for the next.
  template <class Body>
  static __device__ __forceinline__ void for_each(const Tiles& tiles, const Source& x,
                                                  const Source& y, Body body) {
    constexpr int64_t kTile = kThreads * kCount;
    const int64_t count = tiles.count;
    if (!kInVectors && tiles.width != 0) return for_each_in_patches(tiles, body);
    const int64_t stride = gridDim.x * kTile, own = threadIdx.x * (kInVectors ? kCount : 1);
#pragma unroll 1
    for (int64_t tile = blockIdx.x * kTile; tile + own < count; tile += stride) {
      x.prefetch(tile + stride + threadIdx.x * kCount, count);
      y.prefetch(tile + stride + threadIdx.x * kCount, count);
      body(Group{tile + own, int(min(count - tile - own, kTile))});
    }
  }

  template <class Body>
  static __device__ __forceinline__ void for_each_in_patches(const Tiles& tiles, Body body) {
    const int own_row = threadIdx.x / Tiles::kPatchColumns % Tiles::kRows;
    const int own_column =
        threadIdx.x / (Tiles::kPatchColumns * Tiles::kRows) * Tiles::kPatchColumns +
        threadIdx.x % Tiles::kPatchColumns;
    const unsigned across = ceil_div(tiles.width, Tiles::kColumns);
    const int apart = Tiles::kRows * tiles.width, band = kCount * apart;
#pragma unroll 1
    for (unsigned tile = blockIdx.x;; tile += gridDim.x) {
      const int column = tile % across * Tiles::kColumns + own_column;
      const int64_t row = int64_t(tile / across) * band + own_row * tiles.width;
      if (row >= tiles.count) return;
      if (column < tiles.width)
        body(Group{row + column, int(min(tiles.count - row - column, int64_t{band})), apart});
    }
  }

  int64_t first;
  int left;  // elements from `first` on, up to a tile
  int apart = kInVectors ? 1 : kThreads;
};

}  // namespace seqfuse::cuda::reduce

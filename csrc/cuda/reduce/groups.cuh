// Operands of any dtypes that broadcast to one flat index. A block takes a tile of it at a time,
// and a thread a group of that: neighbouring elements, if each operand has them in a vector, or
// else evenly spaced ones.
#pragma once

#include <algorithm>
#include <cstring>

#include "cuda/reduce/totals.cuh"

namespace seqfuse::cuda::reduce {

template <class Real>
constexpr int kGroup = kElementwiseBytes / kThreads / sizeof(Real);

struct Source {
  explicit Source(const Operand& operand)
      : data(static_cast<const char*>(operand.data)),
        dtype(operand.dtype),
        bytes(size_of(operand.dtype)),
        is_flat(operand.data != nullptr && operand.axes.is_contiguous()),
        is_narrow(std::max(operand.axes.count(), operand.axes.last_offset()) < INT32_MAX / 2),
        indexer(operand.axes) {}

  __device__ void prefetch(int64_t index) const {
    prefetch_to_l2_if(is_flat, data + index * bytes);
  }

  const char* data;
  Dtype dtype;
  int bytes;
  bool is_flat;
  bool is_narrow;  // indices and offsets fit 31 bits, also a little past the end
  Indexer indexer;
};

// As Indexer::offset, but in 32 bits and a quarter of the instructions. Each step along an axis
// adds its stride, less what the faster axes have run through.
template <int N>
__device__ __forceinline__ void narrow_offsets(const Indexer& indexer, uint32_t first, int apart,
                                               int64_t (&offsets)[N]) {
  uint32_t rest[N], sums[N];
  for (int n = 0; n < N; ++n) {
    rest[n] = first + n * apart;
    sums[n] = rest[n] * uint32_t(indexer.levels[0].stride);
  }
#pragma unroll 1
  for (int i = 0; i < indexer.slowest; ++i) {
    const Indexer::Level& level = indexer.levels[i];
    const uint32_t multiplier = uint32_t((level.multiplier - 1) >> 32) + 1;
    const auto carry = uint32_t(indexer.levels[i + 1].stride - level.size * level.stride);
    for (int n = 0; n < N; ++n) {
      rest[n] = (__umulhi(rest[n], multiplier) + rest[n]) >> level.shift;
      sums[n] += rest[n] * carry;
    }
  }
  for (int n = 0; n < N; ++n) offsets[n] = sums[n];
}

inline __device__ __noinline__ int64_t wide_offset(const Indexer& indexer, int64_t index) {
  return indexer.offset(index);
}

// Whether each `group` neighbours are one aligned vector, or one element, but for the last few.
inline bool has_vectors(const Operand& operand, int group) {
  if (operand.data == nullptr) return true;
  const Axis fastest = operand.axes[0];
  const bool may_have_tail = operand.axes.rank() == 1 && fastest.size > 1 << 19;  // it takes 1 µs
  if ((fastest.size % group != 0 && !may_have_tail) || fastest.stride > 1) return false;
  return fastest.stride == 0 || (reinterpret_cast<uintptr_t>(operand.data) % kWordBytes == 0 &&
                                 operand.axes.without_fastest().strides_are_multiples(group));
}

// The flat index as rows of `width` elements, of which a tile has 32 columns. If an operand is
// transposed, it lies down these columns, and so all operands are read in whole sectors.
struct Tiles {
  static constexpr int64_t kWidest = 1 << 24;  // keeps the span of a tile within an int

  Tiles(int64_t count, std::initializer_list<Operand> operands) : count(count) {
    for (const Operand& operand : operands) {
      int64_t below = operand.axes[0].size;
      for (int i = 1; i < operand.axes.rank() && operand.axes[0].stride > 1; ++i) {
        const Axis axis = operand.axes[i];
        const bool fills_tiles = below >= kWarpSize && below <= std::min(count / 32, kWidest);
        if (axis.stride == 1 && axis.size >= 4 && fills_tiles) width = int(below);
        below *= axis.size;
      }
    }
  }

  int64_t count;
  int width = kWarpSize;
};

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
      narrow_offsets(source.indexer, uint32_t(first), apart, offsets);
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
    const int width = kInVectors ? kWarpSize : tiles.width, band = kCount * kWarps * width;
    const int thread = threadIdx.y * kWarpSize + threadIdx.x;
    // Where an operand is transposed, a warp takes a patch of 4 rows and 8 columns.
    const bool is_flat = width == kWarpSize;
    const int row = is_flat ? threadIdx.y : thread / 8 % kWarps;
    const int own_column = is_flat ? threadIdx.x : thread / (8 * kWarps) * 8 + thread % 8;
    const unsigned across = ceil_div(width, kWarpSize);
#pragma unroll 1
    for (unsigned tile = blockIdx.x;; tile += gridDim.x) {
      const unsigned down = is_flat ? tile : tile / across;
      const int column = (tile - down * across) * kWarpSize + own_column;
      const int64_t first =
          int64_t(down) * band + (row * width + column) * (kInVectors ? kCount : 1);
      if (first >= tiles.count) return;
      const int64_t next = int64_t(tile + gridDim.x) * band + thread * kCount;
      if (is_flat && next < tiles.count) x.prefetch(next), y.prefetch(next);
      const int left = int(min(tiles.count - first, int64_t{band}));
      if (kInVectors ? left >= kCount : is_flat) {
        body(Group{first, left, kInVectors ? 1 : kThreads});
      } else if (column < width) {
        body(Group<Real, false>{first, left, kInVectors ? 1 : kWarps * width});
      }
    }
  }

  int64_t first;
  int left;  // elements from `first` on, up to a tile
  int apart;
};

}  // namespace seqfuse::cuda::reduce

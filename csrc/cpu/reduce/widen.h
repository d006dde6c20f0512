// Brings strided elements of any dtype to dense rows in the type of the arithmetic.
#pragma once

#include "cpu/common/transpose.h"
#include "cpu/reduce/lanes.h"

namespace seqfuse::cpu::reduce {
inline namespace SEQFUSE_ISA {

// Rows that run `along` one axis, and follow each other `across` another.
struct Patch {
  const void* data;
  Dtype dtype;
  int64_t offset;
  Axis along, across;
};

// For rows that lie side by side, in squares of whole vectors.
template <class T, class Real>
void widen_transposed(const T* from, Axis along, int64_t rows, Real* to, int64_t pitch) {
  constexpr int kSide = kLanes<Real>;
  for (int64_t column = 0; column < along.size; column += kSide) {
    const int64_t width = std::min<int64_t>(kSide, along.size - column);
    for (int64_t row = 0; row < rows; row += kSide) {
      Vec<Real> square[kSide];
      const T* source = from + column * along.stride + row;
      SEQFUSE_UNROLL
      for (int i = 0; i < kSide; ++i) {
        square[i] = load_as<Real>(source, rows - row);
        if (i + 1 < width) source += along.stride;
      }
      transpose(square);
      Real* target = to + row * pitch + column;
      SEQFUSE_UNROLL
      for (int i = 0; i < kSide; ++i) {
        if (row + i < rows) store(target + i * pitch, square[i], width);
      }
    }
  }
}

// Writes elements `step` apart.
template <class T, class Real>
void widen_strided(const T* from, int64_t stride, int64_t count, Real* to, int64_t step) {
  int64_t i = 0;
  if constexpr (std::is_same_v<Widened<T>, Real>) {
    for (; step == 1 && i + kLanes<Real> <= count; i += kLanes<Real>) {
      prefetch(from + i * stride, kBytesAhead);
      store(to + i, load_strided(from + i * stride, stride));
    }
  }
#pragma GCC unroll 4
  for (; i < count; ++i) to[i * step] = load_one(from + i * stride);
}

template <class T, class Real>
void widen_rows(const T* from, Axis along, Axis across, Real* to, int64_t pitch) {
  // `vector_at(first, count)` gives the next vector of a row.
  const auto fill = [&](const auto& vector_at) {
    if (along.size <= kLanes<Real>) {  // a loop of its own, as rows may be very short
      for (int64_t left = across.size; left > 0; --left, from += across.stride, to += pitch) {
        store(to, vector_at(from, along.size));
      }
      return;
    }
    for (int64_t left = across.size; left > 0; --left, from += across.stride, to += pitch) {
      const int64_t last = along.size - kLanes<Real>;  // a whole vector, which may overlap
      for (int64_t i = 0; i < last; i += kLanes<Real>) {
        prefetch(from + i * along.stride, kBytesAhead);
        store(to + i, vector_at(from + i * along.stride, along.size - i));
      }
      store(to + last, vector_at(from + last * along.stride, kLanes<Real>));
    }
  };
  if (along.stride == 0) {
    fill([](const T* first, int64_t) { return splat<Real>(load_one(first)); });
  } else if (along.stride == 1) {
    fill([](const T* first, int64_t count) { return load_as<Real>(first, count); });
  } else if (across.stride == 1 && std::min(along.size, across.size) * 4 > kLanes<Real>) {
    widen_transposed(from, along, across.size, to, pitch);
  } else if (along.size < std::min<int64_t>(across.size, 8)) {
    for (int64_t i = 0; i < along.size; ++i) {
      widen_strided(from + i * along.stride, across.stride, across.size, to + i, pitch);
    }
  } else {
    for (int64_t row = 0; row < across.size; ++row) {
      widen_strided(from + row * across.stride, along.stride, along.size, to + row * pitch, 1);
    }
  }
}

// Writes rows `pitch` apart, and may spoil up to a vector after each that no later row covers. The
// patch's dtype is no wider than Real.
template <class Real>
void widen_patch(const Patch& patch, Real* to, int64_t pitch) {
  with_dtype(patch.dtype, [&]<class T>() {
    if constexpr (sizeof(T) <= sizeof(Real)) {
      widen_rows(static_cast<const T*>(patch.data) + patch.offset, patch.along, patch.across, to,
                 pitch);
    }
  });
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::reduce

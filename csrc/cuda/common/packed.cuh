#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/common/dtype.cuh"
#include "cuda/common/ptx_predicated.cuh"

namespace seqfuse::cuda {

// N neighbouring elements, kept as the words that were loaded. Unlike a Vector of halves, nothing
// touches them before get(), so the load can stay in flight meanwhile.
template <class T, int N = 1>
struct Packed {
  using Real = Accumulator<T>;
  static constexpr int kBytes = N * sizeof(T);

  uint32_t words[(kBytes + 3) / 4];

  // Zeros unless `wanted`.
  __device__ static Packed load(unsigned wanted, const T* from) {
    Packed packed{};
    load_if<kBytes>(wanted, packed.words, from);
    return packed;
  }

  __device__ static Packed round(const Real* values) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < N; i += sizeof(T) == 2 ? 2 : 1) {
      if constexpr (std::is_same_v<T, __half>) {
        const __half2_raw pair = __floats2half2_rn(values[i], N > 1 ? values[i + 1] : 0);
        memcpy(&packed.words[i / 2], &pair, 4);
      } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        const __nv_bfloat162_raw pair = __floats2bfloat162_rn(values[i], N > 1 ? values[i + 1] : 0);
        memcpy(&packed.words[i / 2], &pair, 4);
      } else if constexpr (std::is_same_v<T, float>) {
        packed.words[i] = __float_as_uint(values[i]);
      } else {
        packed.words[2 * i] = __double2loint(values[i]);
        packed.words[2 * i + 1] = __double2hiint(values[i]);
      }
    }
    return packed;
  }

  __device__ void store(unsigned wanted, T* to) const { store_if<kBytes>(wanted, to, words); }

  __device__ Real get(int i = 0) const {
    if constexpr (std::is_same_v<T, __half>) {
      return __half2float(__ushort_as_half(uint16_t(words[i / 2] >> (i % 2 * 16))));
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      return __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000u);
    } else if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else {
      return __hiloint2double(words[2 * i + 1], words[2 * i]);
    }
  }
};

}  // namespace seqfuse::cuda

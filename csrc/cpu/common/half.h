// The 16-bit storage types, and their conversions: to nearest, ties to even, NaN kept.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "cpu/common/vector.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace seqfuse::cpu {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// Calls `body.operator()<T>()` with Float16, BFloat16, float or double.
template <class Body>
decltype(auto) with_dtype(Dtype dtype, Body&& body) {
  return visit_dtype<Float16, BFloat16>(dtype, body);
}

inline namespace SEQFUSE_ISA {

// As many 16-bit elements as a Vec<float> has lanes.
using HalfBits = Vec<uint16_t, kLanes<float>>;

// GCC splits the portable forms of these two into several shuffles.
SEQFUSE_INLINE Vec<uint32_t> zero_extend(HalfBits bits) {
#if defined(SEQFUSE_AVX512)
  return bit_cast<Vec<uint32_t>>(_mm512_cvtepu16_epi32(bit_cast<__m256i>(bits)));
#elif defined(SEQFUSE_AVX2)
  return bit_cast<Vec<uint32_t>>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(bits)));
#else
  return convert<uint32_t>(bits);
#endif
}

// For lanes below 2^16.
SEQFUSE_INLINE HalfBits low_halves(Vec<uint32_t> words) {
#if defined(SEQFUSE_AVX512)
  return bit_cast<HalfBits>(_mm512_cvtepi32_epi16(bit_cast<__m512i>(words)));
#elif defined(SEQFUSE_AVX2)
  const auto both = bit_cast<__m256i>(words);
  return bit_cast<HalfBits>(
      _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  return convert<uint16_t>(words);
#endif
}

SEQFUSE_INLINE Vec<float> from_bfloat16(HalfBits bits) {
  return bit_cast<Vec<float>>(zero_extend(bits) << 16);
}

SEQFUSE_INLINE HalfBits to_bfloat16(Vec<float> v) {
  const auto bits = bit_cast<Vec<uint32_t>>(v);
  const auto rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return low_halves(select(is_nan(v), splat<uint32_t>(0x7fc0), rounded));
}

SEQFUSE_INLINE Vec<float> from_float16(HalfBits bits) {
#if defined(SEQFUSE_AVX512)
  return _mm512_cvtph_ps(bit_cast<__m256i>(bits));
#elif defined(SEQFUSE_AVX2)
  return _mm256_cvtph_ps(bit_cast<__m128i>(bits));
#elif defined(__aarch64__)
  return bit_cast<Vec<float>>(vcvt_f32_f16(bit_cast<float16x4_t>(bits)));
#else
  // No float32 denormal arises here or below, so FlushDenormals changes nothing.
  const auto word = zero_extend(bits);
  const auto magnitude = bit_cast<IntVec<float>>(word & 0x7fff);
  const auto rebias = select(magnitude >= 0x7c00, splat(224 << 23), splat(112 << 23));
  const auto denormal = bit_cast<IntVec<float>>(convert<float>(magnitude) * 0x1p-24F);
  const auto value = select(magnitude < 0x400, denormal, (magnitude << 13) + rebias);
  return bit_cast<Vec<float>>(bit_cast<Vec<uint32_t>>(value) | ((word & 0x8000) << 16));
#endif
}

SEQFUSE_INLINE HalfBits to_float16(Vec<float> v) {
#if defined(SEQFUSE_AVX512)
  return bit_cast<HalfBits>(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(SEQFUSE_AVX2)
  return bit_cast<HalfBits>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return bit_cast<HalfBits>(vcvt_f16_f32(bit_cast<float32x4_t>(v)));
#else
  const auto size = abs(v);
  const auto bits = bit_cast<Vec<uint32_t>>(size);
  const auto normal = (bits - (112 << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  // The last place of 0.5 is worth 2^-24, as a float16 denormal's is, so the sum does the rounding.
  const auto denormal = bit_cast<Vec<uint32_t>>(size + 0.5F) - bit_cast<uint32_t>(0.5F);
  const auto finite = select(size < 0x1p-14F, denormal, normal);
  const auto beyond = select(is_nan(v), splat<uint32_t>(0x7e00), splat<uint32_t>(0x7c00));
  const auto sign = (bit_cast<Vec<uint32_t>>(v) >> 16) & 0x8000;
  return low_halves(select(size < 0x1p16F, finite, beyond) | sign);
#endif
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu

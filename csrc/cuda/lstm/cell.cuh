// The cell's maths and storage on a GPU.
#pragma once

#include "core/lstm_cell.h"
#include "cuda/common/ptx_math.cuh"
#include "cuda/common/ptx_mma.cuh"
#include "cuda/lstm/views.h"

namespace seqfuse::cuda::lstm {

using seqfuse::lstm_cell::Gates;
using seqfuse::lstm_cell::kGates;

// As accurate as a 16-bit or TF32 product.
struct FastMath {
  __device__ static float tanh(float value) { return approximate_tanh(value); }
  __device__ static float sigmoid(float value) { return 0.5f * tanh(0.5f * value) + 0.5f; }
};

struct ExactMath {
  template <class Real>
  __device__ static Real tanh(Real value) {
    return ::tanh(value);
  }

  template <class Real>
  __device__ static Real sigmoid(Real value) {
    return 1 / (1 + ::exp(-value));
  }
};

template <class Real>
__device__ Gates<Real> operator+(const Gates<Real>& a, const Gates<Real>& b) {
  return {a.input + b.input, a.forget + b.forget, a.candidate + b.candidate, a.output + b.output};
}

template <class Real>
__device__ Gates<Real> operator*(const Gates<Real>& gates, Real factor) {
  return {gates.input * factor, gates.forget * factor, gates.candidate * factor,
          gates.output * factor};
}

// A unit's four gates in memory. Loading one and unpacking it are apart, so that a load can be
// in flight.
template <class T, bool = sizeof(T) == 2>
struct alignas(16) StoredGates {
  Gates<T> gates;

  __device__ static StoredGates from(const Gates<T>& gates) { return {gates}; }
  __device__ Gates<T> unpack() const { return gates; }
};

template <class T>
struct StoredGates<T, true> {
  uint2 pairs;

  __device__ static StoredGates from(const Gates<float>& gates) {
    return {{pack_pair<T>(gates.input, gates.forget), pack_pair<T>(gates.candidate, gates.output)}};
  }

  __device__ Gates<float> unpack() const {
    const float2 first = unpack_pair<T>(pairs.x), second = unpack_pair<T>(pairs.y);
    return {first.x, first.y, second.x, second.y};
  }
};

// Activations lie in [-1, 1], where float16 has three more bits than bfloat16.
template <class T>
using SavedGates = StoredGates<std::conditional_t<sizeof(T) == 2, __half, T>>;

// b_ih + b_hh of the `unit`-th of all directions' padded units.
template <class Real>
__device__ Gates<Real> load_bias(const Matrix& biases, int64_t unit) {
  if (biases.data == nullptr) return {};
  const auto* both = static_cast<const StoredGates<Real>*>(biases.data);
  return both[unit].unpack() + both[biases.rows / (2 * kGates) + unit].unpack();
}

}  // namespace seqfuse::cuda::lstm

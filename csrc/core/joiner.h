// A cell's features, from which the output layer makes its logits:
// dropout(activation(encoded[frame] + predicted[column])). CTC's are the encoded frame alone.
#pragma once

#include "core/arc_grid.h"
#include "core/dtype.h"

namespace seqfuse {

enum class Activation : uint8_t { kNone, kTanh, kRelu };

// For scalars and vectors. NaN stays.
template <class Math, class Value>
SEQFUSE_INLINE Value activate(Activation activation, Value sum) {
  if (activation == Activation::kTanh) return Math::tanh(sum);
  return activation == Activation::kRelu ? (sum < 0 ? Value{} : sum) : sum;
}

// The gradient of the sum, from that of its activation.
template <class Math, class Value>
SEQFUSE_INLINE Value chain(Activation activation, Value gradient, Value sum) {
  if (activation == Activation::kRelu) return sum <= 0 ? Value{} : gradient;
  if (activation == Activation::kNone) return gradient;
  const Value value = Math::tanh(sum);
  return gradient * (1 - value * value);
}

// [batch, rows, features], whose rows start at multiples of 16 bytes.
struct FeatureRows {
  void* data;
  int64_t sample_stride, stride;

  template <class T>
  SEQFUSE_INLINE T* at(int sample, int row) const {
    return static_cast<T*>(data) + sample * sample_stride + row * stride;
  }
};

// Its mask is a function of the seed, the cell and the feature, so the backward pass draws it
// again.
struct Dropout {
  static constexpr int kBits = 24;

  const int64_t* seed;  // null if nothing is dropped
  uint32_t threshold;   // the probability, times 2^kBits
  double scale;

  // SplitMix64's output function.
  SEQFUSE_INLINE uint32_t key_of(int cell) const {
    uint64_t bits = uint64_t(*seed) + uint64_t(cell) * 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return uint32_t(bits >> 32);
  }

  // MurmurHash3's finaliser, on a uint32_t or a vector of them.
  template <class Words>
  SEQFUSE_INLINE auto keeps(uint32_t key, Words feature) const {
    Words bits = feature * 0x9e3779b9U + key;
    bits = (bits ^ (bits >> 16)) * 0x85ebca6bU;
    bits = (bits ^ (bits >> 13)) * 0xc2b2ae35U;
    return bits >> (32 - kBits) >= threshold;
  }
};

// The features of some cells, a row each, or their gradient.
struct JoinerPiece {
  ArcGrid grid;
  const int32_t* cells;  // ascending, then negative
  int64_t count;
  Dtype dtype;           // of the piece and of the inputs
  int features, stride;  // multiples of 16 on a CPU, and of 8 on a GPU
  void* data;
  FeatureRows encoded, predicted;  // the second has no data for CTC
  Activation activation;
  Dropout dropout;

  template <class T>
  SEQFUSE_INLINE T* row(int64_t index) const {
    return static_cast<T*>(data) + index * stride;
  }
};

// Adds a piece's gradient to the inputs', which are of its accumulator.
struct JoinerGradient : JoinerPiece {
  FeatureRows grad_encoded, grad_predicted;
};

}  // namespace seqfuse

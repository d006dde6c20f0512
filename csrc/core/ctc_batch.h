// The inputs of the CTC operators, as kernels read them. Every accessor clamps what it reads, so
// that a bad length or label can lead nowhere before its check has reported it.
#pragma once

#include <bit>
#include <cstdint>

#include "core/dtype.h"
#include "core/inline.h"

namespace seqfuse {

template <class Integer>
SEQFUSE_INLINE Integer clamp_to(Integer value, Integer most) {
  return value < 0 ? 0 : (value > most ? most : value);
}

// One or two dimensions of int32 or int64.
struct Integers {
  const void* data = nullptr;
  int64_t row_stride = 0, stride = 0;
  bool is_int64 = false;

  SEQFUSE_INLINE int64_t at(int64_t row, int64_t index) const {
    const int64_t offset = row * row_stride + index * stride;
    return is_int64 ? static_cast<const int64_t*>(data)[offset]
                    : static_cast<const int32_t*>(data)[offset];
  }
  SEQFUSE_INLINE int64_t operator[](int64_t index) const { return at(0, index); }

  // Without a branch, for values that pass their check only if they fit in an int.
  SEQFUSE_INLINE int low_word(int64_t row, int64_t index) const {
    static_assert(std::endian::native == std::endian::little);
    return static_cast<const int32_t*>(data)[(row * row_stride + index * stride) << int(is_int64)];
  }
};

// Where the rows of a [steps, batch, classes] tensor lie. A row's classes are contiguous.
struct CtcRows {
  void* data;
  int64_t frame_stride, sample_stride;

  template <class T>
  SEQFUSE_INLINE T* at(int64_t frame, int64_t sample) const {
    return static_cast<T*>(data) + frame * frame_stride + sample * sample_stride;
  }
};

struct CtcScores {
  CtcRows rows;
  Dtype dtype;
  int64_t batch;
  int steps, classes, blank;
  bool normalize;
  Integers lengths;  // without data, every sample has all the frames

  SEQFUSE_INLINE int frames(int64_t sample) const {
    return lengths.data == nullptr ? steps : clamp_to(lengths.low_word(0, sample), steps);
  }
};

// One sample's labels. A target with more labels than frames is left empty.
struct CtcTarget {
  Integers labels;
  int64_t sample, first;
  int count, classes, blank;
  bool fits;

  // The blank stands in for the labels beyond both ends.
  SEQFUSE_INLINE int label(int index) const {
    return clamp_to(
        unsigned(index) < unsigned(count) ? labels.low_word(sample, first + index) : blank,
        classes - 1);
  }

  SEQFUSE_INLINE int class_of(int state) const { return state % 2 == 0 ? blank : label(state / 2); }
};

struct CtcTargets {
  Integers labels;   // [batch, capacity], or concatenated: [capacity], with a row stride of 0
  Integers lengths;  // [batch]
  Integers ends;     // [batch], the running sum of the lengths; without data if padded
  int64_t capacity;
  int width;  // no target that fits is longer

  SEQFUSE_INLINE int64_t count(int64_t sample) const { return clamp_to(lengths[sample], capacity); }

  SEQFUSE_INLINE int64_t first(int64_t sample) const {
    if (ends.data == nullptr) return 0;
    return clamp_to(clamp_to(ends[sample], capacity) - count(sample), capacity);
  }

  SEQFUSE_INLINE CtcTarget of(const CtcScores& scores, int64_t sample) const {
    const int64_t length = count(sample);
    const bool fits = length <= width && length <= scores.frames(sample);
    return {labels,         sample,       first(sample), fits ? int(length) : 0,
            scores.classes, scores.blank, fits};
  }
};

// The checks on values, for the host and the GPU. A fault calls `fail(format, a, b, c, d)`, with a
// printf format that takes the operator's name, the argument's name and four long longs.

template <class Fail>
SEQFUSE_INLINE void check_length(const Integers& lengths, const char* name, int64_t sample,
                                 int64_t most, const Fail& fail) {
  const int64_t length = lengths[sample];
  if (length >= 0 && length <= most) return;
  fail("%s: %s is %lld for sample %lld, but needs to be in [0, %lld]\n", name, length, sample, most,
       0);
}

template <class Fail>
SEQFUSE_INLINE void check_target_length(const CtcTargets& targets, int64_t sample, int64_t batch,
                                        const Fail& fail) {
  check_length(targets.lengths, "target_lengths", sample, targets.capacity, fail);
  if (targets.ends.data == nullptr || sample != batch - 1) return;
  if (targets.ends[sample] == targets.capacity) return;
  fail("%s: %s sums to %lld, but needs to sum to the %lld concatenated targets\n", "target_lengths",
       targets.ends[sample], targets.capacity, 0, 0);
}

// Checks every `step`th label from `index` on.
template <class Fail>
SEQFUSE_INLINE void check_labels(const CtcScores& scores, const CtcTargets& targets, int64_t sample,
                                 int64_t index, int64_t step, const Fail& fail) {
  const int64_t first = targets.first(sample);
  for (const int64_t count = targets.count(sample); index < count; index += step) {
    const int64_t label = targets.labels.at(sample, first + index);
    if (label >= 0 && label < scores.classes && label != scores.blank) continue;
    fail(
        "%s: %s has label %lld in sample %lld, but needs labels in [0, %lld) other than the blank, "
        "%lld\n",
        "targets", label, sample, scores.classes, scores.blank);
    return;
  }
}

}  // namespace seqfuse

// How a generated cell's thread reads and writes its unit of the arrays. What changes from step to
// step comes through a ring in shared memory, for the reason that pipeline.cuh gives.
#pragma once

#include "cuda/common/ptx_async_copy.cuh"
#include "cuda/recurrent/persistent/scan/team.cuh"

namespace seqfuse::cuda::recurrent::scan {

constexpr int kRing = 4;

// `kWidth` columns of array `kArray`, from `kColumn` on.
template <class T_, int kArray_, int kColumn_, int kWidth_>
struct Place {
  using T = T_;
  static constexpr int kArray = kArray_, kColumn = kColumn_, kWidth = kWidth_;
  static constexpr int kInWord = 4 / sizeof(T);
};

template <class Team, int kArrays, int kWords>
class Arrays {
  using Slot = uint32_t[kWords][Team::Thread::kCells];

 public:
  struct Shared {
    Slot ring[kRing];
  };

  __device__ Arrays(const typename Team::Thread& thread, const Arguments<kArrays>& arguments,
                    Shared& shared)
      : thread_(thread), arguments_(arguments), ring_(shared.ring[0][0][thread.cell]) {}

  __device__ void turn_to(int tile) {
    sequence_ = in_register(tile * arguments_.members + thread_.member);
    const bool is_real =
        thread_.has_cell() && thread_.member < arguments_.members && sequence_ < arguments_.batch;
    steps_ = in_register(is_real ? arguments_.steps : 0);
  }

  template <class P>
  __device__ float load(P) const {
    return can_read<P>(0) ? float(*element<P>(0)) : 0;
  }

  template <class P>
  __device__ void fetch(P, int word, uint32_t step) const {
    if (!thread_.has_cell()) return;
    const uint32_t own = (unit<P>() + P::kColumn % P::kInWord) / P::kInWord;
    copy_async_or_zero<4>(can_read<P>(step),
                          ring_.address(step % kRing) + word * Team::Thread::kCells * 4,
                          row<P>(step) + uint64_t(own) * 4 + P::kColumn / P::kInWord * 4);
  }

  template <class P>
  __device__ float fetched(P, int word, uint32_t step) const {
    if (!thread_.has_cell()) return 0;
    const uint32_t whole = ring_[step % kRing][word * Team::Thread::kCells];
    const uint32_t bits = whole >> (unit<P>() + P::kColumn) % P::kInWord * (32 / P::kInWord);
    if constexpr (P::kInWord == 4) return (bits & 0xff) != 0;
    if constexpr (P::kInWord == 2) return unpack_pair<typename P::T>(bits).x;
    return __uint_as_float(bits);
  }

  // Does nothing for a step that does not exist.
  template <class P>
  __device__ void store(P, uint32_t step, float value) const {
    const bool is_mine = P::kWidth == 0 ? thread_.unit == 0 : has_unit<P>();
    store_element_if(is_mine && step < steps_, element<P>(step), typename P::T(value));
  }

 private:
  template <class P>
  __device__ bool has_unit() const {
    return Team::template has_unit<P::kWidth>(thread_);
  }

  template <class P>
  __device__ bool can_read(uint32_t step) const {
    return step < steps_ && has_unit<P>() && arguments_.arrays[P::kArray].data != nullptr;
  }

  template <class P>
  __device__ uint32_t unit() const {
    return P::kWidth == 0 ? 0 : thread_.unit;
  }

  template <class P>
  __device__ char* row(uint32_t step) const {
    const Array& array = arguments_.arrays[P::kArray];
    return array.data + sequence_ * array.sequence_stride + step * array.step_stride;
  }

  template <class P>
  __device__ typename P::T* element(uint32_t step) const {
    return reinterpret_cast<typename P::T*>(row<P>(step)) + unit<P>() + P::kColumn;
  }

  const typename Team::Thread thread_;
  const Arguments<kArrays>& arguments_;
  const SharedMember<uint32_t, Slot> ring_;
  uint32_t sequence_ = 0, steps_ = 0;  // none for an idle place
};

}  // namespace seqfuse::cuda::recurrent::scan

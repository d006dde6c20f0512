// What a launch of a generated cell is given, and a thread's place in it.
#pragma once

#include "cuda/recurrent/persistent/thread_layout.cuh"

namespace seqfuse::cuda::recurrent::scan {

// [step][sequence][column], with steps in the order of the pass. The strides count bytes. They and
// the data are aligned to words. Null data reads as zero.
struct Array {
  char* data;
  int64_t step_stride, sequence_stride;
};

template <int kArrays>
struct Arguments {
  char* mail;  // polled only, zeroed
  int steps, batch, members, teams;
  Array arrays[kArrays];
};

template <Exchange kExchange_, int kUnits_, int kBlocks_, int kThreads_>
struct TeamShape {
  static constexpr Exchange kExchange = kExchange_;
  static constexpr int kUnits = kUnits_, kBlocks = kBlocks_, kThreads = kThreads_;
  static constexpr int kHidden = kUnits * kBlocks;
  static constexpr bool kIsPolled = kExchange == Exchange::kPolled;
  using Thread = ThreadLayout<kUnits, kThreads>;

  // Whether a value of `kWidth` units has this thread's. A width of 0 is one value a sequence.
  template <int kWidth>
  __device__ static bool has_unit(const Thread& thread) {
    return kWidth == 0 || kWidth == kHidden || thread.unit < kWidth;
  }
};

// The thread as channel `index` of `count` sees it, which gives each channel mailboxes of its own.
template <class Thread>
__device__ Thread on_channel(Thread thread, int index, int count) {
  thread.team_of_launch = thread.team_of_launch * count + index;
  return thread;
}

}  // namespace seqfuse::cuda::recurrent::scan

// The host's side of the decoder's kernel, as far as it needs no CUDA.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "cuda/ctc/decoder_block.h"
#include "cuda/ctc/plan.h"

namespace seqfuse::cuda::ctc {

constexpr int kDecoderThreads = 512;  // at most

// A block searches one sample. Forced by "warps" and the strategy "global".
struct DecoderPlan {
  int threads;
  DecoderLayout layout;
  bool state_is_shared;  // or else in global memory
};

DecoderPlan plan_decoder(const Shape& shape, int width, const DeviceLimits& limits,
                         const PlanOverrides& forced);

std::string describe(const DecoderPlan& plan);

// Returns where it has copied some bytes to.
using Copy = std::function<const void*(const void* data, size_t bytes)>;

NGrams copy_of(const NGrams& model, const Copy& copy);
CtcScorer copy_of(const CtcScorer& scorer, const NGrams& copied_model, const Copy& copy);

// The rows of DecoderStates that suffice without a look at the samples' lengths. They grow in few
// steps.
struct DecoderCapacity {
  int width;
  int64_t frames, unread_frames;  // of the chunks so far, and of those since the last `unpack`

  int64_t nodes(int parity) const;
  int64_t tokens() const;
};

// The most nodes and tokens that any sample has.
DecoderProgress largest_counts(std::span<const DecoderProgress> samples);

// `copied` is on the host. Its final tokens follow those that `states` have.
void unpack(const DecoderStates& copied, std::span<CtcSearchState> states);

}  // namespace seqfuse::cuda::ctc

#include "cuda/ctc/decoder_plan.h"

#include <algorithm>
#include <bit>

namespace seqfuse::cuda::ctc {
namespace {

template <class T>
const T* copy_array(const T* data, size_t count, const Copy& copy) {
  return static_cast<const T*>(copy(data, count * sizeof(T)));
}

}  // namespace

DecoderPlan plan_decoder(const Shape& shape, int width, const DeviceLimits& limits,
                         const PlanOverrides& forced) {
  constexpr int64_t kMostWarps = kDecoderThreads / kWarpSize;
  const int offered = ctc_decoder_tokens(width, shape.classes);
  DecoderPlan plan{};
  plan.threads =
      kWarpSize * int(std::clamp<int64_t>(forced.value_or("warps", kMostWarps), 1, kMostWarps));
  plan.layout = shape.dtype == Dtype::kFloat64 ? DecoderLayout::of<double>(width, offered)
                                               : DecoderLayout::of<float>(width, offered);
  plan.state_is_shared =
      forced.allows("shared") && plan.layout.size <= size_t(limits.shared_bytes_per_block);
  return plan;
}

std::string describe(const DecoderPlan& plan) {
  return (plan.state_is_shared ? "shared threads=" : "global threads=") +
         std::to_string(plan.threads);
}

NGrams copy_of(const NGrams& model, const Copy& copy) {
  return {copy_array(model.entries, model.first[model.order + 1], copy),
          copy_array(model.links, model.first[model.order], copy),
          copy_array(model.first, model.order + 2, copy), model.order};
}

CtcScorer copy_of(const CtcScorer& scorer, const NGrams& copied_model, const Copy& copy) {
  CtcScorer copied = scorer;
  copied.lm = copied_model;
  copied.labels = copy_array(scorer.labels, scorer.label_count, copy);
  copied.words = copy_array(scorer.words, scorer.word_count, copy);
  copied.phrases = copy_array(scorer.phrases, scorer.phrase_count, copy);
  for (Edges* edges : {&copied.word_edges, &copied.phrase_edges}) {
    edges->slots = copy_array(edges->slots, edges->size, copy);
  }
  return copied;
}

int64_t DecoderCapacity::nodes(int parity) const {
  const int64_t own = std::min<int64_t>(frames - int64_t{parity} * kCtcEpoch, kCtcEpoch);
  return own <= 0 ? 0 : int64_t(std::bit_ceil(uint64_t(own))) * width;
}

int64_t DecoderCapacity::tokens() const {
  if (frames < int64_t{2} * kCtcEpoch) return 0;
  return int64_t(std::bit_ceil(uint64_t(ceil_div(unread_frames, kCtcEpoch)))) * kCtcEpoch;
}

DecoderProgress largest_counts(std::span<const DecoderProgress> samples) {
  DecoderProgress most{};
  for (const DecoderProgress& own : samples) {
    for (const int parity : {0, 1})
      most.nodes[parity] = std::max(most.nodes[parity], own.nodes[parity]);
    most.tokens = std::max(most.tokens, own.tokens);
  }
  return most;
}

void unpack(const DecoderStates& copied, std::span<CtcSearchState> states) {
  for (int64_t n = 0; n < std::ssize(states); ++n) {
    CtcSearchState& state = states[n];
    const DecoderProgress& own = copied.progress[n];
    state.beam.assign(copied.beams[n], copied.beams[n] + own.size);
    for (const int parity : {0, 1}) {
      const CtcTokenNode* nodes = copied.nodes[parity][n];
      state.nodes[parity].assign(nodes, nodes + own.nodes[parity]);
    }
    state.tokens.insert(state.tokens.end(), copied.tokens[n], copied.tokens[n] + own.tokens);
    state.frames = own.frames;
    state.excess = own.excess;
  }
}

}  // namespace seqfuse::cuda::ctc

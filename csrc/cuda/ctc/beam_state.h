#pragma once

#include <cstddef>

#include "core/ctc_prefix.h"
#include "core/integer.h"

namespace seqfuse::cuda::ctc {

// Where the arrays of one sample's search lie, in bytes. A candidate's order is its prefix's slot
// if it adds no token, and `first_extension` plus its place in the list of extensions if it does.
template <class Real>
struct BeamLayout {
  struct Extension {
    int slot, choice;
  };

  int first_extension;  // at a warp's start, so that no warp weighs both kinds
  int orders, index_size;
  size_t size = 0;
  size_t candidates, keys;  // [orders]
  size_t ranks;             // of the candidates that pass the threshold
  size_t prefixes;          // [width]
  size_t first_keys;        // [width], of each prefix with the best token
  size_t repeats;  // [width + offered], the next frame's emission of each candidate's token
  size_t sources;  // [width], each prefix's place in `repeats`
  size_t index, offers, extensions;

  SEQFUSE_INLINE BeamLayout(int width, int offered, int extension_count)
      : first_extension(round_up(width, 32)),
        orders(first_extension + extension_count),
        index_size(CtcIndex::size_for(width)),
        candidates(append<CtcPrefix<Real>>(orders)),
        keys(append<int64_t>(orders)),
        ranks(append<CtcRank>(orders)),
        prefixes(append<CtcPrefix<Real>>(width)),
        first_keys(append<int64_t>(width)),
        repeats(append<ScalarWide<Real>>(width + offered)),
        sources(append<int>(width)),
        index(append<int>(index_size)),
        offers(append<CtcOffer<Real>>(offered + 1)),
        extensions(append<Extension>(extension_count)) {}

 private:
  template <class T>
  SEQFUSE_INLINE size_t append(size_t count) {
    const size_t offset = size;
    size += round_up(count * sizeof(T), size_t{16});
    return offset;
  }
};

}  // namespace seqfuse::cuda::ctc

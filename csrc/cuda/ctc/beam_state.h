#pragma once

#include <cstddef>

#include "core/ctc_prefix.h"
#include "core/integer.h"

namespace seqfuse::cuda::ctc {

// Where the arrays of one sample's search lie, in bytes.
template <class Real>
struct BeamLayout {
  struct Extension {
    int slot, choice;
  };

  size_t ranks, candidates, prefixes, offers, extensions, size = 0;

  SEQFUSE_INLINE BeamLayout(int width, int offered, int extension_count) {
    ranks = append<CtcRank>(width + extension_count);
    candidates = append<CtcPrefix<Real>>(width + extension_count);
    prefixes = append<CtcPrefix<Real>>(width);
    offers = append<CtcOffer<Real>>(offered + 1);
    extensions = append<Extension>(extension_count);
  }

 private:
  template <class T>
  SEQFUSE_INLINE size_t append(size_t count) {
    const size_t offset = size;
    size += round_up(count * sizeof(T), size_t{16});
    return offset;
  }
};

}  // namespace seqfuse::cuda::ctc

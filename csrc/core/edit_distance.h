// Levenshtein distance by Myers's bit-parallel method. The table has a row for each token of one
// sequence and a column for each of the other, and neighbouring cells differ by -1, 0 or 1.
#pragma once

#include <cstdint>

#include "core/ctc_batch.h"
#include "core/inline.h"

namespace seqfuse {

struct PaddedSequences {
  Integers tokens;  // [batch, capacity]
  Integers lengths;
  int capacity;

  SEQFUSE_INLINE int length(int64_t sample) const {
    return clamp_to(lengths.low_word(0, sample), capacity);
  }
};

struct EditDistanceProblem {
  PaddedSequences a, b;  // the rows, the columns
  int64_t batch;
  int64_t* distances;  // [batch]
};

// As many rows of one column as a Word has bits: where a cell is one more, or one less, than the
// cell above it.
template <class Word>
struct EditColumn {
  Word rises = ~Word{0};
  Word falls = 0;

  // Moves to the next column, whose token equals those of the rows in `matches`. `carry` is the
  // step from the old column to the new in the row above the first; returns it for `last_row`.
  SEQFUSE_INLINE int advance(Word matches, int carry, int last_row) {
    const Word vertical = matches | falls;
    matches |= Word(carry < 0);
    const Word horizontal = (((matches & rises) + rises) ^ rises) | matches;
    Word grows = falls | ~(horizontal | rises);
    Word shrinks = rises & horizontal;
    const int step = int((grows >> last_row) & 1) - int((shrinks >> last_row) & 1);
    grows = (grows << 1) | Word(carry > 0);
    shrinks = (shrinks << 1) | Word(carry < 0);
    rises = shrinks | ~(vertical | grows);
    falls = grows & vertical;
    return step;
  }
};

}  // namespace seqfuse

// The lattice of a loss as a grid of cells, [batch, frames, columns]. A cell has a row of logits,
// of which the loss needs only a few classes: its arcs. The transducer has a column for each prefix
// of the target, and a cell's arcs are the blank and the next label. CTC has one column, whose arcs
// are the blank and the target's distinct labels, in the order of `arc_key`.
#pragma once

#include <cstdint>

#include "core/ctc_batch.h"
#include "core/inline.h"

namespace seqfuse {

// A tensor core gives a row's logits to four lanes, two at a time. Sorted by this key, each lane's
// classes are together, and ascend. A negative class comes last.
SEQFUSE_INLINE unsigned arc_key(int label) { return unsigned(label) | unsigned(label & 6) << 28; }

struct ArcCell {
  int index;  // in the grid; negative for none
  int sample, frame, column;
};

// Every accessor clamps what it reads.
struct ArcGrid {
  const int32_t* extents;  // [batch, 2]: the frames and the columns in use
  const int32_t* classes;  // [batch, columns, arcs]; negative where there is no arc
  int batch, frames, columns, arcs, class_count;

  SEQFUSE_INLINE int64_t cells() const { return int64_t{batch} * frames * columns; }
  SEQFUSE_INLINE int frames_of(int sample) const {
    return clamp_to(extents[2 * int64_t{sample}], frames);
  }
  SEQFUSE_INLINE int columns_of(int sample) const {
    const int given = extents[2 * int64_t{sample} + 1];
    return given < 1 ? 1 : clamp_to(given, columns);
  }

  SEQFUSE_INLINE int index_of(int sample, int frame, int column) const {
    return (sample * frames + frame) * columns + column;
  }

  // None for a negative index, and for padding.
  SEQFUSE_INLINE ArcCell cell(int index) const {
    if (index < 0) return {-1, 0, 0, 0};
    const int line = index / columns, column = index - line * columns;
    const int sample = line / frames, frame = line - sample * frames;
    const bool is_used = frame < frames_of(sample) && column < columns_of(sample);
    return {is_used ? index : -1, sample, frame, column};
  }

  SEQFUSE_INLINE int class_of(const ArcCell& cell, int arc) const {
    const int own = classes[(int64_t{cell.sample} * columns + cell.column) * arcs + arc];
    return own < class_count ? own : -1;
  }
};

}  // namespace seqfuse

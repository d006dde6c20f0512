// Merges totals, and stores results in any dtype.
#pragma once

#include <vector>

#include "cpu/common/parallel.h"
#include "cpu/reduce/lanes.h"

namespace seqfuse::cpu::reduce {
inline namespace SEQFUSE_ISA {

inline void store_result(const Result& result, int64_t offset, double value) {
  with_dtype(result.dtype, [&]<class T>() {
    store_one(static_cast<T*>(result.data) + offset, static_cast<Widened<T>>(value));
  });
  if (result.unrounded != nullptr) *result.unrounded = value;
}

// Stores `count` results that lie side by side, in a dtype no wider than Real.
template <class Real>
void store_run(const Result& result, int64_t offset, const Real* from, int64_t count) {
  with_dtype(result.dtype, [&]<class T>() {
    if constexpr (sizeof(T) <= sizeof(Real)) {
      constexpr int kStep = kLanes<Widened<T>>;
      T* to = static_cast<T*>(result.data) + offset;
      for (int64_t i = 0; i < count; i += kStep) {
        store(to + i, load_as<Widened<T>>(from + i, count - i), count - i);
      }
    }
  });
}

// One result from `pieces` pieces, each of which `add_piece(piece, total)` adds.
template <class Total, class AddPiece>
void reduce_pieces(const Reduction& how, const Result& result, int64_t pieces,
                   const AddPiece& add_piece) {
  Total total;
  if (pieces == 1) add_piece(0, total);
  std::vector<Total> totals(pieces == 1 ? 0 : pieces);
  parallel_for(0, std::ssize(totals), 1, [&](int64_t first, int64_t last) {
    for (int64_t piece = first; piece < last; ++piece) add_piece(piece, totals[piece]);
  });
  for (const Total& other : totals) total.merge(how, other);
  store_result(result, 0, total.finish(how));
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::reduce

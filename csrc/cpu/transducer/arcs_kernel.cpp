// From rows of logits to their arcs' scores, and back.
#include <cstring>

#include "cpu/ctc/rows.h"
#include "cpu/transducer/kernels.h"

namespace seqfuse::cpu::transducer {
namespace {

// Calls `body(row, cell)`. Padding and negligible cells come in long runs, so the threads take
// short ranges in turn.
template <class Body>
void for_each_row(const ArcScores& problem, const Body& body) {
  constexpr int64_t kTurn = 64;
  const int64_t count = problem.rows.count, threads = thread_count();
  ctc::share_work(threads, count * (problem.grid.class_count + ctc::kFrameCost) / threads,
                  [&](int64_t first, int64_t last) {
                    for (int64_t start = 0; start < count; start += threads * kTurn) {
                      for (int64_t row = start + first * kTurn;
                           row < std::min(start + last * kTurn, count); ++row)
                        body(row, problem.cell_of(row));
                    }
                  });
}

template <class T, class Real = Widened<T>>
void score_row(const ArcScores& problem, int64_t row, const ArcCell& cell) {
  const T* logits = problem.logits<T>(row, cell);
  const auto [top, sum] = problem.normalize ? ctc::summarize(logits, problem.grid.class_count)
                                            : ctc::Summary<Real>{0, 1};
  problem.write_scores<Real>(cell, top, sum, 0, 1,
                             [&](int /*arc*/, int own) { return load_one(logits + own); });
}

template <class T, class Real = Widened<T>>
void differentiate_row(const ArcGradient& problem, int64_t row, const ArcCell& cell) {
  const int count = problem.grid.class_count;
  T* result = static_cast<T*>(problem.result) + row * problem.result_stride;
  const bool matters = problem.matters(cell);
  if (!matters || !problem.normalize) std::memset(static_cast<void*>(result), 0, count * sizeof(T));
  if (!matters) return;
  const T* logits = problem.logits<T>(row, cell);
  const Softmax<Real> softmax = problem.softmax<Real>(cell);
  const Real factor = Real(-problem.sum_of_arcs<Real>(cell, 0, 1)) * softmax.factor;
  const Real limit = problem.limit_of<Real>(cell);
  const auto pull = [&](Vec<Real> values) {
    return ctc::flushed_exp(values - softmax.top) * factor;
  };
  for (int i = 0; problem.normalize && i < count; i += kLanes<Real>) {
    store(result + i, limited(pull(load(logits + i, count - i)), limit), count - i);
  }
  for (int arc = 0; arc < problem.grid.arcs; ++arc) {
    const int own = problem.grid.class_of(cell, arc);
    if (own < 0) continue;
    const Real pulled = problem.normalize ? pull(splat(load_one(logits + own)))[0] : 0;
    store_one(result + own, limited(Real(problem.score<Real>(cell.index, arc) + pulled), limit));
  }
}

}  // namespace

template <>
void run<kIsa>(const ArcScores& problem) {
  with_dtype(problem.rows.dtype, [&]<class T>() {
    for_each_row(problem, [&](int64_t row, const ArcCell& cell) {
      if (cell.index >= 0) score_row<T>(problem, row, cell);
    });
  });
}

template <>
void run<kIsa>(const ArcGradient& problem) {
  with_dtype(problem.rows.dtype, [&]<class T>() {
    for_each_row(problem, [&](int64_t row, const ArcCell& cell) {
      differentiate_row<T>(problem, row, cell);
    });
  });
}

}  // namespace seqfuse::cpu::transducer

// Greedy decoding and forced alignment: a path through the frames, then its tokens.

#include <vector>

#include "cpu/common/memory.h"
#include "cpu/ctc/kernels.h"
#include "cpu/ctc/lattice.h"
#include "cpu/ctc/rows.h"

namespace seqfuse::cpu::ctc {
namespace {

using PathScore = BestScore<VectorWideMath<double>>;

// Adds each path's frames to the score that the sample already has.
template <class Real>
void collapse_paths(const CtcScores& scores, const CtcPathOutputs& out) {
  share_work(scores.batch, scores.steps * kFrameCost / 4, [&](int64_t first, int64_t last) {
    for (int64_t n = first; n < last; ++n) {
      double score = static_cast<Real*>(out.score)[n];
      int64_t count = 0;
      for (int t = 0; t < scores.frames(n); ++t) {
        score += out.scores_of<Real>(n, scores.steps)[t];
        if (out.starts_token(scores, n, t)) out.write_token<Real>(scores, n, count++, t);
      }
      static_cast<Real*>(out.score)[n] = Real(score);
      if (out.lengths != nullptr) out.lengths[n] = count;
      for (; count < out.capacity; ++count) out.write_slot<Real>(n, count);
    }
  });
}

// The first class with that score, or 0 if there is none.
template <class T, class Real>
int find_class(const T* row, int classes, Real score) {
  for (int base = 0; base < classes; base += kLanes<Real>) {
    const auto found =
        load(row + base, classes - base, -std::numeric_limits<Real>::infinity()) == score;
    if (any_lane(found))
      return base + min_lanes(select(found, iota<IntegerLike<Real>>(),
                                     splat(IntegerLike<Real>{kLanes<Real>})));
  }
  return 0;
}

class Aligner {
 public:
  explicit Aligner(const CtcAlignProblem& problem) : problem_(problem) {}

  // Writes the sample's path, and returns whether there is one.
  bool find_path(int64_t sample) {
    const CtcScores& scores = problem_.scores;
    int64_t* path = problem_.out.path + sample * scores.steps;
    std::fill_n(path, scores.steps, -1);
    const CtcTarget target = problem_.targets.of(scores, sample);
    if (!target.fits) return false;
    lattice_.reset(target, scores.frames(sample));
    const int64_t stride = int64_t{lattice_.vectors()} * kWidth;
    const Scratch scratch(lattice_.chunks() * stride * int64_t{sizeof(CtcMoves)});
    auto* moves = reinterpret_cast<CtcMoves*>(scratch.data());
    sweep(moves, stride);

    const int lane = target.count % kWidth;
    const double best = lattice_.finished().blank.score[lane];
    if (!(best > PathScore::kImpossible)) return false;
    int state =
        2 * target.count - (best > lattice_[target.count / kWidth].blank.score[lane] ? 1 : 0);
    for (int t = scores.frames(sample) - 1; t >= 0; --t) {
      const int pair = state / 2;
      path[t] = target.class_of(state);
      state = ctc_trace_back(state, moves[t / kCtcChunk * stride + pair], t % kCtcChunk,
                             target.label(pair) != target.label(pair - 1));
    }
    return true;
  }

 private:
  static constexpr int kWidth = kLanes<double>;

  void sweep(CtcMoves* moves, int64_t stride) {
    lattice_.start_at(0);
    recorded_.resize(stride);
    for (int chunk = 0; chunk < lattice_.chunks(); ++chunk) {
      const Band band = lattice_.reachable(chunk);
      with_dtype(problem_.scores.dtype, [&]<class T>() {
        lattice_.gather<T>(problem_.scores.rows, chunk, chunk + 1, band, [](int) { return 0.0; });
      });
      for (int i = 0; i < lattice_.frames_in(chunk); ++i) {
        lattice_.advance(i, band, [&](int v, const auto& pair, const auto& advanced, const auto&) {
          int64_t* own = &recorded_[size_t(v) * kWidth];
          store(own, ctc_record_moves(i == 0 ? IntVec<double>{} : load(own), i, pair, advanced));
        });
      }
      std::copy(recorded_.begin() + band.first * kWidth, recorded_.begin() + band.last * kWidth,
                moves + chunk * stride + band.first * kWidth);
    }
  }

  const CtcAlignProblem& problem_;
  Lattice<PathScore> lattice_;
  std::vector<int64_t> recorded_;  // the chunk's moves, in lanes as wide as the scores'
};

}  // namespace

template <>
void decode_greedily<kIsa>(const CtcGreedyProblem& problem) {
  const CtcScores& scores = problem.scores;
  const CtcPathOutputs& out = problem.out;
  with_dtype(scores.dtype, [&]<class T>() {
    using Real = Widened<T>;
    for_each_frame(scores, [&](int t, int64_t n) {
      int best = -1;
      Real score = 0;
      if (t < scores.frames(n)) {
        const T* row = scores.rows.at<const T>(t, n);
        const Summary<Real> summary = summarize(row, scores.classes);
        best = find_class(row, scores.classes, summary.top);
        score =
            summary.scale(scores.normalize).log_probability(load_one(row + best), scores.normalize);
      }
      out.path[n * scores.steps + t] = best;
      out.scores_of<Real>(n, scores.steps)[t] = score;
    });
    std::fill_n(static_cast<Real*>(out.score), scores.batch, 0);
    collapse_paths<Real>(scores, out);
  });
}

template <>
void align<kIsa>(const CtcAlignProblem& problem) {
  const CtcScores& scores = problem.scores;
  const CtcPathOutputs& out = problem.out;
  std::vector<double> initial_scores(scores.batch);
  const int64_t cost = scores.steps * (2 * int64_t{problem.targets.width} + kFrameCost);
  share_work(scores.batch, cost, [&](int64_t first, int64_t last) {
    Aligner aligner(problem);
    for (int64_t n = first; n < last; ++n)
      initial_scores[n] = aligner.find_path(n) ? 0 : PathScore::kImpossible;
  });
  with_dtype(scores.dtype, [&]<class T>() {
    using Real = Widened<T>;
    for_each_frame(scores, [&](int t, int64_t n) {
      Real score = 0;
      if (const int64_t own = out.path[n * scores.steps + t]; own >= 0) {
        score =
            scale_for_target<T>(scores, problem.targets.of(scores, n), t)
                .log_probability(load_one(scores.rows.at<const T>(t, n) + own), scores.normalize);
      }
      out.scores_of<Real>(n, scores.steps)[t] = score;
    });
    std::ranges::copy(initial_scores, static_cast<Real*>(out.score));
    collapse_paths<Real>(scores, out);
  });
}

}  // namespace seqfuse::cpu::ctc

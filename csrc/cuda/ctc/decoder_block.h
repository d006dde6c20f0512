// The decoder's search on a GPU: a block takes one sample through its frames, in three steps a
// frame.
//
// 1. Each prefix is weighed as it is, and with the best token if that beats the blank. That gives a
//    threshold: see CtcBeam.
// 2. All candidates that reach it are listed. Most fail on their ceiling, without a look-up.
// 3. Each of them counts those that beat it, which gives its slot in the next beam.
//
// It knows nothing of CUDA, so that tests can run it on the CPU's threads. A Team has
//
//   kWarp, kGroup;           its size is a multiple of the first, and that of the second
//   int rank(), size();      this thread's number, and how many there are
//   void sync();             a barrier
//   int increment(int*);     atomically; returns the old value
//   bool claim(int*, int);   atomically replaces CtcIndex::kEmpty
//   T reduce(count, T none, value_of, combine);   all threads call it, and all get the result
//   int group_sum(int);      over each kGroup threads; a whole warp calls it
//   bool any(bool);          of a warp, all of which calls it
//   Real score(scores, frame, sample, token);
#pragma once

#include <cstddef>
#include <utility>

#include "core/ctc_batch.h"
#include "core/ctc_search_state.h"
#include "core/integer.h"

namespace seqfuse::cuda::ctc {

// A CtcSearchState's numbers.
struct DecoderProgress {
  double excess;
  int frames;
  int size;  // of the beam
  int nodes[2];
  int tokens;  // the final ones that the host has not read
};

// A row for each sample.
template <class T>
struct DecoderRows {
  T* data;
  int64_t capacity;

  SEQFUSE_INLINE T* operator[](int64_t sample) const { return data + sample * capacity; }
};

// A batch's CtcSearchStates, as they stay on the device between chunks.
struct DecoderStates {
  DecoderProgress* progress;
  DecoderRows<CtcHypothesis> beams;
  DecoderRows<CtcTokenNode> nodes[2], tokens;
};

struct DecoderSource {
  int slot;
  int choice;          // or -1 for the prefix itself
  CtcTextState state;  // of an extension
};

// A kept prefix, before any thinning.
struct alignas(16) DecoderRival {
  double rank, future;
};

struct DecoderFrame {
  double floor;
  int finalists, admitted;
  int nodes;  // of this epoch
};

// Where the arrays of one sample's search lie, in bytes.
struct DecoderLayout {
  int width, offered, index_size;
  size_t size;
  // These come twice, for this frame and the next.
  size_t prefixes, tracks, contexts;  // [2, width]
  size_t index;                       // [2, index_size]
  size_t offers, emissions;           // [2, offered + 1]
  size_t scales;                      // [2]
  size_t kept, standings, firsts;     // [width]: itself, its standing, and it with the best token
  size_t rivals;                      // [width]
  size_t finalists, sources;          // [width, offered + 1]
  size_t frame;

  template <class Real>
  static DecoderLayout of(int width, int offered) {
    DecoderLayout own{};
    const auto append = [&](size_t bytes) {
      return std::exchange(own.size, own.size + round_up(bytes, size_t{16}));
    };
    own.width = width;
    own.offered = offered;
    own.index_size = CtcIndex::size_for(width);
    own.prefixes = append(2 * sizeof(CtcPrefix<Real>) * width);
    own.tracks = append(2 * sizeof(CtcTrack) * width);
    own.contexts = append(2 * sizeof(CtcContext) * width);
    own.index = append(2 * sizeof(int) * own.index_size);
    own.offers = append(2 * sizeof(CtcOffer<Real>) * (offered + 1));
    own.emissions = append(2 * sizeof(Real) * (offered + 1));
    own.scales = append(2 * sizeof(CtcFrameScale<Real>));
    own.kept = append(sizeof(CtcCandidate<Real>) * width);
    own.standings = append(sizeof(CtcStanding) * width);
    own.firsts = append(sizeof(CtcExtension) * width);
    own.rivals = append(sizeof(DecoderRival) * width);
    own.finalists = append(sizeof(CtcStanding) * width * (offered + 1));
    own.sources = append(sizeof(DecoderSource) * width * (offered + 1));
    own.frame = append(sizeof(DecoderFrame));
    return own;
  }
};

// All of it is on the device.
struct DecoderJob {
  CtcScores scores;
  CtcScorer scorer;
  DecoderLayout layout;
  DecoderStates states;
  const void* scales;  // [batch, steps] CtcFrameScale
  const void* offers;  // [batch, steps, offered + 1] CtcOffer
  bool is_first;       // whether the states are still unwritten
  bool was_read;       // whether the host has their final tokens
};

template <class Real, class Team>
class DecoderBlock {
 public:
  // `state` has the layout's size, and an alignment of 16.
  SEQFUSE_INLINE DecoderBlock(const DecoderJob& job, int64_t sample, char* state, const Team& team)
      : job_(job),
        layout_(job.layout),
        team_(team),
        sample_(sample),
        state_(state),
        end_(job.scores.frames(sample)) {}

  SEQFUSE_INLINE void run() {
    if (team_.rank() == 0) {
      if (job_.is_first) {
        progress() = {0, 0, 1, {0, 0}, 0};
        *stored_beam() = CtcHypothesis::empty(job_.scorer, job_.scores.blank);
      }
      if (job_.was_read) progress().tokens = 0;
    }
    team_.sync();
    for (int t = 0; t < end_;) {
      load(t);
      do {
        take_frame(t++);
      } while (t < end_ && frames_ % kCtcEpoch != 0);
      store();
      if (frames_ % kCtcEpoch == 0) end_epoch();
    }
  }

 private:
  using Beam = CtcDecoderBeam<Real>;
  static constexpr int kItself = -1;

  SEQFUSE_INLINE DecoderProgress& progress() const { return job_.states.progress[sample_]; }
  SEQFUSE_INLINE CtcHypothesis* stored_beam() const { return job_.states.beams[sample_]; }

  template <class T>
  SEQFUSE_INLINE T* array(size_t offset) const {
    return reinterpret_cast<T*>(state_ + offset);
  }
  SEQFUSE_INLINE CtcPrefix<Real>* prefixes(int side) const {
    return array<CtcPrefix<Real>>(layout_.prefixes) + side * layout_.width;
  }
  SEQFUSE_INLINE CtcTrack* tracks(int side) const {
    return array<CtcTrack>(layout_.tracks) + side * layout_.width;
  }
  SEQFUSE_INLINE CtcContext* contexts(int side) const {
    return array<CtcContext>(layout_.contexts) + side * layout_.width;
  }
  SEQFUSE_INLINE CtcIndex index(int side) const {
    return {array<int>(layout_.index) + side * layout_.index_size, layout_.index_size};
  }
  SEQFUSE_INLINE CtcOffer<Real>* offers(int side) const {
    return array<CtcOffer<Real>>(layout_.offers) + side * (layout_.offered + 1);
  }
  SEQFUSE_INLINE Real* emissions(int side) const {
    return array<Real>(layout_.emissions) + side * (layout_.offered + 1);
  }
  SEQFUSE_INLINE CtcFrameScale<Real>& scale(int side) const {
    return array<CtcFrameScale<Real>>(layout_.scales)[side];
  }
  SEQFUSE_INLINE CtcStanding* standings() const { return array<CtcStanding>(layout_.standings); }
  SEQFUSE_INLINE CtcExtension* firsts() const { return array<CtcExtension>(layout_.firsts); }
  SEQFUSE_INLINE DecoderRival* rivals() const { return array<DecoderRival>(layout_.rivals); }
  SEQFUSE_INLINE DecoderFrame& frame() const { return *array<DecoderFrame>(layout_.frame); }

  SEQFUSE_INLINE Beam beam() const {
    return {job_.scorer,
            {prefixes(now_), index(now_), offers(now_)},
            tracks(now_),
            contexts(now_),
            emissions(now_)};
  }

  SEQFUSE_INLINE Real emission(int t, int token, Real shift) const {
    return ctc_emission(team_.template score<Real>(job_.scores, t, sample_, token), shift);
  }

  SEQFUSE_INLINE void load(int t) {
    excess_ = progress().excess;
    frames_ = progress().frames;
    size_ = progress().size;
    if (team_.rank() == 0) frame().nodes = progress().nodes[CtcEpochs<>::parity_of(frames_)];
    prepare(now_, t);
    team_.sync();
    for (int slot = team_.rank(); slot < size_; slot += team_.size()) {
      const CtcHypothesis& own = stored_beam()[slot];
      admit(now_, slot, {ctc_convert<Real>(own.prefix), own.track});
      contexts(now_)[slot] = own.context;
    }
    team_.sync();
  }

  SEQFUSE_INLINE void store() const {
    for (int slot = team_.rank(); slot < size_; slot += team_.size()) {
      stored_beam()[slot] = {{ctc_convert<double>(prefixes(now_)[slot]), tracks(now_)[slot]},
                             contexts(now_)[slot]};
    }
    if (team_.rank() != 0) return;
    progress().excess = excess_;
    progress().frames = frames_;
    progress().size = size_;
    progress().nodes[CtcEpochs<>::parity_of(frames_ - 1)] = frame().nodes;
  }

  SEQFUSE_INLINE void end_epoch() const {
    const DecoderStates& states = job_.states;
    team_.sync();
    const CtcCommit commit({states.nodes[0][sample_], states.nodes[1][sample_], frames_ - 1},
                           stored_beam(), size_);
    team_.sync();
    for (int slot = team_.rank(); slot < size_; slot += team_.size())
      commit.apply(stored_beam()[slot]);
    if (team_.rank() == team_.size() - 1) {
      progress().tokens += commit.write_tokens(states.tokens[sample_] + progress().tokens);
      progress().excess -= commit.shift();
      progress().nodes[CtcEpochs<>::parity_of(frames_)] = 0;
    }
    team_.sync();
  }

  SEQFUSE_INLINE void take_frame(int t) {
    excess_ += scale(now_).excess;
    weigh_leaders(t);
    team_.sync();
    if (beam().is_thinned(frames_, size_, layout_.width)) {
      thin();
      team_.sync();
    }
    list_finalists();
    team_.sync();
    place_finalists();
    team_.sync();
    size_ = frame().admitted;
    ++frames_;
    now_ ^= 1;
  }

  // Empties a side's index, and fetches its frame. The last threads have the least else to do.
  SEQFUSE_INLINE void prepare(int side, int t) const {
    const int helper = team_.size() - 1 - team_.rank();
    const int64_t at = sample_ * job_.scores.steps + t;
    for (int i = helper; i <= layout_.offered && t < end_; i += team_.size()) {
      const auto own = static_cast<const CtcFrameScale<Real>*>(job_.scales)[at];
      const auto offer =
          static_cast<const CtcOffer<Real>*>(job_.offers)[at * (layout_.offered + 1) + i];
      offers(side)[i] = offer;
      emissions(side)[i] = emission(t, offer.token, own.shift);
      if (i == 0) scale(side) = own;
    }
    for (int i = helper; i < layout_.index_size; i += team_.size())
      index(side).slots[i] = CtcIndex::kEmpty;
  }

  SEQFUSE_INLINE void admit(int side, int slot, const CtcCandidate<Real>& candidate) const {
    prefixes(side)[slot] = candidate.prefix;
    tracks(side)[slot] = candidate.track;
    index(side).probe(candidate.prefix.hash, [&](int* at) { return team_.claim(at, slot); });
  }

  SEQFUSE_INLINE bool has_firsts() const {
    return layout_.offered > 0 && emissions(now_)[1] > emissions(now_)[0];
  }

  // Each kind of work goes to warps of its own.
  SEQFUSE_INLINE void weigh_leaders(int t) const {
    const Beam own = beam();
    const int padded = round_up(size_, Team::kWarp);
    for (int task = team_.rank(); task < 2 * padded + Team::kWarp; task += team_.size()) {
      if (task < size_) {
        const CtcCandidate<Real> kept =
            own.kept(task, emission(t, prefixes(now_)[task].last, scale(now_).shift));
        const CtcStanding standing = kept.standing(contexts(now_)[task]);
        array<CtcCandidate<Real>>(layout_.kept)[task] = kept;
        standings()[task] = standing;
        rivals()[task].rank = standing.rank;
      } else if (task >= 2 * padded) {
        for (int slot = task - 2 * padded; slot < size_; slot += Team::kWarp)
          rivals()[slot].future = own.future(slot);
        const double best = team_.reduce(
            size_, double{kImpossible}, [&](int slot) { return own.rank(slot); },
            [](double a, double b) { return larger(a, b); });
        if (task > 2 * padded) continue;
        frame().floor = best - ctc_margin(job_.scorer, layout_.width);
        frame().finalists = 0;
      } else if (const int slot = task - padded; slot >= 0 && slot < size_) {
        firsts()[slot] =
            has_firsts() ? own.weighed(slot, 0, kImpossible) : CtcExtension{{kImpossible, 0}, {}};
      }
    }
    prepare(now_ ^ 1, t + 1);
  }

  SEQFUSE_INLINE int sure_slots() const { return ctc_sure_slots(layout_.width); }

  // A group of threads takes each prefix.
  SEQFUSE_INLINE void thin() const {
    const int member = team_.rank() % Team::kGroup;
    for (int task = team_.rank(); task < round_up(size_ * Team::kGroup, Team::kWarp);
         task += team_.size()) {
      const int slot = task / Team::kGroup;
      const DecoderRival own = rivals()[slot < size_ ? slot : 0];
      int better = 0, alike = 0;
      for (int i = member; i < size_; i += Team::kGroup) {
        const DecoderRival other = rivals()[i];
        better += other.rank > own.rank;
        alike += other.rank > own.rank && other.future == own.future;
      }
      better = team_.group_sum(better);
      alike = team_.group_sum(alike);
      if (member == 0 && slot < size_ && alike > 0 && better >= sure_slots())
        standings()[slot].rank = kImpossible;
    }
  }

  // The first slots' leaders fill the sure ones. One that was thinned has as many better ones.
  SEQFUSE_INLINE double threshold() const {
    struct Weakest {
      double of_first, of_all;
    };
    const auto leading = [&](int slot) {
      const double extended = firsts()[slot].standing.rank;
      return Weakest{slot < sure_slots() ? larger(rivals()[slot].rank, extended) : kCtcReserved,
                     larger(standings()[slot].rank, extended)};
    };
    const Weakest weakest =
        team_.reduce(size_, Weakest{kCtcReserved, kCtcReserved}, leading, [](Weakest a, Weakest b) {
          return Weakest{smaller(a.of_first, b.of_first), smaller(a.of_all, b.of_all)};
        });
    double least = std::numeric_limits<double>::lowest();
    if (size_ >= sure_slots()) least = larger(least, smaller(weakest.of_first, frame().floor));
    return size_ == layout_.width ? larger(least, weakest.of_all) : least;
  }

  static SEQFUSE_INLINE double larger(double a, double b) { return a > b ? a : b; }
  static SEQFUSE_INLINE double smaller(double a, double b) { return a < b ? a : b; }

  // The standing of the best prefix that can end.
  SEQFUSE_INLINE CtcStanding reserved() const {
    const CtcStanding none{kImpossible, 0};
    if (!job_.scorer.has_lexicon) return none;
    const auto ending = [&](int slot) {
      return contexts(now_)[slot].can_end() ? standings()[slot] : none;
    };
    return team_.reduce(size_, none, ending,
                        [](CtcStanding a, CtcStanding b) { return a.beats(b) ? a : b; });
  }

  // A warp takes one choice at a time, and its lanes the prefixes.
  SEQFUSE_INLINE void list_finalists() const {
    const Beam own = beam();
    const double least = threshold();
    const int warp = team_.rank() / Team::kWarp, warps = team_.size() / Team::kWarp;
    const CtcStanding ending = warp == 0 ? reserved() : CtcStanding{};
    if (team_.rank() == 0) frame().admitted = 0;
    for (int slot = team_.rank() % Team::kWarp; slot < size_; slot += Team::kWarp) {
      const double reach = own.reach(slot);
      for (int choice = kItself + warp; choice < layout_.offered; choice += warps) {
        CtcExtension candidate{};
        if (choice == kItself) {
          candidate.standing = standings()[slot];
          if (ending.rank > kImpossible && candidate.standing.hash == ending.hash)
            candidate.standing.rank = kCtcReserved;
        } else if (choice == 0 && has_firsts()) {
          candidate = firsts()[slot];
        } else {
          if (reach + own.emissions[1 + choice] < least) break;
          if (own.ceiling(slot, choice) < least) continue;
          candidate = own.weighed(slot, choice, least);
        }
        if (!(candidate.standing.rank >= least)) continue;
        const int place = team_.increment(&frame().finalists);
        array<CtcStanding>(layout_.finalists)[place] = candidate.standing;
        array<DecoderSource>(layout_.sources)[place] = {slot, choice, candidate.state};
      }
    }
  }

  // For a whole warp: how many finalists beat each group's, or else at least the width.
  SEQFUSE_INLINE int count_better(int at, int count) const {
    constexpr int kRound = 64, kTie = 2 * kRound;
    const CtcStanding* finalists = array<CtcStanding>(layout_.finalists);
    const CtcStanding own = finalists[at];
    const int member = team_.rank() % Team::kGroup;
    int better = 0, ties = 0;
    for (int first = 0; first < count && team_.any(better < layout_.width); first += kRound) {
      int sum = 0;
      for (int i = first + member; i < (first + kRound < count ? first + kRound : count);
           i += Team::kGroup)
        sum += finalists[i].rank > own.rank ? 1 : (finalists[i].rank == own.rank ? kTie : 0);
      sum = team_.group_sum(sum);
      better += sum % kTie;
      ties += sum / kTie;
    }
    if (!team_.any(ties > 1 && better < layout_.width)) return better;
    int sum = 0;
    for (int i = member; i < count; i += Team::kGroup) {
      // Even equal hashes leave no slot empty.
      const CtcStanding other = finalists[i];
      sum += other.rank == own.rank && (i < at ? other.hash <= own.hash : other.hash < own.hash);
    }
    return better + team_.group_sum(sum);
  }

  // Two warps find the slot of each finalist: one for its prefix, and one for its context.
  SEQFUSE_INLINE void place_finalists() const {
    constexpr int kGroups = Team::kWarp / Team::kGroup;
    const int count = frame().finalists, lane = team_.rank() % Team::kWarp;
    for (int task = team_.rank() / Team::kWarp; task / 2 * kGroups < count;
         task += team_.size() / Team::kWarp) {
      const int at = task / 2 * kGroups + lane / Team::kGroup;
      const int slot = count_better(at < count ? at : count - 1, count);
      if (at >= count || lane % Team::kGroup != 0) continue;
      const bool is_low = array<CtcStanding>(layout_.finalists)[at].rank < frame().floor;
      if (slot >= (is_low ? sure_slots() : layout_.width)) continue;
      const DecoderSource& source = array<DecoderSource>(layout_.sources)[at];
      if (task % 2 == 0) {
        place_prefix(slot, source);
      } else {
        team_.increment(&frame().admitted);
        contexts(now_ ^ 1)[slot] = source.choice == kItself ? contexts(now_)[source.slot]
                                                            : job_.scorer.context_of(source.state);
      }
    }
  }

  SEQFUSE_INLINE void place_prefix(int slot, const DecoderSource& source) const {
    CtcCandidate<Real> next = source.choice == kItself
                                  ? array<CtcCandidate<Real>>(layout_.kept)[source.slot]
                                  : beam().extended(source.slot, source.choice);
    next.track.settle(next.prefix, frames_, [&](const CtcTokenNode& node) {
      const int place = team_.increment(&frame().nodes);
      job_.states.nodes[CtcEpochs<>::parity_of(frames_)][sample_][place] = node;
      return CtcEpochs<>::number(frames_, place);
    });
    admit(now_ ^ 1, slot, next);
  }

  const DecoderJob& job_;
  const DecoderLayout& layout_;
  const Team& team_;
  int64_t sample_;
  char* state_;
  int end_;  // of its frames in this chunk
  // Each thread's own, and all alike.
  double excess_ = 0;
  int frames_ = 0, size_ = 0;
  int now_ = 0;  // the side of this frame
};

}  // namespace seqfuse::cuda::ctc

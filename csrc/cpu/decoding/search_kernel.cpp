// The decoder's search on the CPU. Each prefix first keeps its slot. Extensions then displace the
// weakest, the frame's best token first, so that most fail on their ceiling alone.
#include <algorithm>
#include <atomic>
#include <numeric>
#include <vector>

#include "cpu/ctc/prefix_index.h"
#include "cpu/ctc/rows.h"
#include "cpu/decoding/search.h"

namespace seqfuse::cpu::decoding {
namespace {

// Knows the weakest of the slots, with few branches to mispredict.
class Tournament {
 public:
  explicit Tournament(int slots) : standings_(slots), losers_(2 * slots) {
    std::iota(losers_.begin() + slots, losers_.end(), 0);
  }

  CtcStanding& operator[](int slot) { return standings_[slot]; }
  int weakest() const { return losers_[1]; }

  void play_all() {
    for (size_t at = standings_.size() - 1; at > 0; --at) {
      losers_[at] = weaker(losers_[2 * at], losers_[2 * at + 1]);
    }
  }

  void replay(int slot) {
    for (size_t at = standings_.size() + slot; at > 1; at /= 2) {
      losers_[at / 2] = slot = weaker(slot, losers_[at ^ 1]);
    }
  }

 private:
  int weaker(int a, int b) const {
    const CtcStanding &first = standings_[a], &second = standings_[b];
    const bool wins = first.rank == second.rank ? first.beats(second) : first.rank > second.rank;
    return a ^ ((a ^ b) & -int(wins));
  }

  std::vector<CtcStanding> standings_;
  std::vector<int> losers_;  // a binary tree whose leaves are the slots
};

void end_epoch(CtcSearchState& state) {
  const CtcCommit commit({state.nodes[0].data(), state.nodes[1].data(), state.frames - 1},
                         state.beam.data(), int(state.beam.size()));
  const size_t before = state.tokens.size();
  state.tokens.resize(before + kCtcEpoch);
  state.tokens.resize(before + commit.write_tokens(&state.tokens[before]));
  for (CtcHypothesis& own : state.beam) commit.apply(own);
  state.excess -= commit.shift();
  state.nodes[CtcEpochs<>::parity_of(state.frames)].clear();
}

template <class Real>
class Search {
 public:
  Search(const CtcSearchSettings& settings, const CtcScores& scores)
      : scorer_(settings.scorer),
        scores_(scores),
        width_(settings.width),
        offered_(ctc_decoder_tokens(width_, scores_.classes)),
        row_(scores_.classes),
        offers_(offered_ + 1),
        emissions_(offered_ + 1),
        others_(2 * offered_ + kLanes<Real>),
        other_scores_(others_.size()),
        reaches_(width_),
        sources_(width_),
        tournament_(width_) {}

  void run(int64_t sample, CtcSearchState& state) {
    for (int first = 0, count = 0; first < scores_.frames(sample); first += count) {
      count = std::min(scores_.frames(sample) - first, kCtcEpoch - state.frames % kCtcEpoch);
      take_frames(sample, first, count, state);
      if (state.frames % kCtcEpoch == 0) end_epoch(state);
    }
  }

 private:
  using Beam = CtcDecoderBeam<Real>;
  static constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
  static constexpr Real kLargest = std::numeric_limits<Real>::max();
  static constexpr int kItself = -1, kNobody = -2;

  // What a slot of the next beam holds.
  struct Source {
    int parent;  // or kItself, or kNobody
    int choice;
    CtcTextState state;
  };

  void take_frames(int64_t sample, int first, int count, CtcSearchState& state) {
    prefixes_.clear();
    tracks_.clear();
    contexts_.clear();
    for (const CtcHypothesis& own : state.beam) {
      prefixes_.push_back(ctc_convert<Real>(own.prefix));
      tracks_.push_back(own.track);
      contexts_.push_back(own.context);
    }
    for (int t = first; t < first + count; ++t, ++state.frames) {
      ctc::read_row(scores_, t, sample, row_.data());
      const CtcFrameScale<Real> scale = ctc::summarize(row_.data(), scores_.classes).scale(true);
      state.excess += scale.excess;
      shift_ = scale.shift;
      const Beam beam{scorer_,
                      {prefixes_.data(), ctc::index_prefixes(prefixes_, index_), offers_.data()},
                      tracks_.data(),
                      contexts_.data(),
                      emissions_.data()};
      keep_prefixes(beam, state.frames);
      extend_prefixes(beam);
      fill_slots(beam, state);
    }
    state.beam.clear();
    for (size_t slot = 0; slot < prefixes_.size(); ++slot) {
      state.beam.push_back(
          {{ctc_convert<double>(prefixes_[slot]), tracks_[slot]}, contexts_[slot]});
    }
  }

  Real emission(int token) const { return ctc_emission(row_[token], shift_); }

  void offer(int place, int token) {
    emissions_[place] = emission(token);
    offers_[place] = {ScalarWide<Real>::exp(emissions_[place]), token};
  }

  int size() const { return int(prefixes_.size()); }

  void put(int slot, const CtcCandidate<Real>& candidate) {
    next_prefixes_[slot] = candidate.prefix;
    next_tracks_[slot] = candidate.track;
  }

  void keep_prefixes(const Beam& beam, int frame) {
    offer(0, scores_.blank);
    next_prefixes_.resize(width_);
    next_tracks_.resize(width_);
    double best = kImpossible;
    reach_ = kImpossible;
    for (int slot = 0; slot < size(); ++slot) {
      const CtcContext& context = contexts_[slot];
      reaches_[slot] = beam.reach(slot);
      reach_ = std::max(reach_, reaches_[slot]);
      best = std::max(best, beam.rank(slot));
      const CtcCandidate<Real> kept = beam.kept(slot, emission(prefixes_[slot].last));
      put(slot, kept);
      tournament_[slot] = kept.standing(context);
      sources_[slot].parent = kItself;
    }
    if (beam.is_thinned(frame, size(), width_)) thin(beam);
    if (scorer_.has_lexicon) reserve_an_ending();
    hold_floor(best - ctc_margin(scorer_, width_));
    update_threshold();
  }

  void thin(const Beam& beam) {
    ranks_.assign(size() + kLanes<double>, kImpossible);
    futures_.resize(ranks_.size());
    for (int slot = 0; slot < size(); ++slot) {
      ranks_[slot] = tournament_[slot].rank;
      futures_[slot] = beam.future(slot);
    }
    for (int slot = 0; slot < size(); ++slot) {
      Vec<double> better{}, alike{};
      for (int base = 0; base < size(); base += kLanes<double>) {
        const Vec<double> beats =
            select(load(&ranks_[base]) > ranks_[slot], splat(1.0), Vec<double>{});
        better += beats;
        alike = select(load(&futures_[base]) == futures_[slot], alike + beats, alike);
      }
      if (any_lane(alike > 0.0) && sum_lanes(better) >= ctc_sure_slots(width_))
        tournament_[slot].rank = kImpossible;
    }
  }

  // A stand-in for each slot that is not sure competes at the floor. Those that stay are left
  // empty.
  void hold_floor(double floor) {
    const CtcStanding stand_in{floor, UINT64_MAX};
    int left = width_ - ctc_sure_slots(width_);
    for (int slot = size(); slot < width_; ++slot) {
      tournament_[slot] = left-- > 0 ? stand_in : CtcStanding{kImpossible, 0};
      sources_[slot].parent = kNobody;
    }
    tournament_.play_all();
    for (; left > 0 && tournament_[tournament_.weakest()].rank < floor; --left)
      displace_weakest(stand_in, {kNobody, 0, {}});
  }

  void displace_weakest(const CtcStanding& standing, const Source& source) {
    const int weakest = tournament_.weakest();
    tournament_[weakest] = standing;
    sources_[weakest] = source;
    tournament_.replay(weakest);
  }

  void reserve_an_ending() {
    CtcStanding none{kImpossible, 0}, *best = &none;
    for (int slot = 0; slot < size(); ++slot) {
      if (contexts_[slot].can_end() && tournament_[slot].beats(*best)) best = &tournament_[slot];
    }
    best->rank = kCtcReserved;
  }

  void update_threshold() {
    threshold_ =
        std::max(tournament_[tournament_.weakest()].rank, std::numeric_limits<double>::lowest());
  }

  void extend_prefixes(const Beam& beam) {
    if (offered_ == 0) return;
    // The best token raises the threshold so far that few others need sorting.
    row_[scores_.blank] = -kInfinity;
    Vec<Real> tops = splat(-kInfinity);
    for (int c = 0; c < scores_.classes; c += kLanes<Real>) tops = max(lanes_from(c), tops);
    const Real top = max_lanes(tops);
    if (top == -kInfinity || reach_ + ctc_emission(top, shift_) < threshold_) return;
    const int best = int(std::ranges::find(row_, top) - row_.begin());
    offer(1, best);
    for (int slot = 0; slot < size(); ++slot) try_extension(beam, slot, 0);

    row_[best] = -kInfinity;
    const int count = offer_others(list_others());
    for (int slot = 0; slot < size(); ++slot) {
      for (int k = 1; k <= count && reaches_[slot] + emissions_[1 + k] >= threshold_; ++k) {
        try_extension(beam, slot, k);
      }
    }
  }

  Vec<Real> lanes_from(int token) const {
    return load(&row_[token], scores_.classes - token, -kInfinity);
  }

  // Lists the tokens that are within reach, and returns their number.
  int list_others() {
    const double needed = std::max<double>(threshold_ - reach_ + shift_, -kLargest);
    Real least =
        std::max(std::nextafter(Real(std::min<double>(needed, kLargest)), -kInfinity), -kLargest);
    int count = 0;
    for (int base = 0; base < scores_.classes; base += kLanes<Real>) {
      if (!any_lane(lanes_from(base) >= least)) continue;
      for (int token = base; token < std::min(base + kLanes<Real>, scores_.classes); ++token) {
        others_[count] = token;
        count += row_[token] >= least;
      }
      if (count <= 2 * offered_) continue;
      least = std::nextafter(shorten_others(count), kInfinity);
      count = offered_;
    }
    return count;
  }

  // Keeps the best `offered_`, and returns the lowest of their scores.
  Real shorten_others(int count) {
    const auto first = others_.begin(), last = first + offered_ - 1;
    std::nth_element(first, last, first + count, [&](int a, int b) {
      return CtcChoice<Real>{row_[a], a}.beats({row_[b], b});
    });
    const Real lowest = row_[*last];
    std::sort(first, last + 1);
    return lowest;
  }

  // Offers the best of them in order. Each counts those that beat it, which needs no branch.
  int offer_others(int count) {
    for (int i = 0; i < count; ++i) other_scores_[i] = row_[others_[i]];
    std::fill_n(&other_scores_[count], kLanes<Real>, -kInfinity);
    for (int i = 0; i < count; ++i) {
      const Real own = other_scores_[i];
      Vec<Real> better{};
      for (int base = 0; base < count; base += kLanes<Real>) {
        const Vec<Real> scores = load(&other_scores_[base]);
        const Vec<Real> tied = select(iota<Real>() < Real(i - base), splat<Real>(1), Vec<Real>{});
        better += select(scores > own, splat<Real>(1), select(scores == own, tied, Vec<Real>{}));
      }
      if (const int choice = 1 + int(sum_lanes(better)); choice < offered_)
        offer(1 + choice, others_[i]);
    }
    return std::min(count, offered_ - 1);
  }

  void try_extension(const Beam& beam, int slot, int choice) {
    if (beam.ceiling(slot, choice) < threshold_) return;
    const CtcExtension extension = beam.weighed(slot, choice, threshold_);
    if (extension.standing.rank < threshold_ ||
        !extension.standing.beats(tournament_[tournament_.weakest()]))
      return;
    displace_weakest(extension.standing, {slot, choice, extension.state});
    update_threshold();
  }

  void fill_slots(const Beam& beam, CtcSearchState& state) {
    const auto append = [&](const CtcTokenNode& node) {
      std::vector<CtcTokenNode>& nodes = state.nodes[CtcEpochs<>::parity_of(state.frames)];
      nodes.push_back(node);
      return CtcEpochs<>::number(state.frames, int(nodes.size() - 1));
    };
    contexts_.resize(width_);
    int filled = 0;
    for (int slot = 0; slot < width_; ++slot) {
      if (sources_[slot].parent == kNobody || tournament_[slot].rank == kImpossible) continue;
      if (const Source& source = sources_[slot]; source.parent != kItself) {
        put(filled, beam.extended(source.parent, source.choice));
        contexts_[filled] = scorer_.context_of(source.state);
      } else if (filled < slot) {
        put(filled, {next_prefixes_[slot], next_tracks_[slot]});
        contexts_[filled] = contexts_[slot];
      }
      next_tracks_[filled].settle(next_prefixes_[filled], state.frames, append);
      ++filled;
    }
    prefixes_.swap(next_prefixes_);
    tracks_.swap(next_tracks_);
    prefixes_.resize(filled);
    tracks_.resize(filled);
    contexts_.resize(filled);
  }

  const CtcScorer& scorer_;
  const CtcScores& scores_;
  int width_, offered_;
  std::vector<Real> row_;
  std::vector<CtcOffer<Real>> offers_;
  std::vector<Real> emissions_;
  std::vector<int> others_;  // tokens beside the best, in rising order
  std::vector<Real> other_scores_;
  std::vector<CtcPrefix<Real>> prefixes_, next_prefixes_;
  std::vector<CtcTrack> tracks_, next_tracks_;
  std::vector<int> index_;
  std::vector<CtcContext> contexts_;
  std::vector<double> reaches_;  // the highest ceiling of each slot, before the emission
  std::vector<double> ranks_, futures_;
  std::vector<Source> sources_;
  Tournament tournament_;
  Real shift_ = 0;
  double reach_ = 0;      // the highest of reaches_
  double threshold_ = 0;  // the least rank that can still enter
};

// Samples differ in length and in difficulty, so each thread takes the next that is left.
template <class Real>
void search_samples(const CtcSearchSettings& settings, const CtcScores& scores,
                    std::span<CtcSearchState> states) {
  const int64_t cost = scores.steps * (scores.classes + settings.width * ctc::kFrameCost);
  std::atomic<int64_t> next = 0;
  ctc::share_work(scores.batch, cost, [&](int64_t /*first*/, int64_t /*last*/) {
    Search<Real> search(settings, scores);
    for (int64_t n = next++; n < scores.batch; n = next++) search.run(n, states[n]);
  });
}

}  // namespace

template <>
void search<kIsa>(const CtcSearchSettings& settings, const CtcScores& scores,
                  std::span<CtcSearchState> states) {
  scores.dtype == Dtype::kFloat64 ? search_samples<double>(settings, scores, states)
                                  : search_samples<float>(settings, scores, states);
}

}  // namespace seqfuse::cpu::decoding

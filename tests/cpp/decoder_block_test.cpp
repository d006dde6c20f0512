// The GPU's search, with threads of the CPU for those of a block, against the CPU's search.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <cmath>
#include <list>
#include <random>
#include <thread>

#include "cpu/decoding/batch_search.h"
#include "cuda/ctc/decoder_plan.h"

namespace seqfuse::cuda::ctc {
namespace {

using cpu::decoding::BatchSearch;
using cpu::decoding::ScorerSettings;
using cpu::decoding::ScorerTables;

struct ThreadTeam {
  static constexpr int kWarp = 1, kGroup = 1;

  int number, threads;
  std::barrier<>* barrier;

  int rank() const { return number; }
  int size() const { return threads; }
  void sync() const { barrier->arrive_and_wait(); }

  // Relaxed, as on a GPU, so that only the barrier orders anything.
  int increment(int* counter) const {
    return std::atomic_ref(*counter).fetch_add(1, std::memory_order_relaxed);
  }
  bool claim(int* place, int slot) const {
    int empty = CtcIndex::kEmpty;
    return std::atomic_ref(*place).compare_exchange_strong(empty, slot, std::memory_order_relaxed);
  }

  template <class T, class ValueOf, class Combine>
  T reduce(int count, T value, const ValueOf& value_of, const Combine& combine) const {
    for (int i = 0; i < count; ++i) value = combine(value, value_of(i));
    return value;
  }

  bool any(bool holds) const { return holds; }
  int group_sum(int value) const { return value; }

  template <class Real>
  Real score(const CtcScores& scores, int frame, int64_t sample, int token) const {
    return scores.rows.at<const Real>(frame, sample)[token];
  }
};

// Each block has bounds of its own, and starts with all bits set.
class Memory {
 public:
  template <class T>
  T* allocate(size_t count) {
    return reinterpret_cast<T*>(blocks_.emplace_back(count * sizeof(T), '\xff').data());
  }

 private:
  std::list<std::vector<char>> blocks_;
};

// What rank_classes does.
template <class Real>
void make_offers(DecoderJob& job, Memory& memory) {
  const CtcScores& scores = job.scores;
  auto* scales = memory.allocate<CtcFrameScale<Real>>(scores.batch * scores.steps);
  auto* offers =
      memory.allocate<CtcOffer<Real>>(scores.batch * scores.steps * (job.layout.offered + 1));
  for (int64_t n = 0; n < scores.batch; ++n) {
    for (int t = 0; t < scores.frames(n); ++t) {
      const Real* row = scores.rows.at<const Real>(t, n);
      const Real top = *std::max_element(row, row + scores.classes);
      Real sum = 0;
      std::vector<CtcChoice<Real>> choices;
      for (int c = 0; c < scores.classes; ++c) {
        sum += std::exp(row[c] - top);
        choices.push_back({c == scores.blank ? std::numeric_limits<Real>::max() : row[c], c});
      }
      std::ranges::sort(choices, [](const auto& a, const auto& b) { return a.beats(b); });
      const int64_t at = n * scores.steps + t;
      scales[at] = CtcFrameScale<Real>::of(top, sum, true);
      for (int k = 0; k <= job.layout.offered; ++k) {
        const int token = choices[k].token;
        offers[at * (job.layout.offered + 1) + k] = {ScalarWide<Real>::exp(row[token] - top),
                                                     token};
      }
    }
  }
  job.scales = scales;
  job.offers = offers;
}

// What CudaSearch does. Its rows are no longer than DecoderCapacity says.
template <class Real>
class BlockSearch {
 public:
  BlockSearch(const CtcSearchSettings& settings, int batch, int threads)
      : batch_(batch), threads_(threads), capacity_{settings.width, 0, 0} {
    const Copy copy = [&](const void* data, size_t bytes) {
      return std::memcpy(memory_.allocate<char>(bytes), data, bytes);
    };
    const CtcScorer& scorer = settings.scorer;
    job_.scorer =
        copy_of(scorer, settings.lm_copies != nullptr ? copy_of(scorer.lm, copy) : NGrams{}, copy);
    if (threads % 2 == 1) job_.scorer.token_ceiling = 1e9;  // so that one that is too low shows
    job_.states.progress = memory_.allocate<DecoderProgress>(batch);
    reserve(job_.states.beams, settings.width);
  }

  void feed(const CtcScores& scores) {
    const Shape shape{scores.batch, scores.steps, scores.classes, 0, scores.dtype};
    job_.scores = scores;
    job_.layout = plan_decoder(shape, capacity_.width, {}, {}).layout;
    job_.is_first = capacity_.frames == 0;
    job_.was_read = capacity_.unread_frames == 0;
    capacity_.frames += scores.steps;
    capacity_.unread_frames += scores.steps;
    for (const int parity : {0, 1}) reserve(job_.states.nodes[parity], capacity_.nodes(parity));
    reserve(job_.states.tokens, capacity_.tokens());
    make_offers<Real>(job_, memory_);
    for (int n = 0; n < batch_; ++n) {
      char* state = memory_.allocate<char>(job_.layout.size);
      std::barrier barrier(threads_);
      std::vector<std::jthread> block(threads_);
      for (int rank = 0; rank < threads_; ++rank) {
        block[rank] = std::jthread([&, rank] {
          const ThreadTeam team{rank, threads_, &barrier};
          DecoderBlock<Real, ThreadTeam>(job_, n, state, team).run();
        });
      }
    }
  }

  void read(std::span<CtcSearchState> states) {
    unpack(job_.states, states);
    capacity_.unread_frames = 0;
  }

 private:
  template <class T>
  void reserve(DecoderRows<T>& rows, int64_t capacity) {
    if (capacity <= rows.capacity) return;
    const DecoderRows<T> larger{memory_.allocate<T>(batch_ * capacity), capacity};
    for (int n = 0; n < batch_; ++n) std::copy_n(rows[n], rows.capacity, larger[n]);
    rows = larger;
  }

  int batch_, threads_;
  DecoderCapacity capacity_;
  Memory memory_;
  DecoderJob job_{};
};

ScorerSettings random_settings(std::mt19937& random) {
  const auto draw = [&](size_t count) { return random() % count; };
  ScorerSettings settings{{"_", " ", "a", "b", "▁a", "ab", "c"},
                          0,
                          " ",
                          {},
                          draw(3) == 0,
                          0.7,
                          double(draw(4)) - 1,
                          -2,
                          {},
                          {},
                          3};
  for (size_t extra = draw(3) * 50; extra > 0; --extra)
    settings.labels.push_back(std::to_string(extra));
  std::vector<std::string> words(30);
  for (std::string& word : words) {
    for (size_t size = 1 + draw(4); size > 0; --size) word += char('a' + draw(3));
  }
  const std::vector<std::string>& units = settings.scores_tokens ? settings.labels : words;
  std::vector<NGramModel::Sentence> sentences(50, NGramModel::Sentence(8));
  for (auto& sentence : sentences)
    std::ranges::generate(sentence, [&] { return units[draw(units.size())]; });
  if (draw(4) > 0) settings.lm = NGramModel::estimate(sentences, int64_t(1 + draw(4)));
  if (draw(3) == 0) settings.lexicon = words;
  if (draw(2) == 0) settings.hot_words = {words[0], words[1] + " " + words[2]};
  return settings;
}

void expect_same(const std::vector<CTCHypothesis>& got, const std::vector<CTCHypothesis>& want,
                 double tolerance) {
  ASSERT_EQ(got.size(), want.size());
  ASSERT_FALSE(got.empty());
  for (size_t i = 0; i < got.size(); ++i) {
    ASSERT_EQ(got[i].tokens, want[i].tokens);
    EXPECT_NEAR(got[i].score, want[i].score, tolerance);
    for (size_t w = 0; w < got[i].words.size(); ++w) {
      EXPECT_EQ(got[i].words[w].start, want[i].words[w].start);
      EXPECT_EQ(got[i].words[w].end, want[i].words[w].end);
    }
  }
}

template <class Real>
void compare(unsigned seed, int steps, int width, int threads) {
  SCOPED_TRACE(seed);
  std::mt19937 random(seed);
  const ScorerTables tables(random_settings(random));
  const int classes = tables.classes();
  constexpr int kBatch = 3;
  BatchSearch got(tables, width, kBatch), want(tables, width, kBatch);
  BlockSearch<Real> blocks(got.settings(), kBatch, threads);
  std::vector<Real> values(size_t(steps) * kBatch * classes);
  std::normal_distribution<Real> normal(0, 3);
  for (int chunk = 0; chunk < 3; ++chunk) {
    std::ranges::generate(
        values, [&] { return seed % 3 == 0 ? std::round(normal(random)) : normal(random); });
    const int lengths[kBatch] = {steps, int(random() % steps), chunk % 2 * steps};
    const Dtype dtype = std::is_same_v<Real, float> ? Dtype::kFloat32 : Dtype::kFloat64;
    const CtcScores scores{{values.data(), kBatch * classes, classes},
                           dtype,
                           kBatch,
                           steps,
                           classes,
                           0,
                           true,
                           {lengths, 0, 1}};
    blocks.feed(scores);
    if (chunk > 0) blocks.read(got.states());
    want.feed(scores);
  }
  const auto ours = got.results(width), theirs = want.results(width);
  for (int n = 0; n < kBatch; ++n)
    expect_same(ours[n], theirs[n], steps * 20 * std::numeric_limits<Real>::epsilon() + 1e-9);
}

TEST(DecoderBlock, FindsWhatTheCpuFinds) {
  constexpr int kWidths[] = {1, 2, 5, 32, 40};
  for (unsigned seed = 0; seed < 30; ++seed) {
    (seed % 2 == 0 ? compare<float> : compare<double>)(seed, 12, kWidths[seed % 5],
                                                       1 + int(seed % 7));
  }
}

TEST(DecoderBlock, EndsEpochsInEachSampleAtItsOwnFrame) {
  for (unsigned seed = 30; seed < 33; ++seed) compare<double>(seed, 700, 4, seed == 31 ? 2 : 1);
}

TEST(DecoderPlan, TheDefaultWidthFitsTheSharedMemoryOfAnyAmpere) {
  DeviceLimits ampere;
  ampere.shared_bytes_per_block = 99 * 1024;
  for (const Dtype dtype : {Dtype::kFloat16, Dtype::kFloat64}) {
    EXPECT_TRUE(plan_decoder({32, 500, 5000, 0, dtype}, 32, ampere, {}).state_is_shared);
    EXPECT_FALSE(plan_decoder({32, 500, 5000, 0, dtype}, 128, ampere, {}).state_is_shared);
  }
}

}  // namespace
}  // namespace seqfuse::cuda::ctc

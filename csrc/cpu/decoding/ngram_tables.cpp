#include "cpu/decoding/ngram_tables.h"

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <new>
#include <numeric>
#include <stdexcept>

namespace seqfuse::cpu::decoding {
namespace {

// Marks a restored context until link() gives it the probability that backing off would.
constexpr float kUnlisted = std::numeric_limits<float>::quiet_NaN();

// A large table is 85% full. A small one can afford to be quicker.
uint64_t slots_for(uint64_t count) {
  return count + std::max(count * 3 / 17, std::min<uint64_t>(count, 1 << 17)) + 1;
}

}  // namespace

// Pages take no memory until they are written.
template <class T>
NGramTables::Array<T> NGramTables::zeroed(size_t count) {
  Array<T> array(static_cast<T*>(std::calloc(count, sizeof(T))));
  if (!array) throw std::bad_alloc();
  constexpr uintptr_t kHugePage = 2 << 20;
  char* const start = reinterpret_cast<char*>(array.get());
  const size_t skipped = -reinterpret_cast<uintptr_t>(start) % kHugePage, bytes = count * sizeof(T);
  if (bytes > skipped + kHugePage) {
    madvise(start + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  return array;
}

NGramTables::NGramTables(Vocabulary vocabulary, std::span<const NGramWeights> unigrams,
                         std::vector<uint64_t> counts)
    : vocabulary_(std::move(vocabulary)),
      unknown_(find_unknown(vocabulary_)),
      counts_(std::move(counts)),
      first_{0, 1, 1 + vocabulary_.size()},
      orphans_(counts_.size() + 1) {
  counts_[0] = vocabulary_.size();
  // As a model of 1-grams is written. With a second order, the decoder would prune it otherwise.
  const auto backs_off = [](const NGramWeights& own) { return own.backoff != 0; };
  if (counts_.size() == 2 && counts_[1] == 0 && std::ranges::none_of(unigrams, backs_off))
    counts_.pop_back();
  if (std::reduce(counts_.begin(), counts_.end()) > kMostNGrams) {
    throw std::length_error("NGramModel: a model can have at most 3 billion n-grams");
  }
  for (size_t i = 1; i < counts_.size(); ++i) {
    first_.push_back(uint32_t(first_.back() + slots_for(counts_[i])));
  }
  entries_ = zeroed<NGramEntry>(first_.back());
  links_ = zeroed<NGramLink>(first_[counts_.size()]);
  for (uint32_t word = 0; word < vocabulary_.size(); ++word) {
    entries_[1 + word] = {NGrams::kRoot, word, unigrams[word].probability};
    if (counts_.size() > 1) links_[1 + word].backoff = unigrams[word].backoff;
  }
}

size_t NGramTables::add(const NGramList& list) {
  const NGrams model = view();
  std::vector<uint32_t> contexts(list.size());
  for (size_t i = 0; i < list.size(); ++i) contexts[i] = 1 + list[i][0];
  for (int length = 2; length <= list.order; ++length) {
    for (size_t i = 0; i < list.size(); ++i) {
      const uint32_t home = model.home(length, pair_hash(contexts[i], list[i][length - 1]));
      __builtin_prefetch(&entries_[home]);
      __builtin_prefetch(&entries_[std::min(home + 5, first_.back() - 1)]);
      if (length == list.order && length < model.order) __builtin_prefetch(&links_[home]);
    }
    for (size_t i = 0; length < list.order && i < list.size(); ++i) {
      if (contexts[i] == NGrams::kRoot) continue;
      contexts[i] = model.find(length, contexts[i], list[i][length - 1]);
    }
  }
  for (size_t i = 0; i < list.size(); ++i) {
    const NGramWeights own = list.weights[i];
    const bool is_new =
        contexts[i] == NGrams::kRoot
            ? orphans_[list.order].try_emplace({list[i].begin(), list[i].end()}, own).second
            : insert(list.order, {contexts[i], list[i].back(), own.probability}, own.backoff);
    if (!is_new) return i;
  }
  return list.size();
}

// Moves entries with lower hashes along, which no higher order refers to yet.
bool NGramTables::insert(int order, NGramEntry entry, float backoff) {
  const NGrams model = view();
  const uint64_t hash = entry.hash();
  uint32_t slot = model.home(order, hash);
  while (entries_[slot].hash() > hash) slot = model.next_slot(order, slot);
  if (entries_[slot].hash() == hash) return false;
  for (; entry.context != NGrams::kRoot; slot = model.next_slot(order, slot)) {
    if (entries_[slot].hash() > entry.hash()) continue;
    std::swap(entries_[slot], entry);
    if (order < model.order) std::swap(links_[slot].backoff, backoff);
  }
  return true;
}

void NGramTables::finish() {
  if (std::ranges::any_of(orphans_, [](const auto& some) { return !some.empty(); })) {
    restore_contexts();
  }
  link();
}

// Builds the tables again, with the orphans and the contexts that they lack.
void NGramTables::restore_contexts() {
  const NGrams model = view();
  const auto has = [&](std::span<const uint32_t> words) {
    uint32_t node = 1 + words[0];
    for (size_t i = 1; i < words.size() && node != NGrams::kRoot; ++i) {
      node = model.find(int(i + 1), node, words[i]);
    }
    return node != NGrams::kRoot;
  };
  std::vector<uint64_t> counts = counts_;
  for (int order = model.order; order > 2; --order) {
    for (const auto& [words, weights] : orphans_[order]) {
      const std::vector<uint32_t> context(words.begin(), words.end() - 1);
      if (has(context)) continue;
      counts[order - 2] +=
          orphans_[order - 1].try_emplace(context, NGramWeights{kUnlisted, 0}).second;
    }
  }
  std::vector<NGramWeights> unigrams;
  visit(1, [&](const NGramList& list) {
    unigrams.insert(unigrams.end(), list.weights.begin(), list.weights.end());
  });
  NGramTables whole(vocabulary_, unigrams, std::move(counts));
  for (int order = 2; order <= model.order; ++order) {
    visit(order, [&](const NGramList& list) { whole.add(list); });
    NGramList list{order};
    for (const auto& [words, weights] : orphans_[order]) list.add(words, weights);
    whole.add(list);
  }
  *this = std::move(whole);
}

void NGramTables::link() {
  const NGrams model = view();
  double top = -std::numeric_limits<double>::infinity();  // of the orders so far
  for (int order = 1; order <= model.order; ++order) {
    const uint32_t end = first_[order + 1];
    float top_backoff = 0;
    for (uint32_t node = first_[order]; node < end; ++node) {
      NGramEntry& entry = entries_[node];
      if (order > 1 && entry.context == NGrams::kRoot) continue;
      if (order > 1 && order < model.order) {
        constexpr uint32_t kAhead = 16;
        const NGramEntry &far = entries_[std::min(node + 2 * kAhead, end - 1)],
                         &near = entries_[std::min(node + kAhead, end - 1)];
        __builtin_prefetch(&links_[far.context]);
        const uint64_t hash = pair_hash(links_[near.context].suffix, near.word);
        __builtin_prefetch(&entries_[model.home(order - 1, hash)]);

        double backoff = links_[entry.context].backoff;
        const uint32_t suffix = model.match(links_[entry.context].suffix, entry.word, backoff);
        links_[node].suffix = suffix;
        if (std::isnan(entry.probability)) {
          entry.probability = float(backoff + entries_[suffix].probability);
        }
      }
      top = std::max<double>(top, entry.probability);
      if (order < model.order) top_backoff = std::max(top_backoff, links_[node].backoff);
    }
    top += top_backoff;
  }
  ceiling_ = top;
}

void NGramTables::visit(int order, const std::function<void(const NGramList&)>& visitor) const {
  NGramList list{order};
  std::vector<uint32_t> nodes;
  for (uint32_t node = first_[order]; node < first_[order + 1];) {
    list.clear();
    nodes.clear();
    for (; node < first_[order + 1] && nodes.size() < kListSize; ++node) {
      if (order > 1 && entries_[node].context == NGrams::kRoot) continue;
      nodes.push_back(node);
      list.weights.push_back(
          {entries_[node].probability, order < view().order ? links_[node].backoff : 0});
    }
    list.words.resize(nodes.size() * order);
    for (int place = order - 1; place >= 0; --place) {
      for (size_t i = 0; i < nodes.size(); ++i) {
        list.words[i * order + place] = entries_[nodes[i]].word;
        nodes[i] = entries_[nodes[i]].context;
      }
    }
    visitor(list);
  }
}

uint32_t NGramTables::id_of(std::string_view unit) const {
  const uint32_t id = vocabulary_.find(word_for(unit));
  return id == Vocabulary::kAbsent ? unknown_ : id;
}

uint32_t NGramTables::start_state() const {
  const uint32_t id = vocabulary_.find(kStart);
  return id == Vocabulary::kAbsent || counts_.size() == 1 ? NGrams::kRoot : 1 + id;
}

uint32_t NGramTables::find_unknown(const Vocabulary& vocabulary) {
  const uint32_t id = vocabulary.find(kUnknown);
  return id == Vocabulary::kAbsent ? vocabulary.find("<UNK>") : id;
}

}  // namespace seqfuse::cpu::decoding

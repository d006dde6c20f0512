#include "cpu/decoding/word_trie.h"

#include <algorithm>

namespace seqfuse::cpu::decoding {

WordTrie::WordTrie(std::span<const std::string> spellings, std::span<const CtcLabel> labels,
                   const CtcWordNode& outside)
    : labels_(labels), labels_at_(1), nodes_(2, outside), path_{CtcWordNode::kRoot} {
  nodes_[CtcWordNode::kRoot].look_ahead = 0;
  for (uint32_t label = 0; label < labels.size(); ++label) {
    uint32_t node = 0;
    for (const unsigned char byte : spellings[label]) {
      node = label_bytes_.add(node, byte, uint32_t(labels_at_.size()));
      if (node == labels_at_.size()) labels_at_.emplace_back();
    }
    labels_at_[node].push_back(label);
    longest_label_ = std::max(longest_label_, spellings[label].size());
  }
}

// Lists the labels that can follow others in `text` and end after its first `shared` bytes.
bool WordTrie::find_pieces(std::string_view text, size_t shared) {
  is_reached_.assign(text.size() + 1, false);
  for (size_t i = 0; i <= shared; ++i) is_reached_[i] = char(path_[i] != CtcWordNode::kNone);
  pieces_.clear();
  for (size_t begin = shared - std::min(shared, longest_label_); begin < text.size(); ++begin) {
    uint32_t node = 0;
    for (size_t end = begin + 1; is_reached_[begin] && end <= text.size(); ++end) {
      node = label_bytes_.view().child(node, static_cast<unsigned char>(text[end - 1]));
      if (node == 0) break;
      for (const uint32_t label : labels_at_[node]) {
        if (end <= shared || (begin > 0 && labels_[label].ends_word)) continue;
        pieces_.push_back({begin, end, label});
        is_reached_[end] = true;
      }
    }
  }
  return is_reached_.back();
}

bool WordTrie::add(const TrieWord& word) {
  const size_t shared = std::ranges::mismatch(word.text, previous_).in1 - word.text.begin();
  if (!find_pieces(word.text, shared)) return false;
  previous_ = word.text;
  path_.resize(shared + 1);
  path_.resize(word.text.size() + 1, CtcWordNode::kNone);
  for (const auto& [begin, end, label] : pieces_) {
    if (path_[end] == CtcWordNode::kNone) {
      path_[end] = uint32_t(nodes_.size());
      nodes_.push_back(nodes_[CtcWordNode::kOutside]);
    }
    edges_.push_back({path_[begin], label, path_[end]});
  }
  for (size_t end = 1; end < path_.size(); ++end) {
    if (path_[end] == CtcWordNode::kNone) continue;
    // If a letter cost more than leaving it out, a heavy model would let no word start. The reward
    // is squared, since nearly every letter starts some hot word.
    constexpr double kCostliestByte = 6;
    const double part = double(end) / double(word.text.size());
    const double own =
        std::max(word.expected, -kCostliestByte * double(end)) + word.hot_share * part * part;
    nodes_[path_[end]].look_ahead = std::max(nodes_[path_[end]].look_ahead, float(own));
  }
  nodes_[path_.back()].unit = word.unit;
  nodes_[path_.back()].hot_word = word.hot_word;
  return true;
}

void WordTrie::finish(std::vector<CtcWordNode>& nodes, EdgeMap& edges) && {
  nodes_[CtcWordNode::kRoot].rise = std::max(nodes_[CtcWordNode::kOutside].look_ahead, 0.f);
  uint64_t silent = 0;  // the labels that leave a word where it is
  for (const uint32_t label : labels_at_[0]) silent |= uint64_t{1} << (label % 64);
  for (CtcWordNode& node : nodes_) node.onward = silent;
  edges = EdgeMap(edges_.size());
  for (const auto& [parent, label, child] : edges_) {
    edges.add(parent, label, child);
    CtcWordNode& node = nodes_[parent];
    node.rise = std::max(node.rise, nodes_[child].look_ahead - node.look_ahead);
    node.onward |= uint64_t{1} << (label % 64);
  }
  nodes = std::move(nodes_);
}

}  // namespace seqfuse::cpu::decoding

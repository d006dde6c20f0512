#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/integer.h"

namespace seqfuse::cpu {

// Asks for huge pages under a large buffer that is about to be written for the first time. Faults
// on 4 KiB pages can cost as much as the arithmetic that fills them. But in a virtual machine that
// hands free huge pages back to its host, getting them again costs five times as much as that.
void advise_huge_pages(void* data, size_t bytes);

// Uninitialised memory, aligned to 64 bytes. The process keeps large blocks for later calls.
class Scratch {
 public:
  struct Block;
  static constexpr int64_t kMostKeptBytes = 128 << 20;  // in all
  static constexpr bool is_kept(int64_t bytes) {
    return bytes >= 1 << 20 && bytes <= kMostKeptBytes;
  }

  explicit Scratch(int64_t bytes);
  ~Scratch();

  std::byte* data() const;

 private:
  std::unique_ptr<Block> block_;
};

// Cuts memory into arrays that start on cache lines. Without memory it only counts the bytes.
class Arena {
 public:
  explicit Arena(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    std::byte* const start = memory_ == nullptr ? nullptr : memory_ + bytes_;
    bytes_ += round_up(count * static_cast<int64_t>(sizeof(T)), 64);
    return reinterpret_cast<T*>(start);
  }

  int64_t bytes() const { return bytes_; }

 private:
  std::byte* memory_;
  int64_t bytes_ = 0;
};

}  // namespace seqfuse::cpu

#include "cpu/common/memory.h"

#include <c10/core/CPUAllocator.h>

#include <atomic>
#include <memory>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace seqfuse::cpu {

struct Scratch::Block {
  c10::DataPtr memory;
  int64_t bytes;

  // malloc reuses small blocks, but gives large ones back to the system, and their page faults
  // weigh on a large layer with short sequences.
  static bool is_worth_keeping(int64_t bytes) { return bytes >= 4 << 20 && bytes <= 128 << 20; }
  static inline std::atomic<Block*> spare = nullptr;
};

Scratch::Scratch(int64_t bytes) {
  if (Block::is_worth_keeping(bytes)) block_.reset(Block::spare.exchange(nullptr));
  if (block_ && block_->bytes >= bytes) return;
  block_.reset();
  block_ = std::make_unique<Block>(Block{c10::GetCPUAllocator()->allocate(bytes), bytes});
}

Scratch::~Scratch() {
  if (Block::is_worth_keeping(block_->bytes)) block_.reset(Block::spare.exchange(block_.release()));
}

std::byte* Scratch::data() const { return static_cast<std::byte*>(block_->memory.get()); }

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{2} << 20;
  if (bytes < 2 * kHugePage) return;
  std::align(kHugePage, kHugePage, data, bytes);
  madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // Only advice: it may fail.
#endif
}

}  // namespace seqfuse::cpu

#include "cpu/common/memory.h"

#include <c10/core/CPUAllocator.h>

#include <utility>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace seqfuse::cpu {

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{2} << 20;
  if (bytes < 2 * kHugePage) return;
  std::align(kHugePage, kHugePage, data, bytes);
  madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // Only advice: it may fail.
#endif
}

Scratch allocate_scratch(int64_t bytes) {
  auto owner = std::make_shared<c10::DataPtr>(c10::GetCPUAllocator()->allocate(bytes));
  auto* const memory = static_cast<std::byte*>(owner->get());
  advise_huge_pages(memory, bytes);
  return {memory, [owner = std::move(owner)](std::byte*) { owner->clear(); }};
}

}  // namespace seqfuse::cpu

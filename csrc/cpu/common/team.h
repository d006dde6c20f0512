// Threads that run at the same time and wait for each other, which parallel_for does not promise.
#pragma once

#include <atomic>
#include <cstdint>

#include "cpu/common/parallel.h"

namespace seqfuse::cpu {

// Calls `body(rank)` for every rank below `size` at once, on PyTorch's threads. It must not throw.
// Returns false, having called nothing, if OpenMP grants fewer threads.
[[nodiscard]] bool run_together(int size, Callback<int> body);

// Spins until `flag` differs from `value`; soon gives way, in case threads outnumber cores.
void wait_while_equal(const std::atomic<uint32_t>& flag, uint32_t value);

// Orders what `size` threads did before it ahead of what they do after it.
class Barrier {
 public:
  void wait(int size);

 private:
  alignas(128) std::atomic<int> arrived_ = 0;
  alignas(128) std::atomic<uint32_t> round_ = 0;
};

}  // namespace seqfuse::cpu

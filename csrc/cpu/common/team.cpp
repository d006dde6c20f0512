#include "cpu/common/team.h"

#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace seqfuse::cpu {
namespace {

constexpr int kSpinsBeforeYielding = 1000;  // 15 to 50 µs

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

bool run_together(int size, Callback<int> body) {
  if (size == 1) {
    body(0);
    return true;
  }
  bool granted = false;
#ifdef _OPENMP
  // No num_threads clause: libgomp ends and restarts its threads when the team's size changes.
#pragma omp parallel
  {
    const int rank = omp_get_thread_num();
    if (omp_get_num_threads() >= size && rank < size) {
      if (rank == 0) granted = true;
      body(rank);
    }
  }
#endif
  return granted;
}

void wait_while_equal(const std::atomic<uint32_t>& flag, uint32_t value) {
  for (int64_t spins = 0; flag.load(std::memory_order_acquire) == value; ++spins) {
    if (spins < kSpinsBeforeYielding) {
      relax();
    } else {
      std::this_thread::yield();
    }
  }
}

void Barrier::wait(int size) {
  if (size == 1) return;
  const uint32_t round = round_.load(std::memory_order_relaxed);
  if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 == size) {
    arrived_.store(0, std::memory_order_relaxed);
    round_.store(round + 1, std::memory_order_release);
  } else {
    wait_while_equal(round_, round);
  }
}

}  // namespace seqfuse::cpu

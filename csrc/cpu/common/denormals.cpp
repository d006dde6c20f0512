#include "cpu/common/denormals.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace seqfuse::cpu {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;  // MXCSR: flush to zero, denormals are zero
uint64_t read_control() { return _mm_getcsr(); }
void write_control(uint64_t control) { _mm_setcsr(static_cast<unsigned>(control)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = uint64_t{1} << 24;  // FPCR.FZ
uint64_t read_control() {
  uint64_t control = 0;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  return control;
}
void write_control(uint64_t control) { asm volatile("msr fpcr, %0" : : "r"(control)); }
#else
constexpr uint64_t kFlushBits = 0;  // Other CPUs keep their denormals.
uint64_t read_control() { return 0; }
void write_control(uint64_t /*control*/) {}
#endif

}  // namespace

FlushDenormals::FlushDenormals() : saved_control_(read_control()) {
  write_control(saved_control_ | kFlushBits);
}

FlushDenormals::~FlushDenormals() { write_control(saved_control_); }

}  // namespace seqfuse::cpu

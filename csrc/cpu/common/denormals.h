#pragma once

#include <cstdint>

namespace seqfuse::cpu {

// While it lives, this thread reads and writes denormal floats and doubles as zero: arithmetic on
// them is a hundred times slower on many CPUs. Make one inside each parallel body.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  uint64_t saved_control_;
};

}  // namespace seqfuse::cpu

#pragma once

#include <string>

namespace seqfuse {

// How the library was built.
struct BuildInfo {
  std::string version;
  std::string torch;
  std::string compiler;
  std::string toolkit;        // the CUDA toolkit's version; empty in a build for the CPU alone
  std::string architectures;  // such as "sm_80 sm_90 compute_90"; compute_ stands for PTX
  std::string why_no_cuda;    // in a build for the CPU alone, the reason and the remedy
};

const BuildInfo& build_info();

}  // namespace seqfuse

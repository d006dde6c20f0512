// Counts where the calls of PyTorch's operators ran.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

namespace seqfuse::takeover {

// Our kernels, or else why a call goes to stock.
enum class Route : uint8_t {
  kOurs,
  kTraced,
  kTransformed,
  kSubclass,
  kDevice,
  kNoCuda,
  kDtype,
  kEmpty,
  kNotDepthwise,
  kStrides,
  kCudnn,
  kNan,
  kSlower,
  kArguments,
  kMemory,
  kLaunch,
  kCount
};

class Calls {
 public:
  // The counts of the operator, which its overloads share. They are never freed.
  static Calls& of(std::string_view op);

  void add(Route route) { counts_[size_t(route)].fetch_add(1, std::memory_order_relaxed); }
  uint64_t count(Route route) const { return counts_[size_t(route)].load(); }

 private:
  std::array<std::atomic<uint64_t>, size_t(Route::kCount)> counts_{};
};

}  // namespace seqfuse::takeover

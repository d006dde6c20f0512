#include "takeover/report.h"

#include <seqfuse/enable.h>

#include <iomanip>
#include <map>
#include <mutex>
#include <sstream>

namespace seqfuse {
namespace takeover {
namespace {

const char* reason_for(Route route) {
  switch (route) {
    case Route::kTraced:
      return "a compiler, a tracer or a dispatch mode was watching";
    case Route::kTransformed:
      return "under torch.func or forward-mode differentiation";
    case Route::kSubclass:
      return "a tensor is not a plain dense one";
    case Route::kDevice:
      return "the device is neither the CPU nor a CUDA GPU";
    case Route::kNoCuda:
      return "seqfuse was built without CUDA";
    case Route::kDtype:
      return "the dtypes are not taken";
    case Route::kEmpty:
      return "the input is empty";
    case Route::kNotDepthwise:
      return "not depthwise";
    case Route::kStrides:
      return "the result would have other strides";
    case Route::kCudnn:
      return "cuDNN has rules of its own for these targets";
    case Route::kNan:
      return "the scores hold NaN or +inf";
    case Route::kSlower:
      return "as fast at this size";
    case Route::kArguments:
      return "an argument is wrong or unusual, such as a CTC label that is the blank";
    case Route::kMemory:
      return "out of memory";
    case Route::kLaunch:
      return "a kernel could not be launched on this GPU";
    default:
      return "";
  }
}

struct Table {
  std::mutex mutex;
  std::map<std::string, Calls> calls;
};

Table& table() {
  static auto* const table = new Table;  // threads may still count while the process ends
  return *table;
}

}  // namespace

Calls& Calls::of(std::string_view op) {
  const std::lock_guard lock(table().mutex);
  return table().calls[std::string(op)];
}

}  // namespace takeover

std::string report() {
  using takeover::Route;
  std::ostringstream rows;
  const auto add_row = [&](std::string_view op, const auto& calls, const std::string& place) {
    rows << std::left << std::setw(14) << op << std::right << std::setw(12) << calls << "  "
         << place;
  };
  add_row("operator", "calls", "ran on");
  bool is_empty = true;
  const std::lock_guard lock(takeover::table().mutex);
  for (const auto& [op, calls] : takeover::table().calls) {
    for (uint8_t index = 0; index < uint8_t(Route::kCount); ++index) {
      const Route route{index};
      if (calls.count(route) == 0) continue;
      is_empty = false;
      rows << '\n';
      add_row(
          op, calls.count(route),
          route == Route::kOurs ? "seqfuse" : std::string("stock: ") + takeover::reason_for(route));
    }
  }
  return is_empty ? "No operator that seqfuse takes over was called while it was enabled."
                  : rows.str();
}

}  // namespace seqfuse

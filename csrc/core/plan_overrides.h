#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace seqfuse {

// Choices forced on an op's planner by a test or a tuning run. Empty in normal use.
struct PlanOverrides {
  std::string strategy;
  std::map<std::string, int64_t, std::less<>> values;

  bool allows(std::string_view name) const { return strategy.empty() || strategy == name; }

  int64_t value_or(std::string_view name, int64_t planned) const {
    const auto found = values.find(name);
    return found == values.end() ? planned : found->second;
  }
};

}  // namespace seqfuse

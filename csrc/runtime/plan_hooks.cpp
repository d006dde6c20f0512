#include "runtime/plan_hooks.h"

#include <atomic>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <unordered_set>
#include <utility>

namespace seqfuse {
namespace {

struct Hooks {
  Hooks() {
    const char* value = std::getenv("SEQFUSE_LOG");
    logging = value != nullptr && std::string_view(value) == "1";
  }

  bool logging;
  std::atomic<bool> recording = false;
  std::atomic<bool> ever_overridden = false;
  std::mutex mutex;  // guards the members below
  std::map<std::string, PlanOverrides, std::less<>> overrides;
  std::unordered_set<std::string> logged;
  std::vector<std::string> recorded;
};

Hooks& hooks() {
  static Hooks instance;
  return instance;
}

}  // namespace

PlanOverrides plan_overrides(std::string_view op) {
  if (!hooks().ever_overridden) return {};
  const std::lock_guard lock(hooks().mutex);
  const auto found = hooks().overrides.find(op);
  return found == hooks().overrides.end() ? PlanOverrides{} : found->second;
}

void set_plan_overrides(const std::string& op, PlanOverrides overrides) {
  const std::lock_guard lock(hooks().mutex);
  hooks().overrides[op] = std::move(overrides);
  hooks().ever_overridden = true;
}

void start_recording_plans() { hooks().recording = true; }

std::vector<std::string> stop_recording_plans() {
  const std::lock_guard lock(hooks().mutex);
  hooks().recording = false;
  return std::exchange(hooks().recorded, {});
}

bool detail::plans_are_watched() { return hooks().logging || hooks().recording; }

void detail::publish_plan(std::string_view op, const std::string& description) {
  const std::string line = std::string(op) + ": " + description;
  const std::lock_guard lock(hooks().mutex);
  if (hooks().recording) hooks().recorded.push_back(line);
  if (hooks().logging && hooks().logged.insert(line).second) {
    std::cerr << "seqfuse " << line << '\n';
  }
}

}  // namespace seqfuse

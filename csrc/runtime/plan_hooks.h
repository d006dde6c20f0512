// Where tests, tuning runs and SEQFUSE_LOG meet the planners. The state is the process's, not a
// thread's, because backward passes run on autograd's threads.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/plan_overrides.h"

namespace seqfuse {

PlanOverrides plan_overrides(std::string_view op);
void set_plan_overrides(const std::string& op, PlanOverrides overrides);

void start_recording_plans();
std::vector<std::string> stop_recording_plans();

namespace detail {
bool plans_are_watched();
void publish_plan(std::string_view op, const std::string& description);
}  // namespace detail

// `describe()` gives the problem and its plan in one line. It runs only if someone is watching.
template <class Describe>
void report_plan(std::string_view op, const Describe& describe) {
  if (detail::plans_are_watched()) detail::publish_plan(op, describe());
}

}  // namespace seqfuse

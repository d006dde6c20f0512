#include "runtime/plan_hooks.h"

#include <gtest/gtest.h>

namespace seqfuse {
namespace {

TEST(PlanHooks, OverridesReachOnlyTheirOp) {
  set_plan_overrides("one", {"slow", {{"tiles", 3}}});
  EXPECT_FALSE(plan_overrides("one").allows("fast"));
  EXPECT_EQ(plan_overrides("one").value_or("tiles", 1), 3);
  EXPECT_TRUE(plan_overrides("other").allows("fast"));
  EXPECT_EQ(plan_overrides("other").value_or("tiles", 1), 1);
  set_plan_overrides("one", {});
}

TEST(PlanHooks, RecordsPlansInOrder) {
  start_recording_plans();
  report_plan("one", [] { return "first"; });
  report_plan("two", [] { return "second"; });
  EXPECT_EQ(stop_recording_plans(), (std::vector<std::string>{"one: first", "two: second"}));
}

}  // namespace
}  // namespace seqfuse

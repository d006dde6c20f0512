// seqfuse._C: what Python needs beyond the operators, which it reaches through torch.ops.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "runtime/plan_hooks.h"

PYBIND11_MODULE(_C, module) {
  module.def("set_plan_overrides", [](const std::string& op, std::string strategy,
                                      decltype(seqfuse::PlanOverrides::values) values) {
    seqfuse::set_plan_overrides(op, {std::move(strategy), std::move(values)});
  });
  module.def("start_recording_plans", &seqfuse::start_recording_plans);
  module.def("stop_recording_plans", &seqfuse::stop_recording_plans);
}

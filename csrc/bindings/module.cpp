// seqfuse._C: what Python needs beyond torch.ops.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <seqfuse/build_info.h>
#include <seqfuse/enable.h>

#include <atomic>

#include "bindings/decoding.h"
#include "bindings/direct_call.h"
#include "bindings/scan.h"
#include "cpu/common/isa.h"
#include "runtime/plan_hooks.h"
#include "runtime/process_groups.h"
#include "takeover/ctc.h"

namespace {

// Only the dictionary's size is read, which needs no lock. It is kept for good.
void watch_process_groups(pybind11::dict groups) {
  static PyDictObject* watched = nullptr;
  watched = reinterpret_cast<PyDictObject*>(groups.release().ptr());
  seqfuse::set_process_group_probe([] { return std::atomic_ref(watched->ma_used).load() > 0; });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  using seqfuse::BuildInfo;
  pybind11::class_<BuildInfo>(module, "BuildInfo")
      .def_readonly("version", &BuildInfo::version)
      .def_readonly("torch", &BuildInfo::torch)
      .def_readonly("compiler", &BuildInfo::compiler)
      .def_readonly("toolkit", &BuildInfo::toolkit)
      .def_readonly("architectures", &BuildInfo::architectures)
      .def_readonly("why_no_cuda", &BuildInfo::why_no_cuda);
  module.def("build_info", &seqfuse::build_info);
  module.def("cpu_instruction_set", [] { return name_of(seqfuse::cpu::active_isa()); });

  module.def("enable", &seqfuse::enable);
  module.def("disable", &seqfuse::disable);
  module.def("report", &seqfuse::report);
  module.def("ctc_goes_to_cudnn", &seqfuse::takeover::ctc_goes_to_cudnn);

  seqfuse::bindings::bind_decoding(module);
  module.def("direct_call", &seqfuse::bindings::direct_call);
  module.def("interpret_scan", &seqfuse::bindings::interpret_scan);
  module.def("watch_process_groups", &watch_process_groups);

  module.def("set_plan_overrides", [](const std::string& op, std::string strategy,
                                      decltype(seqfuse::PlanOverrides::values) values) {
    seqfuse::set_plan_overrides(op, {std::move(strategy), std::move(values)});
  });
  module.def("forced_strategy",
             [](const std::string& op) { return seqfuse::plan_overrides(op).strategy; });
  module.def("report_plan", [](const std::string& op, const pybind11::function& describe) {
    seqfuse::report_plan(op, [&] { return describe().cast<std::string>(); });
  });
  module.def("start_recording_plans", &seqfuse::start_recording_plans);
  module.def("stop_recording_plans", &seqfuse::stop_recording_plans);
}

// What surrounds every backend's reductions: checks, allocation, empty inputs and layouts that no
// kernel takes. A backend has a static function for each member of ReduceBackend, and is registered
// by
//
//   TORCH_LIBRARY_IMPL(seqfuse, CPU, m) { drivers::ReduceKernels<Backend>::register_in(m); }
//
// The backend `void` only allocates, with sizes that may be symbolic.
#pragma once

#include <torch/library.h>

#include <span>
#include <type_traits>

#include "core/reduce_problems.h"

namespace seqfuse::drivers {

// A table, so that the driver is compiled once. It is called with the tensors' device current.
struct ReduceBackend {
  using List = std::span<const reduce::Segment>;

  void (*reduce_axes)(const reduce::AxisProblem&);
  // Sums terms of kDifference over the reduced axes of `layout`, whose index runs fastest in
  // theirs, or else the squares of all. y's dtype is no wider than x's. A backend may decline: the
  // terms are then written out and reduced a slice at a time.
  bool (*reduce_differences)(const reduce::MapProblem& terms, const reduce::AxisProblem& layout);
  void (*map)(const reduce::MapProblem&);
  void (*reduce_list)(List, const reduce::Reduction&, const reduce::Result&);
  void (*map_list)(List, const reduce::ListMap&);
  // From so many norms of one element each, the stock `abs` is faster.
  int64_t fewest_for_abs;
};

// A null backend only allocates.
void register_reductions(torch::Library& library, const ReduceBackend* backend);

template <class Backend>
struct ReduceKernels {
  static void register_in(torch::Library& library) {
    if constexpr (std::is_void_v<Backend>) {
      register_reductions(library, nullptr);
    } else {
      static constexpr ReduceBackend kBackend{Backend::reduce_axes, Backend::reduce_differences,
                                              Backend::map,         Backend::reduce_list,
                                              Backend::map_list,    Backend::kFewestForAbs};
      register_reductions(library, &kBackend);
    }
  }
};

}  // namespace seqfuse::drivers

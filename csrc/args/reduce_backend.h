// The reductions' operators on any backend: their checks, allocations and empty inputs.
#pragma once

#include <torch/library.h>

#include "core/reduce_backend.h"

namespace seqfuse::args {

// `backend` outlives the library. A null one only allocates, with sizes that may be symbolic.
void register_reduce_backend(torch::Library& library, const reduce::Backend* backend);

}  // namespace seqfuse::args

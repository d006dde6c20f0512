// The dispatcher's entries for max pooling.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "args/max_pool.h"

namespace seqfuse::ops {

const c10::TypedOperatorHandle<decltype(args::pool_kernel<>)>& max_pool();
const c10::TypedOperatorHandle<decltype(args::pool_backward_kernel<>)>& max_pool_backward();

}  // namespace seqfuse::ops

// What every family's operators need of the dispatcher.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace seqfuse::ops {

template <class Signature>
c10::TypedOperatorHandle<Signature> find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

}  // namespace seqfuse::ops

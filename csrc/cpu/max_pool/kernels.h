#pragma once

#include "core/window.h"
#include "cpu/common/isa.h"

namespace seqfuse::cpu::max_pool {

// One pass over dense tensors in the problem's one layout, none of them empty.
struct Job {
  WindowProblem problem;
  bool is_forward;
  const void* source;  // the input, or the output's gradient
  void* result;        // the output, or the input's gradient
  void* positions;     // as the output. Forward writes them, unless null.
  int64_t* indices;    // as the output, or null
};

template <Isa isa>
void run(const Job& job);

// The backward pass for a problem that is_sparse.
bool is_sparse(const WindowProblem& problem);
void scatter_gradient(const Job& job);

}  // namespace seqfuse::cpu::max_pool

// PyTorch's intra-op threads, for kernels that do not see torch.
#pragma once

#include <cstdint>

namespace seqfuse::cpu {

// A reference to a callable that outlives it.
template <class... Args>
class Callback {
 public:
  template <class Body>
  Callback(const Body& body)  // NOLINT(google-explicit-constructor)
      : body_(&body),
        call_([](const void* self, Args... args) { (*static_cast<const Body*>(self))(args...); }) {}

  void operator()(Args... args) const { call_(body_, args...); }

 private:
  const void* body_;
  void (*call_)(const void*, Args...);
};

// The threads that a parallel_for would get here: torch.get_num_threads(), or 1 inside another.
int thread_count();

// Calls `body(first, last)` on disjoint ranges that cover [begin, end), at most one a thread, and
// on one thread if there are no more than `grain` items. The ranges depend on the thread count,
// so a sum that should not must be cut into pieces of its own.
void parallel_for(int64_t begin, int64_t end, int64_t grain, Callback<int64_t, int64_t> body);

}  // namespace seqfuse::cpu

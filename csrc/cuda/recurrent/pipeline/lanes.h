// The streams on which a pipeline's layers run beside the caller's.
#pragma once

#include <cuda_runtime_api.h>

#include <mutex>
#include <vector>

namespace seqfuse::cuda::recurrent {

void record_event(cudaEvent_t event, cudaStream_t stream);
void await_event(cudaStream_t stream, cudaEvent_t event);

struct Lane {
  cudaStream_t stream;
  cudaEvent_t forked, stepped, done;
};

// Each of the callers' streams has lanes of its own, so that one can be captured while another
// runs. The caller's stream waits for them when this ends, and before their memory is freed.
class Lanes {
 public:
  Lanes(cudaStream_t caller, int count);
  Lanes(const Lanes&) = delete;
  Lanes& operator=(const Lanes&) = delete;
  ~Lanes();

  // The lane goes on from where the caller's stream is now.
  void fork(int index);

  const Lane& operator[](int index) const { return kept_.lanes.at(index); }

 private:
  struct Kept {
    std::mutex mutex;
    std::vector<Lane> lanes;
  };

  static Kept& kept_for(cudaStream_t caller);

  cudaStream_t caller_;
  Kept& kept_;
  std::lock_guard<std::mutex> lock_;
  std::vector<int> forked_;
};

}  // namespace seqfuse::cuda::recurrent

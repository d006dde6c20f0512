#include "cuda/recurrent/pipeline/lanes.h"

#include <map>
#include <tuple>

#include "cuda/common/driver_calls.h"

namespace seqfuse::cuda::recurrent {
namespace {

// The steps go ahead of the large products, which stay on the caller's stream.
Lane make_lane() {
  Lane lane{};
  int lowest = 0, highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
  check(cudaStreamCreateWithPriority(&lane.stream, cudaStreamNonBlocking, highest));
  for (cudaEvent_t* event : {&lane.forked, &lane.stepped, &lane.done})
    check(cudaEventCreateWithFlags(event, cudaEventDisableTiming));
  return lane;
}

// The default stream has the same handle in every context.
unsigned long long current_context() {
  static const auto get_id = driver_function<PFN_cuCtxGetId_v12000>("cuCtxGetId");
  unsigned long long id = 0;
  return get_id(nullptr, &id) == CUDA_SUCCESS ? id : 0;
}

}  // namespace

void record_event(cudaEvent_t event, cudaStream_t stream) { check(cudaEventRecord(event, stream)); }

void await_event(cudaStream_t stream, cudaEvent_t event) {
  check(cudaStreamWaitEvent(stream, event));
}

Lanes::Kept& Lanes::kept_for(cudaStream_t caller) {
  static std::mutex mutex;
  static std::map<std::tuple<int, unsigned long long, cudaStream_t>, Kept> all;
  const std::lock_guard lock(mutex);
  return all[{current_device(), current_context(), caller}];
}

Lanes::Lanes(cudaStream_t caller, int count)
    : caller_(caller), kept_(kept_for(caller)), lock_(kept_.mutex) {
  while (std::ssize(kept_.lanes) < count) kept_.lanes.push_back(make_lane());
}

// An error here is one that the next call on the stream reports too.
Lanes::~Lanes() {
  for (const int index : forked_) {
    const Lane& lane = kept_.lanes[index];
    cudaEventRecord(lane.done, lane.stream);
    cudaStreamWaitEvent(caller_, lane.done);
  }
}

void Lanes::fork(int index) {
  const Lane& lane = (*this)[index];
  record_event(lane.forked, caller_);
  await_event(lane.stream, lane.forked);
  forked_.push_back(index);
}

}  // namespace seqfuse::cuda::recurrent

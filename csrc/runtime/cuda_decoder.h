// Where CTCDecoder, which is no operator of the dispatcher, finds its CUDA backend.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

namespace seqfuse {

struct CtcScores;
struct CtcSearchSettings;
struct CtcSearchState;

namespace args {
class CtcViews;
}  // namespace args

// The searches of a batch, whose states stay on one GPU.
class CudaSearch {
 public:
  virtual ~CudaSearch() = default;

  // Does not wait. `views` has made `scores`.
  virtual void feed(CtcScores& scores, const args::CtcViews& views) = 0;
  // Waits, and brings `states`, which are the same in each call, up to date.
  virtual void read(std::span<CtcSearchState> states) = 0;
};

using CudaDecoder = std::unique_ptr<CudaSearch> (*)(int device, const CtcSearchSettings& settings,
                                                    int64_t batch);

// The backend sets it as it loads. It is null in a build for the CPU alone.
CudaDecoder& cuda_decoder();

}  // namespace seqfuse

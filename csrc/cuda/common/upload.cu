#include <algorithm>
#include <cstdint>
#include <cstring>

#include "core/integer.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/upload.h"

namespace seqfuse::cuda {
namespace {

constexpr int kThreads = 128;
constexpr size_t kSmallParcel = 512;
constexpr size_t kLargeParcel = 8000;  // words: a kernel takes 32,764 bytes of arguments

template <size_t kWords>
struct Parcel {
  uint32_t words[kWords];
};

template <size_t kWords>
__global__ void unpack_parcel(uint32_t* to, const __grid_constant__ Parcel<kWords> parcel,
                              unsigned count) {
  const unsigned at = blockIdx.x * kThreads + threadIdx.x;
  if (at < count) to[at] = parcel.words[at];
}

template <size_t kWords>
void send(uint32_t* to, const uint32_t* from, unsigned count, cudaStream_t stream) {
  Parcel<kWords> parcel;
  std::memcpy(parcel.words, from, count * sizeof(uint32_t));
  launch(unpack_parcel<kWords>, {ceil_div(count, kThreads), kThreads, 0, stream}, to, parcel,
         count);
}

}  // namespace

void upload(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  const size_t words = bytes / sizeof(uint32_t);
  for (size_t done = 0; done < words; done += kLargeParcel) {
    const size_t count = std::min(words - done, kLargeParcel);
    (count <= kSmallParcel ? send<kSmallParcel>
                           : send<kLargeParcel>)(static_cast<uint32_t*>(to) + done,
                                                 static_cast<const uint32_t*>(from) + done,
                                                 unsigned(count), stream);
  }
}

}  // namespace seqfuse::cuda

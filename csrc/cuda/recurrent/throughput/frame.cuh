// One time step of a tile in shared memory. Each field is a few boxes of a tensor map, swizzled so
// that neither the cells nor wgmma meet a bank conflict.
#pragma once

#include "cuda/recurrent/throughput/team.cuh"

namespace seqfuse::cuda::recurrent::throughput {

template <class K, int kUnits, int kField_>
struct Boxes {
  static constexpr int kField = kField_, kUnitBytes = K::kGeometry.unit_bytes(kField);
  static constexpr int kRowBytes = kUnits * kUnitBytes;
  static constexpr int kStart = K::kGeometry.frame_bytes(kUnits, kField);
  static constexpr int kWidth = std::min(kRowBytes, int(kBoxWidth));
  static constexpr int kBoxBytes = K::kMembers * kWidth;
  static constexpr int kCount = kUnitBytes == 0 ? 0 : kRowBytes / kWidth;

  // In the frame, of a byte of one member's row. The swizzle repeats after 8 rows.
  __device__ static int offset(unsigned member, unsigned byte) {
    const unsigned in_box = member * kWidth + byte % kWidth;
    return kStart + (byte / kWidth * kBoxBytes + (in_box ^ in_box / 128 % (kWidth / 16) * 16));
  }
};

// A thread's own cells in a frame of kUnits units.
template <class K, int kUnits>
class Frame {
  using Cell = typename K::Cell;
  using T = typename K::T;

 public:
  // Where a thread's first cell is in each field. They stay in registers, or each turn would spend
  // a hundred instructions on them.
  struct Places {
    uint32_t offsets[kFields][K::kOctets];

    template <int kField = 0>
    __device__ __forceinline__ void find(const Team<K>& team) {
      using B = Boxes<K, kUnits, kField>;
      if constexpr (B::kCount > 0) {
#pragma unroll
        for (int octet = 0; octet < K::kOctets; ++octet) {
          const unsigned unit = unsigned(team.local_unit(octet)) % kUnits;
          offsets[kField][octet] = B::offset(team.member(0), unit * B::kUnitBytes) - B::kStart;
          if (kField == 0 || B::kUnitBytes != K::kGeometry.unit_bytes(std::max(kField - 1, 0))) {
            offsets[kField][octet] = held(offsets[kField][octet]);
          } else {
            offsets[kField][octet] = offsets[kField - 1][octet];
          }
        }
      }
      if constexpr (kField + 1 < kFields) find<kField + 1>(team);
    }
  };

  __device__ Frame(const Places& places, std::byte* data) : places_(places), data_(data) {}

  template <Side kSide>
  __device__ Sums<Cell, float> sums(int octet, int own) const {
    Sums<Cell, float> sums{};
    for_each_run<Cell, kSide>([&]<class Run>(Run) {
      using Stored = StoredRun<T, Run::kCount>;
      Stored(at<Run::kIndex, Stored>(octet, own)).unpack(&sums[Run::kFirst]);
    });
    return sums;
  }

  __device__ void set_sums(int octet, int own, const Sums<Cell, float>& sums) const {
    for_each_run<Cell, kBothSides>([&]<class Run>(Run) {
      using Stored = StoredRun<T, Run::kCount>;
      at<Run::kIndex, Stored>(octet, own) = Stored::from(&sums[Run::kFirst]);
    });
  }

  __device__ auto& state(int octet, int own) const {
    return at<kState, SavedState<Cell, T>>(octet, own);
  }

  __device__ T& output(int octet, int own) const { return at<kOutput, T>(octet, own); }

  // The chunk-th 32 bytes of the recurrent sums, counted from the frame's start in units of 16.
  __device__ static constexpr int recurrent_chunk(int chunk) {
    using Whole = Boxes<K, kUnits, kWholeGates>;
    constexpr int kOfBox = kBoxWidth / kChunkBytes;
    const int box = chunk / kOfBox;
    const int start = box < Whole::kCount ? box * Whole::kBoxBytes
                                          : Boxes<K, kUnits, kRecurrentHalves>::kStart +
                                                (box - Whole::kCount) * Whole::kBoxBytes;
    return (start + chunk % kOfBox * kChunkBytes) / 16;
  }

 private:
  template <int kField, class Element>
  __device__ Element& at(int octet, int own) const {
    using B = Boxes<K, kUnits, kField>;
    // The next row's swizzle differs in one bit, if at all.
    const uint32_t first = places_.offsets[kField][octet];
    const uint32_t offset = own % 2 == 1 && B::kWidth == kBoxWidth ? first ^ 16 : first;
    return *reinterpret_cast<Element*>(data_ + offset +
                                       (B::kStart + (own / 2 * 8 + own % 2) * B::kWidth));
  }

  const Places& places_;
  std::byte* data_;
};

}  // namespace seqfuse::cuda::recurrent::throughput

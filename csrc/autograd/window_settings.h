// The settings of a convolution or a pooling as one saved value. An entry of an autograd node for
// each of them would be a good part of a small call's time.
#pragma once

#include <ATen/core/ivalue.h>

#include <array>

namespace seqfuse::autograd {

// Each list follows its length.
inline c10::IValue pack_lists(std::initializer_list<at::IntArrayRef> lists) {
  c10::SmallVector<int64_t, 16> packed;
  for (const at::IntArrayRef list : lists) {
    packed.push_back(std::ssize(list));
    packed.append(list.begin(), list.end());
  }
  return at::IntArrayRef(packed);
}

template <size_t kCount>
std::array<c10::DimVector, kCount> unpack_lists(const c10::IValue& packed) {
  std::array<c10::DimVector, kCount> lists;
  const c10::IValue* next = packed.toListRef().data();
  for (c10::DimVector& list : lists) {
    list.resize((next++)->toInt());
    for (int64_t& number : list) number = (next++)->toInt();
  }
  return lists;
}

}  // namespace seqfuse::autograd

// The way from seqfuse.scan to its interpreter. That trusts its program, so it is no operator.
#pragma once

#include <ATen/core/Tensor.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "cpu/scan/program.h"

namespace seqfuse::bindings {

// Takes `count` structs of 32-bit words from the front.
template <class T>
std::span<const T> take(std::span<const int32_t>& words, size_t count) {
  const std::span taken(reinterpret_cast<const T*>(words.data()), count);
  words = words.subspan(taken.size_bytes() / sizeof(int32_t));
  return taken;
}

inline void interpret_scan(const at::Tensor& code, const at::Tensor& numbers,
                           const std::vector<at::Tensor>& arrays, int64_t steps, int64_t batch,
                           bool reverse) {
  using namespace cpu::scan;
  const pybind11::gil_scoped_release unlocked;
  std::span words(code.const_data_ptr<int32_t>(), code.numel());
  Job job{};
  job.header = take<Header>(words, 1)[0];
  job.products = take<Product>(words, job.header.products);
  job.before = take<Instruction>(words, job.header.before);
  job.step = take<Instruction>(words, job.header.step);
  job.after = take<Instruction>(words, words.size_bytes() / sizeof(Instruction));
  job.numbers = numbers.const_data_ptr<double>();
  for (const at::Tensor& tensor : arrays) {
    const bool has_rows = tensor.dim() > 1 && tensor.size(-2) > 1;
    job.arrays.push_back({tensor.data_ptr(), tensor.dim() == 3 ? tensor.stride(0) : 0,
                          has_rows ? tensor.stride(-2) : 0});
  }
  job.dtype = arrays[0].scalar_type() == at::kDouble ? Dtype::kFloat64 : Dtype::kFloat32;
  job.steps = steps;
  job.batch = batch;
  job.reverse = reverse;
  cpu::with_isa([&]<cpu::Isa isa>() { run<isa>(job); });
}

}  // namespace seqfuse::bindings

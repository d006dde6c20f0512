// The command line and the timing that the C++ timing programs share.
#pragma once

#include <ATen/Parallel.h>
#include <torch/cuda.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace seqfuse::benchmarks {

using Sizes = std::vector<int64_t>;

// Where the command line says to run.
inline at::Device device = at::kCPU;

// Of as many calls as fit a budget, and at least three, after one to warm up. On the CPU the first
// few still take page faults, and any may lose a core to another process for milliseconds.
template <class Step>
double median_milliseconds(const Step& step) {
  const auto time_step = [&] {
    const auto start = std::chrono::steady_clock::now();
    step();
    if (device.is_cuda()) torch::cuda::synchronize();
    const auto elapsed = std::chrono::steady_clock::now() - start;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  };
  const double budget = device.is_cuda() ? 50 : 500;
  time_step();
  std::vector<double> times;
  double spent = 0;
  while (times.size() < 3 || spent < budget) spent += times.emplace_back(time_step());
  std::ranges::sort(times);
  return times[times.size() / 2];
}

inline void report(const std::string& name, double ours, double stock) {
  std::printf("%-32s ours %9.2f ms  stock %9.2f ms  %6.2fx\n", name.c_str(), ours, stock,
              stock / ours);
  std::fflush(stdout);
}

// `text` holds a positive integer for each of the comma-separated `fields`.
inline Sizes parse_sizes(const std::string& text, const std::string& fields) {
  Sizes sizes(std::ranges::count(fields, ',') + 1);
  std::istringstream stream(text + ',');
  const bool is_valid = std::ranges::all_of(
      sizes, [&](int64_t& size) { return stream >> size && size > 0 && stream.get() == ','; });
  if (!is_valid || stream.peek() != EOF) {
    throw std::invalid_argument("got " + text + ", but needs " + fields);
  }
  return sizes;
}

// The body of main for `PROGRAM THREADS|cuda SHAPE...`. Calls `compare(name, sizes)` for each
// shape.
template <class Compare>
int compare_shapes(int argc, char** argv, const char* fields, const Compare& compare) {
  try {
    if (argc < 3) throw std::invalid_argument("no shape was given");
    if (std::string(argv[1]) == "cuda") {
      device = at::kCUDA;
    } else {
      at::set_num_threads(static_cast<int>(parse_sizes(argv[1], "THREADS")[0]));
    }
    for (int i = 2; i < argc; ++i) compare(argv[i], parse_sizes(argv[i], fields));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\nusage: %s THREADS|cuda %s ...\n", error.what(), argv[0], fields);
    return 2;
  }
}

}  // namespace seqfuse::benchmarks

// The backward pass of large windows that do not overlap. Nearly all of the input's gradient is
// zero, so clearing it and copying each output's beats a gather for every input.
#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "cpu/common/parallel.h"
#include "cpu/max_pool/kernels.h"

namespace seqfuse::cpu::max_pool {
namespace {

// An image is (height, width, depth) in memory: a sample if the channels are last, or else a plane.
// A work item is one row of windows, with the input rows from theirs up to the next one's.
template <class Bits>
void scatter(const Job& job) {
  const WindowProblem& problem = job.problem;
  const bool is_upright = problem.input_channels_last && problem.rows.is_trivial();
  const Window& rows = is_upright ? problem.columns : problem.rows;
  const Window& columns = is_upright ? problem.rows : problem.columns;
  const int64_t depth = problem.input_channels_last ? problem.channels : 1;
  const int64_t images = problem.batch * problem.channels / depth, pitch = columns.input * depth;

  // A position that is no tap lies above every image.
  std::array<std::pair<int64_t, int64_t>, 256> taps;
  taps.fill({std::numeric_limits<int64_t>::min() / 2, 0});
  for (int i = 0; i < problem.taps(); ++i) taps[i] = {i / columns.kernel, i % columns.kernel};

  const auto run_items = [&](int64_t first, int64_t end) {
    const auto* gradient = static_cast<const Bits*>(job.source) + first * columns.output * depth;
    const auto* position =
        static_cast<const uint8_t*>(job.positions) + first * columns.output * depth;
    for (int64_t item = first; item < end; ++item) {
      const int64_t y = item % rows.output, top = rows.position(y, 0);
      const int64_t own = std::max<int64_t>(top, 0);
      const int64_t own_end = y + 1 == rows.output ? rows.input : top + rows.stride;
      Bits* image = static_cast<Bits*>(job.result) + item / rows.output * rows.input * pitch;
      std::fill(image + own * pitch, image + own_end * pitch, 0);
      for (int64_t x = 0; x < columns.output; ++x) {
        const int64_t left = columns.position(x, 0);
        for (int64_t c = 0; c < depth; ++c, ++gradient, ++position) {
          const int64_t row = top + taps[*position].first, column = left + taps[*position].second;
          if (row < own || row >= own_end || column < 0 || column >= columns.input) continue;
          image[row * pitch + column * depth + c] = *gradient;
        }
      }
    }
  };
  parallel_for(0, images * rows.output, 1 + (1 << 16) / pitch / rows.stride, run_items);
}

}  // namespace

bool is_sparse(const WindowProblem& problem) {
  constexpr int kLeastArea = 36;  // At 25 the gather was still faster with the channels last.
  const auto is_apart = [](const Window& axis) {
    return axis.dilation == 1 && axis.stride >= axis.kernel;
  };
  return is_apart(problem.rows) && is_apart(problem.columns) &&
         position_fits_byte(problem.taps()) &&
         int64_t{problem.rows.stride} * problem.columns.stride >= kLeastArea;
}

void scatter_gradient(const Job& job) {
  const int bytes = size_of(job.problem.dtype);
  (bytes == 2 ? scatter<uint16_t> : bytes == 4 ? scatter<uint32_t> : scatter<uint64_t>)(job);
}

}  // namespace seqfuse::cpu::max_pool

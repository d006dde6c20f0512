#include "core/window.h"

#include <gtest/gtest.h>

#include <limits>
#include <random>
#include <utility>
#include <vector>

namespace seqfuse {
namespace {

template <class Index>
void expect_exact_quotients() {
  using Limits = std::numeric_limits<Index>;
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 20000; ++trial) {
    const Index largest = Limits::max();
    const auto value =
        std::uniform_int_distribution<Index>(1, largest >> trial % Limits::digits)(random);
    for (const Index dividend :
         {Index{0}, value - 1, value, largest / value * value - 1, largest}) {
      ASSERT_EQ(Divisor(value).divide<Index>(dividend), dividend / value)
          << dividend << " / " << value;
    }
  }
}

TEST(Divisor, IsExactUpToTheLargestDividend) {
  expect_exact_quotients<int64_t>();
  expect_exact_quotients<int32_t>();
}

using Pairs = std::vector<std::pair<int64_t, int64_t>>;

void expect_taps_by_enumeration(const Window& axis, int64_t window) {
  Pairs want, got;  // (tap, input)
  for (int64_t tap = 0; tap < axis.kernel; ++tap) {
    const int64_t element = axis.position(window, tap);
    if (element >= 0 && element < axis.input) want.emplace_back(tap, element);
  }
  const Taps taps = axis.taps_of(window);
  for (int64_t i = 0; i < taps.count; ++i)
    got.emplace_back(taps.first + i, taps.input + i * axis.dilation);
  EXPECT_EQ(got, want);
}

void expect_readers_by_enumeration(const Window& axis, int64_t element) {
  Pairs want, got;  // (tap, output)
  for (int64_t tap = 0; tap < axis.kernel; ++tap) {
    for (int64_t window = 0; window < axis.output; ++window) {
      if (axis.position(window, tap) == element) want.emplace_back(tap, window);
    }
  }
  const Readers readers = axis.readers_of(element);
  for (int64_t i = 0; i < readers.count; ++i) {
    got.emplace_back(readers.tap + i * axis.tap_step, readers.output - i * axis.output_step);
  }
  EXPECT_EQ(got, want);
}

TEST(Window, FindsWhatEnumerationFinds) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto draw = [&](int64_t least, int64_t most) {
    return std::uniform_int_distribution<int64_t>(least, most)(random);
  };
  for (int trial = 0; trial < 3000 && !HasFailure(); ++trial) {
    const WindowSettings settings{draw(1, 7), draw(1, 6), draw(1, 6), draw(0, 12), draw(0, 12)};
    const Window axis(settings.least_input() + draw(0, 12), settings);
    for (int64_t window = 0; window < axis.output; ++window)
      expect_taps_by_enumeration(axis, window);
    for (int64_t element = 0; element < axis.input; ++element)
      expect_readers_by_enumeration(axis, element);
  }
}

}  // namespace
}  // namespace seqfuse

// One axis of a convolution or a pooling, as a pass sees it: results, and the sources of each.
#pragma once

#include <algorithm>
#include <vector>

#include "core/integer.h"
#include "core/window.h"

namespace seqfuse::cpu {

struct Interval {
  int64_t first = 0, end = 0;

  int64_t size() const { return std::max<int64_t>(end - first, 0); }
};

// Forward, results are outputs and their sources inputs. Backward it is the other way round.
enum class Direction : uint8_t { kForward, kBackward };

// The sources of one result along one axis, in rising order.
struct Terms {
  int64_t source;
  int tap, count;
};

// Results, a period apart, that have the same taps.
struct Span {
  int64_t first, length;
  Terms terms;  // of the first
};

struct SweepAxis {
  const Window& window;
  Direction direction;

  bool is_forward() const { return direction == Direction::kForward; }
  int64_t results() const { return is_forward() ? window.output : window.input; }
  int64_t source_step() const { return is_forward() ? window.dilation : window.output_step; }
  int64_t tap_step() const { return is_forward() ? 1 : -window.tap_step; }
  int64_t reach() const { return int64_t{window.kernel - 1} * window.dilation; }

  // Results this far apart have the same taps, away from the edges, and sources `shift` apart.
  int64_t period() const { return is_forward() ? 1 : window.stride; }
  int64_t shift() const { return is_forward() ? window.stride : 1; }

  Terms terms_of(int64_t result) const {
    if (is_forward()) {
      const Taps taps = window.taps_of(result);
      return {taps.input, taps.first, taps.count};
    }
    const Readers readers = window.readers_of(result);
    const int last = std::max(readers.count - 1, 0);
    return {readers.output - last * source_step(), readers.tap + last * window.tap_step,
            readers.count};
  }

  // The edges only ever take taps away from one end, so a span's end can be found by bisection.
  void find_spans(Interval own, std::vector<Span>& spans) const {
    spans.clear();
    for (int64_t phase = 0; phase < std::min(period(), own.size()); ++phase) {
      for (int64_t first = own.first + phase; first < own.end;
           first += spans.back().length * period()) {
        Span span{first, 1, terms_of(first)};
        int64_t most = span.terms.count == 0 ? 1 : ceil_div(own.end - first, period());
        for (int64_t tried = 2; span.length < most; tried = (span.length + most + 1) / 2) {
          const Terms last = terms_of(first + (tried - 1) * period());
          const bool is_same = last.tap == span.terms.tap && last.count == span.terms.count;
          (is_same ? span.length : most) = is_same ? tried : tried - 1;
        }
        spans.push_back(span);
      }
    }
  }

  // Backward: the windows that start within these inputs. The first and last inputs also get
  // those that start in the padding, so every window has one owner.
  Interval owned_windows(Interval inputs) const {
    return {inputs.first == 0 ? 0 : window.first_window_from(inputs.first, 0),
            inputs.end == window.input ? window.output : window.first_window_from(inputs.end, 0)};
  }

  Interval sources_of(Interval own) const {
    if (is_forward()) {
      const auto inside = [&](int64_t element) {
        return std::clamp<int64_t>(element, 0, window.input);
      };
      return {inside(window.position(own.first, 0)),
              inside(window.position(own.end - 1, window.kernel - 1) + 1)};
    }
    const Interval owned = owned_windows(own);
    return {std::min(owned.first, window.first_window_from(own.first, window.kernel - 1)),
            owned.end};
  }

  // Results for about `inputs` input elements, and enough of them to outweigh the overlap.
  int64_t piece_length(int64_t inputs) const {
    const int64_t most = ceil_div(std::max(inputs, 3 * reach()), is_forward() ? window.stride : 1);
    return ceil_div(results(), ceil_div(results(), std::max<int64_t>(most, 1)));
  }
};

}  // namespace seqfuse::cpu

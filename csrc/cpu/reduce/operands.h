// The way through operands that broadcast to one flat index: in blocks, each of which is read where
// it lies or from a buffer.
#pragma once

#include "cpu/reduce/lanes.h"

namespace seqfuse::cpu::reduce {
inline namespace SEQFUSE_ISA {

constexpr int64_t kRoom = 2048;  // the most elements of a block

// Cuts the flat index into pieces, and those into blocks. Where the operands' runs are long, no
// block crosses their ends. Where one is transposed, narrow blocks go down the runs, so that they
// use its cache lines whole.
class Blocks {
 public:
  explicit Blocks(const MapProblem& problem) : count_(problem.count), run_(count_) {
    for (const Operand* operand : {&problem.x, &problem.y, &problem.g}) {
      const Axes& axes = operand->axes;
      if (operand->data != nullptr) run_ = std::min(run_, axes[0].size);
      is_transposed_ |= axes[1].stride > 0 && axes[1].stride < axes[0].stride;
    }
    if (run_ < 128) run_ = count_, is_transposed_ = false;
    piece_ = is_transposed_ ? round_up(kPiece, 32 * run_) : kPiece;
  }

  int64_t pieces() const { return ceil_div(count_, piece_); }

  // Calls `body(first, count)`.
  template <class Body>
  SEQFUSE_INLINE void for_each(int64_t piece, const Body& body) const {
    const int64_t begin = piece * piece_, end = std::min(begin + piece_, count_);
    const int64_t width = is_transposed_ ? 128 : run_;
    for (int64_t column = 0; column < run_; column += width) {
      for (int64_t row = begin / run_ * run_; row < end; row += run_) {
        const int64_t last = std::min(row + std::min(column + width, run_), end);
        for (int64_t first = std::max(row + column, begin); first < last; first += kRoom) {
          body(first, std::min(kRoom, last - first));
        }
      }
    }
  }

 private:
  int64_t count_, run_, piece_;
  bool is_transposed_ = false;
};

// Goes through a block, whose elements are of type T or of its arithmetic's.
template <class T>
struct Source {
  const char* at;
  int64_t size;  // of an element, or 0 to repeat one vector

  SEQFUSE_INLINE Vec<Widened<T>> next(int64_t count) {
    // Loops without conversions are so short that they keep memory busy by themselves.
    if constexpr (kIsHalf<T>) prefetch(at);
    const char* from = std::exchange(at, at + size * kLanes<Widened<T>>);
    if (kIsHalf<T> && size == 2) return load(reinterpret_cast<const T*>(from), count);
    return load(reinterpret_cast<const Widened<T>*>(from), count);
  }
};

template <class T, class Function>
SEQFUSE_INLINE void transform(T* to, int64_t count, const Function& function, auto... sources) {
  constexpr int64_t kStep = kLanes<Widened<T>>;
  for (; count >= kStep; count -= kStep, to += kStep) store(to, function(sources.next(kStep)...));
  if (count > 0) store(to, function(sources.next(count)...), count);
}

template <class T>
class Reader {
 public:
  using Real = Widened<T>;

  // `dtype` is that of T.
  Reader(const Operand& operand, Dtype dtype)
      : operand_(operand),
        elements_(operand.axes),
        runs_(operand.axes.without_fastest()),
        is_loadable_(operand.dtype == dtype || size_of(operand.dtype) == sizeof(Real)) {
    store(buffer_, splat(Real{1}));
  }

  // Valid until the next call.
  SEQFUSE_INLINE Source<T> read(int64_t first, int64_t count) {
    const auto* buffer = reinterpret_cast<const char*>(buffer_);
    if (operand_.data == nullptr) return {buffer, 0};
    const auto [offset, position] = elements_.locate(first);
    const auto [size, stride] = operand_.axes[0];
    const int bytes = size_of(operand_.dtype);
    const bool is_one_run = position + count <= size;
    if (is_one_run && stride == 1 && is_loadable_) {
      return {static_cast<const char*>(operand_.data) + offset * bytes, bytes};
    }
    const bool repeats = is_one_run && stride == 0;
    gather(first / size, position, repeats ? 1 : count);
    return {buffer, repeats ? 0 : int{sizeof(Real)}};
  }

 private:
  // Fills the buffer from `position` in a run along the fastest axis on.
  [[gnu::noinline]] void gather(int64_t run, int64_t position, int64_t count) {
    const Axis fastest = operand_.axes[0], next = operand_.axes[1];
    for (int64_t done = 0; done < count; position = 0) {
      const Location at = runs_.locate(run);
      const int64_t width = std::min(fastest.size - position, count - done);
      const int64_t height =
          width < fastest.size ? 1 : std::min((count - done) / width, next.size - at.position);
      widen_patch(operand_.data, operand_.dtype, at.offset + position * fastest.stride,
                  {width, fastest.stride}, {height, next.stride}, buffer_ + done, width);
      done += width * height;
      run += height;
    }
  }

  const Operand& operand_;
  Indexer elements_, runs_;
  bool is_loadable_;
  alignas(64) Real buffer_[kRoom + kLanes<Real>];
};

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::reduce

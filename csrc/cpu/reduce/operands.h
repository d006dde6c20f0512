// The way through operands that broadcast to one flat index: in blocks, each of which is read where
// it lies or from a buffer.
#pragma once

#include "cpu/reduce/widen.h"

namespace seqfuse::cpu::reduce {
inline namespace SEQFUSE_ISA {

constexpr int64_t kBlockBytes = 16 << 10;  // the most of one operand, in the arithmetic's type

// `height` rows of `width` indices, `pitch` apart. If there are several, they are a Patch of every
// operand.
struct Block {
  int64_t first, width, height, pitch;
};

// Cuts the flat index, seen as planes of rows, into blocks. Where an operand is transposed, a block
// has enough rows to use its cache lines whole. Short runs count as one long row.
class Blocks {
 public:
  // A block has at most `room` indices, and at most `plain_room` unless an operand is transposed.
  Blocks(int64_t count, int64_t room, int64_t plain_room,
         std::initializer_list<const Operand*> operands) {
    const auto even_steps_of_all = [&](int64_t step) {
      int64_t steps = count / step;
      for (const Operand* operand : operands) {
        if (operand->data != nullptr) steps = std::min(steps, even_steps(operand->axes, step));
      }
      return steps;
    };
    int64_t densest = 1;
    for (const Operand* operand : operands) {
      if (densest == 1) densest = densest_step(operand->axes);
    }
    run_ = even_steps_of_all(1);
    pitch_ = std::max(densest, run_);
    rows_ = even_steps_of_all(pitch_);
    // Whole short rows of a transposed operand fit a block of the single row.
    const bool are_short = run_ < (pitch_ > run_ ? kLanes<float> : kShortestRun);
    if (are_short || run_ * rows_ < kSmallestPlane) run_ = pitch_ = count, rows_ = 1;
    if (densest == 1) room = plain_room;
    const int64_t fewest_rows = densest == 1 ? 1 : std::min(rows_, kTransposedRows);
    width_ = std::min(run_, room / fewest_rows / kLanes<float> * kLanes<float>);
    height_ = std::min(rows_, room / width_);
    per_run_ = ceil_div(run_, width_);
    per_band_ = pitch_ / run_ * per_run_;
    bands_ = ceil_div(rows_, height_);
    count_ = count / (pitch_ * rows_) * bands_ * per_band_;
    per_piece_ = ceil_div(kPiece, width_ * height_);
  }

  int64_t pieces() const { return ceil_div(count_, per_piece_); }

  // Calls `body(block)` for the pieces in [first, last).
  template <class Body>
  SEQFUSE_INLINE void for_each(int64_t first, int64_t last, const Body& body) const {
    for (int64_t i = first * per_piece_; i < std::min(last * per_piece_, count_); ++i) {
      const int64_t band = i / per_band_, place = i % per_band_;
      const int64_t row = band % bands_ * height_, column = place % per_run_ * width_;
      body(Block{(band / bands_ * rows_ + row) * pitch_ + place / per_run_ * run_ + column,
                 std::min(width_, run_ - column), std::min(height_, rows_ - row), pitch_});
    }
  }

 private:
  // A row ends in a partial vector, which only AVX-512 moves cheaply.
  static constexpr int64_t kShortestRun = kIsa == Isa::kAvx512 ? 48 : 128;
  static constexpr int64_t kSmallestPlane = 256, kTransposedRows = 32;

  // The step of the flat index that moves least in memory, or 1 if the fastest axis is broadcast.
  static int64_t densest_step(const Axes& axes) {
    int64_t densest = 1, least = axes[0].stride, step = 1;
    for (int i = 0; i < axes.rank(); step *= axes[i++].size) {
      if (axes[i].stride > 0 && axes[i].stride < least) densest = step, least = axes[i].stride;
    }
    return densest;
  }

  // How many such steps of the flat index stay on one axis.
  static int64_t even_steps(const Axes& axes, int64_t step) {
    int64_t end = 1;
    for (int i = 0; i < axes.rank() && end <= step; ++i) end *= axes[i].size;
    return end / step;
  }

  int64_t run_, pitch_, rows_, width_, height_;
  int64_t per_run_, per_band_, bands_, count_, per_piece_;
};

template <class Real>
constexpr Dtype kDtypeOf = std::is_same_v<Real, float> ? Dtype::kFloat32 : Dtype::kFloat64;

// Goes through a block's rows, whose elements are of the arithmetic's type or the kernel's 16-bit
// one. `Byte` is const for an operand.
template <class Byte>
struct Cursor {
  Byte* at;
  int64_t pitch;  // in bytes
  int64_t size;   // of an element, or 0 to repeat one vector

  SEQFUSE_INLINE Cursor in_row(int64_t row) const { return {at + row * pitch, pitch, size}; }

  template <class T>
  SEQFUSE_INLINE Vec<Widened<T>> load_next(int64_t count) {
    Byte* const from = advance<T>();
    if (kIsHalf<T> && size == 2) return load(reinterpret_cast<const T*>(from), count);
    return load(reinterpret_cast<const Widened<T>*>(from), count);
  }

  template <class T>
  SEQFUSE_INLINE void store_next(Vec<Widened<T>> values, int64_t count) {
    Byte* const to = advance<T>();
    if (kIsHalf<T> && size == 2) return store(reinterpret_cast<T*>(to), values, count);
    store(reinterpret_cast<Widened<T>*>(to), values, count);
  }

 private:
  template <class T>
  SEQFUSE_INLINE Byte* advance() {
    // Loops without conversions are so short that they keep memory busy by themselves.
    if constexpr (kIsHalf<T>) prefetch(at, kBytesAhead);
    return std::exchange(at, at + size * kLanes<Widened<T>>);
  }
};

using Source = Cursor<const std::byte>;
using Target = Cursor<std::byte>;

// For rows that are `pitch` elements of `size` bytes apart.
template <class Void>
auto cursor_at(Void* data, int64_t offset, int64_t pitch, int64_t size) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return Cursor<Byte>{static_cast<Byte*>(data) + offset * size, pitch * size, size};
}

template <class Real>
class Reader {
 public:
  static constexpr int64_t kRoom = kBlockBytes / sizeof(Real);

  // The kernel can load elements of `dtype`, beside Real ones.
  Reader(const Operand& operand, Dtype dtype)
      : operand_(operand),
        elements_(operand.axes),
        runs_(operand.axes.without_fastest()),
        is_loadable_(operand.dtype == dtype || operand.dtype == kDtypeOf<Real>) {
    store(buffer_, splat(Real{1}));
  }

  // Valid until the next call.
  [[gnu::noinline]] Source read(const Block& block) {
    if (operand_.data == nullptr) return cursor_at<const void>(buffer_, 0, 0, 0);
    const Axis fastest = operand_.axes[0];
    const auto [offset, position] = elements_.locate(block.first);
    const int64_t down = block.height > 1 ? elements_.offset(block.pitch) : 0;
    if (position + block.width > fastest.size) {
      gather_runs(block.first / fastest.size, position, block.width);
    } else if (fastest.stride == 1 && is_loadable_) {
      return cursor_at(operand_.data, offset, down, size_of(operand_.dtype));
    } else if (fastest.stride == 0) {
      fill(offset, {kLanes<Real>, 0}, {block.height, down}, buffer_);
      return {reinterpret_cast<const std::byte*>(buffer_), sizeof(Vec<Real>), 0};
    } else {
      fill(offset, {block.width, fastest.stride}, {block.height, down}, buffer_);
    }
    return cursor_at<const void>(buffer_, 0, block.width, sizeof(Real));
  }

 private:
  void fill(int64_t offset, Axis along, Axis across, Real* to) const {
    widen_patch({operand_.data, operand_.dtype, offset, along, across}, to, along.size);
  }

  // Fills the buffer from `position` in a run along the fastest axis on.
  void gather_runs(int64_t run, int64_t position, int64_t count) {
    const Axis fastest = operand_.axes[0], next = operand_.axes[1];
    for (int64_t done = 0; done < count; position = 0) {
      const Location at = runs_.locate(run);
      const int64_t width = std::min(fastest.size - position, count - done);
      const int64_t height =
          width < fastest.size ? 1 : std::min((count - done) / width, next.size - at.position);
      fill(at.offset + position * fastest.stride, {width, fastest.stride}, {height, next.stride},
           buffer_ + done);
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

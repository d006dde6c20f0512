// Kernels over operands of any dtypes that broadcast to one flat index: gradients along axes, and
// the squared error. Each block of an operand is first brought to the accumulator type.
#include "cpu/common/memory.h"
#include "cpu/reduce/runs.h"

namespace seqfuse::cpu::reduce {
namespace {

constexpr int64_t kChunk = 256;  // elements; a multiple of every vector's lanes

template <class Real>
constexpr Dtype kDtypeOf = std::is_same_v<Real, float> ? Dtype::kFloat32 : Dtype::kFloat64;

// May write up to a vector past `count`.
template <class T, class Real>
SEQFUSE_INLINE void widen_run(const T* from, int64_t stride, int64_t count, Real* to) {
  if (stride == 0) {
    const Vec<Real> value = splat(static_cast<Real>(load_one(from)));
    for (int64_t i = 0; i < count; i += kLanes<Real>) store(to + i, value);
    return;
  }
  if constexpr (std::is_same_v<Widened<T>, Real>) {
    if (stride == 1) {
      for (int64_t i = 0; i < count; i += kLanes<Real>) store(to + i, load(from + i, count - i));
      return;
    }
  }
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<Real>(load_one(from + i * stride));
}

template <class Real>
class Reader {
 public:
  explicit Reader(const Operand& operand) : operand_(operand), indexer_(operand.axes) {
    is_constant_ = operand.data == nullptr || operand.axes.last_offset() == 0;
    if (!is_constant_) return;
    const Real one = 1;
    if (operand.data == nullptr) {
      widen_run(&one, 0, kChunk, buffer_);
    } else {
      with_dtype(operand.dtype, [&]<class T>() {
        widen_run(static_cast<const T*>(operand.data), 0, kChunk, buffer_);
      });
    }
  }

  // At most kChunk elements, valid until the next call.
  [[gnu::noinline]] const Real* read(int64_t first, int64_t count) {
    if (is_constant_) return buffer_;
    const Axis fastest = operand_.axes[0];
    Location at = indexer_.locate(first);
    if (operand_.dtype == kDtypeOf<Real> && fastest.stride == 1 &&
        at.position + count <= fastest.size) {
      return static_cast<const Real*>(operand_.data) + at.offset;
    }
    with_dtype(operand_.dtype, [&]<class T>() {
      const T* data = static_cast<const T*>(operand_.data);
      const int64_t next_row = operand_.axes[1].stride;
      for (int64_t done = 0;;) {
        const int64_t size = std::min(count - done, fastest.size - at.position);
        widen_run(data + at.offset, fastest.stride, size, buffer_ + done);
        done += size;
        if (done == count) break;
        at = {indexer_.slowest == 1 ? at.offset - at.position * fastest.stride + next_row
                                    : indexer_.offset(first + done),
              0};
      }
    });
    return buffer_;
  }

 private:
  const Operand& operand_;
  Indexer indexer_;
  bool is_constant_;
  alignas(64) Real buffer_[kChunk + kLanes<Real>];
};

template <class Real>
void reduce_differences_in(const DifferenceProblem& problem) {
  const auto add_piece = [&](int64_t piece, WideTotal& total) {
    Reader<Real> x(problem.x), y(problem.y);
    alignas(64) Real differences[kChunk];
    const int64_t last = std::min((piece + 1) * kPiece, problem.count);
    for (int64_t first = piece * kPiece; first < last; first += kChunk) {
      const int64_t count = std::min(kChunk, last - first);
      const Real *a = x.read(first, count), *b = y.read(first, count);
      for (int64_t i = 0; i < count; i += kLanes<Real>) {
        store(differences + i, load(a + i, count - i) - load(b + i, count - i));
      }
      add_run<Squares>(problem.reduction, differences, count, total);
    }
  };
  reduce_pieces(problem.reduction, problem.result, ceil_div(problem.count, kPiece), add_piece);
}

template <class Real>
void narrow_run(const Real* from, int64_t count, const Result& result, int64_t first) {
  with_dtype(result.dtype, [&]<class T>() {
    T* to = static_cast<T*>(result.data) + first;
    if constexpr (std::is_same_v<Widened<T>, Real>) {
      for (int64_t i = 0; i < count; i += kLanes<Real>) store(to + i, load(from + i), count - i);
    } else {
      for (int64_t i = 0; i < count; ++i) store_one(to + i, static_cast<Widened<T>>(from[i]));
    }
  });
}

template <class Real>
void map_in(const MapProblem& problem) {
  const auto scale = static_cast<Real>(problem.scale), order = static_cast<Real>(problem.order);
  const bool is_direct = problem.result.dtype == kDtypeOf<Real>;
  parallel_for(0, problem.count, kPiece, [&](int64_t begin, int64_t end) {
    Reader<Real> x(problem.x), y(problem.y), g(problem.g);
    alignas(64) Real buffer[kChunk] = {};
    for (int64_t first = begin; first < end; first += kChunk) {
      const int64_t count = std::min(kChunk, end - first);
      const Real *xs = x.read(first, count), *ys = y.read(first, count), *gs = g.read(first, count);
      Real* to = is_direct ? static_cast<Real*>(problem.result.data) + first : buffer;
      with_formula<true>(problem.formula, [&](auto formula) {
        for (int64_t i = 0, left = count; left > 0; i += kLanes<Real>, left -= kLanes<Real>) {
          store(to + i,
                evaluate<decltype(formula)::value>(load(xs + i, left), load(ys + i, left),
                                                   load(gs + i, left) * scale, order),
                left);
        }
      });
      if (!is_direct) narrow_run(buffer, count, problem.result, first);
    }
  });
}

}  // namespace

template <>
void reduce_differences<kIsa>(const DifferenceProblem& problem) {
  const bool is_wide = problem.x.dtype == Dtype::kFloat64;
  (is_wide ? reduce_differences_in<double> : reduce_differences_in<float>)(problem);
}

template <>
void map<kIsa>(const MapProblem& problem) {
  if (problem.result.data != problem.x.data) {
    advise_huge_pages(problem.result.data, problem.count * size_of(problem.result.dtype));
  }
  (problem.x.dtype == Dtype::kFloat64 ? map_in<double> : map_in<float>)(problem);
}

}  // namespace seqfuse::cpu::reduce

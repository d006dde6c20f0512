// Reduces or maps a list of dense tensors, cut into pieces as if they lay end to end.
#include "cpu/common/memory.h"
#include "cpu/reduce/formulas.h"
#include "cpu/reduce/operands.h"
#include "cpu/reduce/runs.h"
#include "cpu/reduce/tiling.h"

namespace seqfuse::cpu::reduce {
namespace {

class Pieces {
 public:
  explicit Pieces(std::span<const Segment> list) : list_(list), starts_(1, 0) {
    starts_.reserve(list.size() + 1);
    for (const Segment& segment : list) starts_.push_back(starts_.back() + segment.count);
  }

  int64_t count() const { return ceil_div(starts_.back(), kPiece); }

  // Calls `body(segment)` for each tensor's part of a piece.
  template <class Body>
  void for_each_part(int64_t piece, const Body& body) const {
    const int64_t first = piece * kPiece, last = std::min(first + kPiece, starts_.back());
    for (size_t i = std::ranges::upper_bound(starts_, first) - starts_.begin() - 1;
         starts_[i] < last; ++i) {
      const int64_t skipped = std::max<int64_t>(first - starts_[i], 0);
      const int64_t count = std::min(last, starts_[i + 1]) - starts_[i] - skipped;
      const auto [input, output, whole, dtype] = list_[i];
      const int64_t bytes = skipped * size_of(dtype);
      body(Segment{static_cast<const char*>(input) + bytes,
                   output == nullptr ? nullptr : static_cast<char*>(output) + bytes, count, dtype});
    }
  }

 private:
  std::span<const Segment> list_;
  std::vector<int64_t> starts_;
};

void add_tuned(const Reduction& how, const Segment& segment, WideTotal& total) {
  with_dtype(segment.dtype, [&]<class T>() {
    with_reducer(how.fold, [&]<class Reducer>(Reducer) {
      total.merge(how, total_of<Reducer>(how, static_cast<const T*>(segment.input), segment.count));
    });
  });
}

double value_of(const Operand& number) {
  if (number.data == nullptr) return 1;
  return with_dtype(number.dtype, [&]<class T>() -> double {
    return load_one(static_cast<const T*>(number.data));
  });
}

}  // namespace

template <>
void reduce_list<kIsa>(std::span<const Segment> list, const Reduction& reduction,
                       const Result& result) {
  const Pieces pieces(list);
  const auto reduce = [&]<class Total>(void (*add)(const Reduction&, const Segment&, Total&)) {
    reduce_pieces<Total>(reduction, result, pieces.count(), [&](int64_t piece, Total& total) {
      pieces.for_each_part(piece, [&](const Segment& part) { add(reduction, part, total); });
    });
  };
  reduction.fold == Fold::kPowers ? reduce(add_powers<kIsa>) : reduce(add_tuned);
}

template <>
void map_list<kIsa>(std::span<const Segment> list, const ListMap& map) {
  const Weights weights = map.weights(value_of(map.y), value_of(map.g));
  if (weights.writes_nothing) return;
  for (const Segment& segment : list) {
    if (segment.output == segment.input) continue;
    advise_huge_pages(segment.output, segment.count * size_of(segment.dtype));
  }
  const Pieces pieces(list);
  const auto map_part = [&](const Segment& part) {
    with_dtype(part.dtype, [&]<class T>() {
      const auto y = splat(Widened<T>(weights.y)), g = splat(Widened<T>(weights.g));
      with_formula<false>(map.formula, [&](auto formula) {
        const auto apply = [y, g, order = map.order](auto x) {
          return evaluate_lanes<decltype(formula)::value>(x, y, g, order);
        };
        transform(static_cast<T*>(part.output), part.count, apply,
                  Source<T>{static_cast<const char*>(part.input), sizeof(T)});
      });
    });
  };
  for_each_piece(pieces.count(), [&](int64_t piece) { pieces.for_each_part(piece, map_part); });
}

}  // namespace seqfuse::cpu::reduce

// Kernels over operands of any dtypes that broadcast to one flat index: gradients along axes, and
// the squared error.
#include <functional>

#include "cpu/common/memory.h"
#include "cpu/reduce/formulas.h"
#include "cpu/reduce/operands.h"
#include "cpu/reduce/runs.h"
#include "cpu/reduce/tiling.h"

namespace seqfuse::cpu::reduce {
namespace {

// T is the result's type, unless that is narrower than float64 arithmetic.
template <class T>
void map_piece(const MapProblem& problem, Dtype dtype, const Blocks& blocks, int64_t piece) {
  const Result& result = problem.result;
  Reader<T> xs(problem.x, dtype), ys(problem.y, dtype), gs(problem.g, dtype);
  alignas(64) T buffer[kRoom];
  const auto scale = static_cast<Widened<T>>(problem.scale);
  blocks.for_each(piece, [&](int64_t first, int64_t count) {
    T* to = result.dtype == dtype ? static_cast<T*>(result.data) + first : buffer;
    const Source<T> x = xs.read(first, count), y = ys.read(first, count), g = gs.read(first, count);
    with_formula<true>(problem.formula, [&](auto formula) {
      const auto apply = [scale, order = problem.order](auto a, auto b, auto c) {
        return evaluate_lanes<decltype(formula)::value>(a, b, c * scale, order);
      };
      transform(to, count, apply, x, y, g);
    });
    if constexpr (std::is_same_v<T, double>) {
      if (to == buffer) store_run(result, first, buffer, count);
    }
  });
}

}  // namespace

template <>
void reduce_differences<kIsa>(const MapProblem& terms, const Reduction& how) {
  const Blocks blocks(terms);
  const auto add_piece = [&](int64_t piece, WideTotal& total) {
    with_dtype(terms.x.dtype, [&]<class T>() {
      Reader<T> x(terms.x, terms.x.dtype), y(terms.y, terms.x.dtype);
      alignas(64) Widened<T> differences[kRoom];
      blocks.for_each(piece, [&](int64_t first, int64_t count) {
        transform(differences, count, std::minus<>{}, x.read(first, count), y.read(first, count));
        total.merge(how, total_of<Squares>(how, differences, count));
      });
    });
  };
  reduce_pieces<WideTotal>(how, terms.result, blocks.pieces(), add_piece);
}

template <>
void map<kIsa>(const MapProblem& problem) {
  if (problem.result.data != problem.x.data) {
    advise_huge_pages(problem.result.data, problem.count * size_of(problem.result.dtype));
  }
  const Dtype dtype = problem.is_wide() ? Dtype::kFloat64 : problem.result.dtype;
  const Blocks blocks(problem);
  for_each_piece(blocks.pieces(), [&](int64_t piece) {
    with_dtype(dtype, [&]<class T>() { map_piece<T>(problem, dtype, blocks, piece); });
  });
}

}  // namespace seqfuse::cpu::reduce

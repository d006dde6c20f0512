// Kernels over groups of broadcast operands: gradients along axes, and the squared error.
#include "cuda/reduce/groups.cuh"
#include "cuda/reduce/walk.cuh"

namespace seqfuse::cuda::reduce {
namespace {

template <class Real, bool kInVectors>
__global__ void __launch_bounds__(kThreads, 4)
    squares_kernel(const Tiles tiles, const __grid_constant__ Source x,
                   const __grid_constant__ Source y, const __grid_constant__ Sink sink) {
  begin_pass(sink);
  TotalOf<Real> total;
  Group<Real, kInVectors>::for_each(tiles, x, y, [&](const auto& group) {
    const auto x_loads = group.load(x), y_loads = group.load(y);
    Real a[kGroup<Real>], b[kGroup<Real>];
    group.widen(x, x_loads, a);
    group.widen(y, y_loads, b);
    add_batch<Squares, Real, kGroup<Real>>(sink.reduction, total,
                                           [&](int i) { return a[i] - b[i]; });
  });
  conclude_block(sink, total);
}

// A slot's steps are neighbours in the flat index, and a group is one lane's batch of them.
template <class Real>
__global__ void __launch_bounds__(kThreads, 4)
    sums_kernel(const Real scale, const __grid_constant__ Source x,
                const __grid_constant__ Source y, const __grid_constant__ Source g,
                const __grid_constant__ Walk walk, const __grid_constant__ Sink sink) {
  begin_pass(sink);
  TotalOf<Real> total;
  const int64_t batch = kBatch * walk.lanes();
  const int64_t end = walk.slot() < walk.slot_count ? walk.step_count : 0;
#pragma unroll 1
  for (int64_t step = blockIdx.y * batch + walk.lane(); step < end; step += gridDim.y * batch) {
    const Group<Real, false, kBatch> group{walk.slot() * end + step, int(min(end - step, batch)),
                                           walk.lanes()};
    const auto x_loads = group.load(x), y_loads = group.load(y), g_loads = group.load(g);
    Real a[kBatch], b[kBatch], weights[kBatch];
    group.widen(x, x_loads, a);
    group.widen(y, y_loads, b);
    group.widen(g, g_loads, weights);
    add_batch<Sum, Real, kBatch>(sink.reduction, total, [&](int i) {
      return evaluate<Formula::kDifference>(a[i], b[i], weights[i] * scale, 0);
    });
  }
  walk.conclude<kThreads>(sink, total);
}

struct Mapping {
  Formula formula;
  double order, scale;
  Tiles tiles;
  Result result;
};

template <class Real, bool kInVectors>
__global__ void __launch_bounds__(kThreads, 4)
    map_kernel(const Mapping map, const __grid_constant__ Source x,
               const __grid_constant__ Source y, const __grid_constant__ Source g) {
  await_dependency();
  const Real scale = Real(map.scale), order = Real(map.order);
  Group<Real, kInVectors>::for_each(map.tiles, x, y, [&](const auto& group) {
    const auto x_loads = group.load(x), y_loads = group.load(y), g_loads = group.load(g);
    Real values[kGroup<Real>], others[kGroup<Real>], weights[kGroup<Real>];
    group.widen(x, x_loads, values);
    group.widen(y, y_loads, others);
    group.widen(g, g_loads, weights);
    with_formula<true>(map.formula, [&](auto formula) {
#pragma unroll
      for (int i = 0; i < kGroup<Real>; ++i) {
        values[i] =
            evaluate<decltype(formula)::value>(values[i], others[i], weights[i] * scale, order);
      }
    });
    group.store(map.result, values);
  });
}

// Calls `body.operator()<Real, kInVectors>()`. The widest operand decides the arithmetic.
template <class Body>
void with_group(std::initializer_list<Operand> operands, const Body& body) {
  const auto with_real = [&]<class Real>() {
    const auto is_vector = [](const Operand& operand) {
      return has_vectors(operand, kGroup<Real>);
    };
    if (std::ranges::all_of(operands, is_vector)) return body.template operator()<Real, true>();
    body.template operator()<Real, false>();
  };
  const auto is_wide = [](const Operand& operand) { return operand.dtype == Dtype::kFloat64; };
  if (std::ranges::any_of(operands, is_wide)) return with_real.template operator()<double>();
  with_real.template operator()<float>();
}

}  // namespace

void reduce_differences(const MapProblem& terms, const Partition& partition, const Sink& sink,
                        cudaStream_t stream) {
  const Source x(terms.x), y(terms.y);
  with_group({terms.x, terms.y}, [&]<class Real, bool kInVectors>() {
    if (sink.reduction.fold == Fold::kSquares) {
      return launch_dependent(squares_kernel<Real, kInVectors>, launch_of(partition.splits, stream),
                              Tiles(terms.count, {terms.x, terms.y}), x, y, sink);
    }
    launch_dependent(sums_kernel<Real>, launch_of(partition, stream), Real(terms.scale), x, y,
                     Source(terms.g), Walk(partition), sink);
  });
}

void map(const MapProblem& problem, int blocks, cudaStream_t stream) {
  const Mapping mapping{problem.formula, problem.order, problem.scale,
                        Tiles(problem.count, {problem.x, problem.y, problem.g}), problem.result};
  const Operand result{problem.result.data, problem.result.dtype, {{problem.count, 1}}};
  with_group({problem.x, problem.y, problem.g, result}, [&]<class Real, bool kInVectors>() {
    launch_dependent(map_kernel<Real, kInVectors>, launch_of(blocks, stream), mapping,
                     Source(problem.x), Source(problem.y), Source(problem.g));
  });
}

}  // namespace seqfuse::cuda::reduce

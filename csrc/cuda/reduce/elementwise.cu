// Kernels over operands of any dtypes that broadcast to one flat index: gradients along axes, and
// the squared error. A block takes a tile at a time, and a thread a group of it: neighbouring
// elements, if each operand has them in a vector, or else every kThreads-th.
#include <algorithm>

#include "cuda/common/ptx_memory.cuh"
#include "cuda/reduce/narrow_offsets.cuh"
#include "cuda/reduce/walk.cuh"

namespace seqfuse::cuda::reduce {
namespace {

template <class Real>
constexpr int kGroup = kElementwiseBytes / kThreads / sizeof(Real);

struct Source {
  explicit Source(const Operand& operand)
      : data(static_cast<const char*>(operand.data)),
        dtype(operand.dtype),
        bytes(seqfuse::size_of(operand.dtype)),
        is_flat(operand.data != nullptr && operand.axes.is_contiguous()),
        is_narrow(are_narrow(operand.axes)),
        indexer(operand.axes) {}

  __device__ void prefetch(int64_t index, int64_t count) const {
    if (is_flat && index < count) prefetch_to_l2(data + index * bytes);
  }

  const char* data;
  Dtype dtype;
  int bytes;
  bool is_flat;
  bool is_narrow;
  Indexer indexer;
};

__device__ __noinline__ int64_t wide_offset(const Indexer& indexer, int64_t index) {
  return indexer.offset(index);
}

// Whether each `group` neighbours are one aligned vector, or one element.
bool has_vectors(const Operand& operand, int group) {
  if (operand.data == nullptr) return true;
  const Axis fastest = operand.axes[0];
  if (fastest.size % group != 0 || fastest.stride > 1) return false;
  return fastest.stride == 0 || (reinterpret_cast<uintptr_t>(operand.data) % kWordBytes == 0 &&
                                 operand.axes.without_fastest().strides_are_multiples(group));
}

// Calls `body(T{})` with the element type of `dtype`, which is no wider than Real.
template <class Real, class Body>
__device__ __forceinline__ void with_element_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat16) return body(__half{});
  if (dtype == Dtype::kBFloat16) return body(__nv_bfloat16{});
  if (dtype == Dtype::kFloat32) return body(float{});
  body(Real{});
}

template <class Real, bool kInVectors, int kCount = kGroup<Real>>
struct Group {
  static constexpr int kWordsEach = sizeof(Real) / 4;

  // Elements as they were loaded. Nothing touches them, so all operands are in flight together.
  struct Loads {
    uint32_t words[kCount * kWordsEach] = {};
  };

  __device__ bool has(int i) const { return kInVectors || i * apart < left; }

  __device__ __forceinline__ Loads load(const Source& source) const {
    Loads loads;
    if (source.data == nullptr) return loads;
    constexpr int kPlaces = kInVectors ? 1 : kCount;
    const int64_t stride = source.indexer.levels[0].stride;
    int64_t offsets[kPlaces];
    if (source.indexer.slowest == 0) {
      for (int i = 0; i < kPlaces; ++i) offsets[i] = first * stride + i * (apart * stride);
    } else if (source.is_narrow) {
      uint32_t narrow[kPlaces];
      for (int i = 0; i < kPlaces; ++i) narrow[i] = uint32_t(first) + i * apart;
      narrow_offsets(source.indexer, narrow);
      for (int i = 0; i < kPlaces; ++i) offsets[i] = narrow[i];
    } else {
#pragma unroll
      for (int i = 0; i < kPlaces; ++i) offsets[i] = wide_offset(source.indexer, first + i * apart);
    }
    const auto load_each = [&](auto bytes) {
      if (kInVectors && stride != 0) {
        return load_if<bytes * kCount>(true, loads.words, source.data + offsets[0] * bytes);
      }
      for (int i = 0; i < kPlaces; ++i) {
        load_if<bytes>(has(i), loads.words + i * kWordsEach, source.data + offsets[i] * bytes);
      }
    };
    if (source.bytes == 2) {
      load_each(std::integral_constant<int, 2>{});
    } else if (source.bytes == 4) {
      load_each(std::integral_constant<int, 4>{});
    } else {
      load_each(std::integral_constant<int, sizeof(Real)>{});
    }
    return loads;
  }

  // Elements past the end are zeros.
  __device__ __forceinline__ void widen(const Source& source, const Loads& loads,
                                        Real (&values)[kCount]) const {
    if (source.data == nullptr) {
      for (Real& value : values) value = 1;
      return;
    }
    with_element_type<Real>(source.dtype, [&](auto zero) {
      using T = decltype(zero);
      const auto at = [&]<int N>(Packed<T, N> packed, int word) {
        memcpy(&packed, loads.words + word, sizeof(packed));
        return packed;
      };
      for (int i = 0; i < kCount; ++i) {
        values[i] =
            kInVectors ? at(Packed<T, kCount>{}, 0).get(i) : at(Packed<T>{}, i * kWordsEach).get();
      }
    });
    if (kInVectors && source.indexer.levels[0].stride == 0) {
      for (Real& value : values) value = values[0];
    }
  }

  __device__ __forceinline__ void store(const Result& result, const Real (&values)[kCount]) const {
    with_element_type<Real>(result.dtype, [&](auto zero) {
      using T = decltype(zero);
      constexpr int kEach = kInVectors ? std::min<int>(kCount, kWordBytes / sizeof(T)) : 1;
      Accumulator<T> rounded[kCount];
      for (int i = 0; i < kCount; ++i) rounded[i] = Accumulator<T>(values[i]);
      for (int i = 0; i < kCount; i += kEach) {
        Packed<T, kEach>::round(rounded + i)
            .store(has(i), static_cast<T*>(result.data) + first + i * apart);
      }
    });
  }

  // Calls `body(group)` for each of this thread's groups, and asks early for the next.
  template <class Body>
  static __device__ __forceinline__ void for_each(int64_t count, const Source& x, const Source& y,
                                                  Body body) {
    constexpr int64_t kTile = kThreads * kCount;
    const int64_t stride = gridDim.x * kTile, own = threadIdx.x * (kInVectors ? kCount : 1);
#pragma unroll 1
    for (int64_t tile = blockIdx.x * kTile; tile + own < count; tile += stride) {
      x.prefetch(tile + stride + threadIdx.x * kCount, count);
      y.prefetch(tile + stride + threadIdx.x * kCount, count);
      body(Group{tile + own, int(min(count - tile - own, kTile))});
    }
  }

  int64_t first;
  int left;  // elements from `first` on, up to a tile
  int apart = kInVectors ? 1 : kThreads;
};

template <class Real, bool kInVectors>
__global__ void __launch_bounds__(kThreads, 4)
    differences_kernel(const int64_t count, const __grid_constant__ Source x,
                       const __grid_constant__ Source y, const __grid_constant__ Sink sink) {
  begin_pass(sink);
  TotalOf<Real> total;
  Group<Real, kInVectors>::for_each(count, x, y, [&](const auto& group) {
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
    sum_differences_kernel(const Real scale, const __grid_constant__ Source x,
                           const __grid_constant__ Source y, const __grid_constant__ Source g,
                           const __grid_constant__ Walk walk, const __grid_constant__ Sink sink) {
  begin_pass(sink);
  TotalOf<Real> total;
  const int64_t batch = kBatch * walk.lanes;
  const int64_t end = walk.slot() < walk.slot_count ? walk.step_count : 0;
#pragma unroll 1
  for (int64_t step = blockIdx.y * batch + walk.lane(); step < end; step += gridDim.y * batch) {
    const Group<Real, false, kBatch> group{walk.slot() * end + step, int(min(end - step, batch)),
                                           walk.lanes};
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
  int64_t count;
  Result result;
};

template <class Real, bool kInVectors>
__global__ void __launch_bounds__(kThreads, 4)
    map_kernel(const Mapping map, const __grid_constant__ Source x,
               const __grid_constant__ Source y, const __grid_constant__ Source g) {
  await_dependency();
  const Real scale = Real(map.scale), order = Real(map.order);
  Group<Real, kInVectors>::for_each(map.count, x, y, [&](const auto& group) {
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

// Calls `body.operator()<Real, kInVectors>()`. The first operand decides the arithmetic.
template <class Body>
void with_group(std::initializer_list<Operand> operands, const Body& body) {
  const auto with_real = [&]<class Real>() {
    const auto is_vector = [](const Operand& operand) {
      return has_vectors(operand, kGroup<Real>);
    };
    if (std::ranges::all_of(operands, is_vector)) return body.template operator()<Real, true>();
    body.template operator()<Real, false>();
  };
  if (operands.begin()->dtype == Dtype::kFloat64) return with_real.template operator()<double>();
  with_real.template operator()<float>();
}

}  // namespace

void reduce_differences(const DifferenceProblem& problem, int blocks, const Sink& sink,
                        cudaStream_t stream) {
  with_group({problem.x, problem.y}, [&]<class Real, bool kInVectors>() {
    launch_dependent(differences_kernel<Real, kInVectors>, {unsigned(blocks), kThreads, 0, stream},
                     problem.count, Source(problem.x), Source(problem.y), sink);
  });
}

void sum_differences(const MapProblem& terms, const Pass& pass, const Sink& sink,
                     cudaStream_t stream) {
  const auto sum = [&]<class Real>(Real scale) {
    launch_dependent(sum_differences_kernel<Real>, launch_of(pass, stream), scale, Source(terms.x),
                     Source(terms.y), Source(terms.g), Walk(pass), sink);
  };
  if (terms.x.dtype == Dtype::kFloat64) return sum(terms.scale);
  sum(float(terms.scale));
}

void map(const MapProblem& problem, int blocks, cudaStream_t stream) {
  const Mapping mapping{problem.formula, problem.order, problem.scale, problem.count,
                        problem.result};
  const Operand result{problem.result.data, problem.result.dtype, {{problem.count, 1}}};
  with_group({problem.x, problem.y, problem.g, result}, [&]<class Real, bool kInVectors>() {
    launch_dependent(map_kernel<Real, kInVectors>, {unsigned(blocks), kThreads, 0, stream}, mapping,
                     Source(problem.x), Source(problem.y), Source(problem.g));
  });
}

}  // namespace seqfuse::cuda::reduce

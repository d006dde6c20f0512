// Kernels over operands of any dtypes that broadcast to one flat index: gradients along axes, and
// the squared error. A thread takes 32 bytes of accumulators at a time.
#include <algorithm>

#include "cuda/common/ptx_memory.cuh"
#include "cuda/reduce/totals.cuh"

namespace seqfuse::cuda::reduce {
namespace {

template <class Real>
constexpr int kGroup = kElementwiseBytes / kThreads / sizeof(Real);

template <class Real>
using Group = Vector<Real, kGroup<Real>>;

struct Source {
  explicit Source(const Operand& operand)
      : data(static_cast<const char*>(operand.data)),
        dtype(operand.dtype),
        bytes(seqfuse::size_of(operand.dtype)),
        is_flat(operand.data != nullptr && operand.axes.is_contiguous()),
        indexer(operand.axes) {}

  // Asks early for what a thread reads next, since it reads its operands one after the other.
  __device__ void prefetch(int64_t index, int64_t count) const {
    if (is_flat && index < count) prefetch_to_l2(data + index * bytes);
  }

  const char* data;
  Dtype dtype;
  int bytes;
  bool is_flat;
  Indexer indexer;
};

template <class Body>
__device__ __forceinline__ void with_element_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat32) return body(float{});
  if (dtype == Dtype::kFloat16) return body(__half{});
  if (dtype == Dtype::kBFloat16) return body(__nv_bfloat16{});
  body(double{});
}

// For a group that is not one aligned vector. Elements past `count` repeat the last.
template <class Real>
__device__ __noinline__ Group<Real> gather_singly(const Source& source, int64_t index, Location at,
                                                  int count) {
  const Indexer::Level* levels = source.indexer.levels;
  const int64_t size = levels[0].size, stride = levels[0].stride;
  const int64_t carry = levels[1].stride - size * stride;
  const int slowest = source.indexer.slowest;
  int64_t offsets[kGroup<Real>];
#pragma unroll
  for (int i = 0; i < kGroup<Real>; ++i) {
    offsets[i] = at.offset;
    if (i + 1 >= count || i + 1 == kGroup<Real>) continue;
    at.offset += stride;
    if (++at.position < size) continue;
    at = {slowest == 1 ? at.offset + carry : source.indexer.offset(index + i + 1), 0};
  }
  Group<Real> group;
  with_element_type(source.dtype, [&](auto zero) {
    const auto* data = reinterpret_cast<const decltype(zero)*>(source.data);
    for (int i = 0; i < kGroup<Real>; ++i)
      group[i] = Real(Accumulator<decltype(zero)>(data[offsets[i]]));
  });
  return group;
}

// The `count` elements from `index` on.
template <class Real>
__device__ __forceinline__ Group<Real> gather(const Source& source, int64_t index, int count) {
  constexpr int kCount = kGroup<Real>;
  const Location at = source.indexer.locate(index);
  const Indexer::Level& fastest = source.indexer.levels[0];
  const bool is_one_run = at.position + kCount <= fastest.size;
  Group<Real> group;
  if (source.data == nullptr || (is_one_run && fastest.stride == 0)) {
    const Real value =
        source.data == nullptr ? 1 : load_as<Real>(source.data, source.dtype, at.offset);
    for (int i = 0; i < kCount; ++i) group[i] = value;
    return group;
  }
  const auto address = reinterpret_cast<uintptr_t>(source.data + at.offset * source.bytes);
  if (!is_one_run || fastest.stride != 1 ||
      (address & (min(source.bytes * kCount, kWordBytes) - 1)) != 0) {
    return gather_singly<Real>(source, index, at, count);
  }
  with_element_type(source.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Vector<T, kCount> stored = *reinterpret_cast<const Vector<T, kCount>*>(address);
    for (int i = 0; i < kCount; ++i) group[i] = Real(Accumulator<T>(stored[i]));
  });
  return group;
}

// Calls `body(index, count)` for each of this thread's groups.
template <class Real, class Body>
__device__ __forceinline__ void for_each_group(int64_t count, const Source& x, const Source& y,
                                               Body body) {
  const int64_t stride = int64_t(gridDim.x) * kThreads * kGroup<Real>;
  int64_t index = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kGroup<Real>;
  y.prefetch(index, count);
#pragma unroll 1
  for (; index < count; index += stride) {
    x.prefetch(index + stride, count);
    y.prefetch(index + stride, count);
    body(index, int(min(count - index, int64_t{kGroup<Real>})));
  }
}

template <class Real>
__global__ void __launch_bounds__(kThreads, 4)
    differences_kernel(const int64_t elements, const __grid_constant__ Source x,
                       const __grid_constant__ Source y, const __grid_constant__ Sink sink) {
  begin_pass(sink);
  TotalOf<Real> total;
  for_each_group<Real>(elements, x, y, [&](int64_t index, int count) {
    const Group<Real> a = gather<Real>(x, index, count), b = gather<Real>(y, index, count);
    add_batch<Squares, Real, kGroup<Real>>(sink.reduction, total,
                                           [&](int i) { return i < count ? a[i] - b[i] : 0; });
  });
  conclude_block(sink, total);
}

struct Mapping {
  Formula formula;
  double order, scale;
  int64_t count;
  Result result;
};

template <class Real>
__global__ void __launch_bounds__(kThreads, 4)
    map_kernel(const Mapping map, const __grid_constant__ Source x,
               const __grid_constant__ Source y, const __grid_constant__ Source g) {
  await_dependency();
  constexpr int kCount = kGroup<Real>;
  const Real scale = Real(map.scale), order = Real(map.order);
  for_each_group<Real>(map.count, x, y, [&](int64_t index, int count) {
    const Group<Real> weights = gather<Real>(g, index, count),
                      others = gather<Real>(y, index, count);
    Group<Real> values = gather<Real>(x, index, count);
    with_formula<true>(map.formula, [&](auto formula) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        values[i] =
            evaluate<decltype(formula)::value>(values[i], others[i], weights[i] * scale, order);
      }
    });
    with_element_type(map.result.dtype, [&](auto zero) {
      using T = decltype(zero);
      T* to = static_cast<T*>(map.result.data) + index;
      Accumulator<T> rounded[kCount];
      for (int i = 0; i < kCount; ++i) rounded[i] = Accumulator<T>(values[i]);
      constexpr int kEach = std::min<int>(kCount, kWordBytes / sizeof(T));
      if (count == kCount && reinterpret_cast<uintptr_t>(to) % (kEach * sizeof(T)) == 0) {
        for (int i = 0; i < kCount; i += kEach)
          Packed<T, kEach>::round(rounded + i).store(true, to + i);
      } else {
        for (int i = 0; i < kCount; ++i) Packed<T>::round(rounded + i).store(i < count, to + i);
      }
    });
  });
}

}  // namespace

void reduce_differences(const DifferenceProblem& problem, int blocks, const Sink& sink,
                        cudaStream_t stream) {
  const bool is_wide = problem.x.dtype == Dtype::kFloat64;
  launch_dependent(is_wide ? differences_kernel<double> : differences_kernel<float>,
                   {unsigned(blocks), kThreads, 0, stream}, problem.count, Source(problem.x),
                   Source(problem.y), sink);
}

void map(const MapProblem& problem, int blocks, cudaStream_t stream) {
  const Mapping mapping{problem.formula, problem.order, problem.scale, problem.count,
                        problem.result};
  launch_dependent(problem.x.dtype == Dtype::kFloat64 ? map_kernel<double> : map_kernel<float>,
                   {unsigned(blocks), kThreads, 0, stream}, mapping, Source(problem.x),
                   Source(problem.y), Source(problem.g));
}

}  // namespace seqfuse::cuda::reduce

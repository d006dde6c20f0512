// Reduces or maps a whole list of dense tensors, of any dtypes, in one launch.
#include <algorithm>

#include "cuda/reduce/words.cuh"

namespace seqfuse::cuda::reduce {
namespace {

template <size_t kCapacity>
struct List {
  ListTable table;
  ListEntry entries[kCapacity];
};

// Calls `body(list)`. Large arguments make any launch slower, so a short list has small ones.
template <class Body>
void with_list(const ListTable& table, const Body& body) {
  const auto fill = [&](auto list) {
    if (!table.is_uploaded) std::copy_n(table.entries, table.size, list.entries);
    body(list);
  };
  constexpr int kFew = 32;
  if (table.is_uploaded || table.size <= kFew) return fill(List<kFew>{table, {}});
  fill(List<kMostInArguments>{table, {}});
}

// A warp's share of a tensor. The tensor's whole words, as aligned in `anchor`, are shared out by
// chunk; the few elements before and after them go with its first chunk, one to a lane.
template <class T>
struct Chunk {
  __device__ Chunk(const ListEntry& entry, int64_t chunk, const void* anchor) {
    const int64_t count = entry.count;
    const int64_t own = chunk - entry.end_chunk + ceil_div(count, kChunkBytes / int(sizeof(T)));
    const Cut<T> cut(anchor, count);
    const int64_t word = own * (kChunkBytes / kWordBytes) + threadIdx.x;
    first = cut.head + word * kWidth<T>;
    words_left = int(min(cut.words - word, int64_t{kChunkBytes}));
    loose = cut.loose(threadIdx.x);
    has_loose = own == 0 && loose < count;
  }

  __device__ bool has_word(int i) const { return i * kWarpSize < words_left; }
  __device__ int64_t word(int i) const { return first + i * kWarpSize * kWidth<T>; }

  int64_t first, loose;  // indices of elements
  int words_left;
  bool has_loose;
};

// Calls `body(T{}, entry, chunk)` for each of this warp's chunks in the table's `block`.
template <class List, class Body>
__device__ __forceinline__ void for_each_chunk(const List& list, int block, Body body) {
  const ListTable& table = list.table;
  const ListEntry* entry = table.is_uploaded ? table.entries : list.entries;
  const int64_t begin = block * table.chunks_per_block;
  const int64_t end = min(begin + table.chunks_per_block, table.chunks);
  int64_t chunk = begin + threadIdx.y;
  if (chunk >= end) return;
  // Each round of the search looks at 32 entries, one to a lane.
  for (int size = table.size; size > 1;) {
    const int step = ceil_div(size, kWarpSize), probe = (int(threadIdx.x) + 1) * step - 1;
    const bool is_before = probe < size && entry[probe].end_chunk <= chunk;
    const int skipped = __popc(__ballot_sync(kAllLanes, is_before)) * step;
    entry += skipped;
    size = min(step, size - skipped);
  }
#pragma unroll 1
  for (; chunk < end; chunk += kWarps) {
    while (entry->end_chunk <= chunk) ++entry;
    const ListEntry current = *entry;
    with_element_type<double>(current.dtype, [&](auto zero) { body(zero, current, chunk); });
  }
}

template <class List, class Total>
__global__ void __launch_bounds__(kThreads, 4)
    reduce_list_kernel(const __grid_constant__ Sink sink, const __grid_constant__ List list) {
  begin_pass(sink);
  Total total;
  for_each_chunk(list, blockIdx.x, [&](auto zero, const ListEntry& entry, int64_t index) {
    using T = decltype(zero);
    const auto* input = static_cast<const T*>(entry.input);
    const Chunk<T> chunk(entry, index, input);
    Word<T> words[kBatch];
    for (int i = 0; i < kBatch; ++i)
      words[i] = Word<T>::load(chunk.has_word(i), input + chunk.word(i));
    const Packed<T> loose[] = {Packed<T>::load(chunk.has_loose, input + chunk.loose)};
    if (chunk.has_word(0)) {
      add_loads(sink.reduction, total, words, ceil_div(chunk.words_left, kWarpSize));
    }
    if (chunk.has_loose) add_loads(sink.reduction, total, loose);
  });
  conclude_block(sink, total);
}

__device__ double value_of(const Operand& number) {
  return number.data == nullptr ? 1 : load_as<double>(number.data, number.dtype, 0);
}

template <class T, bool kIsProduct>
__device__ __forceinline__ void map_chunk(const ListEntry& entry, int64_t index, const ListMap& map,
                                          const Weights& weights) {
  using Real = Accumulator<T>;
  const auto* input = static_cast<const T*>(entry.input);
  auto* output = static_cast<T*>(entry.output);
  const Chunk<T> chunk(entry, index, output);
  const Real y = Real(weights.y), g = Real(weights.g), order = Real(map.order);

  Word<T> words[kBatch] = {};
  if (misalignment(input) == misalignment(output)) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto* at = reinterpret_cast<const uint4*>(input + chunk.word(i));
      if (chunk.has_word(i)) words[i] = __builtin_bit_cast(Word<T>, __ldca(at));
    }
  } else {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      Vector<T, kWidth<T>> elements = {};
      for (int e = 0; e < kWidth<T> && chunk.has_word(i); ++e)
        elements[e] = input[chunk.word(i) + e];
      memcpy(&words[i], &elements, kWordBytes);
    }
  }
  const Real loose = chunk.has_loose ? Real(input[chunk.loose]) : 0;
  const auto map_all = [&](auto formula) {
    const auto apply = [&](Real x) { return evaluate<decltype(formula)::value>(x, y, g, order); };
    // The words move up in their registers, so that the loop need not be unrolled.
#pragma unroll 1
    for (int i = 0; i < kBatch && chunk.has_word(i); ++i) {
      Real mapped[kWidth<T>];
#pragma unroll
      for (int e = 0; e < kWidth<T>; ++e) mapped[e] = apply(words[0].get(e));
      Word<T>::round(mapped).store(true, output + chunk.word(i));
      for (int next = 1; next < kBatch; ++next) words[next - 1] = words[next];
    }
    if (chunk.has_loose) output[chunk.loose] = T(apply(loose));
  };
  if constexpr (kIsProduct) {
    map_all(FormulaTag<Formula::kProduct>{});
  } else {
    with_formula<false>(map.formula, map_all);
  }
}

// Products have a kernel of their own, since the other formulas make it spill registers.
template <class List, bool kIsProduct>
__global__ void __launch_bounds__(kThreads, 4)
    map_list_kernel(const __grid_constant__ ListMap map, const __grid_constant__ List list) {
  await_dependency();
  const Weights weights = map.weights(value_of(map.y), value_of(map.g));
  if (weights.writes_nothing) return;
  // From the end, which a reduction just before has left in the cache.
  for_each_chunk(list, gridDim.x - 1 - blockIdx.x,
                 [&](auto zero, const ListEntry& entry, int64_t index) {
                   map_chunk<decltype(zero), kIsProduct>(entry, index, map, weights);
                 });
}

}  // namespace

void reduce_list(const ListTable& table, const Sink& sink, cudaStream_t stream) {
  with_list(table, [&]<class List>(const List& list) {
    const auto kernel = sink.reduction.fold == Fold::kPowers ? reduce_list_kernel<List, PowerTotal>
                                                             : reduce_list_kernel<List, WideTotal>;
    launch_dependent(kernel, launch_of(table.blocks(), stream), sink, list);
  });
}

void map_list(const ListTable& table, const ListMap& map, cudaStream_t stream) {
  with_list(table, [&]<class List>(const List& list) {
    const auto kernel = map.formula == Formula::kProduct ? map_list_kernel<List, true>
                                                         : map_list_kernel<List, false>;
    launch_dependent(kernel, launch_of(table.blocks(), stream), map, list);
  });
}

}  // namespace seqfuse::cuda::reduce

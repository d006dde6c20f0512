// A piece's features, and their gradient. A thread takes a slice of a row's features.
#include "core/divisor.h"
#include "cuda/common/packed.cuh"
#include "cuda/ctc/rows.cuh"
#include "cuda/transducer/kernels.h"
#include "cuda/transducer/launch.cuh"

namespace seqfuse::cuda::transducer {
namespace {

using ctc::kPerVector;
using ctc::lane_index;

constexpr int kRowsInFlight = 4, kFramesInGroup = 4;

template <class T, int kCount = kPerVector<T>>
using Slice = Packed<T, kCount>;

template <class T, int kCount = kPerVector<T>>
using Values = Vector<Accumulator<T>, kCount>;

// A thread of sum_frames has no registers for more features.
template <class T>
constexpr int kPerSum = std::min(kPerVector<T>, 4);

template <class T>
struct JoinerMath {
  static __device__ Accumulator<T> tanh(Accumulator<T> x) {
    if constexpr (sizeof(T) == 2) {
      return approximate_tanh(x);
    } else {
      return std::tanh(x);
    }
  }
};

// Lets the compiler take the choice out of `body`'s loops.
template <class Body>
__device__ __forceinline__ void with_activation(Activation activation, const Body& body) {
  if (activation == Activation::kTanh) return body(Activation::kTanh);
  activation == Activation::kRelu ? body(Activation::kRelu) : body(Activation::kNone);
}

template <class T, int kCount>
__device__ void drop(Values<T, kCount>& values, const Dropout& dropout, int cell, int first) {
  if (dropout.seed == nullptr) return;
  const uint32_t key = dropout.key_of(cell);
  const auto scale = Accumulator<T>(dropout.scale);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= dropout.keeps(key, uint32_t(first + i)) ? scale : 0;
}

struct Joining {
  JoinerPiece piece;
  ListPiece rows;
  bool fills;
  Divisor vectors, frames, columns;
};

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    join_features(const __grid_constant__ Joining joining) {
  const JoinerPiece& piece = joining.piece;
  const int rows =
      joining.fills ? joining.rows.size : round_up(joining.rows.live_rows(), kTileRows);
  const int64_t count = rows / kRowsInFlight * joining.vectors.value();
  for (int64_t item = thread_in_grid(); item < count; item += threads_in_grid()) {
    int64_t group = item;
    const int first = int(joining.vectors.take_digit(group)) * kPerVector<T>;
    const auto cells = reinterpret_cast<const Vector<int, kRowsInFlight>*>(piece.cells)[group];
    Slice<T> encoded[kRowsInFlight], predicted[kRowsInFlight];
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      int sample = max(cells[r], 0);
      const int column = joining.columns.take_digit(sample),
                frame = joining.frames.take_digit(sample);
      encoded[r] = Slice<T>::load(cells[r] >= 0, piece.encoded.at<T>(sample, frame) + first);
      predicted[r] = Slice<T>::load(cells[r] >= 0 && piece.predicted.data != nullptr,
                                    piece.predicted.at<T>(sample, column) + first);
    }
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      Values<T> values;
      with_activation(piece.activation, [&](Activation activation) {
#pragma unroll
        for (int i = 0; i < kPerVector<T>; ++i)
          values[i] = activate<JoinerMath<T>>(activation, encoded[r].get(i) + predicted[r].get(i));
      });
      drop<T>(values, piece.dropout, cells[r], first);
      Slice<T>::round(values.values).store(true, piece.row<T>(group * kRowsInFlight + r) + first);
    }
  }
}

// The columns of a frame that lie in a piece.
struct PieceSpan {
  int offset = 0, begin = 0, end = 0;  // a column's row is `offset` further

  PieceSpan() = default;
  __device__ PieceSpan(const ArcGrid& grid, const ListPiece& rows, int live, int sample,
                       int frame) {
    const FrameSpan span = rows.list.spans[sample * grid.frames + min(frame, grid.frames - 1)];
    offset = span.entry - int(rows.first) - span.column;
    begin = max(span.column, -offset);
    end = span.column + min(frame < grid.frames ? span.count : 0, live - offset - span.column);
  }

  __device__ bool has(int column) const { return begin <= column && column < end; }
};

using FrameGroup = PieceSpan[kFramesInGroup];

// Where a group's sum for a column lies: in the first row that went into it. Negative for none.
__device__ int row_of_sum(const FrameGroup& spans, int column) {
  int row = -1;
#pragma unroll
  for (int r = kFramesInGroup - 1; r >= 0; --r)
    row = spans[r].has(column) ? spans[r].offset + column : row;
  return row;
}

template <class T, int kCount>
__device__ void add_to(const FeatureRows& rows, int sample, int index, int first,
                       const Values<T, kCount>& sums) {
  auto& target =
      *reinterpret_cast<Values<T, kCount>*>(rows.at<Accumulator<T>>(sample, index) + first);
  Values<T, kCount> total = target;
#pragma unroll
  for (int i = 0; i < kCount; ++i) total[i] += sums[i];
  target = total;
}

// As load_if, for bytes that this thread may then overwrite.
__device__ void load_last_if(unsigned wanted, uint32_t (&words)[2], const void* from) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.cs.v2.b32 {%0,%1}, [%3];}"
               : "+r"(words[0]), "+r"(words[1])
               : "r"(wanted), "l"(from));
}

__device__ void load_last_if(unsigned wanted, uint32_t (&words)[4], const void* from) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.cs.v4.b32 {%0,%1,%2,%3}, [%5];}"
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
               : "r"(wanted), "l"(from));
}

// Takes a slice of a group of frames back through the activation, and sums it both ways.
template <class T, int kCount = kPerSum<T>>
__device__ void sum_group(const JoinerGradient& piece, const FrameGroup& spans, int sample,
                          int frame, int first) {
  Slice<T, kCount> encoded[kFramesInGroup];
  int begin = INT_MAX, end = 0;
#pragma unroll
  for (int r = 0; r < kFramesInGroup; ++r) {
    const bool is_used = spans[r].begin < spans[r].end;
    encoded[r] = Slice<T, kCount>::load(is_used, piece.encoded.at<T>(sample, frame + r) + first);
    prefetch_to_l2_if(is_used, piece.grad_encoded.at<Accumulator<T>>(sample, frame + r) + first);
    if (is_used) begin = min(begin, spans[r].begin), end = max(end, spans[r].end);
  }
  if (end == 0) return;
  struct Column {
    Slice<T, kCount> predicted, gradients[kFramesInGroup];
  };
  const auto load = [&](int column) {
    Column loaded{};
    loaded.predicted = Slice<T, kCount>::load(column < end && piece.predicted.data != nullptr,
                                              piece.predicted.at<T>(sample, column) + first);
#pragma unroll
    for (int r = 0; r < kFramesInGroup; ++r) {
      load_last_if(spans[r].has(column), loaded.gradients[r].words,
                   piece.row<T>(spans[r].offset + column) + first);
    }
    return loaded;
  };
  Values<T, kCount> frame_sums[kFramesInGroup]{};
  Column next = load(begin);
  for (int column = begin; column < end; ++column) {
    const Column own = next;
    next = load(column + 1);
    Values<T, kCount> terms[kFramesInGroup], column_sums{};
#pragma unroll
    for (int r = 0; r < kFramesInGroup; ++r) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) terms[r][i] = own.gradients[r].get(i);
    }
    if (piece.dropout.seed != nullptr) {
#pragma unroll
      for (int r = 0; r < kFramesInGroup; ++r)
        drop<T>(terms[r], piece.dropout, piece.grid.index_of(sample, frame + r, column), first);
    }
    with_activation(piece.activation, [&](Activation activation) {
#pragma unroll
      for (int r = 0; r < kFramesInGroup; ++r) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const auto term = chain<JoinerMath<T>>(activation, terms[r][i],
                                                 encoded[r].get(i) + own.predicted.get(i));
          frame_sums[r][i] += term, column_sums[i] += term;
        }
      }
    });
    const int row = row_of_sum(spans, column);
    Slice<T, kCount>::round(column_sums.values)
        .store(row >= 0 && piece.predicted.data != nullptr, piece.row<T>(row) + first);
  }
#pragma unroll
  for (int r = 0; r < kFramesInGroup; ++r) {
    if (spans[r].begin < spans[r].end)
      add_to<T>(piece.grad_encoded, sample, frame + r, first, frame_sums[r]);
  }
}

// Every sum has one owner, which takes it in order, so there are no atomics.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, sizeof(T) == 2 ? 3 : 2)
    sum_frames(const __grid_constant__ JoinerGradient piece, const __grid_constant__ ListPiece rows,
               const Divisor vectors) {
  const int live = rows.live_rows();
  if (live == 0) return;
  const ArcGrid& grid = piece.grid;
  const int groups = ceil_div(grid.frames, kFramesInGroup);
  const auto group_at = [&](int row) {
    const int line = piece.cells[row] / grid.columns;
    return line / grid.frames * groups + line % grid.frames / kFramesInGroup;
  };
  const int first_group = group_at(0);
  const int64_t count = (group_at(live - 1) + 1 - first_group) * vectors.value();
  for (int64_t item = thread_in_grid(); item < count; item += threads_in_grid()) {
    int64_t rest = item;
    const int first = int(vectors.take_digit(rest)) * kPerSum<T>, group = first_group + int(rest);
    const int sample = group / groups, frame = (group - sample * groups) * kFramesInGroup;
    FrameGroup spans;
#pragma unroll
    for (int r = 0; r < kFramesInGroup; ++r) spans[r] = {grid, rows, live, sample, frame + r};
    sum_group<T>(piece, spans, sample, frame, first);
  }
}

// Sums the groups' sums. A warp takes 32 slices of a column, and each lane looks up a group.
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    sum_columns(const __grid_constant__ JoinerGradient piece,
                const __grid_constant__ ListPiece rows) {
  constexpr int kInFlight = 8;
  const int live = rows.live_rows();
  if (live == 0) return;
  const ArcGrid& grid = piece.grid;
  const int first_line = piece.cells[0] / grid.columns,
            last_line = piece.cells[live - 1] / grid.columns;
  const int first_sample = first_line / grid.frames,
            samples = last_line / grid.frames + 1 - first_sample;
  const int slabs = ceil_div(piece.features, kWarpSize * kPerVector<T>);
  for (int64_t item = int64_t{blockIdx.x} * (kMaxThreads / kWarpSize) + ctc::warp_index();
       item < int64_t{samples} * grid.columns * slabs; item += threads_in_grid() / kWarpSize) {
    const int line = int(item / slabs), slab = int(item - int64_t{line} * slabs);
    const int sample = first_sample + line / grid.columns, column = line % grid.columns;
    if (column >= grid.columns_of(sample)) continue;
    const int first = (slab * kWarpSize + lane_index()) * kPerVector<T>;
    const int end = min(last_line + 1 - sample * grid.frames, grid.frames_of(sample));
    Values<T> sums{};
    for (int frame = max(first_line - sample * grid.frames, 0) / kFramesInGroup * kFramesInGroup;
         frame < end; frame += kWarpSize * kFramesInGroup) {
      FrameGroup spans;
#pragma unroll
      for (int r = 0; r < kFramesInGroup; ++r)
        spans[r] = {grid, rows, live, sample, frame + lane_index() * kFramesInGroup + r};
      const int row = row_of_sum(spans, column);
      for (unsigned left = __ballot_sync(kAllLanes, row >= 0); left != 0;) {
        Slice<T> parts[kInFlight];
#pragma unroll
        for (int r = 0; r < kInFlight; ++r, left &= left - 1) {
          parts[r] =
              Slice<T>::load(left != 0 && first < piece.features,
                             piece.row<T>(__shfl_sync(kAllLanes, row, __ffs(left) - 1)) + first);
        }
#pragma unroll
        for (const Slice<T>& part : parts) {
#pragma unroll
          for (int i = 0; i < kPerVector<T>; ++i) sums[i] += part.get(i);
        }
      }
    }
    if (first < piece.features) add_to<T>(piece.grad_predicted, sample, column, first, sums);
  }
}

}  // namespace

void join(const JoinerPiece& piece, const ListPiece& rows, bool fills, cudaStream_t stream) {
  with_dtype(piece.dtype, [&]<class T>() {
    const Divisor vectors(piece.features / kPerVector<T>);
    launch(join_features<T>, with_at_most(rows.size / kRowsInFlight * vectors.value(), stream),
           Joining{piece, rows, fills, vectors, Divisor(piece.grid.frames),
                   Divisor(piece.grid.columns)});
  });
}

void run(const JoinerGradient& piece, const ListPiece& rows, cudaStream_t stream) {
  with_dtype(piece.dtype, [&]<class T>() {
    const Divisor vectors(piece.features / kPerSum<T>);
    const Launch how = with_at_most(rows.size * vectors.value(), stream);
    launch(sum_frames<T>, how, piece, rows, vectors);
    if (piece.predicted.data != nullptr) launch(sum_columns<T>, how, piece, rows);
  });
}

}  // namespace seqfuse::cuda::transducer

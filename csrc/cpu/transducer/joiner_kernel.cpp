// A piece's features, and their gradient.
#include <cstring>

#include "cpu/ctc/rows.h"
#include "cpu/transducer/kernels.h"

namespace seqfuse::cpu::transducer {
namespace {

template <class Real>
class CellFeatures {
 public:
  CellFeatures(const JoinerPiece& piece, const ArcCell& cell)
      : dropout_(piece.dropout),
        key_(dropout_.seed == nullptr ? 0 : dropout_.key_of(cell.index)),
        encoded_(piece.encoded.at<const Real>(cell.sample, cell.frame)),
        predicted_(piece.predicted.data == nullptr
                       ? nullptr
                       : piece.predicted.at<const Real>(cell.sample, cell.column)) {}

  Vec<Real> sum(int64_t first) const {
    return predicted_ == nullptr ? load(encoded_ + first)
                                 : load(encoded_ + first) + load(predicted_ + first);
  }

  Vec<Real> dropped(Vec<Real> values, int64_t first) const {
    if (dropout_.seed == nullptr) return values;
    const auto keeps =
        dropout_.keeps(key_, convert<uint32_t>(iota<IntegerLike<Real>>()) + uint32_t(first));
    return values *
           select(convert<IntegerLike<Real>>(keeps), splat(Real(dropout_.scale)), Vec<Real>{});
  }

 private:
  Dropout dropout_;
  uint32_t key_;
  const Real *encoded_, *predicted_;
};

template <class Real>
void join(const JoinerPiece& piece) {
  ctc::share_work(piece.count, piece.features, [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      Real* const result = piece.row<Real>(row);
      const ArcCell cell = piece.grid.cell(piece.cells[row]);
      if (cell.index < 0) {
        std::memset(result, 0, piece.features * sizeof(Real));
        continue;
      }
      const CellFeatures<Real> features(piece, cell);
      for (int i = 0; i < piece.features; i += kLanes<Real>) {
        store(result + i,
              features.dropped(activate<VectorMath<Real>>(piece.activation, features.sum(i)), i));
      }
    }
  });
}

// Each thread takes some features of every row, so no sum depends on the number of threads.
template <class Real>
void add_to_inputs(const JoinerGradient& piece) {
  constexpr int kGroup = 16;
  ctc::share_work(piece.features / kGroup, piece.count * kGroup, [&](int64_t first, int64_t last) {
    for (int64_t row = 0; row < piece.count && piece.cells[row] >= 0; ++row) {
      const ArcCell cell = piece.grid.cell(piece.cells[row]);
      const CellFeatures<Real> features(piece, cell);
      const Real* upstream = piece.row<Real>(row);
      Real* const encoded = piece.grad_encoded.at<Real>(cell.sample, cell.frame);
      Real* const predicted = piece.predicted.data == nullptr
                                  ? nullptr
                                  : piece.grad_predicted.at<Real>(cell.sample, cell.column);
      for (int64_t i = first * kGroup; i < last * kGroup; i += kLanes<Real>) {
        const Vec<Real> term = chain<VectorMath<Real>>(
            piece.activation, features.dropped(load(upstream + i), i), features.sum(i));
        store(encoded + i, load(encoded + i) + term);
        if (predicted != nullptr) store(predicted + i, load(predicted + i) + term);
      }
    }
  });
}

}  // namespace

template <>
void run<kIsa>(const JoinerPiece& piece) {
  piece.dtype == Dtype::kFloat64 ? join<double>(piece) : join<float>(piece);
}

template <>
void run<kIsa>(const JoinerGradient& piece) {
  piece.dtype == Dtype::kFloat64 ? add_to_inputs<double>(piece) : add_to_inputs<float>(piece);
}

}  // namespace seqfuse::cpu::transducer

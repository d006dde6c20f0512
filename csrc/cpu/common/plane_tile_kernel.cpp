// Loads and stores tiles: by vectors if the channels are last, or else by transposing squares.
#include "cpu/common/plane_tile.h"
#include "cpu/common/transpose.h"

namespace seqfuse::cpu {
inline namespace SEQFUSE_ISA {
namespace {

// Calls `body(first element, vector, lanes)`.
template <class T, class Real, class Body>
void for_each_pixel(const Tile<Real>& tile, T* tensor, const ImageStrides strides,
                    const Bundle bundle, const Body body) {
  const Region region = tile.region();
  TilePixel<Real>* pixel = tile.data();
  for (int64_t y = region.rows.first; y < region.rows.end; ++y) {
    for (int64_t x = region.columns.first; x < region.columns.end; ++x, ++pixel) {
#pragma GCC unroll 4
      for (int v = 0; v < kBundle; ++v) {
        if (bundle.lanes[v] == 0) break;
        body(tensor + strides.offset(bundle.sample[v], bundle.channel[v], y, x), pixel->vectors[v],
             bundle.lanes[v]);
      }
    }
  }
}

// For contiguous planes, calls `body(first element, first vector, lanes, pixels)` on up to
// kLanes<Real> pixels at a time. Whole rows count as one.
template <class T, class Real, class Body>
void for_each_square(const Tile<Real>& tile, T* tensor, const ImageStrides& strides,
                     const Bundle& bundle, const Body body) {
  const int64_t length = tile.pitch() == strides.row ? tile.size() : tile.pitch();
  for (int v = 0; v < kBundle && bundle.lanes[v] > 0; ++v) {
    T* line = tensor + strides.offset(bundle.sample[v], bundle.channel[v], tile.region().rows.first,
                                      tile.region().columns.first);
    for (int64_t start = 0; start < tile.size(); start += length, line += strides.row) {
      for (int64_t i = 0; i < length; i += kLanes<Real>) {
        body(line + i, &tile.data()[start + i].vectors[v], bundle.lanes[v],
             static_cast<int>(std::min<int64_t>(kLanes<Real>, length - i)));
      }
    }
  }
}

template <class T, class Real>
void load_tile(const Tile<Real>& tile, const T* tensor, const ImageStrides& strides,
               const Bundle& bundle) {
  using Codec = LaneCodec<T, Real>;
  if (strides.channel == 1) {
    return for_each_pixel(
        tile, tensor, strides, bundle,
        [](const T* from, Vec<Real>& to, int lanes) { to = Codec::read(from, lanes); });
  }
  const int64_t step = strides.channel;
  if (strides.column != 1) {
    return for_each_pixel(tile, tensor, strides, bundle,
                          [=](const T* from, Vec<Real>& to, int lanes) {
                            T gathered[kLanes<Real>] = {};
                            for (int lane = 0; lane < lanes; ++lane)
                              gathered[lane] = from[lane * step];
                            to = Codec::read(gathered, kLanes<Real>);
                          });
  }
  for_each_square(tile, tensor, strides, bundle,
                  [=](const T* from, Vec<Real>* to, int lanes, int count) {
                    Vec<Real> square[kLanes<Real>];
#pragma GCC unroll 16
                    for (int i = 0; i < kLanes<Real>; ++i) {
                      square[i] = i < lanes ? Codec::read(from + i * step, count) : Vec<Real>{};
                    }
                    transpose(square);
#pragma GCC unroll 16
                    for (int i = 0; i < kLanes<Real>; ++i) {
                      if (i < count) to[i * kBundle] = square[i];
                    }
                  });
}

template <class T, class Real>
void store_tile(const Tile<Real>& tile, T* tensor, const ImageStrides& strides,
                const Bundle& bundle) {
  using Codec = LaneCodec<T, Real>;
  if (strides.channel == 1) {
    return for_each_pixel(tile, tensor, strides, bundle,
                          [](T* to, Vec<Real>& from, int lanes) { Codec::write(to, from, lanes); });
  }
  const int64_t step = strides.channel;
  if (strides.column != 1) {
    return for_each_pixel(tile, tensor, strides, bundle, [=](T* to, Vec<Real>& from, int lanes) {
      T gathered[kLanes<Real>];
      Codec::write(gathered, from, kLanes<Real>);
      for (int lane = 0; lane < lanes; ++lane) to[lane * step] = gathered[lane];
    });
  }
  for_each_square(tile, tensor, strides, bundle, [=](T* to, Vec<Real>* from, int lanes, int count) {
    Vec<Real> square[kLanes<Real>];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<Real>; ++i) square[i] = from[(i < count ? i : 0) * kBundle];
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<Real>; ++i) {
      if (i < lanes) Codec::write(to + i * step, square[i], count);
    }
  });
}

}  // namespace

template <class Real>
void Tile<Real>::load(Dtype dtype, const void* tensor, const ImageStrides& strides,
                      const Bundle& bundle) {
  with_dtype_of<Real>(
      dtype, [&]<class T>() { load_tile(*this, static_cast<const T*>(tensor), strides, bundle); });
}

template <class Real>
void Tile<Real>::store(Dtype dtype, void* tensor, const ImageStrides& strides,
                       const Bundle& bundle) const {
  with_dtype_of<Real>(
      dtype, [&]<class T>() { store_tile(*this, static_cast<T*>(tensor), strides, bundle); });
}

template <class Real>
void Tile<Real>::load_positions(bool are_bytes, const void* tensor, const ImageStrides& strides,
                                const Bundle& bundle) {
  if (are_bytes) return load_tile(*this, static_cast<const uint8_t*>(tensor), strides, bundle);
  load_tile(*this, static_cast<const int32_t*>(tensor), strides, bundle);
}

template <class Real>
void Tile<Real>::store_positions(bool are_bytes, void* tensor, const ImageStrides& strides,
                                 const Bundle& bundle) const {
  if (are_bytes) return store_tile(*this, static_cast<uint8_t*>(tensor), strides, bundle);
  store_tile(*this, static_cast<int32_t*>(tensor), strides, bundle);
}

template class Tile<float>;
template class Tile<double>;

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu

// Moves tiles between tensors, of any float dtype and strides, and arrays of vectors.
#pragma once

#include <algorithm>

#include "cpu/simd/math.h"
#include "view.h"

namespace hopgt {

// A matrix inside a tensor. Each row becomes one vector, with zeros past `lanes`.
struct Window {
  int64_t offset, row_stride, lane_stride;
  int64_t rows;
  int lanes;
  // More such matrices, whose rows follow in the tile.
  int repeats = 1;
  int64_t repeat_stride = 0;
};

// Row r is tile[r * step]. `V` is a full vector of floats, or of doubles for a float64 tensor.
template <class V>
void load_tile(const View& tensor, const Window& window, V* tile, int64_t step = 1);

template <class V>
void store_tile(const View& tensor, const Window& window, const V* tile, int64_t step = 1);

inline int element_bytes(const View& tensor) {
  return tensor.dtype == DType::kFloat32 ? 4 : tensor.dtype == DType::kFloat64 ? 8 : 2;
}

// Calls `body` with the vector that a tensor is computed in.
template <class Body>
void with_vector_type(const View& tensor, Body body) {
  tensor.dtype == DType::kFloat64 ? body(simd::Vec<double>{}) : body(simd::Vec<float>{});
}

// The channels that share a vector.
struct Channels {
  int64_t first;
  int lanes;
};

// The channels of vector `index`, out of `count` channels.
inline Channels channels_of(int64_t index, int64_t count, int lanes) {
  return {index * lanes, static_cast<int>(std::min<int64_t>(lanes, count - index * lanes))};
}

// Some channels of a parameter: one row of a [d], n rows of a [d, n].
inline Window parameter_window(const View& tensor, Channels channels) {
  return {channels.first * tensor.stride[0], tensor.stride[1], tensor.stride[0],
          tensor.rank == 1 ? 1 : tensor.shape[1], channels.lanes};
}

// Leaves `tile` as it is for None.
template <class V>
void load_parameter(const View& tensor, Channels channels, V* tile) {
  if (tensor) load_tile(tensor, parameter_window(tensor, channels), tile);
}

template <class V>
void store_parameter(const View& tensor, Channels channels, const V* tile) {
  if (tensor) store_tile(tensor, parameter_window(tensor, channels), tile);
}

}  // namespace hopgt

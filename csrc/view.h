// A tensor as the kernels see it: address, dtype, shape and strides. Python allocates and checks
// every tensor, so the kernels need no torch headers.
#pragma once

#include <cstdint>
#include <stdexcept>

#ifdef __CUDACC__
#define HOPGT_SHARED __host__ __device__ inline
#else
#define HOPGT_SHARED inline
#endif

namespace hopgt {

enum class DType { kNone, kFloat16, kBFloat16, kFloat32, kFloat64, kUInt8, kInt32, kInt64 };

struct View {
  static constexpr int kMaxRank = 5;

  void* pointer = nullptr;
  DType dtype = DType::kNone;  // kNone stands for Python's None.
  int rank = 0;
  int64_t shape[kMaxRank] = {};
  int64_t stride[kMaxRank] = {};  // In elements.

  HOPGT_SHARED explicit operator bool() const { return dtype != DType::kNone; }

  // The address of an element; omitted trailing indices are zero.
  template <class T, class... Index>
  HOPGT_SHARED T* at(Index... index) const {
    int64_t offset = 0;
    [[maybe_unused]] int dim = 0;
    ((offset += static_cast<int64_t>(index) * stride[dim++]), ...);
    return static_cast<T*>(pointer) + offset;
  }

  HOPGT_SHARED int64_t numel() const {
    int64_t count = dtype != DType::kNone;
    for (int dim = 0; dim < rank; ++dim) count *= shape[dim];
    return count;
  }

  bool is_half() const { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }
};

template <class T>
HOPGT_SHARED constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

// Calls `body` with a float or a double, whichever `view` holds.
template <class Body>
void with_real_type(const View& view, Body&& body) {
  if (view.dtype == DType::kFloat32) return body(float{});
  if (view.dtype == DType::kFloat64) return body(double{});
  throw std::invalid_argument("expected a float32 or float64 tensor");
}

}  // namespace hopgt

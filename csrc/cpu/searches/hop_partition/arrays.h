// Workspace arrays for the hop partition.
#pragma once

#include <cstdlib>
#include <memory>

#include "cpu/pages.h"

namespace hopgt {

constexpr int kPadding = 16;  // Lists of nodes are read and written in whole vectors.

// calloc maps large blocks lazily, so a search pays only for the pages that it reaches.
template <class T>
class ZeroedArray {
 public:
  explicit ZeroedArray(int64_t size) : block_(std::calloc(size * sizeof(T) + 64, 1), &std::free) {
    if (!block_) throw std::bad_alloc();
    data_ = reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(block_.get()) + 63) & ~uintptr_t{63});
  }
  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  std::unique_ptr<void, void (*)(void*)> block_;
  T* data_;
};

// Uninitialised and padded, for an array that will be written in full.
template <class T>
class OwnedView {
 public:
  OwnedView(DType dtype, int64_t size)
      : data_(new T[size + kPadding]), view_{data_.get(), dtype, 1, {size}, {1}} {
    prefer_huge_pages<T>(view_);
  }
  const View& view() const { return view_; }

 private:
  std::unique_ptr<T[]> data_;
  View view_;
};

}  // namespace hopgt

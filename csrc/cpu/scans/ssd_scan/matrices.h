// Small matrices that stay in the cache, and their products.
#pragma once

#include <algorithm>

#include "cpu/simd/chunks.h"
#include "cpu/simd/transpose.h"

namespace hopgt::ssd {

template <class T>
constexpr int64_t padded(int64_t count) {
  return ceil_div<int64_t>(count, simd::kLanes<T>) * simd::kLanes<T>;
}

// Both sides are padded with zeros to whole vectors, and `product` may read a few rows more.
template <class T>
class Matrix : public Rows<T> {
 public:
  Matrix(int64_t rows, int64_t columns)
      : Rows<T>(nullptr, padded<T>(columns)), values_((padded<T>(rows) + 8) * this->stride) {
    this->first = values_.data();
  }

 private:
  Buffer<T> values_;
};

// Calls body(column, how many of the vector's lanes exist) across `width` columns.
template <class T>
HOPGT_INLINE void for_each_vector(int64_t width, auto body) {
  int64_t column = 0;
  for (; column + simd::kLanes<T> <= width; column += simd::kLanes<T>)
    body(column, simd::kLanes<T>);
  if (column < width) body(column, width - column);
}

template <class T>
HOPGT_INLINE simd::Vec<T> load(const T* from, int64_t lanes = simd::kLanes<T>) {
  return Chunk<simd::Vec<T>, 1>::load_first(from, lanes)[0];
}

template <class T>
HOPGT_INLINE void store(T* to, simd::Vec<T> value, int64_t lanes = simd::kLanes<T>) {
  Chunk<simd::Vec<T>, 1>{value}.store_first(to, lanes);
}

// Writes exactly `width` columns of each row, times factor(row).
template <class T>
HOPGT_INLINE void copy(Rows<T> from, int64_t rows, int64_t width, Rows<T> to, auto factor) {
  for (int64_t row = 0; row < rows; ++row) {
    const T scale = factor(row);
    for_each_vector<T>(width, [&](int64_t column, int64_t lanes) HOPGT_INLINED {
      store(to[row] + column, scale * load(from[row] + column, lanes), lanes);
    });
  }
}

template <class T>
void copy(Rows<T> from, int64_t rows, int64_t width, Rows<T> to) {
  copy(from, rows, width, to, [](int64_t) { return T{1}; });
}

// Writes exactly [width, rows].
template <class T>
void transpose(Rows<T> from, int64_t rows, int64_t width, Rows<T> to) {
  constexpr int kLanes = simd::kLanes<T>;
  for_each_vector<T>(rows, [&](int64_t row, int64_t height) HOPGT_INLINED {
    for_each_vector<T>(width, [&](int64_t column, int64_t lanes) HOPGT_INLINED {
      simd::Vec<T> square[kLanes];
      HOPGT_UNROLL
      for (int i = 0; i < kLanes; ++i)
        square[i] = i < height ? load(from[row + i] + column, lanes) : simd::Vec<T>{};
      simd::transpose(square);
      HOPGT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (i < lanes) store(to[column + i] + row, square[i], height);
      }
    });
  });
}

// The left side of a product: element (row, term) is at row * of_row + term * of_term.
template <class T>
struct Left {
  const T* first;
  int64_t of_row, of_term;
};

template <class T>
Left<T> plain(const Matrix<T>& matrix) {
  return {matrix.first, matrix.stride, 1};
}

template <class T>
Left<T> transposed(const Matrix<T>& matrix) {
  return {matrix.first, 1, matrix.stride};
}

struct Range {
  int64_t begin, end;
};

// Calls finish(row, column, vector) with left × right, over some rows, terms and whole vectors.
template <class T>
HOPGT_INLINE void multiply(Left<T> left, Rows<T> right, Range rows, Range terms, int64_t width,
                           auto finish) {
  left.first += rows.begin * left.of_row + terms.begin * left.of_term;
  right.first = right[terms.begin];
  const auto of_chunk = [=]<class V, int N>(int64_t first) HOPGT_APART {
    product(
        static_cast<int>(rows.end - rows.begin), terms.end - terms.begin,
        [left](int row, int64_t term) {
          return left.first[row * left.of_row + term * left.of_term];
        },
        right, first, Chunk<V, N>{}, [](int64_t, T a, V b) { return a * b; },
        [=](int row, int64_t column, const Chunk<V, N>& sum) HOPGT_INLINED {
          HOPGT_UNROLL
          for (int i = 0; i < N; ++i)
            finish(rows.begin + row, column + i * simd::kLanes<T>, sum[i]);
        });
  };
  for_each_whole_chunk<T, simd::kRegisters / 8>(padded<T>(width), of_chunk);
}

template <class T>
auto store_in(Rows<T> to) {
  return [to](int64_t row, int64_t column, simd::Vec<T> sum) { store(to[row] + column, sum); };
}

template <class T>
auto add_to(Rows<T> to) {
  return
      [to](int64_t row, int64_t column, simd::Vec<T> sum) { simd::add_to(to[row] + column, sum); };
}

template <class T>
HOPGT_INLINE T dot(const T* a, const T* b, int64_t width) {
  simd::Vec<T> sum = {};
  for_each_vector<T>(width, [&](int64_t column, int64_t lanes) HOPGT_INLINED {
    sum += load(a + column, lanes) * load(b + column, lanes);
  });
  return simd::reduce_sum(sum);
}

}  // namespace hopgt::ssd

// Software prefetching for the scan's tiles.
#pragma once

#include "cpu/scans/sequences/packed_sequences.h"

namespace hopgt {

// A tile touches a cache line or two in each of many rows, which the hardware cannot predict. So
// this lists the lines of the next tile, and the loops over the current one prefetch one line per
// iteration (a "turn").
class Prefetcher {
 public:
  static constexpr unsigned kLines = 512;

  void clear() { count_ = 0; }

  void add(const View& tensor, const Window& window) {
    const int size = element_bytes(tensor);
    int64_t near = window.lane_stride * size, far = window.row_stride * size;
    int64_t near_count = window.lanes, far_count = window.rows;
    if (near > far) std::swap(near, far), std::swap(near_count, far_count);
    if (!tensor || near > kLine) return;
    int64_t bytes = (near_count - 1) * near + size;
    if (far <= bytes) bytes += (std::exchange(far_count, 1) - 1) * far;
    unsigned count = count_;
    for (int repeat = 0; repeat < window.repeats; ++repeat) {
      const char* first =
          tensor.at<char>() + (window.offset + repeat * window.repeat_stride) * size;
      if (bytes <= kLine) {
        add_lines(first, far, far_count, count);
      } else {
        for (int64_t i = 0; i < far_count; ++i)
          add_lines(first + i * far, kLine, ceil_div<int64_t>(bytes, kLine), count);
      }
    }
    count_ = count;
  }

  void add(const View& tensor, const Chunk& chunk, Channels lanes, int64_t offset = 0) {
    if (!tensor) return;
    chunk.for_each_window(tensor, lanes, offset,
                          [&](const Window& window, int) { add(tensor, window); });
  }

  // Whole short rows of a contiguous [b, d, L] are one range, which is quicker to list. Where they
  // are that and fit the cache, adds the share of it that `lanes` have of d, and returns true.
  bool add_slice(const View& tensor, const Chunk& chunk, Channels lanes) {
    const int64_t width = tensor.shape[1], length = tensor.shape[2];
    const Piece& piece = chunk.pieces[0];
    if (width > kMostSliced || chunk.piece_count > 1 || piece.length != length ||
        tensor.stride[0] != width * length || tensor.stride[1] != length || tensor.stride[2] != 1) {
      return false;
    }
    const int size = element_bytes(tensor);
    const char* first =
        tensor.at<char>() + (piece.row * width * length + lanes.first * chunk.steps) * size;
    add_lines(first, kLine, ceil_div(lanes.lanes * chunk.steps * size, kLine), count_);
    return true;
  }

  HOPGT_INLINE void fetch(unsigned& turn) const {
    __builtin_prefetch(lines_[turn++ % kLines], 0, 2);
  }

  // For a tile that had fewer turns than lines.
  void fetch_rest(unsigned turn) const {
    while (turn < count_) fetch(turn);
  }

 private:
  static constexpr int kLine = 64, kMostSliced = 256;

  HOPGT_INLINE void add_lines(const char* first, int64_t stride, int64_t lines, unsigned& count) {
    const unsigned end = std::min<int64_t>(kLines, count + lines);
    for (; count < end; first += stride) lines_[count++] = first;
  }

  const char* lines_[kLines] = {};
  unsigned count_ = 0;
};

}  // namespace hopgt

#pragma once

#include "cpu/sequences/timeline.h"

namespace hopgt {

// A tile touches a line or two in each of many rows, which the processor cannot foresee. So the
// lines of the next tile are listed, and the loops over this one ask for them, one a turn.
class Prefetcher {
 public:
  static constexpr unsigned kLines = 512;

  void clear() { count_ = 0; }

  void add(const View& tensor, const Chunk& chunk, Channels lanes, int64_t offset = 0) {
    if (!tensor) return;
    const int size = element_bytes(tensor);
    unsigned count = count_;
    chunk.for_each_window(tensor, lanes, offset, [&](const Window& window, int) {
      int64_t near = window.lane_stride * size, far = window.row_stride * size;
      int64_t near_count = window.lanes, far_count = window.rows;
      if (near > far) std::swap(near, far), std::swap(near_count, far_count);
      int64_t bytes = (near_count - 1) * near + size;
      if (far <= bytes) bytes += (std::exchange(far_count, 1) - 1) * far;
      if (near > kLine) return;
      for (int repeat = 0; repeat < window.repeats; ++repeat) {
        const char* first =
            tensor.at<char>() + (window.offset + repeat * window.repeat_stride) * size;
        for (int64_t i = 0; i < far_count; ++i, first += far) {
          for (int64_t at = 0; at < bytes && count < kLines; at += kLine)
            lines_[count++] = first + at;
        }
      }
    });
    count_ = count;
  }

  HOPGT_INLINE void fetch(unsigned& turn) const {
    __builtin_prefetch(lines_[turn++ % kLines], 0, 2);
  }

  // For a tile that had fewer turns than lines.
  void fetch_rest(unsigned turn) const {
    while (turn < count_) fetch(turn);
  }

 private:
  static constexpr int kLine = 64;

  const char* lines_[kLines] = {};
  unsigned count_ = 0;
};

}  // namespace hopgt

// The hash behind dropout and sampling. hopgt/reference/random.py is its definition.
#pragma once

#include "view.h"

namespace hopgt {

// `Bits` is uint32_t or a vector of them.
template <class Bits>
HOPGT_SHARED Bits mix_bits(Bits x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

HOPGT_SHARED uint32_t random_stream(int64_t seed, int64_t row, int64_t head) {
  const uint32_t of_row = mix_bits(static_cast<uint32_t>(seed) ^ static_cast<uint32_t>(row));
  return mix_bits(of_row + static_cast<uint32_t>(seed >> 32) + static_cast<uint32_t>(head));
}

// One-to-one in `member`, so a sample by smallest value has no ties.
template <class Bits>
HOPGT_SHARED Bits random_bits(uint32_t stream, Bits member) {
  return mix_bits<Bits>(member * 0x9E3779B1u + stream);
}

}  // namespace hopgt

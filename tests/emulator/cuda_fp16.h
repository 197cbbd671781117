// Stands in for CUDA's header of this name, for finite values.
#pragma once

#include <cmath>
#include <cstdint>

struct __half {
  uint16_t bits;
};

inline __half __double2half(double value) {
  const int exponent = std::ilogb(std::fmax(std::fabs(value), 0x1p-14));
  const int units = static_cast<int>(std::nearbyint(std::ldexp(std::fabs(value), 10 - exponent)));
  return {static_cast<uint16_t>(std::signbit(value) << 15 | (((exponent + 14) << 10) + units))};
}

inline float __half2float(__half half) {
  const int field = half.bits >> 10 & 31, units = (half.bits & 1023) + (field > 0) * 1024;
  return units * 0x1p-24f * (1 << (field - (field > 0))) * (half.bits >> 15 ? -1 : 1);
}

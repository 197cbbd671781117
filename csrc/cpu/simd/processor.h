// What the processor that runs this has.
#pragma once

#include <string>
#include <vector>

namespace hopgt::simd {

// The names of the modules that it can run, slowest first.
inline std::vector<std::string> instruction_sets() {
  std::vector<std::string> names = {"baseline"};
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
  if (!(HAS("avx2") && HAS("fma") && HAS("bmi") && HAS("bmi2"))) return names;
  names.push_back("avx2");
  if (!(HAS("avx512f") && HAS("avx512dq") && HAS("avx512bw") && HAS("avx512vl"))) return names;
  names.push_back("avx512");
#undef HAS
#endif
  return names;
}

inline bool is_amd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace hopgt::simd

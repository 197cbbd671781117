// Asks Linux for huge pages for large outputs.
#pragma once

#include <sys/mman.h>

#include "view.h"

namespace hopgt {

// For a contiguous output that has not been written yet. Where Linux grants huge pages on request
// only, this spares a fault for every 4 kB.
template <class T>
void prefer_huge_pages([[maybe_unused]] const View& output) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(output.pointer);
  const uintptr_t begin = ceil_div(start, kHuge) * kHuge;
  const uintptr_t end = (start + output.numel() * sizeof(T)) / kHuge * kHuge;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace hopgt

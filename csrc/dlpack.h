// The memory layouts of DLPack 1, an ABI that torch keeps between versions. Only what is used.
#pragma once

#include <cstdint>

namespace hopgt::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr int32_t kCpu = 1;

struct Element {
  uint8_t kind, bits;
  uint16_t lanes = 1;

  bool operator==(const Element&) const = default;
};

struct Tensor {
  void* data;
  int32_t device_type, device_index, rank;
  Element element;
  int64_t *shape, *stride;
  uint64_t byte_offset;
};

struct OwnedTensor {
  uint32_t major, minor;
  void* owner;
  void (*release)(OwnedTensor*);
  uint64_t flags;
  Tensor tensor;
};

// A framework's table of functions. They give 0, or else set a Python error.
struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void *allocate, *own;
  int (*wrap)(OwnedTensor* tensor, void** object);
  int (*describe)(void* object, Tensor* tensor);  // May be null.
};

}  // namespace hopgt::dlpack

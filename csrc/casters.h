// Converts Python arguments for the kernels, through attributes alone: no torch header or library.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "knn.h"
#include "sets.h"

namespace hopgt {

namespace py = pybind11;

inline DType parse_dtype(const std::string& name) {
  static constexpr std::pair<const char*, DType> kNames[] = {
      {"torch.float32", DType::kFloat32},   {"torch.int64", DType::kInt64},
      {"torch.int32", DType::kInt32},       {"torch.float64", DType::kFloat64},
      {"torch.bfloat16", DType::kBFloat16}, {"torch.float16", DType::kFloat16},
      {"torch.uint8", DType::kUInt8},       {"torch.bool", DType::kUInt8}};
  for (const auto& [known, dtype] : kNames) {
    if (name == known) return dtype;
  }
  throw py::type_error("no kernel takes a tensor of " + name);
}

// Torch has one object for each dtype. The GIL guards the cache.
inline DType dtype_of(const py::object& dtype) {
  static std::vector<std::pair<py::handle, DType>> seen;
  for (const auto& [object, known] : seen) {
    if (object.is(dtype)) return known;
  }
  const DType parsed = parse_dtype(py::str(dtype));
  seen.emplace_back(dtype.inc_ref(), parsed);
  return parsed;
}

// Python caches the look-up of an interned name, which halves the cost of passing a tensor.
inline py::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

// Loads the aggregate `Record` from a Python tuple that has its `Fields` in order.
template <class Record, class... Fields>
struct RecordCaster {
  PYBIND11_TYPE_CASTER(Record, py::detail::const_name("tuple"));

  bool load(py::handle source, bool) {
    value = std::apply([](auto... fields) { return Record{fields...}; },
                       source.cast<std::tuple<Fields...>>());
    return true;
  }
};

template <class Kernel>
void def_kernel(py::module_& module, const char* name, Kernel kernel) {
  module.def(name, kernel, py::call_guard<py::gil_scoped_release>());
}

}  // namespace hopgt

template <>
struct pybind11::detail::type_caster<hopgt::View> {
  PYBIND11_TYPE_CASTER(hopgt::View, const_name("Tensor | None"));

  bool load(handle tensor, bool) {
    if (tensor.is_none()) return true;
    if (!describe(tensor)) return false;
    const bool lacks_memory = !value.pointer && value.numel();
    if (lacks_memory && !tensor.attr("_is_zerotensor")().cast<bool>()) {
      throw value_error("no kernel takes a tensor that has no memory");
    }
    // Autograd's zeros have no memory, and that of `x.conj().imag` has the other sign.
    static const handle kIsNeg = hopgt::interned("is_neg");
    if (!lacks_memory && !tensor.attr(kIsNeg)().cast<bool>()) return true;
    const object copy = tensor.attr("new_empty")(tensor.attr("shape")).attr("copy_")(tensor);
    loader_life_support::add_patient(copy);
    return describe(copy);
  }

 private:
  bool describe(handle tensor) {
    using hopgt::interned;
    static const handle kShape = interned("shape"), kStride = interned("stride"),
                        kPointer = interned("data_ptr"), kDType = interned("dtype");
    const tuple shape = tensor.attr(kShape), stride = tensor.attr(kStride)();
    if (shape.size() > hopgt::View::kMaxRank) return false;
    value.pointer = reinterpret_cast<void*>(tensor.attr(kPointer)().cast<uintptr_t>());
    value.dtype = hopgt::dtype_of(tensor.attr(kDType));
    value.rank = static_cast<int>(shape.size());
    for (int dim = 0; dim < value.rank; ++dim) {
      value.shape[dim] = shape[dim].cast<int64_t>();
      value.stride[dim] = stride[dim].cast<int64_t>();
    }
    return true;
  }
};

#define HOPGT_RECORD(Record, ...)                     \
  template <>                                         \
  struct pybind11::detail::type_caster<hopgt::Record> \
      : hopgt::RecordCaster<hopgt::Record, __VA_ARGS__> {}

HOPGT_RECORD(InEdges, hopgt::View, hopgt::View, hopgt::View);
HOPGT_RECORD(Sets, hopgt::View, hopgt::View, hopgt::View, hopgt::View);
HOPGT_RECORD(knn::Features, hopgt::View, hopgt::View, hopgt::View);
HOPGT_RECORD(knn::Problem, hopgt::knn::Features, hopgt::knn::Features, int64_t, double, bool, bool,
             bool, hopgt::View, hopgt::View, hopgt::View, hopgt::View, hopgt::View, hopgt::View,
             hopgt::View, hopgt::View);

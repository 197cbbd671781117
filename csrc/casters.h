// pybind11 casters that turn tensors into `View`s, and tuples into the kernels' structs.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <string>
#include <tuple>

#include "fps.h"
#include "knn.h"
#include "sets.h"

namespace hopgt {

namespace py = pybind11;

inline DType dtype_of(py::handle dtype) {
  static constexpr std::pair<const char*, DType> kNames[] = {
      {"float32", DType::kFloat32}, {"int64", DType::kInt64},       {"int32", DType::kInt32},
      {"float64", DType::kFloat64}, {"bfloat16", DType::kBFloat16}, {"float16", DType::kFloat16},
      {"uint8", DType::kUInt8},     {"bool", DType::kUInt8}};
  static PyObject* objects[std::size(kNames)];  // Looked up once, and never freed.
  for (size_t i = 0; i < std::size(kNames); ++i) {
    if (!objects[i])
      objects[i] = py::getattr(py::module_::import("torch"), kNames[i].first).release().ptr();
    if (objects[i] == dtype.ptr()) return kNames[i].second;
  }
  throw py::type_error("no kernel takes a tensor of " + std::string(py::str(dtype)));
}

// Reads a dense tensor through its Python attributes, so that no torch header or library is needed.
// Kernels run inside registered operators, where the dispatcher has resolved lazy tensors.
inline View view_of(py::handle tensor) {
  static const py::handle kShape = PyUnicode_InternFromString("shape"),
                          kStride = PyUnicode_InternFromString("stride"),
                          kPointer = PyUnicode_InternFromString("data_ptr"),
                          kDType = PyUnicode_InternFromString("dtype");
  const py::tuple shape = tensor.attr(kShape), stride = tensor.attr(kStride)();
  if (shape.size() > View::kMaxRank) throw py::type_error("no kernel takes so many dimensions");
  View view{reinterpret_cast<void*>(tensor.attr(kPointer)().cast<uintptr_t>()),
            dtype_of(py::getattr(tensor, kDType)), static_cast<int>(shape.size())};
  for (int dim = 0; dim < view.rank; ++dim) {
    view.shape[dim] = shape[dim].cast<int64_t>();
    view.stride[dim] = stride[dim].cast<int64_t>();
  }
  if (!view.pointer && view.numel())
    throw py::value_error("no kernel takes a tensor that has no memory");
  return view;
}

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
    if (!tensor.is_none()) value = hopgt::view_of(tensor);
    return true;
  }
};

#define HOPGT_RECORD(Record, ...)                     \
  template <>                                         \
  struct pybind11::detail::type_caster<hopgt::Record> \
      : hopgt::RecordCaster<hopgt::Record, __VA_ARGS__> {}

HOPGT_RECORD(InEdges, hopgt::View, hopgt::View, hopgt::View);
HOPGT_RECORD(Sets, hopgt::View, hopgt::View, hopgt::View, hopgt::View);
HOPGT_RECORD(FarthestPoints, hopgt::View, hopgt::View, hopgt::View);
HOPGT_RECORD(knn::Features, hopgt::View, hopgt::View, hopgt::View);
HOPGT_RECORD(knn::Problem, hopgt::knn::Features, hopgt::knn::Features, int64_t, double, bool, bool,
             bool, hopgt::View, hopgt::View, hopgt::View, hopgt::View, hopgt::View, hopgt::View,
             hopgt::View, hopgt::View, hopgt::View, double);

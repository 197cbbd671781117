// Converts Python arguments for the kernels.
#pragma once

#include <tuple>

#include "knn.h"
#include "sets.h"
#include "tensors.h"

namespace hopgt {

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
    std::optional<hopgt::View> view = hopgt::plain_view(tensor);
    if (!view) view = any_view(tensor);
    if (view) value = *view;
    return view.has_value();
  }

 private:
  static std::optional<hopgt::View> any_view(handle tensor) {
    const std::optional<hopgt::View> view = hopgt::view_by_attributes(tensor);
    if (!view || hopgt::holds_its_values(tensor, *view)) return view;
    if (!view->pointer && view->numel() && !tensor.attr("_is_zerotensor")().cast<bool>()) {
      throw value_error("no kernel takes a tensor that has no memory");
    }
    const object copy = tensor.attr("new_empty")(tensor.attr("shape")).attr("copy_")(tensor);
    loader_life_support::add_patient(copy);
    return hopgt::view_by_attributes(copy);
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

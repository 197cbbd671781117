// Reads and makes torch's tensors with no torch header or library. DLPack's table of functions does
// it in a tenth of the time, and attributes do it where a torch or a tensor has no such table.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <new>
#include <optional>
#include <string>
#include <vector>

#include "dlpack.h"
#include "view.h"

namespace hopgt {

namespace py = pybind11;

struct DTypeNames {
  DType dtype;
  const char* in_torch;
  dlpack::Element in_dlpack;
};

inline constexpr DTypeNames kDTypes[] = {
    {DType::kFloat32, "float32", {2, 32}},   {DType::kInt64, "int64", {0, 64}},
    {DType::kInt32, "int32", {0, 32}},       {DType::kFloat64, "float64", {2, 64}},
    {DType::kBFloat16, "bfloat16", {4, 16}}, {DType::kFloat16, "float16", {2, 16}},
    {DType::kUInt8, "uint8", {1, 8}},        {DType::kUInt8, "bool", {6, 8}}};

// Python caches the look-up of an interned name, which halves the cost of an attribute.
inline py::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

// What is looked up once, and never freed. The GIL guards it.
struct Torch {
  static const Torch& get() {
    static const Torch* torch = nullptr;
    return *(torch ? torch : torch = new Torch);
  }

  const py::object module = py::module_::import("torch"), tensor = module.attr("Tensor"),
                   parameter = module.attr("nn").attr("Parameter"),
                   strided = module.attr("strided"), cpu = module.attr("device")("cpu");
  std::vector<py::object> dtypes;  // In the order of kDTypes.
  const dlpack::Exchange* exchange = nullptr;

 private:
  Torch() {
    for (const DTypeNames& names : kDTypes) dtypes.push_back(module.attr(names.in_torch));
    constexpr char kName[] = "dlpack_exchange_api";
    const py::object capsule = py::getattr(tensor, "__dlpack_c_exchange_api__", py::none());
    if (!PyCapsule_IsValid(capsule.ptr(), kName)) return;
    exchange = static_cast<dlpack::Exchange*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    while (exchange && exchange->major != dlpack::kMajorVersion) exchange = exchange->older;
    if (exchange && !exchange->describe) exchange = nullptr;
  }
};

inline py::object call_method(py::handle object, py::handle name) {
  PyObject* const result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// For a dense tensor of any class, on any device. Nothing if it has too many dimensions.
inline std::optional<View> view_by_attributes(py::handle tensor) {
  static const py::handle kShape = interned("shape"), kStride = interned("stride"),
                          kPointer = interned("data_ptr"), kDType = interned("dtype");
  const py::tuple shape = tensor.attr(kShape), stride = call_method(tensor, kStride);
  if (shape.size() > View::kMaxRank) return {};
  const py::object dtype = tensor.attr(kDType);
  const auto& dtypes = Torch::get().dtypes;
  const auto known = std::ranges::find(dtypes, dtype.ptr(), [](py::handle x) { return x.ptr(); });
  if (known == dtypes.end()) {
    throw py::type_error("no kernel takes a tensor of " + std::string(py::str(dtype)));
  }
  View view{reinterpret_cast<void*>(call_method(tensor, kPointer).cast<uintptr_t>()),
            kDTypes[known - dtypes.begin()].dtype, static_cast<int>(shape.size())};
  for (int dim = 0; dim < view.rank; ++dim) {
    view.shape[dim] = shape[dim].cast<int64_t>();
    view.stride[dim] = stride[dim].cast<int64_t>();
  }
  return view;
}

inline std::optional<View> cpu_view_by_dlpack(py::handle tensor, const dlpack::Exchange& exchange) {
  dlpack::Tensor from;
  if (exchange.describe(tensor.ptr(), &from) != 0) throw py::error_already_set();
  const auto known = std::ranges::find(kDTypes, from.element, &DTypeNames::in_dlpack);
  if (from.device_type != dlpack::kCpu || from.rank > View::kMaxRank ||
      known == std::end(kDTypes)) {
    return {};
  }
  View view{from.data ? static_cast<char*>(from.data) + from.byte_offset : nullptr, known->dtype,
            from.rank};
  for (int dim = 0; dim < view.rank; ++dim) {
    view.shape[dim] = from.shape[dim], view.stride[dim] = from.stride[dim];
  }
  return view;
}

// Autograd's zeros have no memory, and that of `x.conj().imag` has the other sign.
inline bool holds_its_values(py::handle tensor, const View& view) {
  static const py::handle kIsNeg = interned("is_neg");
  return (view.pointer || !view.numel()) && call_method(tensor, kIsNeg).ptr() == Py_False;
}

// Nothing unless `value` is a dense CPU tensor or parameter, of no subclass, that kernels can read.
inline std::optional<View> plain_view(py::handle value) {
  static const py::handle kIsCpu = interned("is_cpu"), kLayout = interned("layout");
  const Torch& torch = Torch::get();
  const py::handle type = py::type::handle_of(value);
  if (!type.is(torch.tensor) && !type.is(torch.parameter)) return {};
  std::optional<View> view;
  try {
    if (torch.exchange) {
      view = cpu_view_by_dlpack(value, *torch.exchange);
    } else if (value.attr(kIsCpu).ptr() == Py_True &&
               torch.strided.is(py::getattr(value, kLayout))) {
      view = view_by_attributes(value);
    }
  } catch (const py::error_already_set& error) {  // Sparse, nested, or wrapped by a transform.
    if (!error.matches(PyExc_Exception)) throw;
  } catch (const py::type_error&) {
  }
  if (view && !holds_its_values(value, *view)) view.reset();
  return view;
}

struct NewTensor {
  py::object object;
  View view;
};

// Uninitialised, contiguous and on the CPU, with one or two dimensions. A small one's storage
// cannot grow, like that of `torch.from_numpy`.
inline NewTensor new_tensor(DType dtype, int rank, int64_t rows, int64_t columns = 1) {
  constexpr int64_t kMostSmall = 1 << 12;  // With more elements, `torch.empty` adds little.
  constexpr uintptr_t kAlignment = 64;     // That of torch's own tensors.
  const Torch& torch = Torch::get();
  const auto names = std::ranges::find(kDTypes, dtype, &DTypeNames::dtype);
  if (!torch.exchange || rows * columns > kMostSmall) {
    const py::tuple shape =
        rank == 1 ? py::tuple(py::make_tuple(rows)) : py::tuple(py::make_tuple(rows, columns));
    const py::object tensor = torch.module.attr("empty")(
        shape, py::arg("dtype") = torch.dtypes[names - kDTypes], py::arg("device") = torch.cpu);
    // Within `torch.func.grad` it is a wrapper without memory, but the table still makes one.
    if (const std::optional<View> view = plain_view(tensor)) return {tensor, *view};
    if (!torch.exchange) throw py::value_error("no kernel takes a tensor that has no memory");
  }
  struct Block {
    dlpack::OwnedTensor owned;
    int64_t shape[2], stride[2];
  };
  const size_t nbytes = rows * columns * names->in_dlpack.bits / 8;
  Block* const block = static_cast<Block*>(operator new(sizeof(Block) + kAlignment + nbytes));
  void* const data = reinterpret_cast<void*>(
      ceil_div(reinterpret_cast<uintptr_t>(block + 1), kAlignment) * kAlignment);
  const int64_t row_stride = std::max<int64_t>(columns, 1);
  const auto release = [](dlpack::OwnedTensor* owned) { operator delete(owned->owner); };
  *block = {{dlpack::kMajorVersion,
             0,
             block,
             release,
             0,
             {data, dlpack::kCpu, 0, rank, names->in_dlpack, block->shape, block->stride, 0}},
            {rows, columns},
            {row_stride, 1}};
  void* tensor;
  if (torch.exchange->wrap(&block->owned, &tensor) != 0) throw py::error_already_set();
  return {py::reinterpret_steal<py::object>(static_cast<PyObject*>(tensor)),
          {data, dtype, rank, {rows, columns}, {row_stride, 1}}};
}

// Nothing unless `value` is a Python int from 0 to `highest`.
inline std::optional<int64_t> plain_count(py::handle value, int64_t highest = INT64_MAX) {
  int overflows;
  const int64_t count =
      PyLong_CheckExact(value.ptr()) ? PyLong_AsLongLongAndOverflow(value.ptr(), &overflows) : -1;
  return count >= 0 && count <= highest ? std::optional(count) : std::nullopt;
}

}  // namespace hopgt

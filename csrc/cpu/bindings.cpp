// The CPU modules' functions. hopgt/_native/baseline.pyi has their Python signatures.
#include <pybind11/stl.h>

#include "casters.h"
#include "cpu/matmul/matmul.h"
#include "cpu/parallel.h"
#include "cpu/route_log.h"
#include "cpu/scans/causal_conv/causal_conv.h"
#include "cpu/scans/decode_step/decode_step.h"
#include "cpu/scans/selective_scan/selective_scan.h"
#include "cpu/scans/ssd_scan/ssd_scan.h"
#include "cpu/searches/fps/fps.h"
#include "cpu/searches/hop_partition/hop_partition.h"
#include "cpu/searches/knn/knn.h"
#include "cpu/sets/group_edges/group_edges.h"
#include "cpu/sets/reduce_sets.h"
#include "cpu/sets/token_attention/token_attention.h"
#include "cpu/simd/processor.h"

HOPGT_RECORD(ScanTensors, hopgt::View, hopgt::View, hopgt::View, hopgt::View, hopgt::View,
             hopgt::View, hopgt::View, hopgt::View, hopgt::View);
HOPGT_RECORD(SsdTensors, hopgt::View, hopgt::View, hopgt::View, hopgt::View, hopgt::View,
             hopgt::View, hopgt::View);
HOPGT_RECORD(StepInputs, hopgt::View, hopgt::View, hopgt::View, hopgt::View, hopgt::View,
             hopgt::View, hopgt::View, hopgt::View, hopgt::View, hopgt::View, hopgt::View,
             hopgt::View);

HOPGT_RECORD(SetInputs, hopgt::View, hopgt::View, hopgt::View, hopgt::View, hopgt::View,
             hopgt::View, hopgt::View, hopgt::View);
HOPGT_RECORD(SetOutputs, hopgt::View, hopgt::View, hopgt::View, hopgt::View);
HOPGT_RECORD(SetLabels, hopgt::View, hopgt::View, hopgt::View, hopgt::View, hopgt::View,
             hopgt::View);
HOPGT_RECORD(SetSettings, std::string, int64_t, double, uint32_t, double);
HOPGT_RECORD(SetProblem, hopgt::SetInputs, hopgt::Sets, hopgt::SetLabels, hopgt::SetSettings);

namespace hopgt {

void raise_pending_signals() {
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

namespace {

void explain_lack_of_memory(std::exception_ptr error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::bad_alloc&) {
    py::set_error(PyExc_MemoryError, "hopgt: a kernel's workspace does not fit in memory");
  }
}

void bind(py::module_& module) {
  py::register_local_exception_translator(explain_lack_of_memory);
  module.def("instruction_sets", &simd::instruction_sets);
  module.def("reset_route_log", &reset_route_log);
  py::class_<HopSearch>(module, "HopSearch", py::module_local());
  def_kernel(module, "index_bounds", &index_bounds);
  def_kernel(module, "prepare_hops", &prepare_hops);
  def_kernel(module, "count_hops", &count_hops);
  def_kernel(module, "fill_hops", &fill_hops);
  def_kernel(module, "fill_relations", &fill_relations);
  def_kernel(module, "knn", &knn::search);
  def_kernel(module, "join_lists", &knn::join_lists);
  def_kernel(module, "fps", &fps);
  module.attr("KNN_MOST_ROWS") = knn::kMostRows;
  def_kernel(module, "selective_scan_forward", &selective_scan_forward);
  def_kernel(module, "selective_scan_backward", &selective_scan_backward);
  def_kernel(module, "ssd_scan_forward", &ssd_scan_forward);
  def_kernel(module, "ssd_scan_backward", &ssd_scan_backward);
  def_kernel(module, "decode_step", &decode_step);
  def_kernel(module, "causal_conv_forward", &causal_conv_forward);
  def_kernel(module, "causal_conv_backward", &causal_conv_backward);
  def_kernel(module, "edge_sets", &edge_sets);
  def_kernel(module, "sets_forward", &sets_forward);
  def_kernel(module, "sets_backward", &sets_backward);
  def_kernel(module, "matmul", &matmul);
  module.def("matmul_beats_mkl", &matmul_beats_mkl);
  module.attr("MOST_TOKENS") = kMostTokens;
  def_kernel(module, "token_attention_forward", &token_attention_forward);
  def_kernel(module, "token_attention_backward", &token_attention_backward);
}

}  // namespace
}  // namespace hopgt

// This file is compiled once and linked into the module of each instruction set. Python calls the
// entry point that matches the module's file name.
PYBIND11_MODULE(baseline, module) { hopgt::bind(module); }
PYBIND11_MODULE(avx2, module) { hopgt::bind(module); }
PYBIND11_MODULE(avx512, module) { hopgt::bind(module); }

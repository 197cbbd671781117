// The CUDA module's functions. hopgt/_native/cuda.pyi has their Python signatures.
#include "casters.h"
#include "cuda/device.h"
#include "cuda/fps/fps.h"
#include "cuda/hop_partition/hop_partition.h"
#include "cuda/knn/knn.h"

HOPGT_RECORD(cuda::HopSearch, hopgt::InEdges, hopgt::View, int64_t, int64_t, hopgt::Sets);
HOPGT_RECORD(cuda::RoundedRows, hopgt::View, hopgt::View, hopgt::View);
HOPGT_RECORD(cuda::Request, hopgt::View, hopgt::View, hopgt::View, hopgt::View, hopgt::View,
             int64_t, int64_t, bool);
HOPGT_RECORD(cuda::BoxTree, hopgt::View, hopgt::View, hopgt::View, hopgt::View);

PYBIND11_MODULE(cuda, module) {
  using hopgt::def_kernel;
  using namespace hopgt::cuda;
  def_kernel(module, "multiprocessors", &multiprocessors);
  def_kernel(module, "count_in_edges", &count_in_edges);
  def_kernel(module, "place_in_edges", &place_in_edges);
  def_kernel(module, "search_each", &search_each);
  def_kernel(module, "search_together", &search_together);
  def_kernel(module, "workspace_words", &workspace_words);
  def_kernel(module, "fill_relations", &fill_relations);
  def_kernel(module, "knn_plan", &knn_plan);
  def_kernel(module, "knn_round", &knn_round);
  def_kernel(module, "knn_filter", &knn_filter);
  def_kernel(module, "knn_curve", &knn_curve);
  def_kernel(module, "knn_tree", &knn_tree);
  def_kernel(module, "fps", &fps);
}

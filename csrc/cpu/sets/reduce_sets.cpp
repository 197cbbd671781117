#include "cpu/sets/reduce_sets.h"

namespace hopgt {
namespace {

const SetKernels& kernels_of(const std::string& policy) {
  if (policy == "additive") return kAdditiveKernels;
  if (policy == "dot") return kDotKernels;
  if (policy == "sum" || policy == "mean") return kSumKernels;
  if (policy == "max" || policy == "min") return kExtremumKernels;
  throw std::invalid_argument("no kernel for the policy " + policy);
}

}  // namespace

void sets_forward(const SetProblem& problem, SetOutputs outputs, int threads) {
  kernels_of(problem.settings.policy).forward(problem, outputs, threads);
}

void sets_backward(const SetProblem& problem, View z, View statistics, View dz, SetInputs grads,
                   int threads) {
  kernels_of(problem.settings.policy).backward(problem, z, statistics, dz, grads, threads);
}

}  // namespace hopgt

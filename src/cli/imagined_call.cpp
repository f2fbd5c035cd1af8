#include "cli/imagined_call.hpp"

#include <bit>

#include "cli/plan.hpp"
#include "cli/problem.hpp"
#include "cli/storage.hpp"
#include "ops/gemm/linear.hpp"

namespace kachel::detail::cli {
namespace {

Matrices imagined_matrices(const Storage& storage, Array array) {
  return {storage.first_matrix(imagined_address(array), Device::cpu()), storage.matrices, storage.matrix_stride()};
}

std::shared_ptr<void> imagined_weight_memory(std::size_t /*bytes*/) {
  return {imagined_address(Array::b), [](void*) {}};
}

void add_weight(ImaginedCall& imagined, const ProblemOptions& problem, Target& target) {
  imagined.weight = std::make_unique<detail::Weight>(weight_plan_of(problem), target, imagined_weight_memory);
  rule_out_early_scaling_if_asked(*imagined.weight, problem);
  const LinearOptions options =
      linear_options(problem, imagined_address(Array::bias), imagined_address(Array::a_scales), Device::cpu());
  const auto given = contiguous_problem(problem.m, *imagined.weight, problem.a, problem.c, options).traits;
  imagined.call.weight = imagined.weight.get();
  imagined.call.a_scales = options.x_scales;
  imagined.call.a_group_size = given.a_row_scales ? -1 : options.x_group_size;
}

}  // namespace

void* imagined_address(Array array) { return std::bit_cast<void*>(static_cast<int>(array) * kRoomForAnArray); }

ImaginedCall imagine_call(const ProblemOptions& problem, Target& target) {
  ImaginedCall imagined{.weight = nullptr,
                        .call = {.a = imagined_matrices(storage_of_a(problem), Array::a),
                                 .c = imagined_matrices(storage_of_c(problem), Array::c),
                                 .k = problem.k,
                                 .batches = problem.batch,
                                 .bias = matmul_options(problem, imagined_address(Array::bias), Device::cpu()).bias,
                                 .activation = problem.activation,
                                 .alpha = problem.alpha,
                                 .beta = problem.beta,
                                 .fast_math = problem.fast_math}};
  if (problem.preshuffle) {
    add_weight(imagined, problem, target);
  } else {
    imagined.call.b = transposed(imagined_matrices(storage_of_b(problem), Array::b));
  }
  return imagined;
}

}  // namespace kachel::detail::cli

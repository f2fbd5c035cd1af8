// The kernels that the planner picks for a spread of problems, for tests of what the compilers make of them.
#pragma once

#include <string>
#include <vector>

#include "ops/gemm/linear.hpp"

namespace kachel::detail {

Problem layer(std::int64_t m, std::int64_t n, std::int64_t k, Type b = Type::int4, Type a = Type::bf16);

std::vector<Problem> usual_layers();
std::vector<Problem> other_layers();
/// Each format with each type of activations, plain and as gated experts.
std::vector<Problem> layers_of_all_formats();

/// Every kind of packed weight and of activations, with each length of groups and alignment. Sizes are left at 1.
std::vector<Problem> every_kind_of_layer();
/// Every pair of types, layout and alignment of matmul, with and without prologues. Sizes are left at 1.
std::vector<Problem> every_kind_of_matmul();

/// The kernels that the planner picks at some M for such layers.
std::vector<Config> planned_for(const std::vector<Problem>& layers, const Hardware& hardware,
                                std::string_view constraints = {});
/// What matmul takes for each type and pair of input layouts, at a few sizes, and for an unaligned problem.
std::vector<Config> planned_for_matmul(const Hardware& hardware);
/// What serves the kinds of call that fit none of the usual designs, but for those that are known to spill.
std::vector<Config> planned_as_last_resort(const Hardware& hardware);

/// All of them with KACHEL_TEST_ALL.
std::vector<Config> sample_of(std::vector<Config> configs, std::size_t count = 5);

std::string describe(const Config& config);

}  // namespace kachel::detail

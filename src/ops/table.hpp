// The table of operators. Python, the command line, the benchmarks and the contract suite all work from it.
#pragma once

#include "op/operator.hpp"

namespace kachel::detail::op {

using Operators = std::vector<const Operator*>;

template <class... Entries>
Operators operators_of() {
  return {&operator_of<Entries>()...};
}

const Operators& all_operators();

/// Throws BadCall, with the names that there are.
const Operator& find_operator(std::string_view name);

// Each family's file defines its own, and table.cpp gathers them.
Operators linear_operators();
Operators matmul_operators();
Operators grouped_matmul_operators();
Operators row_operators();
Operators quantize_operators();
Operators elementwise_operators();
Operators permute_operators();
Operators conv_operators();
Operators pool_operators();
Operators einsum_operators();
Operators ck_shuffle_operators();
Operators attention_operators();
Operators rope_operators();
Operators append_kv_operators();
Operators merge_attention_operators();
Operators moe_sort_operators();
Operators moe_operators();
Operators linear_normalized_operators();
Operators linear_add_norm_operators();
Operators linear_qkv_operators();

}  // namespace kachel::detail::op

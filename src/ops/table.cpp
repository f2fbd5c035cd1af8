#include "ops/table.hpp"

#include <fmt/format.h>

namespace kachel::detail::op {

const Operators& all_operators() {
  static Once<Operators> table;
  return table.get([] {
    Operators all;
    for (const auto family : {linear_operators,
                              matmul_operators,
                              grouped_matmul_operators,
                              row_operators,
                              quantize_operators,
                              elementwise_operators,
                              permute_operators,
                              pool_operators,
                              conv_operators,
                              einsum_operators,
                              ck_shuffle_operators,
                              attention_operators,
                              rope_operators,
                              append_kv_operators,
                              merge_attention_operators,
                              moe_sort_operators,
                              moe_operators,
                              linear_normalized_operators,
                              linear_add_norm_operators,
                              linear_qkv_operators}) {
      for (const Operator* entry : family()) all.push_back(entry);
    }
    return all;
  });
}

const Operator& find_operator(std::string_view name) {
  std::string names;
  for (const Operator* entry : all_operators()) {
    if (entry->name() == name) return *entry;
    names += fmt::format("{}{}", names.empty() ? "" : ", ", entry->name());
  }
  throw BadCall(fmt::format("there is no operator '{}'. Use one of: {}", name, names));
}

}  // namespace kachel::detail::op

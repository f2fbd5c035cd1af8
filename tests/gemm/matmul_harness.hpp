// Runs one call of matmul inside poisoned buffers, and compares it with the fp64 reference.
#pragma once

#include <string_view>

#include "harness.hpp"

namespace kachel::detail::test {

struct Types {
  Type a = Type::bf16;
  Type b = a;
  Type c = a;
  bool fast_math = false;
};

/// One of each kind that matmul multiplies.
const std::vector<Types>& all_types();

struct Product {
  std::int64_t m = 72;
  std::int64_t n = 80;
  std::int64_t k = 144;
  Types types = {};
  Placement a = {};
  Placement b = {};
  Placement c = {};
  Data data = Data::exact;
  std::optional<Type> bias = {};
  Activation activation = Activation::none;
  float alpha = 1;
  float beta = 0;
  bool workspace = false;
  std::string config = {};
  std::optional<std::size_t> candidate = {};  ///< see candidate_of

  /// Such as "rcr": whether a, b and c are row- or column-major.
  Product in_layout(std::string_view layout) const;
};

/// Fails the current test unless the result is right under each completion, and nothing else was written.
void check_product(Target& target, const Product& product);

double activated(Activation activation, double x);

}  // namespace kachel::detail::test

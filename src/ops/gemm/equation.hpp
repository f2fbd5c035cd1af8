// The equation of an einsum, as a label for each dimension of its two operands and its result.
#pragma once

#include "op/results.hpp"

namespace kachel::detail::op {

class Equation {
 public:
  Equation() = default;
  /// Throws BadCall unless the text is an equation for operands of these shapes.
  Equation(std::string_view text, const Array& a, const Array& b);

  Sizes result_shape(const Sizes& of_a, const Sizes& of_b) const;

  /// Counts the terms of each sum. It saturates at the largest int64.
  std::int64_t terms(const Array& a, const Array& b) const;

  /// A label's dimension, and how far a step along it moves in a, b and the result.
  struct Index {
    std::int64_t extent = 1;
    std::array<std::int64_t, 3> strides = {};
  };

  /// These are in the order of the result's dimensions.
  std::vector<Index> kept(const Array& a, const Array& b, const Array& out) const;
  std::vector<Index> summed(const Array& a, const Array& b) const;

 private:
  Index index_of(char label, const Array& a, const Array& b) const;

  std::array<std::string, 2> operands_;
  std::string result_;
  std::string summed_;
};

}  // namespace kachel::detail::op

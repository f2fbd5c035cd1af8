// What an entry's fp64 reference is written with, and the bounds on a right result's error.
#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "op/parameter.hpp"

namespace kachel::detail::op {

/// An exact value, and how far right arithmetic may stray from it before the result is rounded to its type.
struct Expected {
  double value = 0;
  double slack = 0;

  /// Whether some number within the slack rounds to `result` in that type. Only a NaN matches a NaN.
  bool allows(double result, Type type) const;
};

/// A row is the last dimension, and `index` has the others. A tensor without dimensions is one row of one element.
using ExpectedRow = std::vector<Expected>;

/// For an operator that only moves or selects values.
ExpectedRow exactly(const std::vector<double>& values);

/// The tensors here lie in host memory.
double element_at(const ConstTensor& tensor, const Extents& index);
void set_element(const Tensor& tensor, const Extents& index, double value);
std::vector<double> row_at(const ConstTensor& tensor, const Extents& index);
/// Gives a vector's elements, or none if the call lacks it.
inline std::vector<double> values_of(const Array& vector) {
  return vector ? row_at(vector, {}) : std::vector<double>();
}

/// Gives all of a tensor's elements, in row-major order.
std::vector<double> elements_of(const ConstTensor& tensor);

/// Makes a row of a result of expected(the index of an element).
template <class Element>
ExpectedRow row_by_element(const ConstTensor& result, Extents index, const Element& expected) {
  if (result.rank() == 0) return {expected(index)};
  ExpectedRow row;
  for (index.push_back(0); index.back() < result.shape.back(); ++index.back()) row.push_back(expected(index));
  return row;
}

/// The index that is `flat` elements into a row-major array of this shape.
Extents index_at(const Extents& shape, std::int64_t flat);

/// The index in a tensor of `shape` that broadcasts to the place `index` in a larger one.
Extents broadcast_index(const Extents& shape, const Extents& index);

/// The nearest value of the type.
double rounded(double value, Type type);

/// For a gated activation it is the gate's function.
double activated(Activation activation, double x);

/// Gives |result - expected| / |expected| in the Euclidean norm. That is 0 if they are equal, and NaN if a result is.
template <class Results, class ExpectedValues>
double relative_error(const Results& result, const ExpectedValues& expected) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    error += (result[i] - expected[i]) * (result[i] - expected[i]);
    size += expected[i] * expected[i];
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

struct ProductPrecision {
  Type input;  ///< The tensor cores multiply in this type.
  Type out;
  bool fast_math = false;
  std::int64_t k = 0;
};

/// The relative_error that a product of random data stays under. 0 asks for equality.
double error_bound(const ProductPrecision& product);

}  // namespace kachel::detail::op

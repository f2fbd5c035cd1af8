// How an entry's check() states the types and shapes of its results.
//
// A shape is worked out in Sizes, which are numbers that can also record how they came about. PyTorch's fake mode
// replays that record on its symbolic sizes, so the rule for a shape stands only in the entry.
#pragma once

#include <deque>

#include "op/parameter.hpp"

namespace kachel::detail::op {

struct Formula {
  enum class Step : std::uint8_t { constant, extent, add, subtract, multiply, floor_divide };

  std::deque<Formula>* pool;  ///< It holds this formula, and takes those that are made of it.
  Step step;
  std::int64_t number = 0;       ///< It is the constant, or the extent's dimension.
  const Array* array = nullptr;  ///< An extent is this array's.
  const Formula* left = nullptr;
  const Formula* right = nullptr;
};

struct Size {
  Size() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): a number is a size
  Size(std::int64_t number, const Formula* how = nullptr) : value(number), formula(how) {}

  /// A check may look at this. A shape that is made of it keeps this very number under torch.compile.
  std::int64_t value = 0;
  const Formula* formula = nullptr;
};

Size operator+(const Size& a, const Size& b);
Size operator-(const Size& a, const Size& b);
Size operator*(const Size& a, const Size& b);
/// It rounds down, as Python's // does.
Size operator/(const Size& a, const Size& b);
inline Size divide_up(const Size& a, const Size& b) { return (a + b - 1) / b; }

using Sizes = PerDimension<Size>;

/// Broadcasts two shapes as NumPy does. Gives nothing if they do not fit each other.
std::optional<Sizes> broadcast(const Sizes& a, const Sizes& b);

/// The strides of a dense array whose dimensions lie in memory in `order`, the slowest first, or else row-major.
Extents strides_in_order(const Extents& shape, const Extents& order);

/// The record of one check().
struct ShapeTrace {
  struct Result {
    const Array* array;
    Sizes shape;
    Extents order;
  };

  std::deque<Formula> formulas;
  std::vector<Result> results;
};

class Results {
 public:
  explicit Results(Device device, ShapeTrace* trace = nullptr) : device_(device), trace_(trace) {}

  Sizes shape_of(const Array& array) const;

  /// If the caller gave the array, this checks its type and shape. Otherwise it describes a fresh one, whose dimensions
  /// lie in memory in `order`, the slowest first. Without an order it is row-major.
  void define(Array& result, Type type, const Sizes& shape, const Extents& order = {});

 private:
  Device device_;
  ShapeTrace* trace_;
};

/// The type of `out` if the caller gave it, else `out_dtype`, else the usual one. Throws BadCall if the first two
/// differ.
Type result_type(const Array& out, const std::optional<Type>& out_dtype, Type usual);

}  // namespace kachel::detail::op

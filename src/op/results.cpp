#include "op/results.hpp"

#include <fmt/format.h>

namespace kachel::detail::op {
namespace {

using Step = Formula::Step;

Size combined(std::int64_t value, Step step, const Size& a, const Size& b) {
  if (a.formula == nullptr && b.formula == nullptr) return value;
  std::deque<Formula>* pool = (a.formula != nullptr ? a.formula : b.formula)->pool;
  const auto formula_of = [pool](const Size& size) -> const Formula* {
    return size.formula != nullptr ? size.formula : &pool->emplace_back(Formula{pool, Step::constant, size.value});
  };
  return {value, &pool->emplace_back(Formula{pool, step, 0, nullptr, formula_of(a), formula_of(b)})};
}

}  // namespace

Extents strides_in_order(const Extents& shape, const Extents& order) {
  if (order.empty()) return dense_strides(shape);
  Extents in_memory;
  for (const std::int64_t dim : order) in_memory.push_back(shape[dim]);
  const Extents dense = dense_strides(in_memory);
  Extents strides = shape;
  for (std::size_t i = 0; i < order.size(); ++i) strides[order[i]] = dense[i];
  return strides;
}

Size operator+(const Size& a, const Size& b) { return combined(a.value + b.value, Step::add, a, b); }
Size operator-(const Size& a, const Size& b) { return combined(a.value - b.value, Step::subtract, a, b); }
Size operator*(const Size& a, const Size& b) { return combined(a.value * b.value, Step::multiply, a, b); }

Size operator/(const Size& a, const Size& b) {
  const bool was_rounded_up = a.value % b.value != 0 && (a.value < 0) != (b.value < 0);
  return combined(a.value / b.value - (was_rounded_up ? 1 : 0), Step::floor_divide, a, b);
}

std::optional<Sizes> broadcast(const Sizes& a, const Sizes& b) {
  if (a.size() < b.size()) return broadcast(b, a);
  Sizes shape = a;
  for (std::size_t dim = 0; dim < b.size(); ++dim) {
    Size& size = shape[a.size() - b.size() + dim];
    // PyTorch never makes a size of 1 symbolic, so this choice holds for every call of a compiled graph.
    if (size.value == 1) size = b[dim];
    if (size.value != b[dim].value && b[dim].value != 1) return std::nullopt;
  }
  return shape;
}

Sizes Results::shape_of(const Array& array) const {
  Sizes sizes = Sizes::of(array.shape.begin(), array.rank());
  for (std::int64_t dim = 0; trace_ != nullptr && dim < std::ssize(sizes); ++dim) {
    sizes[dim].formula = &trace_->formulas.emplace_back(Formula{&trace_->formulas, Step::extent, dim, &array});
  }
  return sizes;
}

void Results::define(Array& result, Type type, const Sizes& shape, const Extents& order) {
  Extents extents;
  for (const Size& size : shape) extents.push_back(size.value);
  if (result.state == Array::State::given) {
    check_type(result.name, result.type, {type});
    check_shape(result.name, result, extents, "the result's shape");
    return;
  }
  // A call that is checked again keeps the layout that its fresh result has been given since.
  if (!result.is_fresh() || result.shape != extents) result.strides = strides_in_order(extents, order);
  result.state = Array::State::fresh;
  result.type = type;
  result.device = device_;
  result.shape = extents;
  if (count_elements(extents) > std::int64_t{1} << 56) {
    throw BadCall(
        fmt::format("the result has shape {}, which no memory can hold. Split the problem", shape_text(extents)));
  }
  check_layout("the result", result, device_, {});
  if (trace_ != nullptr) trace_->results.push_back({&result, shape, order});
}

Type result_type(const Array& out, const std::optional<Type>& out_dtype, Type usual) {
  if (out.state != Array::State::given) return out_dtype.value_or(usual);
  if (out_dtype.value_or(out.type) == out.type) return out.type;
  throw BadCall(fmt::format("out_dtype is {} and {} has type {}. Leave out_dtype out", name_of(*out_dtype),
                            out.name.text(), name_of(out.type)));
}

}  // namespace kachel::detail::op

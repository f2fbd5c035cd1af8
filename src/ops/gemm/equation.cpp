#include "ops/gemm/equation.hpp"

#include <fmt/format.h>

namespace kachel::detail::op {
namespace {

constexpr std::string_view kEllipsis = "...";
constexpr std::size_t kNowhere = std::string_view::npos;

bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

/// The dimensions under an ellipsis are labelled by their distance from its end, so that they line up as in NumPy.
std::string unnamed_labels(std::size_t count) {
  std::string labels;
  while (count > 0) labels += static_cast<char>(count--);
  return labels;
}

std::size_t count_letters(std::string_view term) { return std::ranges::count_if(term, is_letter); }

[[noreturn]] void refuse(std::string_view equation, std::string_view fix) {
  throw BadCall(fmt::format("equation is '{}': {}", equation, fix));
}

std::string labels_of(std::string_view equation, std::string_view term, std::size_t unnamed) {
  const std::size_t dots = term.find(kEllipsis);
  if (count_letters(term) + (dots == kNowhere ? 0 : kEllipsis.size()) != term.size()) {
    refuse(equation, "write two terms of letters, each with at most one '...', as in 'gmk,gnk->gmn'");
  }
  return dots == kNowhere ? std::string(term)
                          : std::string(term).replace(dots, kEllipsis.size(), unnamed_labels(unnamed));
}

}  // namespace

Equation::Equation(std::string_view text, const Array& a, const Array& b) {
  std::string packed(text);
  std::erase(packed, ' ');
  const std::size_t arrow = packed.find("->");
  const std::string_view left = std::string_view(packed).substr(0, arrow);
  const std::size_t comma = left.find(',');
  if (comma == kNowhere) refuse(text, "write a term for each of the two operands, as in 'gmk,gnk->gmn'");
  std::size_t most_unnamed = 0;
  for (const std::size_t i : {0U, 1U}) {
    const std::string_view term = i == 0 ? left.substr(0, comma) : left.substr(comma + 1);
    const Array& operand = i == 0 ? a : b;
    const std::size_t unnamed = operand.rank() - std::min(count_letters(term), operand.rank());
    most_unnamed = std::max(most_unnamed, unnamed);
    operands_.at(i) = labels_of(text, term, unnamed);
    if (operands_.at(i).size() == operand.rank()) continue;
    refuse(text, fmt::format("{} has shape {}, so give it a letter for each of those dimensions", operand.name.text(),
                             shape_text(operand.shape)));
  }
  std::string all = operands_[0] + operands_[1];
  std::ranges::sort(all);
  result_ = labels_of(text, arrow == kNowhere ? kEllipsis : std::string_view(packed).substr(arrow + 2), most_unnamed);
  for (const char label : all) {
    if (arrow == kNowhere && is_letter(label) && std::ranges::count(all, label) == 1) result_ += label;
    if (result_.find(label) == kNowhere && summed_.find(label) == kNowhere) summed_ += label;
  }
  for (const char label : result_) {
    if (all.find(label) != kNowhere && std::ranges::count(result_, label) == 1) continue;
    refuse(text, fmt::format("'{}' must be in an operand's term, and only once in the result's", label));
  }
  for (std::size_t dim = 0; dim < all.size(); ++dim) {
    const bool in_a = dim < a.rank();
    const Array& operand = in_a ? a : b;
    const std::size_t own = in_a ? dim : dim - a.rank();
    const std::string& labels = operands_.at(in_a ? 0 : 1);
    const std::int64_t extent = operand.shape[own];
    const bool fits = extent == 1 || extent == index_of(labels[own], a, b).extent;
    if (fits && extent == operand.shape[labels.find(labels[own])]) continue;
    refuse(text, fmt::format("a has shape {} and b has shape {}, but dimensions of one letter must be equally long, or "
                             "1 in one operand",
                             shape_text(a.shape), shape_text(b.shape)));
  }
}

/// The strides of a label that an operand repeats add up, which walks its diagonal.
Equation::Index Equation::index_of(char label, const Array& a, const Array& b) const {
  Index index;
  for (const std::size_t i : {0U, 1U}) {
    const Array& operand = i == 0 ? a : b;
    for (std::size_t dim = 0; dim < operand.rank(); ++dim) {
      if (operands_.at(i)[dim] != label || operand.shape[dim] == 1) continue;
      index.extent = operand.shape[dim];
      index.strides.at(i) += has_no_elements(a.shape) || has_no_elements(b.shape) ? 0 : operand.strides[dim];
    }
  }
  return index;
}

Sizes Equation::result_shape(const Sizes& of_a, const Sizes& of_b) const {
  Sizes shape;
  for (const char label : result_) {
    const std::size_t in_a = operands_[0].find(label);
    const std::size_t in_b = operands_[1].find(label);
    shape.push_back(in_a == kNowhere || (of_a[in_a].value == 1 && in_b != kNowhere) ? of_b[in_b] : of_a[in_a]);
  }
  return shape;
}

std::int64_t Equation::terms(const Array& a, const Array& b) const {
  std::int64_t count = 1;
  for (const Index& index : summed(a, b)) count = count_elements({count, index.extent});
  return count;
}

std::vector<Equation::Index> Equation::kept(const Array& a, const Array& b, const Array& out) const {
  std::vector<Index> indices;
  for (std::size_t dim = 0; dim < result_.size(); ++dim) {
    indices.emplace_back(index_of(result_[dim], a, b)).strides[2] = out.strides[dim];
  }
  return indices;
}

std::vector<Equation::Index> Equation::summed(const Array& a, const Array& b) const {
  std::vector<Index> indices;
  for (const char label : summed_) indices.push_back(index_of(label, a, b));
  return indices;
}

}  // namespace kachel::detail::op

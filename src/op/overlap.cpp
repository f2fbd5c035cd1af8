#include "op/overlap.hpp"

#include <array>
#include <cstdlib>
#include <numeric>
#include <span>

namespace kachel::detail {
namespace {

/// A sum whose terms are each a positive step times any integer from 0 to `most`.
class BoundedSum {
 public:
  void add(std::int64_t step, std::int64_t most) {
    if (step != 0 && most != 0) terms_.at(count_++) = {std::abs(step), most};
  }

  void add_dimensions_of(const ConstTensor& tensor) {
    const int size = bytes_of(tensor.type);
    add(1, size - 1);
    for (std::size_t dim = 0; dim < tensor.rank(); ++dim) {
      if (tensor.shape[dim] > 1) add(tensor.strides[dim] * size, tensor.shape[dim] - 1);
    }
  }

  bool may_equal(std::int64_t value) {
    simplify();
    return residues_allow(value) && search(count_, value);
  }

 private:
  struct Term {
    std::int64_t step = 0;
    std::int64_t most = 0;
    std::int64_t reach_below = 0;  ///< The terms with smaller steps add up to this at most.
  };

  /// Sorts the terms, and joins each to a finer one that fills the gaps between its steps.
  void simplify() {
    std::ranges::sort(std::span(terms_).first(count_), {}, &Term::step);
    std::size_t kept = 0;
    for (const Term term : std::span(terms_).first(count_)) {
      const auto finer = std::span(terms_).first(kept);
      const auto filler = std::ranges::find_if(finer, [&](const Term& each) {
        return term.step % each.step == 0 && term.step / each.step <= each.most + 1;
      });
      if (filler == finer.end()) {
        terms_[kept++] = term;
      } else {
        filler->most += term.step / filler->step * term.most;
      }
    }
    count_ = kept;
    for (std::size_t i = 1; i < count_; ++i) {
      terms_[i].reach_below = terms_[i - 1].reach_below + terms_[i - 1].step * terms_[i - 1].most;
    }
  }

  /// The coarse terms cannot change the sum modulo their common divisor, so the fine ones must reach that residue.
  bool residues_allow(std::int64_t value) const {
    std::int64_t divisor = 0;
    for (std::size_t i = count_; i-- > 0;) {
      divisor = std::gcd(divisor, terms_[i].step);
      if (value % divisor > terms_[i].reach_below) return false;
    }
    return true;
  }

  /// Whether the first `count` terms may add up to the value.
  bool search(std::size_t count, std::int64_t value) {
    if (count == 0 || value < 0) return value == 0;
    const Term& term = terms_[count - 1];
    for (std::int64_t times = std::min(value / term.step, term.most);
         times >= 0 && value - times * term.step <= term.reach_below; --times) {
      if (--steps_left_ < 0 || search(count - 1, value - times * term.step)) return true;
    }
    return false;
  }

  std::array<Term, 2 * (kMaxTensorRank + 1)> terms_ = {};
  std::size_t count_ = 0;
  int steps_left_ = 100'000;
};

std::int64_t begin_of(const Region& region) {
  return static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(region.begin));
}

std::int64_t end_of(const Region& region) { return begin_of(region) + static_cast<std::int64_t>(region.bytes); }

/// Whether each dimension steps over all that the later ones reach, as in a dense array or a slice of one.
bool is_row_major(const ConstTensor& tensor) {
  std::int64_t reach = 0;
  for (std::size_t dim = tensor.rank(); dim-- > 0;) {
    if (tensor.shape[dim] == 1) continue;
    if (std::abs(tensor.strides[dim]) <= reach) return false;
    reach += std::abs(tensor.strides[dim]) * (tensor.shape[dim] - 1);
  }
  return true;
}

/// Whether two elements may coincide whose indices first differ in this dimension. There the difference is positive,
/// and in each later dimension it has either sign.
bool may_repeat_from(const ConstTensor& tensor, std::size_t first) {
  BoundedSum sum;
  sum.add(tensor.strides[first], tensor.shape[first] - 2);
  std::int64_t value = -std::abs(tensor.strides[first]);
  for (std::size_t dim = first + 1; dim < tensor.rank(); ++dim) {
    if (tensor.shape[dim] == 1) continue;
    sum.add(tensor.strides[dim], 2 * (tensor.shape[dim] - 1));
    value += std::abs(tensor.strides[dim]) * (tensor.shape[dim] - 1);
  }
  return sum.may_equal(value);
}

}  // namespace

bool may_overlap(const ConstTensor& a, const ConstTensor& b) {
  const Region of_a = region_of(a);
  const Region of_b = region_of(b);
  if (of_a.bytes == 0 || of_b.bytes == 0) return false;
  if (end_of(of_a) <= begin_of(of_b) || end_of(of_b) <= begin_of(of_a)) return false;
  // A shared byte lies some steps above a's first byte, and some steps below b's last.
  BoundedSum sum;
  sum.add_dimensions_of(a);
  sum.add_dimensions_of(b);
  return sum.may_equal(end_of(of_b) - 1 - begin_of(of_a));
}

bool may_repeat_elements(const ConstTensor& tensor) {
  if (has_no_elements(tensor.shape) || is_row_major(tensor)) return false;
  for (std::size_t dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.shape[dim] > 1 && may_repeat_from(tensor, dim)) return true;
  }
  return false;
}

bool have_same_elements(const ConstTensor& a, const ConstTensor& b) {
  if (a.data != b.data || a.shape != b.shape || bytes_of(a.type) != bytes_of(b.type)) return false;
  for (std::size_t dim = 0; dim < a.rank(); ++dim) {
    if (a.shape[dim] > 1 && a.strides[dim] != b.strides[dim]) return false;
  }
  return true;
}

}  // namespace kachel::detail

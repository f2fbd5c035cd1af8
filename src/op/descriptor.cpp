#include "kachel/host/descriptor.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>
#include <limits>
#include <ranges>

namespace kachel {
namespace {

using detail::Terms;

constexpr std::int64_t kLargestExtent = std::numeric_limits<int>::max();

void check_range(const char* transform, const char* name, std::int64_t value, std::int64_t least,
                 std::int64_t most = kLargestExtent) {
  if (value >= least && value <= most) return;
  throw BadCall(fmt::format("{}: {} is {}, but it must be from {} to {}", transform, name, value, least, most));
}

Terms times(const Terms& step, std::int64_t count) {
  Terms product;
  product.add(step, static_cast<int>(count));
  return product;
}

/// Returns whether the step changes a guard or the index into the table.
bool is_indirect(const Terms& step) { return step.entry != 0 || std::ranges::any_of(step.guards, std::identity{}); }

}  // namespace

TensorDescriptor::TensorDescriptor(const ConstTensor& tensor) : data_(tensor.data), type_(tensor.type) {
  check_range("TensorDescriptor", "the number of strides", std::ssize(tensor.strides), std::ssize(tensor.shape),
              std::ssize(tensor.shape));
  for (std::size_t dim = 0; dim < tensor.rank(); ++dim) {
    check_range("TensorDescriptor", "an extent", tensor.shape[dim], 0);
    digits_.push_back(
        {tensor.shape[dim], {.offset = static_cast<detail::u64>(tensor.strides[dim])}, static_cast<int>(dim)});
  }
}

int TensorDescriptor::rank() const { return digits_.empty() ? 0 : digits_.back().dim + 1; }

std::int64_t TensorDescriptor::extent(int dim) const {
  check_dim("extent", dim);
  std::int64_t product = 1;
  for (const Digit& digit : digits_) product *= digit.dim == dim ? digit.extent : 1;
  return product;
}

void TensorDescriptor::check_dim(const char* transform, int dim) const {
  check_range(transform, "dim", dim, 0, rank() - 1);
}

TensorDescriptor::Digits TensorDescriptor::simplified(int dim) const {
  Digits result;
  for (const Digit& digit : digits_ | std::views::reverse) {
    if (digit.dim != dim || digit.extent == 1) continue;
    if (digit.extent == 0) return {Digit{.extent = 0, .dim = dim}};
    if (!result.empty() && digit.step == times(result.back().step, result.back().extent)) {
      result.back().extent *= digit.extent;
    } else {
      result.push_back(digit);
    }
  }
  return result;
}

TensorDescriptor::Digit TensorDescriptor::only_digit(const char* transform, int dim) const {
  check_dim(transform, dim);
  const Digits digits = simplified(dim);
  if (digits.size() > 1) {
    throw BadCall(fmt::format(
        "{}: dimension {} is a merge of dimensions that are not evenly spaced. Merge them afterwards", transform, dim));
  }
  // A single coordinate keeps its step, which matters once it has padding.
  return digits.empty() ? *std::ranges::find(digits_, dim, &Digit::dim) : digits[0];
}

/// Each of the new digits becomes a dimension.
void TensorDescriptor::replace(int dim, std::initializer_list<Digit> with) {
  Digits result;
  const auto append = [&](Digit digit, int new_dim) {
    digit.dim = new_dim;
    result.push_back(digit);
  };
  for (const Digit& digit : digits_) {
    if (digit.dim < dim) result.push_back(digit);
  }
  int next = dim;
  for (const Digit& digit : with) append(digit, next++);
  for (const Digit& digit : digits_) {
    if (digit.dim > dim) append(digit, digit.dim + next - dim - 1);
  }
  digits_ = result;
}

TensorDescriptor& TensorDescriptor::merge(int dim, int count) {
  check_dim("merge", dim);
  check_range("merge", "count", count, 1, rank() - dim);
  std::int64_t product = 1;
  for (int i = dim; i < dim + count; ++i) check_range("merge", "the merged extent", product *= extent(i), 0);
  for (Digit& digit : digits_) digit.dim = digit.dim <= dim ? digit.dim : std::max(digit.dim - count + 1, dim);
  return *this;
}

TensorDescriptor& TensorDescriptor::unmerge(int dim, std::int64_t inner) {
  const std::int64_t whole = only_digit("unmerge", dim).extent;
  check_range("unmerge", "inner", inner, 1);
  if (whole % inner != 0) throw BadCall(fmt::format("unmerge: inner is {}, but it must divide {}", inner, whole));
  return embed(dim, whole / inner, inner, inner, 1);
}

TensorDescriptor& TensorDescriptor::embed(int dim, std::int64_t outer, std::int64_t outer_stride, std::int64_t inner,
                                          std::int64_t inner_stride) {
  const Digit old = only_digit("embed", dim);
  for (const std::int64_t value : {outer, outer_stride, inner, inner_stride}) {
    check_range("embed", "an extent or a stride", value, 0);
  }
  if (outer > 0 && inner > 0) {
    check_range("embed", "the last coordinate", ((outer - 1) * outer_stride) + ((inner - 1) * inner_stride), 0,
                old.extent - 1);
  }
  replace(dim, {{outer, times(old.step, outer_stride)}, {inner, times(old.step, inner_stride)}});
  return *this;
}

TensorDescriptor& TensorDescriptor::pad(int dim, std::int64_t before, std::int64_t after) {
  Digit digit = only_digit("pad", dim);
  check_range("pad", "before", before, 0, kLargestExtent - digit.extent);
  check_range("pad", "after", after, 0, kLargestExtent - digit.extent - before);
  if (before + after == 0) return *this;
  check_range("pad", "the number of pads", guards_ + 1, 1, detail::kMaxGuards);
  guard_limits_.at(guards_) = static_cast<int>(digit.extent);
  digit.step.guards[guards_++] = 1;
  digit.extent += before + after;
  origin_.add(digit.step, static_cast<int>(-before));
  replace(dim, {digit});
  return *this;
}

TensorDescriptor& TensorDescriptor::slice(int dim, std::int64_t begin, std::int64_t extent) {
  const Digit old = only_digit("slice", dim);
  check_range("slice", "begin", begin, 0, old.extent);
  check_range("slice", "extent", extent, 0, old.extent - begin);
  origin_.add(old.step, static_cast<int>(begin));
  replace(dim, {{extent, old.step}});
  return *this;
}

TensorDescriptor& TensorDescriptor::replicate(int dim, std::int64_t extent) {
  check_range("replicate", "dim", dim, 0, rank());
  check_range("replicate", "extent", extent, 0);
  digits_.push_back({.extent = extent, .dim = dim});
  for (Digit& digit : digits_ | std::views::take(digits_.size() - 1)) digit.dim += digit.dim >= dim ? 1 : 0;
  std::rotate(std::ranges::find_if(digits_, [dim](const Digit& digit) { return digit.dim >= dim; }), digits_.end() - 1,
              digits_.end());
  return *this;
}

TensorDescriptor& TensorDescriptor::permute(const Extents& order) {
  if (!std::ranges::is_permutation(order, std::views::iota(0, rank()))) {
    throw BadCall(fmt::format("permute: order is [{}], but it must name each of the {} dimensions once",
                              fmt::join(order, ", "), rank()));
  }
  Digits result;
  for (std::size_t dim = 0; dim < order.size(); ++dim) {
    for (const Digit& digit : digits_) {
      if (digit.dim == order[dim]) result.push_back({digit.extent, digit.step, static_cast<int>(dim)});
    }
  }
  digits_ = result;
  return *this;
}

TensorDescriptor& TensorDescriptor::gather(int dim, const std::int32_t* table, std::int64_t size) {
  const Digit old = only_digit("gather", dim);
  check_range("gather", "size", size, 0);
  if (table == nullptr) throw BadCall("gather: table is null. Give its address on the tensor's device");
  if (table_.entries != nullptr) throw BadCall("gather: this descriptor has a table already, and takes only one");
  if (is_indirect(old.step)) throw BadCall(fmt::format("gather: dimension {} has padding. Pad it afterwards", dim));
  table_ = {table, static_cast<detail::i64>(old.step.offset), static_cast<int>(size), static_cast<int>(old.extent)};
  replace(dim, {{size, {.entry = 1}}});
  return *this;
}

int TensorDescriptor::dim_of(Axis axis) const {
  check_range("a kernel's descriptor", "the rank", rank(), 2, 3);
  return rank() - (axis == Axis::row ? 2 : 1);
}

DescriptorForm TensorDescriptor::form() const {
  const Digits rows = simplified(dim_of(Axis::row));
  const Digits cols = simplified(dim_of(Axis::col));
  const auto gathers = [](const Digit& digit) { return digit.step.entry != 0; };
  const bool gathers_cols = std::ranges::any_of(cols, gathers);
  if (gathers_cols && std::ranges::any_of(rows, gathers)) {
    throw BadCall("a kernel's descriptor has a gather along both its rows and its columns. Keep it to one of them");
  }
  return {.batch_digits = static_cast<detail::u8>(rank() == 3 ? simplified(0).size() : 0),
          .row_digits = static_cast<detail::u8>(rows.size()),
          .col_digits = static_cast<detail::u8>(cols.size()),
          .guards = static_cast<detail::u8>(guards_),
          .gathers = table_.entries != nullptr,
          .gathered_axis = gathers_cols ? Axis::col : Axis::row};
}

Descriptor TensorDescriptor::for_kernel(const DescriptorForm& form) const {
  const DescriptorForm least = this->form();
  check_range("for_kernel", "form.batch_digits", form.batch_digits, least.batch_digits, detail::kMaxDigits);
  check_range("for_kernel", "form.row_digits", form.row_digits, least.row_digits,
              detail::kMaxDigits - form.batch_digits);
  check_range("for_kernel", "form.col_digits", form.col_digits, least.col_digits,
              detail::kMaxDigits - form.batch_digits - form.row_digits);
  check_range("for_kernel", "form.guards", form.guards, least.guards, detail::kMaxGuards);
  const Digits across = simplified(dim_of(detail::other(form.gathered_axis)));
  if (form.gathers != least.gathers ||
      std::ranges::any_of(across, [](const Digit& digit) { return digit.step.entry != 0; })) {
    throw BadCall("for_kernel: the form and the descriptor differ in their gather. Take those members from form()");
  }
  Descriptor result{
      .batches = static_cast<int>(rank() == 3 ? extent(0) : 1),
      .rows = static_cast<int>(extent(rank() - 2)),
      .cols = static_cast<int>(extent(rank() - 1)),
      .data = const_cast<void*>(data_),  // NOLINT(cppcoreguidelines-pro-type-const-cast): it may be a sink
      .origin = origin_,
      .table = table_};
  // A guard that the descriptor lacks stays 0, and a digit that it lacks has an extent of 1.
  for (int i = 0; i < detail::kMaxGuards; ++i) result.guard_limits[i] = i < guards_ ? guard_limits_.at(i) : 1;
  int first = 0;
  int dim = rank();
  for (const int count : {form.col_digits, form.row_digits, form.batch_digits}) {
    int next = first;
    for (const Digit& digit : simplified(--dim)) {
      result.digits[next++] = {digit.step,
                               detail::Divisor::of(static_cast<int>(std::max<std::int64_t>(digit.extent, 1)))};
    }
    first += count;
  }
  return result;
}

int TensorDescriptor::vector_bytes(Axis axis) const {
  const Digits along = simplified(dim_of(axis));
  if (along.empty() || along[0].step.offset != 1 || is_indirect(along[0].step)) return 0;
  detail::u64 elements = along[0].extent | origin_.offset | table_.stride;
  for (int dim = 0; dim < rank(); ++dim) {
    for (const Digit& digit : simplified(dim) | std::views::drop(dim == dim_of(axis) ? 1 : 0))
      elements |= digit.step.offset;
  }
  const detail::u64 bits = (elements * bits_of(type_)) | (std::bit_cast<std::uintptr_t>(data_) * 8) | 128;
  return static_cast<int>((bits & -bits) / 8);
}

}  // namespace kachel

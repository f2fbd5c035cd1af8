#include "python/product.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <set>
#include <string_view>
#include <type_traits>
#include <utility>

#include "ops/gemm/matmul.hpp"
#include "runtime/target.hpp"

namespace kachel::detail::python {
namespace {

constexpr std::int64_t kLargestExtent = std::numeric_limits<std::int32_t>::max();
constexpr std::uintptr_t kWidestAccess = 16;

struct Dimension {
  std::int64_t extent = 1;
  std::int64_t stride = 0;
};

/// An array as a stack of matrices.
struct Stack {
  const View& view;
  std::size_t batch_rank;
  Dimension rows;
  Dimension cols;

  /// Counted from the innermost, as broadcasting does. A dimension that is missing or has one element repeats.
  Dimension batch(std::size_t depth) const {
    if (depth >= batch_rank) return {};
    const std::size_t dim = batch_rank - 1 - depth;
    return view.shape()[dim] == 1 ? Dimension{} : Dimension{view.shape()[dim], view.strides()[dim]};
  }

  Matrix first_matrix() const {
    return {view.data(),
            view.type(),
            view.device(),
            rows.extent,
            cols.extent,
            rows.extent == 1 ? cols.extent : rows.stride,
            cols.extent == 1 ? 1 : cols.stride};
  }
};

/// A vector lacks one of a matrix's two dimensions, and a product lacks those that its operands lack.
Stack stack_of(const View& view, bool has_rows, bool has_cols) {
  std::size_t rank = view.shape().size();
  const auto take_last = [&] {
    --rank;
    return Dimension{view.shape()[rank], view.strides()[rank]};
  };
  const Dimension cols = has_cols ? take_last() : Dimension{};
  const Dimension rows = has_rows ? take_last() : Dimension{};
  return {view, rank, rows, cols};
}

bool is_vector(const View& view) { return view.shape().size() == 1; }
Stack left_stack(const View& a) { return stack_of(a, !is_vector(a), true); }
Stack right_stack(const View& b) { return stack_of(b, true, !is_vector(b)); }

void check_operand(std::string_view name, const View& view) {
  if (view.shape().empty()) {
    throw BadCall(fmt::format("{} has shape (): it must have one dimension or more. To scale, use alpha", name));
  }
  if (std::ranges::max(view.shape()) > kLargestExtent) {
    throw BadCall(
        fmt::format("{} has shape {}, with a dimension of 2^31 or more: split it", name, to_string(view.shape())));
  }
}

[[noreturn]] void refuse_shapes(const View& a, const View& b, std::string_view fix) {
  throw BadCall(fmt::format("a has shape {} and b has shape {}: {}", to_string(a.shape()), to_string(b.shape()), fix));
}

Extents batch_shape(const Stack& a, const Stack& b) {
  Extents shape;
  for (std::size_t depth = std::max(a.batch_rank, b.batch_rank); depth-- > 0;) {
    const std::int64_t of_a = a.batch(depth).extent;
    const std::int64_t of_b = b.batch(depth).extent;
    if (of_a != of_b && of_a != 1 && of_b != 1) {
      refuse_shapes(a.view, b.view,
                    fmt::format("the batch dimensions {} and {} must be equal, or one be 1", of_a, of_b));
    }
    shape.push_back(of_a == 1 ? of_b : of_a);
  }
  return shape;
}

/// Whether `outer` goes on where `inner` ends, in all three arrays.
bool continues(const Axis& outer, const Axis& inner) {
  return outer.a_stride == inner.a_stride * inner.extent && outer.b_stride == inner.b_stride * inner.extent &&
         outer.out_stride == inner.out_stride * inner.extent;
}

/// One axis that walks through both, in either order, as the order of the products does not matter.
std::optional<Axis> joined(const Axis& one, const Axis& other) {
  const std::int64_t extent = one.extent * other.extent;
  if (extent > kLargestExtent) return std::nullopt;
  if (continues(other, one)) return Axis{extent, one.a_stride, one.b_stride, one.out_stride};
  if (continues(one, other)) return Axis{extent, other.a_stride, other.b_stride, other.out_stride};
  return std::nullopt;
}

/// Lengthens `axis` by all that it can take out of `others`.
Axis absorb(Axis axis, std::vector<Axis>& others) {
  for (auto other = others.begin(); other != others.end();) {
    if (const std::optional<Axis> longer = joined(axis, *other)) {
      axis = *longer;
      others.erase(other);
      other = others.begin();
    } else {
      ++other;
    }
  }
  return axis;
}

std::vector<Axis> batch_axes(const Stack& a, const Stack& b, const Stack& out) {
  std::vector<Axis> separate;
  for (std::size_t depth = 0; depth < out.batch_rank; ++depth) {
    const Dimension of_out = out.batch(depth);
    if (of_out.extent == 1) continue;
    separate.push_back({of_out.extent, a.batch(depth).stride, b.batch(depth).stride, of_out.stride});
  }
  std::vector<Axis> axes;
  while (!separate.empty()) {
    const Axis outermost = separate.back();
    separate.pop_back();
    axes.push_back(absorb(outermost, separate));
  }
  std::ranges::sort(axes, {}, &Axis::extent);
  return axes;
}

/// Makes more rows of the batch axes that share b, since one large product wastes less of its tiles than many small.
Axis absorb_into_rows(const ConstMatrix& a, const Matrix& out, std::vector<Axis>& axes) {
  Axis rows{a.rows, a.row_stride, 0, out.row_stride};
  // A single row has no stride to keep to.
  const auto longest = std::find_if(axes.rbegin(), axes.rend(), [](const Axis& axis) { return axis.b_stride == 0; });
  if (rows.extent == 1 && longest != axes.rend()) {
    rows = *longest;
    axes.erase(std::next(longest).base());
  }
  return absorb(rows, axes);
}

template <class Void>
void advance(BasicMatrix<Void>& matrix, std::int64_t elements) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  matrix.data = static_cast<Byte*>(matrix.data) + elements * (bits_of(matrix.type) / 8);
}

std::uintptr_t misalignment(const void* address) { return reinterpret_cast<std::uintptr_t>(address) % kWidestAccess; }

}  // namespace

Extents product_shape(const View& a, const View& b) {
  check_operand("a", a);
  check_operand("b", b);
  const Stack left = left_stack(a);
  const Stack right = right_stack(b);
  if (left.cols.extent != right.rows.extent) {
    refuse_shapes(a, b, fmt::format("the last dimension of a must be {}, b's K", right.rows.extent));
  }
  Extents shape = batch_shape(left, right);
  if (!is_vector(a)) shape.push_back(left.rows.extent);
  if (!is_vector(b)) shape.push_back(right.cols.extent);
  return shape;
}

Product::Product(const View& a, const View& b, const View& out, MatmulOptions options) : options_(std::move(options)) {
  const Stack left = left_stack(a);
  const Stack right = right_stack(b);
  const Stack result = stack_of(out, !is_vector(a), !is_vector(b));
  first_ = {left.first_matrix(), right.first_matrix(), result.first_matrix()};
  if (out.empty()) {
    // An empty batch has no first matrices. A product without rows or K still has the other arguments checked.
    first_.a.rows = first_.a.cols = first_.b.rows = first_.out.rows = 0;
    return;
  }
  loops_ = batch_axes(left, right, result);
  const Axis rows = absorb_into_rows(first_.a, first_.out, loops_);
  first_.a.rows = first_.out.rows = rows.extent;
  first_.a.row_stride = rows.a_stride;
  first_.out.row_stride = rows.out_stride;
  if (loops_.empty()) return;
  const Axis longest = loops_.back();
  loops_.pop_back();
  options_.batch = {longest.extent, longest.a_stride, longest.b_stride, longest.out_stride};
}

std::int64_t Product::calls() const {
  std::int64_t calls = 1;
  for (const Axis& loop : loops_) calls *= loop.extent;
  return calls;
}

Product::Operands Product::operands_of(std::int64_t call) const {
  Operands operands = first_;
  for (const Axis& loop : loops_) {
    const std::int64_t index = call % loop.extent;
    call /= loop.extent;
    advance(operands.a, index * loop.a_stride);
    advance(operands.b, index * loop.b_stride);
    advance(operands.out, index * loop.out_stride);
  }
  return operands;
}

std::size_t Product::workspace_bytes() const {
  std::size_t bytes = 0;
  for (std::int64_t call = 0; call < calls(); ++call) {
    const auto [a, b, out] = operands_of(call);
    bytes = std::max(bytes, matmul_workspace_bytes(a, b, out, options_));
  }
  return bytes;
}

/// The calls differ in their alignment alone, but a constraint that suits the first may be impossible for a later one.
void Product::check_every_plan(const MatmulOptions& options) const {
  std::set<std::array<std::uintptr_t, 3>> planned;
  for (std::int64_t call = 0; call < calls(); ++call) {
    const auto [a, b, out] = operands_of(call);
    if (!planned.insert({misalignment(a.data), misalignment(b.data), misalignment(out.data)}).second) continue;
    plan_matmul(a, b, out, options, target_for(a.device).hardware());
  }
}

void Product::run(const View* workspace) const {
  MatmulOptions options = options_;
  if (workspace != nullptr) {
    options.workspace = workspace->data();
    options.workspace_bytes = static_cast<std::size_t>(workspace->shape().front());
  }
  if (calls() > 1 && !options.config.empty()) check_every_plan(options);
  for (std::int64_t call = 0; call < calls(); ++call) {
    const auto [a, b, out] = operands_of(call);
    matmul(a, b, out, options);
  }
}

}  // namespace kachel::detail::python

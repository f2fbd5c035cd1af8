#include "ops/gemm/call.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "op/fields.hpp"

namespace kachel::detail {
namespace {

/// Whether TMA could take these lines: it wants them in order, apart, and within the reach of its coordinates.
bool suits_tma(const Matrices& lines) {
  constexpr int kLongestSide = 1 << 30;  // a box may hang over the end, and its coordinates have 31 bits
  constexpr std::int64_t kLongestStride = std::int64_t{1} << 37;
  const StridedArray array = strided(lines);
  return array.row_stride >= array.cols && lines.stride >= 0 &&
         std::max<i64>(array.row_stride, lines.stride) < kLongestStride &&
         std::max(array.rows, array.cols) <= kLongestSide;
}

bool fits_buffers(const Matrices& matrices) {
  const StridedArray array = strided(matrices);
  const auto [least, most] = std::minmax(array.row_stride, array.col_stride);
  return least >= 0 && most <= kLongestBufferStride / bytes_of(matrices.type);
}

/// `lines` has the lines as its rows.
Contiguity contiguity_along(const Matrices& lines, bool along_rows) {
  if (lines.rows == 0 || lines.cols == 0) return {along_rows, 16, true};
  constexpr int kHalfALine = 64;
  const int vector_bytes = std::min(widest_access(as_batch(lines)), 16);
  const auto pitch = static_cast<std::uintptr_t>(lines.row_stride * bytes_of(lines.type));
  const bool straddles = lines.rows > 1 && lines.cols * bytes_of(lines.type) > kHalfALine &&
                         (std::bit_cast<std::uintptr_t>(lines.data) | pitch) % kHalfALine != 0;
  return {along_rows, vector_bytes, vector_bytes == 16 && suits_tma(lines), straddles};
}

Contiguity contiguity_of_view(const TensorDescriptor& view, Type type) {
  const int in_rows = view.vector_bytes(Axis::col);
  const int in_columns = view.vector_bytes(Axis::row);
  const int vector_bytes = std::max({in_rows, in_columns, bytes_of(type)});
  return {in_rows >= in_columns, vector_bytes, vector_bytes == 16};
}

}  // namespace

Matrices transposed(Matrices matrices) {
  std::swap(matrices.rows, matrices.cols);
  std::swap(matrices.row_stride, matrices.col_stride);
  return matrices;
}

Contiguity contiguity_of(const Matrices& matrices) {
  const bool along_columns = matrices.rows > 1 && matrices.cols > 0 && matrices.row_stride == 1 &&
                             (matrices.cols == 1 || matrices.col_stride != 1);
  const Matrices lines = along_columns ? transposed(matrices) : matrices;
  return contiguity_along(lines, !along_columns);
}

Contiguity contiguity_in(const Call& call, const Matrices& matrices) {
  return call.weight != nullptr ? contiguity_along(matrices, true) : contiguity_of(matrices);
}

void describe_a_scales(ProblemTraits& traits, std::int64_t group_size) {
  constexpr std::int64_t kLongestStoredGroup = 128;
  traits.a_row_scales = group_size == -1;
  traits.a_scale_group = group_size == -1 ? 0 : std::gcd(group_size, kLongestStoredGroup);
}

Problem problem_of(const Call& call) {
  const Views& views = call.views;
  const Contiguity a = views.patches != nullptr ? Contiguity{!views.patches->windows_along_k, 16, true}
                       : views.a != nullptr     ? contiguity_of_view(*views.a, call.a.type)
                                                : contiguity_in(call, call.a);
  const Contiguity b = views.b != nullptr ? contiguity_of_view(*views.b, call.b.type) : contiguity_of(call.b);
  const Contiguity c = views.c != nullptr ? contiguity_of_view(*views.c, call.c.type) : contiguity_in(call, call.c);
  const bool halves_in_fours = call.weight == nullptr || !call.weight->info.gated || call.weight->info.n % 8 == 0;
  Problem problem{.m = call.c.rows,
                  .n = call.c.cols,
                  .k = call.k,
                  .a = call.a.type,
                  .b = call.b.type,
                  .c = call.c.type,
                  .traits = {.a_k_major = a.along_rows,
                             .b_k_major = b.along_rows,
                             .c_row_major = c.along_rows,
                             .c_in_fours = c.vector_bytes >= 4 * bytes_of(call.c.type) && halves_in_fours,
                             .fast_math = call.fast_math && (call.a.type == Type::fp32 || is_fp8(call.a.type)),
                             .activation = call.activation,
                             .a_inputs = static_cast<u8>(call.of_a.arguments()),
                             .b_inputs = static_cast<u8>(call.of_b.arguments()),
                             .c_inputs = static_cast<u8>(call.of_c.arguments())},
                  .packed = call.weight != nullptr,
                  .vector_bytes = std::min(a.vector_bytes, b.vector_bytes),
                  .inputs_fit_tma = a.fits_tma && b.fits_tma,
                  .c_fits_tma = c.fits_tma && is_half(call.c.type) && call.beta == 0,
                  .fits_buffers = fits_buffers(call.a) && fits_buffers(call.b) && fits_buffers(call.c),
                  // warm_up foresees a packed weight's plans, and cannot know this.
                  .a_straddles = a.straddles && call.weight == nullptr,
                  .b_straddles = b.straddles,
                  .a_repeats = views.a_repeats,
                  .batches = call.batches};
  if (views.patches != nullptr) problem.traits.a_image_dims = static_cast<u8>(views.patches->map.rank - 2);
  problem.traits.a_has_descriptor = views.a != nullptr;
  problem.traits.b_has_descriptor = views.b != nullptr;
  problem.traits.c_has_descriptor = views.c != nullptr;
  if (const Layered* layered = call.layered) {
    problem.traits.routing = layered->routing;
    problem.traits.a_has_squares = layered->a_has_squares;
    problem.traits.tail = layered->tail;
    problem.traits.tail_span = layered->tail_span;
    problem.traits.c_in_fours = problem.traits.c_in_fours && layered->in_fours;
  }
  if (call.a_scales) describe_a_scales(problem.traits, call.a_group_size);
  if (call.weight != nullptr) call.weight->describe_in(problem);
  return problem;
}

void check_activation(Activation activation, bool gated) {
  if (is_gate(activation) && !gated) {
    throw BadCall(fmt::format(
        "activation is {}, and there is no gated weight. Pack one with gated set and the gate's rows first, or use "
        "another activation",
        name_of(activation)));
  }
  if (static_cast<int>(activation) < kActivationCount) return;
  throw BadCall(fmt::format("activation is {}. Use one of {}", static_cast<int>(activation),
                            fmt::join(op::value_names<Activation>(), ", ")));
}

}  // namespace kachel::detail

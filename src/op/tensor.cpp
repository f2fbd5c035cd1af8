#include "op/tensor.hpp"

#include <fmt/format.h>

#include <cstdlib>
#include <limits>

namespace kachel::detail {
namespace {

int lowest_bit(std::uint64_t bits) { return static_cast<int>(bits & -bits); }

}  // namespace

std::int64_t count_elements(const Extents& shape) {
  if (has_no_elements(shape)) return 0;
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) {
    if (__builtin_mul_overflow(count, extent, &count)) return std::numeric_limits<std::int64_t>::max();
  }
  return count;
}

std::string shape_text(const Extents& shape) {
  std::string text;
  for (const std::int64_t extent : shape) text += fmt::format("{}{}", text.empty() ? "" : ", ", extent);
  return fmt::format("({}{})", text, shape.size() == 1 ? "," : "");
}

Region region_of(const ConstTensor& tensor, bool writable) {
  if (has_no_elements(tensor.shape)) return {};
  std::int64_t lowest = 0;
  std::int64_t elements = 1;
  for (std::size_t dim = 0; dim < tensor.rank(); ++dim) {
    const std::int64_t reach = (tensor.shape[dim] - 1) * tensor.strides[dim];
    lowest += std::min<std::int64_t>(reach, 0);
    elements += std::abs(reach);
  }
  return {advanced(tensor.data, lowest, tensor.type), static_cast<std::size_t>(elements * bytes_of(tensor.type)),
          writable};
}

int line_alignment(const ConstTensor& tensor) {
  std::uint64_t bits = reinterpret_cast<std::uintptr_t>(tensor.data) | 256;
  for (std::size_t dim = 0; dim + 1 < tensor.rank(); ++dim) {
    if (tensor.shape[dim] > 1) bits |= static_cast<std::uint64_t>(tensor.strides[dim] * bytes_of(tensor.type));
  }
  return lowest_bit(bits);
}

int widest_access(const ConstTensor& tensor) {
  const int size = bytes_of(tensor.type);
  if (tensor.rank() == 0 || tensor.strides.back() != 1) return size;
  return lowest_bit(static_cast<std::uint64_t>(tensor.shape.back() * size | line_alignment(tensor)));
}

}  // namespace kachel::detail

#include "op/reference.hpp"

#include <cstring>
#include <numbers>

namespace kachel::detail::op {
namespace {

std::int64_t offset_of(const ConstTensor& tensor, const Extents& index) {
  std::int64_t offset = 0;
  for (std::size_t dim = 0; dim < index.size(); ++dim) offset += index[dim] * tensor.strides[dim];
  return offset;
}

/// Unlike decode, it keeps all of an int32.
double load(const void* data, std::int64_t offset, Type type) {
  u32 bits = 0;
  std::memcpy(&bits, advanced(data, offset, type), bytes_of(type));
  return type == Type::int32 ? static_cast<double>(static_cast<std::int32_t>(bits)) : decode(type, bits);
}

double bound_for_type(Type type) {
  if (type == Type::bf16) return 4e-3;
  return type == Type::fp16 || is_fp8(type) ? 6e-4 : 1e-5;
}

/// A sum of 14 bits is cut by up to 2^-13 in each instruction, which covers 32 of K, and the cuts all go one way.
/// The cap keeps a result of zeros from passing.
double bound_for_short_sums(std::int64_t k) { return std::min(2e-3 + 0x1p-13 * static_cast<double>(k) / 32, 0.5); }

}  // namespace

bool Expected::allows(double result, Type type) const {
  if (std::isnan(value)) return std::isnan(result);
  const double reach = std::isfinite(value) && !std::isnan(slack) ? slack : 0;
  return rounded(value - reach, type) <= result && result <= rounded(value + reach, type);
}

ExpectedRow exactly(const std::vector<double>& values) {
  ExpectedRow row;
  for (const double value : values) row.push_back({value});
  return row;
}

double element_at(const ConstTensor& tensor, const Extents& index) {
  return load(tensor.data, offset_of(tensor, index), tensor.type);
}

void set_element(const Tensor& tensor, const Extents& index, double value) {
  const u32 bits = tensor.type == Type::int32 ? static_cast<u32>(std::llround(value))
                                              : encode(tensor.type, static_cast<float>(value));
  std::memcpy(advanced(tensor.data, offset_of(tensor, index), tensor.type), &bits, bytes_of(tensor.type));
}

std::vector<double> row_at(const ConstTensor& tensor, const Extents& index) {
  if (tensor.rank() == 0) return {element_at(tensor, {})};
  const std::int64_t first = offset_of(tensor, index);
  std::vector<double> row(tensor.shape.back());
  for (std::int64_t col = 0; col < std::ssize(row); ++col) {
    row[col] = load(tensor.data, first + col * tensor.strides.back(), tensor.type);
  }
  return row;
}

std::vector<double> elements_of(const ConstTensor& tensor) {
  if (has_no_elements(tensor.shape)) return {};
  const Extents leading = tensor.shape.first(tensor.rank() == 0 ? 0 : tensor.rank() - 1);
  std::vector<double> all;
  for (std::int64_t row = 0; row < count_elements(leading); ++row) {
    const std::vector<double> values = row_at(tensor, index_at(leading, row));
    all.insert(all.end(), values.begin(), values.end());
  }
  return all;
}

Extents index_at(const Extents& shape, std::int64_t flat) {
  Extents index = shape;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    index[dim] = flat % shape[dim];
    flat /= shape[dim];
  }
  return index;
}

Extents broadcast_index(const Extents& shape, const Extents& index) {
  Extents own = shape;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    own[dim] = shape[dim] == 1 ? 0 : index[index.size() - shape.size() + dim];
  }
  return own;
}

double rounded(double value, Type type) {
  return type == Type::int32 ? std::nearbyint(value) : decode(type, encode(type, static_cast<float>(value)));
}

double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::none: break;
    case Activation::relu: return std::max(x, 0.0);
    case Activation::gelu: return x / 2 * std::erfc(-x / std::numbers::sqrt2);
    case Activation::gelu_tanh:
    case Activation::geglu_tanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::silu:
    case Activation::swiglu: return x / (1 + std::exp(-x));
    case Activation::swiglu_oai: return std::min(x, 7.0) / (1 + std::exp(-1.702 * std::min(x, 7.0)));
  }
  return x;
}

double error_bound(const ProductPrecision& product) {
  if (product.out == Type::int32) return 0;
  const double bound = std::max(bound_for_type(product.input), bound_for_type(product.out));
  if (product.fast_math && product.input == Type::fp32) return std::max(bound, 2e-3);
  if (product.fast_math && is_fp8(product.input)) return std::max(bound, bound_for_short_sums(product.k));
  return bound;
}

}  // namespace kachel::detail::op

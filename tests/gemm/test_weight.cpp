// Makes a weight of any format from random codes and scales.
#include <algorithm>

#include "harness.hpp"
#include "ops/weight/format.hpp"

namespace kachel::detail::test {
namespace {

/// Zeroes two to four of each four neighbours, some as -0.
void prune(std::vector<float>& values, std::int64_t k, std::mt19937& random) {
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    if (i % k % 4 != 0) continue;
    const std::size_t first = random() % 4;
    const std::size_t second = random() % 5;
    for (std::int64_t j = 0; j < std::min<std::int64_t>(4, k - i % k); ++j) {
      if (std::cmp_not_equal(j, first) && std::cmp_not_equal(j, second))
        values[i + j] = random() % 2 == 0 ? 0.0F : -0.0F;
    }
  }
}

std::vector<float> make_code_values(const Case& c, Type codes, std::int64_t count, std::mt19937& random) {
  std::vector<float> values = make_values(count, codes, c.data, random);
  if (bits_of(codes) == 4) std::ranges::generate(values, [&] { return decode(codes, random() % 16); });
  if (c.sparse) prune(values, c.k, random);
  return values;
}

std::vector<std::int32_t> make_groups(const Case& c, std::int64_t length, std::mt19937& random) {
  std::vector<std::int32_t> groups(c.k);
  for (std::int64_t col = 0; col < c.k; ++col) {
    groups[col] = static_cast<std::int32_t>((col + (c.grouping == Grouping::shifted ? 32 : 0)) / length);
    if (c.grouping == Grouping::shuffled) groups[col] = static_cast<std::int32_t>(random() % ceil_div(c.k, length));
  }
  return groups;
}

}  // namespace

TestWeight make_weight(Target& target, const Case& c, std::mt19937& random) {
  const FormatTraits& format = format_traits(c.format);
  const std::int64_t experts = std::max<std::int64_t>(std::ssize(c.offsets), 1);
  PackOptions options{.sparse = c.sparse, .gated = c.gated || c.swiglu, .target = target.name()};
  if (!c.offsets.empty()) options.experts = experts;
  std::vector<float> values = make_code_values(c, format.codes, experts * c.n * c.k, random);
  const auto packed = [&](Type type, const std::vector<float>& elements) {
    const PoisonedMatrix plain(target, type, experts * c.n, c.k, elements, c.others);
    PackedWeight weight = pack(plain.view(), c.format, options);
    target.synchronize();
    return weight;
  };
  if (is_half(format.codes)) return {packed(format.codes, values), values};

  const std::int64_t size = format.scale ? format.group_size : c.group_size;
  const std::vector<std::int32_t> groups = make_groups(c, size == -1 ? std::max<std::int64_t>(c.k, 1) : size, random);
  const std::int64_t cols = size == -1 ? 1 : ceil_div(c.k + (c.grouping == Grouping::shifted ? 32 : 0), size);
  const std::int64_t height = c.group_rows == -1 ? c.n : c.group_rows;
  const std::int64_t rows = ceil_div(c.n, height);
  // The range of nvfp4 and of two-level scales comes from their global scales.
  const bool two_level = c.scale == Type::uint8;
  const bool global = c.format == Format::nvfp4 || two_level;
  const int exponent = c.scale_exponent - ((format.codes == Type::int8 || two_level) && c.data == Data::random ? 6 : 0);
  const Type scale_type = format.scale.value_or(c.scale);
  std::vector<float> scales = make_scales(experts * rows * cols, c.data, scale_type, global ? 0 : exponent, random);
  if (two_level) std::ranges::generate(scales, [&] { return static_cast<float>(random() % (c.zeros ? 8 : 17)); });
  const std::vector<float> globals = make_scales(experts * (two_level ? c.n : 1), c.data, Type::fp32, exponent, random);
  std::vector<float> zeros(scales.size());
  std::ranges::generate(zeros, [&] { return c.zeros ? static_cast<float>(random() % 17) : 8; });

  const Type code_type = format.codes == Type::int8 ? Type::int8 : Type::uint8;
  std::vector<float> codes(values.size());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    const std::int64_t expert = i / c.k / c.n;
    const std::int64_t group = (expert * rows + i / c.k % c.n / height) * cols + groups[i % c.k];
    codes[i] = decode(code_type, encode(format.codes, values[i]));
    values[i] = (values[i] + (8 - zeros[group])) * scales[group] * (global ? globals[two_level ? i / c.k : expert] : 1);
  }
  const PoisonedMatrix given_scales(target, scale_type, experts * rows, cols, scales, c.others);
  const PoisonedMatrix given_zeros(target, Type::uint8, experts * rows, cols, zeros, c.others);
  const PoisonedMatrix given_globals(target, Type::fp32, 1, std::ssize(globals), globals, c.others);
  const DeviceArray<std::int32_t> index(target, groups);
  options.group_size = size;
  options.group_rows = c.group_rows;
  options.scales = given_scales.view();
  if (c.zeros) options.zeros = given_zeros.view();
  if (two_level) options.activations = Type::int8;
  if (global) options.global_scale = given_globals.as_vector();
  if (c.grouping != Grouping::plain) options.group_index = {index.data(), Type::int32, target.device(), c.k};
  return {packed(code_type, codes), values, codes, scales, zeros};
}

}  // namespace kachel::detail::test

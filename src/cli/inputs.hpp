// The random inputs. Each element is a function of its place, so the host keeps no copy of them, and the reference can
// work out any row on its own.
#pragma once

#include <array>
#include <cstdint>

#include "cli/options.hpp"
#include "cli/problem.hpp"
#include "cli/storage.hpp"
#include "op/sampler.hpp"

namespace kachel::detail::cli {

enum class Seed : std::uint8_t { activations = 1, weight, scales, bias, sample, old_c, a_scales, zeros, pattern };

constexpr std::uint64_t random_bits(Seed seed, std::int64_t index) {
  return op::random_bits(static_cast<std::uint64_t>(seed), index);
}

/// Gives the bits of each array's elements by their row-major index, whatever the layout. B counts as [N, K], and the
/// rows of a batch follow one another.
class Inputs {
 public:
  /// nvfp4's.
  static constexpr float kGlobalScale = 0.01F;

  explicit Inputs(const ProblemOptions& problem)
      : problem_(problem),
        scale_type_(scale_type_of(problem)),
        a_groups_{{problem.a_group_size.value_or(-1)}, storage_of_a_scales(problem).cols},
        b_groups_{group_of(problem), storage_of_scales(problem).cols} {}

  u32 activation(std::int64_t index) const {
    if (problem_.a == Type::int8) return integer(Seed::activations, index);
    return encode(problem_.a, uniform(Seed::activations, index));
  }
  u32 bias(std::int64_t index) const { return encode(bias_type_of(problem_), uniform(Seed::bias, index)); }
  /// What C holds before a call with a beta.
  u32 old_c(std::int64_t index) const { return encode(problem_.c, uniform(Seed::old_c, index)); }

  /// With its scale, small enough that no sum overflows fp16.
  u32 weight(std::int64_t index) const {
    if (problem_.sparse && is_pruned(index)) return 0;
    if (problem_.b == Type::int4 || problem_.b == Type::fp4) return random_bits(Seed::weight, index) % 16;
    if (problem_.b == Type::int8) return integer(Seed::weight, index);
    return encode(problem_.b, uniform(Seed::weight, index) / (has_scales(problem_) ? 1 : 8));
  }

  /// It has so few significant bits that its product with a code is exact in bf16. Otherwise a right kernel could miss
  /// the error bound on a C of a few elements, where the rounding of the weights does not average out.
  u32 scale(std::int64_t index) const {
    const auto of = [&](int bits, float least) {
      return encode(scale_type_, factor(Seed::scales, index, bits) * least);
    };
    if (problem_.b == Type::int8) return of(1, 0x1p-11F);
    if (problem_.b == Type::int4) return of(problem_.zeros ? 4 : 5, 0x1p-8F);
    if (problem_.b == Type::fp4) return scale_type_ == Type::e8m0 ? of(1, 0x1p-6F) : of(4, 1);
    return of(4, 0x1p-4F);
  }

  static u32 zero(std::int64_t index) { return random_bits(Seed::zeros, index) % 17; }

  u32 a_scale(std::int64_t index) const {
    return encode(Type::fp32, factor(Seed::a_scales, index, 16) / (problem_.a == Type::int8 ? 512 : 4));
  }

  float activation_value(std::int64_t row, std::int64_t col) const {
    const float code = decode(problem_.a, activation(row * problem_.k + col));
    return a_has_scales(problem_) ? code * decode(Type::fp32, a_scale(a_groups_.index_of(row, col))) : code;
  }
  float bias_value(std::int64_t index) const { return decode(bias_type_of(problem_), bias(index)); }
  float old_c_value(std::int64_t index) const { return decode(problem_.c, old_c(index)); }

  float weight_value(std::int64_t row, std::int64_t col) const {
    float value = decode(problem_.b, weight(row * problem_.k + col));
    if (!has_scales(problem_)) return value;
    const std::int64_t group = b_groups_.index_of(row, col);
    if (problem_.zeros) value += 8 - static_cast<float>(zero(group));
    return value * decode(scale_type_, scale(group)) * (scale_type_ == Type::fp8 ? kGlobalScale : 1);
  }

 private:
  struct Groups {
    GroupOption each;
    std::int64_t in_a_row = 0;

    std::int64_t index_of(std::int64_t row, std::int64_t col) const {
      return (each.rows == -1 ? 0 : row / each.rows) * in_a_row + (each.size == -1 ? 0 : col / each.size);
    }
  };

  /// From -1 to 1.
  static float uniform(Seed seed, std::int64_t index) {
    return static_cast<float>(static_cast<int>(random_bits(seed, index) >> 40)) * 0x1p-23F - 1;
  }

  /// From 1 to under 8, with so many significant bits.
  static float factor(Seed seed, std::int64_t index, int bits) {
    const std::uint64_t random = random_bits(seed, index);
    const std::uint64_t one = std::uint64_t{1} << (bits - 1);
    return static_cast<float>((one + random % one) << ((random >> 32) % 3)) / static_cast<float>(one);
  }

  /// Any int8, except that without scales an fp16 C holds only the sums of small ones.
  u32 integer(Seed seed, std::int64_t index) const {
    const std::uint64_t bits = random_bits(seed, index);
    if (problem_.c != Type::fp16 || problem_.preshuffle) return bits % 256;
    return encode(Type::int8, static_cast<float>(bits % 7) - 3);
  }

  bool is_pruned(std::int64_t index) const {
    constexpr std::array kKept{0b0011U, 0b0101U, 0b0110U, 0b1001U, 0b1010U, 0b1100U};
    const std::int64_t place = index % problem_.k % 4;
    return (kKept.at(random_bits(Seed::pattern, index - place) % kKept.size()) >> place & 1) == 0;
  }

  ProblemOptions problem_;
  Type scale_type_;
  Groups a_groups_;
  Groups b_groups_;
};

}  // namespace kachel::detail::cli

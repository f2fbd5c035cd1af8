#include "ops/weight/described.hpp"

#include <array>
#include <cstring>

#include "base/parallel.hpp"
#include "op/sampler.hpp"
#include "ops/weight/format.hpp"

namespace kachel::detail {
namespace {

/// Random scales suit any activations, but a real weight's would not if they are out of range or have more bits.
void limit_scaling(Weight& weight, const ScaleTraits& scales) {
  if (!weight.packing.has_groups()) return;
  for (const Type x : {Type::bf16, Type::fp16}) {
    const bool has_more_bits = scales.type && scales.type != Type::bf16 && scales.type != x;
    if (!scales.late && !has_more_bits) continue;
    Scaling& earliest = weight.ways_for(x).earliest;
    earliest = std::max(earliest, !scales.late && x == Type::bf16 ? Scaling::fine : Scaling::late);
  }
  if (scales.late && weight.info.format == Format::mxfp4) weight.for_fp8.earliest = Scaling::late;
}

/// Draws the bits of a plain weight's elements from their row-major index.
class RandomCheckpoint {
 public:
  RandomCheckpoint(const WeightInfo& info, std::uint64_t seed)
      : info_(info), codes_(format_traits(info.format).codes), seed_(seed) {}

  u32 code(std::int64_t index) const {
    if (info_.sparse && is_pruned(index)) return 0;
    const std::uint64_t bits = op::random_bits(seed_, index);
    if (bits_of(codes_) == 4) return bits % 16;
    if (codes_ == Type::int8) return bits % 256;
    const float uniform = static_cast<float>(static_cast<int>(bits >> 40)) * 0x1p-23F - 1;
    return encode(codes_, is_narrow(codes_) ? uniform : uniform / 8);
  }

  /// A scale has so few significant bits that its product with a code is exact in bf16. Otherwise a right kernel could
  /// miss the error bound on a result of a few elements, where the rounding of the weights does not average out.
  u32 scale(std::int64_t index) const {
    const std::uint64_t random = op::random_bits(seed_ + 1, index);
    const auto of = [&](int bits, float least) {
      const std::uint64_t one = std::uint64_t{1} << (bits - 1);
      const auto steps = static_cast<float>((one + random % one) << ((random >> 32) % 3));
      return encode(info_.scale_type, steps / static_cast<float>(one) * least);
    };
    if (info_.two_level) return 1 + random % (info_.has_zeros ? 7 : 16);
    if (codes_ == Type::int8) return of(1, 0x1p-11F);
    if (codes_ == Type::int4) return of(info_.has_zeros ? 4 : 5, 0x1p-8F);
    if (codes_ == Type::fp4) return info_.scale_type == Type::e8m0 ? of(1, 0x1p-6F) : of(4, 1);
    return of(4, 0x1p-4F);
  }

  u32 zero(std::int64_t index) const { return op::random_bits(seed_ + 2, index) % 17; }

 private:
  bool is_pruned(std::int64_t index) const {
    constexpr std::array kKept{0b0011U, 0b0101U, 0b0110U, 0b1001U, 0b1010U, 0b1100U};
    const std::int64_t place = index % info_.k % 4;
    return (kKept.at(op::random_bits(seed_ + 3, index - place) % kKept.size()) >> place & 1) == 0;
  }

  WeightInfo info_;
  Type codes_;
  std::uint64_t seed_;
};

/// Holds the matrices that pack reads, in a target's memory.
class PlainMatrices {
 public:
  explicit PlainMatrices(Target& target) : target_(target) {}

  template <class BitsAt>
  ConstMatrix add(Type type, std::int64_t rows, std::int64_t cols, const BitsAt& bits_at) {
    constexpr std::int64_t kPiece = 1 << 18;
    const std::int64_t count = rows * cols;
    const std::int64_t size = bytes_of(type);
    std::vector<char> bytes(count * size + 1);
    in_parallel(ceil_div(count, kPiece), [&](std::size_t piece) {
      const std::int64_t first = static_cast<std::int64_t>(piece) * kPiece;
      for (std::int64_t index = first; index < std::min(first + kPiece, count); ++index) {
        const u32 bits = bits_at(index);
        std::memcpy(&bytes[index * size], &bits, size);
      }
    });
    void* const data = memory_.emplace_back(target_.allocate(bytes.size())).get();
    target_.upload(data, bytes.data(), bytes.size(), nullptr);
    return {data, type, target_.device(), rows, cols};
  }

 private:
  Target& target_;
  std::vector<std::shared_ptr<void>> memory_;
};

}  // namespace

WeightPlan plan_described_weight(const WeightInfo& info, const ScaleTraits& scales) {
  PackOptions options = op::pack_options_for(info);
  if (scales.type) options.scales = ConstMatrix{nullptr, *scales.type};
  return plan_weight(info.format, info.experts.value_or(1) * info.n, info.k, options);
}

PackedWeight imagined_weight(const WeightInfo& info, const ScaleTraits& scales, Target& target, void* address) {
  const auto imagine = [address](std::size_t) { return std::shared_ptr<void>(address, [](void*) {}); };
  const auto weight = std::make_shared<Weight>(plan_described_weight(info, scales), target, imagine);
  limit_scaling(*weight, scales);
  return PackedWeight(weight);
}

PackedWeight random_checkpoint_weight(const WeightInfo& info, const ScaleTraits& scales, Target& target,
                                      std::uint64_t seed) {
  const WeightInfo whole = plan_described_weight(info, scales).info;
  const RandomCheckpoint random(whole, seed);
  const std::int64_t experts = info.experts.value_or(1);
  const Type codes = format_traits(info.format).codes;
  PlainMatrices plain(target);
  const auto like_scales = [&](Type type, u32 (RandomCheckpoint::*bits_at)(std::int64_t) const) {
    return plain.add(type, experts * whole.scale_rows, whole.scale_cols, std::bind_front(bits_at, &random));
  };
  PackOptions options = op::pack_options_for(info);
  options.target = target.name();
  if (is_narrow(codes)) options.scales = like_scales(whole.scale_type, &RandomCheckpoint::scale);
  if (info.has_zeros) options.zeros = like_scales(Type::uint8, &RandomCheckpoint::zero);
  if (info.format == Format::nvfp4 || info.two_level) {
    const float global = info.two_level ? 0x1p-10F : 0.01F;
    const ConstMatrix one = plain.add(Type::fp32, 1, 1, [&](std::int64_t) { return encode(Type::fp32, global); });
    options.global_scale = ConstVector{one.data, one.type, one.device, 1};
  }
  // Codes of 4 bits come one to a byte.
  const ConstMatrix values = plain.add(bits_of(codes) == 4 ? Type::uint8 : codes, experts * info.n, info.k,
                                       [&](std::int64_t index) { return random.code(index); });
  PackedWeight weight = pack(values, info.format, options);
  limit_scaling(weight.internals(), scales);
  return weight;
}

}  // namespace kachel::detail

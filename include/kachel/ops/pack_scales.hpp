// Gives the kernel that packs a weight its scales and zero points: those that came with the codes, or those that it
// chooses for the values.
#pragma once

#include "kachel/core/scaling.hpp"
#include "kachel/ops/weight_order.hpp"

namespace kachel::detail {

/// Source is as for PackKernel. A `group` is a position in the plain scales.
template <Packing P, Type Source>
class PackScales {
 public:
  /// Notes that a group has values from `least` to `most`, a range that includes 0.
  static KACHEL_DEVICE void cover(const PackArguments& arguments, PlainRow plain, Coord group, float least,
                                  float most) {
    // int4 goes one further down than up, and has too few codes to leave that one unused.
    constexpr float kDownwards = P.codes == Type::int4 && !P.zeros ? kLargestStep / (kLargestStep + 1) : 1;
    const float reach = greater(most, -least * kDownwards);
    raise(arguments.reach, group, P.zeros ? most : reach);
    if constexpr (P.zeros) raise(arguments.depth, group, -least);
    if constexpr (Order::kHasGlobalScale)
      raise(arguments.global_reach, Order::in_global_scales(arguments, plain), reach);
  }

  static KACHEL_DEVICE float reach_at(const StridedArray& reaches, Coord where) {
    return bit_cast<float>(~load_element(GlobalView<Type::int32>(reaches), where).code(0));
  }

  /// `where` is a position in the global scales.
  static KACHEL_DEVICE float global_at(const PackArguments& arguments, Coord where) {
    if constexpr (!Order::kHasGlobalScale) {
      return 1;
    } else if constexpr (kGivenCodes) {
      if (arguments.global_scales.data == nullptr) return 1;
      return Order::template read_value<Type::fp32>(arguments.global_scales, where);
    } else {
      return greater(reach_at(arguments.global_reach, where) / kGlobalReach, P.is_two_level() ? 0x1p-126F : 0x1p-116F);
    }
  }

  static KACHEL_DEVICE float global_for(const PackArguments& arguments, Coord group) {
    const int rows = arguments.shape.scale_rows;
    return global_at(arguments, Order::in_global_scales(arguments, {group.row / rows, group.row % rows}));
  }

  static KACHEL_DEVICE float at(const PackArguments& arguments, Coord group) {
    if constexpr (kGivenCodes) {
      return Order::template read_value<P.scale>(arguments.scales, group);
    } else {
      const float reach = reach_at(arguments.reach, group);
      const float step = P.zeros ? reach / 15 + reach_at(arguments.depth, group) / 15 : reach / kLargestStep;
      return round_scale_up(step / global_for(arguments, group));
    }
  }

  static KACHEL_DEVICE u32 zero_at(const PackArguments& arguments, Coord group) {
    if constexpr (P.zeros && !kGivenCodes) {
      return nearest_integer(in_steps(arguments, group, reach_at(arguments.depth, group)), 0, 15);
    } else {
      if (arguments.zeros.data == nullptr) return 8;
      return load_element(GlobalView<Type::uint8>(arguments.zeros), group).code(0);
    }
  }

  /// Returns the nearest code.
  static KACHEL_DEVICE u32 quantise(const PackArguments& arguments, Coord group, float value) {
    const float steps = in_steps(arguments, group, value);
    if constexpr (!P.zeros) return encode(P.codes, steps);
    const auto zero = static_cast<int>(zero_at(arguments, group));
    return nearest_integer(steps, -zero, 15 - zero) + zero;
  }

 private:
  using Order = WeightOrder<P>;

  static constexpr bool kGivenCodes = Source == Type::uint8;
  /// int4's lowest code times this is the lowest int8.
  static constexpr float kLargestInteger = 16;
  /// A group's largest value is at most this many times its scale. Rounding a scale up to an integer makes it coarser,
  /// which two-level scales win back with the half step beyond the last code, as rounding may miss by that anyway.
  static constexpr float kLargestStep = P.is_two_level() ? 7.5F : is_narrow(P.codes) ? largest_value(P.codes) : 1;
  /// The largest value is this many times its global scale. With zero points, the nearest code may lie half a step
  /// further out, and must still fit int8.
  static constexpr float kGlobalReach = !P.is_two_level() ? kLargestStep * largest_value(Type::fp8)
                                        : P.zeros         ? 127 - kLargestInteger / 2
                                                          : kLargestStep * kLargestInteger;

  static KACHEL_DEVICE void raise(const StridedArray& reaches, Coord where, float reach) {
    void* address = GlobalView<Type::int32>(reaches).locate(where);
    // This spares most of the atomics. A stale reach is too small, and only costs one.
    if (!(reach > bit_cast<float>(~arch::load_stale(static_cast<const char*>(address))))) return;
    arch::atomic_min(static_cast<u64*>(address), ~u64{bit_cast<u32>(reach)});
  }

  static KACHEL_DEVICE float in_steps(const PackArguments& arguments, Coord group, float value) {
    const float scale = at(arguments, group) * global_for(arguments, group);
    return scale == 0 ? 0 : value / scale;
  }

  /// Rounds up, so that no value is clipped. A group's wide scale goes to bf16's precision, which fp16 holds too, and
  /// for an fp16 weight also to a multiple of fp16's smallest step. So either type of activations can dequantise
  /// integers early.
  static KACHEL_DEVICE float round_scale_up(float scale) {
    if constexpr (P.is_two_level()) {
      const auto nearest = static_cast<float>(nearest_integer(scale, 1, kLargestInteger));
      return lesser(nearest < scale ? nearest + 1 : nearest, float{kLargestInteger});
    } else if constexpr (bits_of(P.scale) == 8) {
      if (P.scale == Type::e8m0 && scale == 0) return 1;
      const u32 nearest = encode(P.scale, scale);
      const bool short_of_it = decode(P.scale, nearest) < scale && is_finite(decode(P.scale, nearest + 1));
      return decode(P.scale, nearest + (short_of_it ? 1 : 0));
    }
    if (Order::kScalesRows && P.scale == Type::fp32) return scale;
    if (Source == Type::fp16 && scale < 0x1p-17F) {
      const auto steps = static_cast<float>(static_cast<int>(scale * 0x1p24F));
      return (steps < scale * 0x1p24F ? steps + 1 : steps) * 0x1p-24F;
    }
    return bit_cast<float>((bit_cast<u32>(scale) + 0xffffU) & 0xffff0000U);
  }
};

}  // namespace kachel::detail

// What a Config multiplies, and how: types, instructions and the operands' shapes. The host and the kernel both use it.
// All of it needs an oriented() Config.
#pragma once

#include "kachel/gemm/config.hpp"
#include "kachel/gemm/packing.hpp"

namespace kachel::detail {

KACHEL_CONSTEXPR bool is_specialised(const Config& c) { return c.unstable.loop == Loop::specialised; }

/// Whether the products are made outside the matrix cores. Only gfx9's have true fp32, and only NVIDIA's tf32.
KACHEL_CONSTEXPR bool is_scalar(const Config& c) {
  return c.a == Type::fp32 && (is_amd(c.arch) ? !is_gfx9(c.arch) : !c.traits.fast_math);
}

KACHEL_CONSTEXPR Type type_of(const Config& c, Side side) { return side == Side::a ? c.a : c.b; }

KACHEL_CONSTEXPR int rows_of(const Config& c, Side side) { return side == Side::a ? c.tile.m : c.tile.n; }

KACHEL_CONSTEXPR bool has_descriptor(const Config& c, Side side) {
  return side == Side::a ? c.traits.a_has_descriptor : c.traits.b_has_descriptor;
}

KACHEL_CONSTEXPR bool has_descriptors(const Config& c) {
  return c.traits.a_has_descriptor || c.traits.b_has_descriptor || c.traits.c_has_descriptor;
}

/// Where there is a packed weight: its side, and the activations'.
KACHEL_CONSTEXPR Side weight_side(const Config& c) { return c.traits.a_is_packed ? Side::a : Side::b; }
KACHEL_CONSTEXPR Side token_side(const Config& c) { return c.traits.a_is_packed ? Side::b : Side::a; }
KACHEL_CONSTEXPR bool is_packed(const Config& c, Side side) { return c.preshuffle && side == weight_side(c); }

/// Whether TMA loads the operand. In the specialised loop, the producers' threads copy one that it cannot.
KACHEL_CONSTEXPR bool by_tma(const Config& c, Side side) {
  return is_specialised(c) && (is_packed(c, side) || (c.async && c.vector_bytes == 16 && !has_descriptor(c, side)));
}

KACHEL_CONSTEXPR bool all_by_tma(const Config& c) { return by_tma(c, Side::a) && by_tma(c, Side::b); }

KACHEL_CONSTEXPR Packing packing_of(const Config& c) {
  const ProblemTraits& traits = c.traits;
  return {type_of(c, weight_side(c)),
          traits.scale,
          traits.zeros,
          c.sparse,
          c.arch,
          traits.scale_group,
          lesser<int>(traits.scale_rows, kSlabRows)};
}

/// Whether a product with fp8 or bf8 activations goes through fp16.
KACHEL_CONSTEXPR bool widens_fp8(const Config& c) {
  if (!is_fp8(c.a)) return false;
  if (!is_amd(c.arch)) return c.preshuffle && !is_specialised(c);    // mma.sync has no fp8
  const bool has_infinities = c.a == Type::bf8 || c.b == Type::bf8;  // which FNUZ lacks
  const ProblemTraits& traits = c.traits;
  const bool has_short_groups = c.preshuffle && (traits.scale_group == 16 || (c.sparse && traits.a_scale_group == 32));
  return bits_of(c.b) == 4 || has_short_groups || (c.arch == Arch::gfx942 && has_infinities);
}

/// The type in which an operand enters the matrix instruction.
KACHEL_CONSTEXPR Type multiplied_type(const Config& c, Side side) {
  if (is_half(c.a)) return c.a;
  if (is_half(c.b)) return c.b;
  if (widens_fp8(c)) return Type::fp16;
  return bits_of(type_of(c, side)) == 4 ? Type::fp8 : type_of(c, side);
}

KACHEL_CONSTEXPR bool is_converted(const Config& c, Side side) { return multiplied_type(c, side) != type_of(c, side); }

/// Whether both operands then go through halved_into_fnuz, so that the sums are a quarter of the product.
KACHEL_CONSTEXPR bool halves_fp8(const Config& c) {
  return c.arch == Arch::gfx942 && multiplied_type(c, Side::a) == Type::fp8;
}

/// Whether a packed weight passes through shared memory, and not straight into registers. NVIDIA's 8-bit codes lie in
/// the order of shared memory, and the specialised loop's producers can fill nothing else.
KACHEL_CONSTEXPR bool stages_weights(const Config& c) {
  return c.preshuffle && !is_amd(c.arch) && (is_specialised(c) || bits_of(c.b) == 8);
}

/// Whether wgmma reads B where it lies in its stage.
KACHEL_CONSTEXPR bool b_stays_in_stage(const Config& c) {
  const bool in_registers = c.sparse && is_half(c.b);
  return is_specialised(c) && !is_converted(c, Side::b) && !in_registers;
}

KACHEL_CONSTEXPR bool has_groups(const Config& c) { return c.preshuffle && packing_of(c).has_groups(); }

/// Whether B's codes go through dequantize_tile or its fine twin, with their groups' scales if they have any.
KACHEL_CONSTEXPR bool dequantizes(const Config& c) {
  return c.preshuffle && is_narrow(c.b) && is_half(c.a) && c.unstable.scaling != Scaling::late;
}

KACHEL_CONSTEXPR bool scales_late(const Config& c) { return has_groups(c) && !dequantizes(c); }

/// The part of a stage's K that one k group multiplies.
KACHEL_CONSTEXPR int group_k(const Config& c) { return c.tile.k / c.unstable.k_groups; }

/// Whether the four lanes that hold a row each load and widen a quarter of a step's scales, and pass them on. nvfp4 has
/// so many that they would otherwise take the registers of a step in flight. Only a quarter that is a power of two lies
/// alike in its units for every lane.
KACHEL_CONSTEXPR bool shares_scales(const Config& c) {
  const bool is_nvfp4 = c.b == Type::fp4 && has_groups(c) && c.traits.scale == Type::fp8;
  return is_nvfp4 && !is_amd(c.arch) && c.a == Type::bf16 && c.unstable.scaling == Scaling::early &&
         is_power_of_two(group_k(c));
}

/// The K of one call of mma. Outside the tensor cores each lane holds whole rows, so that it must be short.
KACHEL_CONSTEXPR int slice_k(const Config& c) { return is_scalar(c) ? 4 : swizzle_width(multiplied_type(c, Side::a)); }

/// How much of K goes into one partial sum, or 0 without them. Products go there first to be scaled, or because fp8
/// wgmma keeps only about 14 bits.
KACHEL_CONSTEXPR int partial_k(const Config& c) {
  const ProblemTraits& traits = c.traits;
  constexpr int kLongest = 128;
  const bool promotes = is_fp8(multiplied_type(c, Side::a)) && is_specialised(c) && !traits.fast_math;
  if (!promotes && !scales_late(c) && traits.a_scale_group == 0) return 0;
  const int of_b = scales_late(c) ? traits.scale_group : kLongest;
  return lesser(lesser(of_b, traits.a_scale_group > 0 ? traits.a_scale_group : kLongest), group_k(c));
}

/// A partial sum that is complete within a slice need not be of the whole tile, which saves registers.
KACHEL_CONSTEXPR bool sums_in_pieces(const Config& c) { return partial_k(c) > 0 && partial_k(c) <= slice_k(c); }

KACHEL_CONSTEXPR Instruction instruction_of(const Config& c) {
  constexpr int kWidestPartialSum = 192;
  if (is_scalar(c)) return scalar_fma();
  const Type first = halves_fp8(c) ? Type::fp8_fnuz : multiplied_type(c, Side::b);
  const Type second = halves_fp8(c) ? Type::fp8_fnuz : multiplied_type(c, Side::a);
  const int width = sums_in_pieces(c) && c.tile.m > kWidestPartialSum ? c.tile.m / 2 : c.tile.m;
  const Instruction dense = is_specialised(c) ? wgmma(first, second, width)
                            : is_gfx9(c.arch) ? mfma(first, second, c.unstable.wave_tile)
                                              : warp_instruction(c.arch, first, second);
  return c.sparse ? sparse(dense) : dense;
}

/// The wave groups that lie side by side in a tile.
KACHEL_CONSTEXPR int sharing_groups(const Config& c) { return c.unstable.ping_pong ? 1 : c.wave_groups; }

/// One slice of the product, transposed: rows of B by rows of A. Every k group runs its own.
KACHEL_CONSTEXPR TiledMma mma_of(const Config& c) {
  const Instruction instruction = instruction_of(c);
  const Shape one = instruction.shape;
  const int groups = sharing_groups(c);
  return {instruction, {c.tile.n / (groups * one.m), c.tile.m / one.n, slice_k(c) / one.k}, groups};
}

/// How many of a wave group's rows of the weight are known to have the same scales.
KACHEL_CONSTEXPR int rows_with_one_scale(const Config& c) {
  const int own_rows = is_packed(c, Side::a) ? c.tile.m : c.tile.n / sharing_groups(c);
  return common_divisor<int>(c.traits.scale_rows, own_rows);
}

/// How many of its repeats one call of mma adds to a partial sum.
KACHEL_CONSTEXPR Shape partial_repeats(const Config& c) {
  const TiledMma whole = mma_of(c);
  if (!sums_in_pieces(c)) return whole.repeats;
  return {1, is_specialised(c) ? 1 : whole.repeats.n, partial_k(c) / whole.instruction.shape.k};
}

/// Beside TMA two warps of their own copy the activations' scales. Otherwise the activations' copiers do.
KACHEL_CONSTEXPR bool scales_have_own_warps(const Config& c) { return c.traits.a_scale_group > 0 && all_by_tma(c); }

/// Whether a step's last partial sum is added in the next step. The wait for that step's stage, and its addresses, then
/// cost nothing while the tensor cores are idle. The two wave groups also take turns at those, so that one adds while
/// the other multiplies: left alone they fall into step. It takes operands that are not in registers, and few scales.
KACHEL_CONSTEXPR bool defers_partial_sum(const Config& c) {
  const ProblemTraits& traits = c.traits;
  return sums_in_pieces(c) && b_stays_in_stage(c) && !c.sparse && c.stages > 2 && sharing_groups(c) == 2 &&
         c.unstable.k_groups == 1 && (traits.a_scale_group == 0 || traits.a_is_packed);
}

/// Whether a step's last wgmma has ended when the step does.
KACHEL_CONSTEXPR bool finishes_each_step(const Config& c) {
  return (partial_k(c) > 0 && !defers_partial_sum(c)) || c.stages == 1;
}

/// The contiguous axis of the transposed C.
KACHEL_CONSTEXPR Axis c_axis(const Config& c) { return c.traits.c_row_major ? Axis::row : Axis::col; }

// For device code, where it is worked out once.
template <Config C>
inline constexpr TiledMma kMma = mma_of(C);

}  // namespace kachel::detail

#include "ops/gemm/spills.hpp"

#include "kachel/gemm/resources.hpp"

namespace kachel::detail {
namespace {

/// A gate's epilogue has two sums in hand for each result, which the fullest tiles have no room for.
bool gate_spills(const Config& c) {
  const Config::Unstable& u = c.unstable;
  if (!is_specialised(c)) return c.b == Type::fp4 && c.traits.a_has_squares && u.k_groups == 8 && u.blocks_per_sm > 1;
  if (gathers_rows(c)) return c.persistent ? c.tile.m == 256 : c.b == Type::int8 && u.blocks_per_sm == 4;
  const bool has_costly_widening = is_half(c.a) && (bits_of(c.b) == 8 || (c.b == Type::fp4 && c.traits.row_scales));
  if (!c.persistent || !has_costly_widening) return false;
  if (c.wave_groups == 3) return c.tile.m >= 160;
  return c.tile.m == 192 || c.tile.m == 208 || (c.tile.m == 256 && (u.multicast > 1 || u.stream_k));
}

bool spills_on_sm90(const Config& c) {
  const bool gathers_for_two_levels = c.traits.scale == Type::uint8 && gathers_rows(c) && !is_specialised(c);
  return (c.traits.gated && gate_spills(c)) || (gathers_for_two_levels && c.unstable.blocks_per_sm == 4);
}

bool spills_on_gfx950(const Config& c) {
  const bool scales_both_sides = c.traits.a_scale_group > 0 && c.traits.scale_group > 0;
  return scales_both_sides && c.traits.gated && gathers_rows(c) && c.unstable.wave_tile == 32 &&
         c.unstable.blocks_per_sm > 1;
}

/// The last resort, which has one stage, stays.
bool spills_on_gfx1201(const Config& c) {
  return is_scalar(c) && loads_by_cursors(c) && c.tile.m <= 32 && c.unstable.k_groups == 1 && c.stages > 1;
}

}  // namespace

bool is_known_to_spill(const Config& c) {
  return (c.arch == Arch::sm90 && spills_on_sm90(c)) || (c.arch == Arch::gfx950 && spills_on_gfx950(c)) ||
         (c.arch == Arch::gfx1201 && spills_on_gfx1201(c));
}

}  // namespace kachel::detail

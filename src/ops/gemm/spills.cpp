#include "ops/gemm/spills.hpp"

#include "kachel/gemm/geometry.hpp"

namespace kachel::detail {
namespace {

/// A gate's epilogue has two sums in hand for each result, which the fullest tiles have no room for.
bool gate_spills(const Config& c) {
  if (!c.traits.gated || !c.persistent) return false;
  if (gathers_rows(c)) return c.tile.m == 256;
  if (c.b == Type::fp4 && c.traits.row_scales) return c.wave_groups == 3 && c.tile.m >= 160;
  const bool widens_bytes = is_half(c.a) && bits_of(c.b) == 8;
  return widens_bytes && (c.tile.m == 192 || c.tile.m == 208 || (c.tile.m == 256 && c.unstable.multicast > 1));
}

bool spills_on_sm90(const Config& c) {
  if (is_specialised(c)) return gate_spills(c);
  const bool has_two_levels = c.traits.scale == Type::uint8;
  return has_two_levels && gathers_rows(c) && c.unstable.blocks_per_sm == 4;
}

bool spills_on_gfx950(const Config& c) {
  const bool scales_both_sides = c.traits.a_scale_group > 0 && c.traits.scale_group > 0;
  return scales_both_sides && c.traits.gated && gathers_rows(c) && c.unstable.wave_tile == 32 &&
         c.unstable.blocks_per_sm > 1;
}

}  // namespace

bool is_known_to_spill(const Config& c) {
  return c.arch == Arch::sm90 ? spills_on_sm90(c) : c.arch == Arch::gfx950 && spills_on_gfx950(c);
}

}  // namespace kachel::detail

#include "gemm/menu.hpp"

#include <algorithm>

namespace kachel::detail {
namespace {

Config warp(Shape tile, int wave_groups, int k_groups, int stages, int blocks_per_sm) {
  return {.tile = tile,
          .stages = stages,
          .wave_groups = wave_groups,
          .unstable = {.loop = Loop::warp, .k_groups = k_groups, .blocks_per_sm = blocks_per_sm}};
}

Config specialised(Shape tile, int wave_groups, int k_groups, int blocks_per_sm) {
  constexpr int kMostStages = 12;
  Config config = warp(tile, wave_groups, k_groups, kMostStages, blocks_per_sm);
  config.unstable.loop = Loop::specialised;
  config.unstable.shared_weights = true;
  return config;
}

Config persistent(Shape tile, int wave_groups, int multicast) {
  Config config = specialised(tile, wave_groups, 1, 1);
  config.persistent = true;
  config.unstable.multicast = multicast;
  config.unstable.store_buffers = 2;
  return config;
}

Config taking_turns(Shape tile, int multicast) {
  Config config = persistent(tile, 2, multicast);
  config.unstable.take_turns = true;
  return config;
}

// Each design is here because it is the fastest for some layer and M, except for the warp loop's from 32 tokens up:
// those serve sm80, and activations that TMA cannot read.

std::vector<Config> for_narrow_weights() {
  return {
      warp({8, 32, 512}, 1, 4, 3, 4),        warp({8, 32, 1024}, 1, 8, 3, 2),
      warp({8, 64, 256}, 2, 2, 3, 4),        warp({16, 64, 256}, 2, 2, 3, 4),
      warp({32, 64, 256}, 2, 2, 3, 2),       warp({64, 128, 128}, 4, 1, 3, 2),
      warp({128, 128, 64}, 4, 1, 3, 2),      specialised({16, 64, 256}, 1, 2, 2),
      specialised({32, 64, 128}, 1, 1, 3),   specialised({32, 128, 128}, 2, 1, 2),
      specialised({48, 128, 128}, 2, 1, 2),  specialised({64, 64, 128}, 1, 1, 2),
      specialised({64, 128, 128}, 2, 1, 2),  specialised({64, 192, 128}, 3, 1, 1),
      specialised({96, 128, 128}, 2, 1, 1),  specialised({128, 64, 64}, 1, 1, 2),
      specialised({128, 64, 256}, 1, 2, 1),  specialised({128, 128, 128}, 2, 1, 1),
      specialised({128, 192, 128}, 3, 1, 1), persistent({128, 128, 128}, 2, 1),
      persistent({128, 192, 128}, 3, 1),     persistent({128, 256, 128}, 2, 1),
      persistent({256, 128, 64}, 2, 2),
  };
}

std::vector<Config> for_wide_weights() {
  return {
      warp({8, 16, 512}, 1, 8, 4, 2),       warp({8, 32, 256}, 2, 4, 4, 2),       warp({32, 64, 128}, 4, 2, 3, 2),
      warp({64, 128, 64}, 4, 1, 3, 2),      warp({128, 128, 64}, 8, 1, 3, 1),     specialised({16, 64, 128}, 1, 1, 2),
      specialised({16, 64, 64}, 1, 1, 4),   specialised({32, 64, 128}, 1, 1, 2),  specialised({32, 64, 64}, 1, 1, 3),
      specialised({64, 64, 64}, 1, 1, 2),   specialised({64, 128, 64}, 2, 1, 1),  specialised({96, 128, 64}, 2, 1, 1),
      specialised({128, 64, 128}, 1, 2, 1), specialised({128, 128, 64}, 2, 1, 1), specialised({128, 192, 64}, 3, 1, 1),
      specialised({256, 128, 64}, 2, 1, 1), persistent({128, 128, 64}, 2, 1),     persistent({128, 128, 64}, 2, 2),
      persistent({128, 192, 64}, 3, 1),     persistent({256, 128, 64}, 2, 1),     persistent({256, 128, 64}, 2, 2),
  };
}

/// Makes each k group's part of a stage at least so long.
void lengthen(std::vector<Config>& designs, int least_k) {
  for (Config& design : designs) design.tile.k = std::max(design.tile.k, least_k * design.unstable.k_groups);
}

}  // namespace

std::vector<Config> menu(const Problem& problem) {
  const int bits = std::min(bits_of(problem.a), bits_of(problem.b));
  if (problem.packed && bits == 4) {
    std::vector<Config> designs = for_narrow_weights();
    lengthen(designs, swizzle_width(problem.a));
    return designs;
  }
  // Other operands, of any width, want stages of as many bytes.
  std::vector<Config> designs = for_wide_weights();
  if (!problem.packed) designs.push_back(persistent({64, 128, 64}, 2, 1));
  designs.push_back(taking_turns({128, 128, 64}, 1));
  designs.push_back(persistent({128, 256, 64}, 2, 1));
  for (Config& design : designs) {
    const bool keeps_k = problem.packed && is_half(problem.a) && design.tile.m > 128;
    if (!keeps_k) design.tile.k = design.tile.k * 16 / bits;
  }
  return designs;
}

}  // namespace kachel::detail

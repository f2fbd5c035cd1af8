#include "ops/gemm/menu.hpp"

#include <algorithm>

#include "kachel/gemm/config_error.hpp"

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
  return config;
}

/// With one store buffer, the largest tiles have room for another stage.
Config persistent(Shape tile, int wave_groups, int multicast, int store_buffers = 2) {
  Config config = specialised(tile, wave_groups, 1, 1);
  config.persistent = true;
  config.unstable.multicast = multicast;
  config.unstable.store_buffers = store_buffers;
  return config;
}

// Each design is here because it is the fastest for some layers and M, except for the warp loop's from 32 tokens up:
// those serve sm80, and activations that TMA cannot read.

std::vector<Config> for_four_bit_weights() {
  return {
      warp({8, 16, 512}, 1, 4, 4, 4),        warp({8, 32, 512}, 1, 4, 3, 4),
      warp({8, 32, 512}, 2, 4, 3, 4),        warp({8, 32, 1024}, 1, 8, 3, 2),
      warp({8, 64, 256}, 2, 2, 3, 4),        warp({16, 64, 256}, 2, 2, 3, 4),
      warp({32, 64, 256}, 2, 2, 3, 2),       warp({64, 128, 128}, 4, 1, 3, 2),
      warp({128, 128, 64}, 4, 1, 3, 2),      specialised({16, 64, 128}, 1, 1, 4),
      specialised({16, 64, 256}, 1, 2, 2),   specialised({32, 64, 128}, 1, 1, 4),
      specialised({32, 64, 256}, 1, 2, 2),   specialised({32, 128, 128}, 2, 1, 2),
      specialised({48, 128, 128}, 2, 1, 2),  specialised({64, 64, 128}, 1, 1, 2),
      specialised({64, 64, 256}, 1, 2, 1),   specialised({64, 128, 128}, 2, 1, 2),
      specialised({64, 192, 128}, 3, 1, 1),  specialised({80, 128, 128}, 2, 1, 2),
      specialised({96, 128, 128}, 2, 1, 1),  specialised({112, 128, 128}, 2, 1, 1),
      specialised({112, 192, 128}, 3, 1, 1), specialised({128, 64, 256}, 1, 2, 1),
      specialised({128, 128, 128}, 2, 1, 1), specialised({128, 192, 128}, 3, 1, 1),
      persistent({64, 192, 128}, 3, 1),      persistent({64, 256, 128}, 2, 1),
      persistent({128, 128, 128}, 2, 1),     persistent({128, 192, 128}, 3, 1),
      persistent({160, 128, 128}, 2, 1),     persistent({160, 192, 64}, 3, 1, 1),
      persistent({256, 128, 64}, 2, 1),      persistent({256, 128, 64}, 2, 2),
  };
}

/// Every other instruction takes time from the tensor cores, and 8-bit products leave half as much to hide it in. So
/// these have longer steps, or more tokens for each weight that is expanded.
std::vector<Config> further_for_8_bit_activations() {
  return {specialised({16, 64, 512}, 1, 2, 2),   specialised({32, 64, 256}, 1, 1, 3),
          specialised({64, 64, 256}, 1, 2, 2),   specialised({64, 128, 256}, 2, 1, 2),
          specialised({128, 64, 128}, 1, 1, 2),  specialised({128, 128, 256}, 2, 1, 1),
          specialised({128, 256, 128}, 2, 1, 1), specialised({256, 128, 128}, 2, 1, 1),
          specialised({256, 64, 256}, 1, 2, 1),  specialised({256, 64, 128}, 1, 1, 1),
          specialised({64, 64, 256}, 1, 1, 2),   specialised({64, 64, 512}, 1, 2, 1),
          specialised({64, 192, 256}, 3, 1, 1)};
}

// From here on, a design's K is that for 16-bit types, and menu() scales it for others.

std::vector<Config> for_unpacked_operands() {
  return {
      warp({8, 16, 512}, 1, 8, 4, 2),       warp({8, 32, 256}, 2, 4, 4, 2),       warp({32, 64, 128}, 4, 2, 3, 2),
      warp({64, 128, 64}, 4, 1, 3, 2),      warp({128, 128, 64}, 8, 1, 3, 1),     specialised({16, 64, 128}, 1, 1, 2),
      specialised({16, 64, 64}, 1, 1, 4),   specialised({32, 64, 128}, 1, 1, 2),  specialised({32, 64, 64}, 1, 1, 3),
      specialised({64, 64, 64}, 1, 1, 2),   specialised({64, 128, 64}, 2, 1, 1),  specialised({96, 128, 64}, 2, 1, 1),
      specialised({128, 64, 128}, 1, 2, 1), specialised({128, 128, 64}, 2, 1, 1), specialised({128, 192, 64}, 3, 1, 1),
      specialised({256, 128, 64}, 2, 1, 1), persistent({64, 128, 64}, 2, 1),      persistent({128, 128, 64}, 2, 1),
      persistent({128, 128, 64}, 2, 2),     persistent({128, 192, 64}, 3, 1),     persistent({256, 128, 64}, 2, 1),
      persistent({256, 128, 64}, 2, 2),
  };
}

/// As in a prefill, tiles of many heights fill the SMs. An operand that is not K-major takes only multiples of 64.
std::vector<Config> further_for_16_bit_operands() {
  std::vector<Config> designs{specialised({160, 128, 64}, 2, 1, 1), specialised({192, 128, 64}, 2, 1, 1),
                              specialised({128, 64, 64}, 1, 1, 2), persistent({160, 192, 64}, 3, 1, 1),
                              persistent({192, 128, 64}, 2, 2)};
  for (int m = 80; m <= 240; m += 16) designs.push_back(persistent({m, 128, 64}, 2, 1, m > 192 ? 1 : 2));
  // Where a cluster splits K, no neighbour wants a block's bytes unless a multicast pairs them.
  designs.emplace_back(specialised({128, 128, 64}, 2, 1, 1)).unstable.multicast = 2;
  return designs;
}

/// One block's stores then run beside the other's products.
Config persistent_in_pairs(Shape tile) {
  Config config = persistent(tile, 1, 1);
  config.unstable.blocks_per_sm = 2;
  return config;
}

/// Rows that straddle the L2's lines load slowly, so four blocks share them. The small tiles are for a short K.
std::vector<Config> further_for_16_bit_matrices() {
  return {persistent({128, 64, 64}, 1, 4),   persistent({128, 128, 64}, 2, 4),   persistent({192, 128, 64}, 2, 4),
          persistent({256, 128, 64}, 2, 4),  persistent({64, 192, 64}, 3, 1),    persistent({96, 192, 64}, 3, 1),
          persistent_in_pairs({64, 64, 64}), persistent_in_pairs({128, 64, 64}), specialised({192, 192, 64}, 3, 1, 1)};
}

/// A convolution's patches load slowly, so these have more producers on an SM, or more outputs for each patch.
std::vector<Config> further_for_patches() {
  return {persistent_in_pairs({128, 64, 64}),  persistent({96, 256, 64}, 2, 1),
          specialised({256, 64, 64}, 1, 1, 1), specialised({64, 64, 128}, 1, 1, 2),
          specialised({64, 192, 64}, 3, 1, 1), specialised({192, 192, 64}, 3, 1, 1)};
}

/// Without tensor cores, shared memory keeps up only if each lane has about as many rows of C as columns.
std::vector<Config> for_true_fp32(Arch arch) {
  std::vector<Config> designs{warp({8, 16, 512}, 1, 8, 4, 2),  warp({8, 32, 256}, 2, 4, 4, 2),
                              warp({32, 64, 128}, 2, 2, 3, 3), warp({32, 64, 64}, 4, 1, 3, 4),
                              warp({32, 128, 64}, 4, 1, 3, 3), warp({64, 128, 64}, 4, 1, 3, 3),
                              warp({64, 128, 128}, 4, 2, 3, 1)};
  // On sm80 this one spills.
  if (arch == Arch::sm90) designs.push_back(warp({64, 256, 64}, 4, 1, 2, 2));
  return designs;
}

std::vector<Config> for_wider_weights() {
  return {
      warp({8, 16, 512}, 1, 8, 4, 2),       warp({8, 32, 256}, 2, 4, 4, 2),       warp({32, 64, 128}, 4, 2, 3, 2),
      warp({64, 128, 64}, 4, 1, 3, 2),      warp({128, 128, 64}, 8, 1, 3, 1),     specialised({16, 64, 64}, 1, 1, 4),
      specialised({16, 64, 128}, 1, 1, 3),  specialised({16, 64, 128}, 1, 2, 2),  specialised({16, 64, 256}, 1, 2, 1),
      specialised({32, 64, 64}, 1, 1, 3),   specialised({32, 64, 128}, 1, 1, 2),  specialised({48, 64, 128}, 1, 2, 1),
      specialised({64, 64, 64}, 1, 1, 2),   specialised({64, 64, 128}, 1, 2, 1),  specialised({64, 192, 64}, 3, 1, 1),
      persistent({64, 64, 64}, 1, 1),       specialised({128, 128, 64}, 2, 1, 1), specialised({128, 192, 64}, 3, 1, 1),
      specialised({256, 128, 64}, 2, 1, 1), persistent({128, 64, 64}, 1, 1),      persistent({128, 192, 64}, 3, 1),
      persistent({256, 128, 64}, 2, 1),     persistent({256, 128, 64}, 2, 2, 1),
  };
}

/// Where the weight cannot be the second operand, only the tokens can give a tile a size that fills the SMs.
std::vector<Config> further_for_first_operands() {
  return {specialised({96, 128, 64}, 2, 1, 1), specialised({112, 128, 64}, 2, 1, 1), persistent({128, 128, 64}, 2, 1),
          persistent({160, 128, 64}, 2, 1),    persistent({160, 192, 64}, 3, 1, 1),  persistent({224, 128, 64}, 2, 1)};
}

/// These are for the transposed problem, so a tile's M is the weight's rows, and its N the tokens.
std::vector<Config> for_the_weight_as_second_operand() {
  return {
      specialised({48, 64, 128}, 1, 2, 1),  specialised({64, 64, 128}, 1, 2, 1), specialised({80, 64, 64}, 1, 1, 2),
      specialised({112, 64, 64}, 1, 1, 2),  specialised({64, 128, 64}, 2, 1, 1), specialised({80, 128, 64}, 2, 1, 1),
      specialised({128, 128, 64}, 2, 1, 1), specialised({64, 256, 64}, 2, 1, 1), specialised({128, 256, 64}, 2, 1, 1),
      persistent({64, 128, 64}, 2, 1),      persistent({80, 128, 64}, 2, 1),     persistent({96, 128, 64}, 2, 1),
      persistent({128, 128, 64}, 2, 1),     persistent({160, 128, 64}, 2, 1),    persistent({192, 128, 64}, 2, 1),
      persistent({224, 128, 64}, 2, 1, 1),  persistent({256, 128, 64}, 2, 1, 1), persistent({112, 256, 64}, 2, 1, 1),
  };
}

/// An expert's rows vary, so these are for somewhat more than the usual sizes.
std::vector<Config> further_for_experts(int bits) {
  const int k = bits == 4 ? 128 : 64;
  std::vector<Config> designs{persistent({16, 128, k}, 2, 1),     persistent({32, 128, k}, 2, 1),
                              persistent({48, 192, k}, 3, 1),     persistent({80, 192, k}, 3, 1),
                              persistent({96, 256, k}, 2, 1),     persistent({160, 128, 64}, 2, 1),
                              persistent({160, 192, 64}, 3, 1, 1)};
  if (bits > 4) return designs;
  designs.insert(designs.end(), {persistent({16, 128, 256}, 2, 1), persistent({16, 256, 128}, 2, 1),
                                 specialised({16, 64, 256}, 1, 1, 4), persistent({32, 192, 128}, 3, 1),
                                 persistent({80, 256, 128}, 2, 1), persistent({144, 192, 64}, 3, 1, 1),
                                 persistent({224, 128, 64}, 2, 1)});
  return designs;
}

/// A few tokens otherwise take tiles that are too narrow for a whole head.
std::vector<Config> further_for_whole_heads(int bits) {
  if (bits > 4)
    return {specialised({16, 128, 64}, 2, 1, 2), specialised({32, 128, 64}, 2, 1, 2),
            specialised({64, 128, 64}, 2, 1, 1)};
  return {warp({8, 128, 256}, 4, 2, 3, 2), specialised({8, 128, 128}, 2, 1, 2), specialised({16, 128, 128}, 2, 1, 2),
          specialised({16, 128, 256}, 2, 1, 2), specialised({16, 128, 512}, 2, 2, 1)};
}

/// A prefill has any number of tokens, so only tiles of many sizes can fill the SMs without much padding. With many
/// waves that matters less than the energy that the largest tiles save.
std::vector<Config> further_for_prefill(const Problem& problem, int bits) {
  const bool weight_is_second = problem.traits.a_is_packed;
  const std::int64_t tokens = weight_is_second ? problem.n : problem.m;
  if (tokens <= 128 || tokens > 3072) return {};
  if (weight_is_second) {
    return {persistent({144, 128, 64}, 2, 1), persistent({176, 128, 64}, 2, 1, 1), persistent({208, 128, 64}, 2, 1, 1),
            persistent({240, 128, 64}, 2, 1, 1)};
  }
  const int buffers = bits == 4 ? 2 : 1;
  std::vector<Config> designs;
  for (int m = 144; m <= 240; m += 16) {
    designs.insert(designs.end(), {persistent({m, 128, 64}, 2, 1, buffers), persistent({m, 128, 64}, 2, 2, buffers),
                                   specialised({m, 128, 64}, 2, 1, 1)});
  }
  for (const int m : {112, 144}) designs.push_back(persistent({m, 192, 64}, 3, 1, 1));
  // With a gate, or with scales for the groups of a wider weight, the largest ones spill.
  if (bits == 4) designs.push_back(persistent({160, 192, 64}, 3, 1, 1));
  if (!problem.traits.gated && (bits == 4 || problem.traits.scale_group == 0)) {
    for (const int m : {176, 192}) designs.push_back(persistent({m, 192, 64}, 3, 1));
    if (bits > 4) designs.push_back(persistent({160, 192, 64}, 3, 1));
  }
  for (const int m : {144, 160}) designs.push_back(specialised({m, 192, 64}, 3, 1, 1));
  for (const int m : {96, 112, 128}) designs.push_back(persistent({m, 128, bits == 4 ? 128 : 64}, 2, 1));
  return designs;
}

Config on_amd(Shape tile, int wave_tile, int wave_groups, int k_groups) {
  Config config = warp(tile, wave_groups, k_groups, 3, 2);
  config.unstable.wave_tile = wave_tile;
  return config;
}

/// None of these has been timed. The wave tile of 32 takes half as much of K, which the shortest groups of scales need.
std::vector<Config> for_amd(Arch arch) {
  if (!is_gfx9(arch)) {
    return {on_amd({16, 32, 256}, 16, 2, 2), on_amd({16, 64, 128}, 16, 4, 1), on_amd({16, 64, 64}, 16, 4, 1),
            on_amd({32, 64, 64}, 16, 4, 1),  on_amd({32, 128, 64}, 16, 8, 1), on_amd({64, 64, 64}, 16, 4, 1),
            on_amd({64, 128, 64}, 16, 4, 1), on_amd({64, 128, 64}, 16, 8, 1)};
  }
  return {on_amd({16, 32, 256}, 16, 2, 2), on_amd({16, 64, 128}, 16, 4, 1),  on_amd({32, 64, 64}, 16, 4, 1),
          on_amd({32, 64, 128}, 32, 2, 2), on_amd({32, 128, 64}, 32, 4, 1),  on_amd({64, 64, 64}, 16, 4, 1),
          on_amd({64, 128, 64}, 32, 4, 1), on_amd({128, 128, 64}, 32, 4, 1), on_amd({128, 128, 64}, 16, 8, 1)};
}

bool has_patches_or_descriptor(const ProblemTraits& traits) {
  return traits.a_image_dims > 0 || traits.b_image_dims > 0 || traits.a_has_descriptor || traits.b_has_descriptor;
}

std::vector<Config> for_nvidia(const Problem& problem, int bits, Arch arch) {
  if (problem.a == Type::fp32 && !problem.traits.fast_math) return for_true_fp32(arch);
  const bool is_second = problem.traits.a_is_packed && problem.packed;
  std::vector<Config> designs = !problem.packed ? for_unpacked_operands()
                                : is_second     ? for_the_weight_as_second_operand()
                                : bits == 4     ? for_four_bit_weights()
                                                : for_wider_weights();
  // Nothing else has the registers to transpose unaligned operands of two widths.
  if (!problem.packed && bits_of(problem.a) != bits_of(problem.b)) designs.push_back(warp({64, 128, 64}, 8, 1, 2, 1));
  const auto add = [&](const std::vector<Config>& more) { designs.insert(designs.end(), more.begin(), more.end()); };
  if (!problem.packed && is_half(problem.a) && is_half(problem.b)) {
    add(further_for_16_bit_operands());
    if (!has_patches_or_descriptor(problem.traits) && !problem.traits.grouped) add(further_for_16_bit_matrices());
  }
  if (is_half(problem.a) && has_patches_or_descriptor(problem.traits)) add(further_for_patches());
  if (bits == 4 && !problem.traits.experts)
    add({specialised({16, 64, 256}, 1, 1, 4), specialised({8, 64, 256}, 1, 1, 4)});
  if (bits == 4 && !is_half(problem.a)) add(further_for_8_bit_activations());
  if (problem.packed && !problem.traits.experts) add(further_for_prefill(problem, bits));
  if (problem.packed && bits > 4 && !is_second &&
      !can_be_second(problem.a, problem.b, problem.sparse, problem.traits)) {
    add(further_for_first_operands());
  }
  if (problem.traits.experts) add(further_for_experts(bits));
  if (problem.traits.tail_span > 64) add(further_for_whole_heads(bits));
  return designs;
}

/// Widening 8-bit codes keeps two wave groups so busy that fewer, longer steps gain more than the lost stages cost.
int tallest_with_long_steps(const Problem& problem, const Config& design) {
  const ProblemTraits& traits = problem.traits;
  const bool is_plain = bits_of(problem.b) == 8 && !problem.sparse && traits.scale_group == 0 && !traits.experts;
  // With a gate the tallest of those spills.
  return is_plain && !traits.gated && design.wave_groups == 2 ? 192 : 128;
}

}  // namespace

std::vector<Config> menu(const Problem& problem, Arch arch) {
  const int bits = std::min(bits_of(problem.a), bits_of(problem.b));
  std::vector<Config> designs = is_amd(arch) ? for_amd(arch) : for_nvidia(problem, bits, arch);
  for (Config& design : designs) {
    // Stages should hold as many bytes whatever the type, unless the activations would leave room for too few.
    const bool mostly_activations = problem.packed && is_half(problem.a) &&
                                    (design.tile.m > tallest_with_long_steps(problem, design) || is_amd(arch));
    if (bits > 4 && !mostly_activations) design.tile.k = design.tile.k * 16 / (problem.sparse ? 8 : bits);
    design.tile.k = std::max(design.tile.k, swizzle_width(problem.a) * design.unstable.k_groups);
  }
  return designs;
}

std::vector<Config> menu_of_last_resort(const Problem& problem, Arch arch) {
  const int k = std::max({swizzle_width(problem.a), problem.packed ? 0 : swizzle_width(problem.b), kSliceK});
  std::vector<Config> designs;
  for (const int side : is_gfx9(arch) ? std::vector{16, 32} : std::vector{16}) {
    // On gfx9 more warps would halve the registers of each.
    for (const int warps : is_gfx9(arch) ? std::vector{4} : std::vector{4, 8}) {
      // An operand that is transposed in registers needs 32 rows.
      Config& design = designs.emplace_back(warp({problem.packed ? side : 32, side * warps, k}, warps, 1, 1, 1));
      design.unstable.wave_tile = side;
      design.unstable.transposing_loads = false;
    }
  }
  return designs;
}

std::vector<Config> menu_that_may_spill(const Problem& problem, Arch arch) {
  std::vector<Config> designs = menu_of_last_resort(problem, arch);
  for (Config& design : designs) design.unstable.may_spill = true;
  return designs;
}

std::vector<Config> specialised_menu_of_last_resort(const Problem& problem, Arch /*arch*/) {
  const int k = std::max(swizzle_width(problem.a), problem.packed ? kSliceK : swizzle_width(problem.b));
  return {specialised({problem.packed ? 16 : 64, 64, k}, 1, 1, 1)};
}

}  // namespace kachel::detail

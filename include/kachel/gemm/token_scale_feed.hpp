// Feeds the scales of A's groups, which have any strides, through the ring of shared-memory stages.
#pragma once

#include "kachel/gemm/feed.hpp"

namespace kachel::detail {

template <Config C>
class TokenScaleFeed {
  static constexpr int kGroup = C.unstable.given.a_scale_group;
  static constexpr int kGroups = C.tile.k / kGroup;
  /// A stage has a row for each group, in the order in which the lanes of an accumulator want its tokens.
  static constexpr Distribution kUnit =
      mma_sync(Type::bf16).c().one_per(Axis::col).repeat(Axis::col, C.tile.m % 16 == 0 ? 2 : 1);

  using Stage = SharedPackedView<Type::fp32, kUnit, Coord{kGroups, C.tile.m}>;

 public:
  /// Beside TMA one warp copies them, and otherwise the threads that copy A.
  static constexpr bool kHasOwnWarp = is_specialised(C) && C.async;

  /// A k group's part of a step.
  struct Scales {
    Stage stage;
    int first_k = 0;

    template <Distribution D>
    KACHEL_DEVICE Tile<Type::fp32, D> load(int first_token, int k) const {
      return loaded<D>(make_window<D>(stage, {first_k / kGroup, 0}).moved({k / kGroup, first_token}));
    }
  };

  KACHEL_DEVICE TokenScaleFeed(const GemmArguments& arguments, const Work& work, int copier)
      : arguments_(arguments), m_(work.m), k_(work.k), copier_(kHasOwnWarp ? lane_index() : copier) {}

  KACHEL_DEVICE void fetch(int slot) {
    if (copier_ >= kCopiers) return;
    KACHEL_UNROLL
    for (int group = 0; group < kGroups; ++group, k_ += kGroup) {
      const Coord origin{static_cast<int>(k_ / arguments_.a_group_size), m_};
      const auto from = make_window<kLine>(GlobalView<Type::fp32>(arguments_.a_scales), origin, copier_);
      if constexpr (kAsync) {
        async_load_tile(line(slot, group), from);
      } else {
        load_tile(passing_[group], from);
      }
    }
  }

  KACHEL_DEVICE void deliver(int slot) const {
    if (kAsync || copier_ >= kCopiers) return;
    KACHEL_UNROLL
    for (int group = 0; group < kGroups; ++group) store_tile(line(slot, group), passing_[group]);
  }

  static KACHEL_DEVICE Scales scales(int slot, int first_k) { return {stage(slot), first_k}; }

 private:
  static constexpr bool kAsync = C.async && !is_specialised(C);
  static constexpr int kCopiers = common_divisor(C.tile.m, kLanes);
  static constexpr Distribution kLine =
      Distribution{}.spread(Axis::col, kCopiers).repeat(Axis::col, C.tile.m / kCopiers);

  static KACHEL_DEVICE Stage stage(int slot) {
    constexpr Buffers kStages = kShared<C>.a_scales;
    return Stage(shared_memory() + kStages.at(slot));
  }

  KACHEL_DEVICE Window<Stage, kLine> line(int slot, int group) const {
    return make_window<kLine>(stage(slot), {group, 0}, copier_);
  }

  const GemmArguments& arguments_;
  int m_;
  u32 k_;
  int copier_;
  Tile<Type::fp32, kLine> passing_[kGroups];
};

struct NoTokenScales : Feed {
  static constexpr bool kHasOwnWarp = false;

  KACHEL_DEVICE NoTokenScales(const GemmArguments& /*arguments*/, const Work& /*work*/, int /*copier*/) {}
  static KACHEL_DEVICE Absent scales(int /*slot*/, int /*first_k*/) { return {}; }
};

}  // namespace kachel::detail

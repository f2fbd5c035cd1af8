// Feeds the scales of the activations' groups, which have any strides, through the ring of shared-memory stages.
#pragma once

#include "kachel/gemm/feed.hpp"
#include "kachel/gemm/routed_view.hpp"

namespace kachel::detail {

template <Config C>
class TokenScaleFeed {
  static constexpr int kTokens = rows_of(C, token_side(C));
  static constexpr int kGroup = C.traits.a_scale_group;
  static constexpr int kGroups = C.tile.k / kGroup;
  /// A stage has a row for each group, in the order in which the lanes of an accumulator want its columns.
  static constexpr Distribution kUnit =
      mma_sync(Type::bf16).c().one_per(Axis::col).repeat(Axis::col, kTokens % 16 == 0 ? 2 : 1);

  using Stage = SharedPackedView<Type::fp32, kUnit, Coord{kGroups, kTokens}>;

 public:
  /// These are the scales of a k group's share of a step. See Unscaled for the interface.
  struct Scales {
    Stage stage;
    int first_k = 0;

    template <Distribution D>
    struct Line {
      Tile<Type::fp32, D> values;

      KACHEL_DEVICE float at(int token) const { return value_at(values, {0, token}); }
    };

    template <Distribution D>
    KACHEL_DEVICE auto along(int first, int k) const {
      return Line<D>{loaded<D>(make_window<D>(stage, {first_k / kGroup, 0}).moved({k / kGroup, first}))};
    }
  };

  KACHEL_DEVICE TokenScaleFeed(const GemmArguments& arguments, const Work& work, int copier)
      : group_size_(arguments.a_group_size),
        in_group_(work.k % group_size_),
        copier_(copier),
        source_(make_window<kLine>(routed<C, Axis::col>(GlobalView<Type::fp32>(arguments.a_scales), arguments, work),
                                   {work.k / group_size_, work.first(token_side(C))}, copier)) {}

  /// Starts the next step's copy into a stage, which deliver() completes.
  KACHEL_DEVICE void fetch(int slot, int in_registers = 0) {
    if (!kAllCopy && copier_ >= kCopiers) return;
    KACHEL_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      if constexpr (kAsync) {
        async_load_tile(line(slot, group), source_);
      } else {
        load_tile(staging_[in_registers][group], source_);
      }
      in_group_ += kGroup;
      if (in_group_ < group_size_) continue;
      in_group_ = 0;
      source_.move({1, 0});
    }
  }

  KACHEL_DEVICE void deliver(int slot, int in_registers = 0) const {
    if (kAsync || (!kAllCopy && copier_ >= kCopiers)) return;
    KACHEL_UNROLL
    for (int group = 0; group < kGroups; ++group) store_tile(line(slot, group), staging_[in_registers][group]);
  }

  /// Runs all the steps, in warps that do nothing else. A load takes longer than a step, so several are in flight.
  template <class Ring>
  KACHEL_DEVICE void produce(Ring& ring, int steps) {
    KACHEL_UNROLL
    for (int in_registers = 0; in_registers < kRegisterStages; ++in_registers) fetch(0, in_registers);
    for_each_step<kRegisterStages>(steps, [&](int in_registers, int /*step*/) KACHEL_INLINE_LAMBDA {
      ring.wait_until_empty();
      deliver(ring.slot(), in_registers);
      ring.filled_for_threads();
      ring.advance();
      fetch(0, in_registers);
    });
  }

  static KACHEL_DEVICE Scales scales(int slot, int first_k) { return {stage(slot), first_k}; }

 private:
  static constexpr bool kAsync = C.async && !scales_have_own_warps(C) && !is_amd(C.arch);
  static constexpr int kCopiers =
      common_divisor(kTokens, lesser(2 * kLanes, kThreads<C>.consumers & -kThreads<C>.consumers));
  static constexpr bool kAllCopy = scales_have_own_warps(C) && kCopiers == 2 * kLanes;
  static constexpr Distribution kLine =
      Distribution{}.spread(Axis::col, kCopiers).repeat(Axis::col, kTokens / kCopiers);
  static constexpr int kSpareRegisters =
      lesser(4 + (kThreads<C>.producer_registers - kFewestProducerRegisters) / 2, 16);
  static constexpr int kRegisterStages =
      scales_have_own_warps(C) ? greater(lesser(kSpareRegisters / (kGroups * kLine.elements()), 8), 1) : 1;

  using Source = RoutedView<C, Axis::col, GlobalView<Type::fp32>>;

  static KACHEL_DEVICE Stage stage(int slot) { return stage_at<Stage, kShared<C>.a_scales>(slot); }

  KACHEL_DEVICE Window<Stage, kLine> line(int slot, int group) const {
    return make_window<kLine>(stage(slot), {group, 0}, copier_);
  }

  int group_size_;
  int in_group_;
  int copier_;
  Window<Source, kLine> source_;
  Tile<Type::fp32, kLine> staging_[kRegisterStages][kGroups];
};

struct NoTokenScales : Feed {
  KACHEL_DEVICE NoTokenScales(const GemmArguments& /*arguments*/, const Work& /*work*/, int /*copier*/) {}
  static KACHEL_DEVICE Unscaled scales(int /*slot*/, int /*first_k*/) { return {}; }
};

}  // namespace kachel::detail

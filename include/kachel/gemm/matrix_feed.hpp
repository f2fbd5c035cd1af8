// Feeds a strided matrix through a ring of shared-memory stages.
#pragma once

#include "kachel/gemm/fusion.hpp"
#include "kachel/gemm/token_scale_feed.hpp"

namespace kachel::detail {

/// Prologue is a Fused or Unfused.
template <Config C, Side S, class Prologue>
class MatrixFeed : public Feed {
 public:
  static constexpr bool kByTma = is_specialised(C) && C.async;
  static constexpr bool kMayStartEarly = false;
  /// How many threads arrive at a stage's `full` barrier in the specialised loop.
  static constexpr int kArrivals = (kByTma ? 1 : kThreads<C>.producers) + (scales_have_own_warps(C) ? 2 * kLanes : 0);

  KACHEL_DEVICE MatrixFeed(const GemmArguments& arguments, const Work& work, const Role<C>& role)
      : inputs_{arguments, work.batch},
        rows_(rows_at(arguments, work.first(S))),
        plane_{map_for(arguments, rows_), {work.plane_of(matrices(arguments)).indices[0]}},
        origin_{work.first(S), work.k},
        role_(role),
        copy_(stage_copier()),
        source_(copy_.window(Source(work.array_of<kType>(matrices(arguments))), origin_)),
        scale_feed_(arguments, work, copier()) {}

  /// The one that the first tile along its side needs.
  static KACHEL_DEVICE const TensorMap& map(const GemmArguments& arguments) {
    return map_for(arguments, rows_at(arguments, 0));
  }

  /// All of the block calls it, before the ring is set up.
  static KACHEL_DEVICE void prepare_stages([[maybe_unused]] const GemmArguments& arguments) {
    if constexpr (has_edge_map(C, S)) {
      if (matrices(arguments).array.rows % kRows != 0)
        allow_any_contents(stage(0).start, C.stages * Stage::kBytes, kThreads<C>.all);
    }
  }

  static KACHEL_CONSTEXPR LoadCounts loads() { return {.fetch = kLoadsOf<Source, kLoad>}; }

  /// As in StageCopy, for the next step.
  KACHEL_DEVICE void fetch(int slot) {
    copy_.fetch(stage(slot), {}, source_, [&](auto& tile, const auto& window) KACHEL_INLINE_LAMBDA {
      if constexpr (Prologue::kExists) {
        Prologue::load(tile, window, inputs_);
      } else {
        load_tile(tile, window);
      }
    });
    source_.move({0, C.tile.k});
    scale_feed_.fetch(slot);
  }

  KACHEL_DEVICE void deliver(int slot) const {
    copy_.deliver(stage(slot), {});
    scale_feed_.deliver(slot);
  }

  /// Fills the ring's current stage. One thread calls it if kByTma, and otherwise every producer.
  template <class Ring, class Sharers>
  KACHEL_DEVICE void produce(const Ring& ring, int step, const Sharers& sharers) {
    if constexpr (!kByTma) {
      fetch(ring.slot());
      deliver(ring.slot());
      ring.filled();
    } else if constexpr (S == Side::a) {
      async_load_tile(stage(ring.slot()), plane_, origin_at(step), ring.expect(rows_ * (Stage::kBytes / kRows)),
                      sharers);
    } else {
      async_load_tile(stage(ring.slot()), plane_, origin_at(step), ring.expect(rows_ * (Stage::kBytes / kRows)));
    }
  }

  KACHEL_DEVICE auto scales(Slot slot) const { return ScaleFeed::scales(slot.shared, role_.first_k()); }

  /// One slice of this k group's part of a stage, as mma takes it.
  template <class Scales>
  KACHEL_DEVICE auto operand(Slot slot, int slice, const Scales& /*which are applied to the sums*/) const {
    const int k = slice * kSlice;
    if constexpr (is_specialised(C) && !is_converted(C, S)) {
      return SharedOperand(stage(slot.shared), {S == Side::a ? 0 : role_.first_row(), role_.first_k() + k});
    } else {
      constexpr Distribution kFragment = S == Side::a ? kMma<C>.b() : kMma<C>.a();
      constexpr int kPanel = swizzle_width(kType);
      const Stage panels = stage(slot.shared).from({0, k / kPanel * kPanel});
      Tile<multiplied_type(C, S), kFragment> fragment;
      load_and_convert_tile(fragment, make_window<kFragment>(panels, {0, role_.first_k() + k % kPanel}));
      return fragment;
    }
  }

 private:
  static constexpr Operand kOperand = operand_of(C, S);
  static constexpr Type kType = kOperand.type;
  static constexpr int kRows = rows_of(C, S);
  static constexpr int kSlice = slice_k(C);
  static constexpr int kCopiers = is_specialised(C) ? kThreads<C>.producers : kThreads<C>.consumers;
  static constexpr Distribution kLoad = copy_distribution(C, S, kCopiers, false);
  static constexpr Distribution kStore = copy_distribution(C, S, kCopiers, true);

  using ScaleFeed = Conditional<(C.traits.a_scale_group > 0), TokenScaleFeed<C>, NoTokenScales>;
  using Source = GlobalView<kType, Access{static_cast<u8>(C.vector_bytes), kOperand.contiguous, kOperand.guard_rows,
                                          guards_k(C), false, C.unstable.buffers}>;
  using Stage = SharedView<kType, kOperand.stage_layout()>;

  struct Inputs {
    const GemmArguments& arguments;
    int batch;

    template <Type T>
    KACHEL_DEVICE StridedArray get(int index) const {
      const StridedBatch& input = (S == Side::a ? with_inputs(arguments).of_a : with_inputs(arguments).of_b)[index];
      return in_batch<T>(input.array, input.batch_stride, batch);
    }
  };

  static KACHEL_DEVICE const InputArguments& matrices(const GemmArguments& arguments) {
    return S == Side::a ? arguments.a : arguments.b;
  }

  /// How many TMA brings of the tile that starts there.
  static KACHEL_DEVICE int rows_at([[maybe_unused]] const GemmArguments& arguments, [[maybe_unused]] int first) {
    if constexpr (has_edge_map(C, S)) {
      const int left = matrices(arguments).array.rows - first;
      if (left > 0 && left < kRows) return left;
    }
    return kRows;
  }

  static KACHEL_DEVICE const TensorMap& map_for(const GemmArguments& arguments, int rows) {
    return rows == kRows ? matrices(arguments).map : matrices(arguments).edge_map;
  }

  static KACHEL_DEVICE int copier() { return thread_index() - (kThreads<C>.all - kCopiers); }

  static KACHEL_DEVICE int stage_copier() { return C.async ? async_copier<kStore>(stage(0), copier()) : copier(); }

  static KACHEL_DEVICE Stage stage(int slot) {
    constexpr Buffers kStages = S == Side::a ? kShared<C>.a : kShared<C>.b;
    return Stage(shared_memory() + kStages.at(slot));
  }

  KACHEL_DEVICE Coord origin_at(int step) const { return origin_ + Coord{0, step * C.tile.k}; }

  Inputs inputs_;
  int rows_;
  MapMatrix<1> plane_;
  Coord origin_;
  const Role<C>& role_;
  StageCopy<C.async, kCopiers, kType, kLoad, kStore> copy_;
  Window<Source, kLoad> source_;
  ScaleFeed scale_feed_;
};

}  // namespace kachel::detail

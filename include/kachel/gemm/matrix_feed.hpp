// Feeds an unpacked operand through a ring of shared-memory stages, which either threads or TMA fill.
#pragma once

#include "kachel/gemm/described_arguments.hpp"
#include "kachel/gemm/fusion.hpp"
#include "kachel/gemm/token_scale_feed.hpp"

namespace kachel::detail {

/// This is the side of the stages that the multiplying warps read.
template <Config C, Side S>
class MatrixStages : public Feed {
 public:
  KACHEL_DEVICE explicit MatrixStages(const Role<C>& role) : role_(role) {}

  KACHEL_DEVICE auto scales(Slot slot) const { return ScaleFeed::scales(slot.shared, role_.first_k()); }

  /// Returns one slice of this k group's share of a stage. The accumulator applies the scales.
  template <class Scales>
  KACHEL_DEVICE auto operand(Slot slot, int slice, const Scales& /*scales*/) const {
    const int k = slice * kSlice;
    if constexpr (S == Side::a ? is_specialised(C) : b_stays_in_stage(C)) {
      return SharedOperand(stage(slot.shared), {S == Side::a ? 0 : role_.first_row(), role_.first_k() + k});
    } else {
      constexpr Distribution kFragment = S == Side::a ? kMma<C>.b() : kMma<C>.a();
      constexpr int kPanel = swizzle_width(kOperand.type);
      const Stage panels = stage(slot.shared).from({0, k / kPanel * kPanel});
      Tile<multiplied_type(C, S), kFragment> fragment;
      load_and_convert_tile(fragment, make_window<kFragment>(panels, {0, role_.first_k() + k % kPanel}));
      return fragment;
    }
  }

 protected:
  static constexpr Operand kOperand = operand_of(C, S);
  static constexpr int kSlice = slice_k(C);

  using ScaleFeed = Conditional<(C.traits.a_scale_group > 0), TokenScaleFeed<C>, NoTokenScales>;
  using Stage = SharedView<kOperand.type, kOperand.stage_layout()>;

  static KACHEL_DEVICE Stage stage(int slot) {
    return stage_at<Stage, S == Side::a ? kShared<C>.a : kShared<C>.b>(slot);
  }

 private:
  const Role<C>& role_;
};

/// Threads fill the stages from any view of rows by K, by cp.async or through registers. Prologue is a Fused or an
/// Unfused.
template <Config C, Side S, class Source, class Prologue>
class MatrixFeed : public MatrixStages<C, S> {
  using Stages = MatrixStages<C, S>;

 public:
  KACHEL_DEVICE MatrixFeed(const Source& source, const GemmArguments& arguments, const Work& work, const Role<C>& role)
      : Stages(role),
        inputs_{arguments, work.batch},
        copy_(C.async ? async_copier<kStore>(Stages::stage(0), copier()) : copier()),
        source_(copy_.window(source, {work.first(S), work.k})),
        scale_feed_(arguments, work, copier()) {}

  static KACHEL_CONSTEXPR LoadCounts loads() { return {.fetch = kLoadsOf<Source, kLoad>}; }

  KACHEL_DEVICE void fetch(int slot) {
    copy_.fetch(Stages::stage(slot), source_, [&](auto& tile, const auto& window) KACHEL_INLINE_LAMBDA {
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
    copy_.deliver(Stages::stage(slot));
    scale_feed_.deliver(slot);
  }

  /// Fills the ring's current stage. Every producer calls it.
  template <class Ring, class Sharers>
  KACHEL_DEVICE void produce(const Ring& ring, int /*step*/, const Sharers& /*sharers*/) {
    fetch(ring.slot());
    deliver(ring.slot());
    C.async ? ring.filled_by_async_loads() : ring.filled();
  }

 private:
  static constexpr int kCopiers = is_specialised(C) ? kThreads<C>.producers : kThreads<C>.consumers;
  static constexpr Distribution kLoad = copy_distribution(C, S, kCopiers, false);
  static constexpr Distribution kStore = copy_distribution(C, S, kCopiers, true);

  /// Gives the prologue its further arrays.
  struct Inputs {
    const GemmArguments& arguments;
    int batch;

    template <Type T>
    KACHEL_DEVICE StridedArray get(int index) const {
      const StridedBatch& input = (S == Side::a ? with_inputs(arguments).of_a : with_inputs(arguments).of_b)[index];
      return in_batch<T>(input.array, input.batch_stride, batch);
    }
  };

  static KACHEL_DEVICE int copier() { return thread_index() - (kThreads<C>.all - kCopiers); }

  Inputs inputs_;
  StageCopy<C.async, kCopiers, Source::kType, kLoad, kStore> copy_;
  Window<Source, kLoad> source_;
  typename Stages::ScaleFeed scale_feed_;
};

/// One producer thread fills the stages by TMA.
template <Config C, Side S>
class TmaFeed : public MatrixStages<C, S> {
  using Stages = MatrixStages<C, S>;

 public:
  KACHEL_DEVICE TmaFeed(const GemmArguments& arguments, const Work& work, const Role<C>& role)
      : Stages(role),
        rows_(rows_at(arguments, work.first(S))),
        matrix_(matrix_for(arguments, work, rows_)),
        origin_{work.first(S), work.k} {}

  /// Returns the map that the first tile along this side needs.
  static KACHEL_DEVICE const TensorMap& map(const GemmArguments& arguments) {
    return map_for(arguments, rows_at(arguments, 0));
  }

  /// All the block's threads call it, before the ring is set up.
  static KACHEL_DEVICE void prepare_stages(const GemmArguments& arguments) {
    if (arguments.input(S).array.rows % kRows == 0) return;
    allow_any_contents(Stages::stage(0).start, C.stages * kRows * kRowBytes, kThreads<C>.all);
  }

  template <class Ring, class Sharers>
  KACHEL_DEVICE void produce(const Ring& ring, int step, const Sharers& sharers) const {
    const Coord origin = origin_ + Coord{0, step * C.tile.k};
    if constexpr (S == Side::a) {
      async_load_tile(Stages::stage(ring.slot()), matrix_, origin, ring.expect(rows_ * kRowBytes), sharers);
    } else {
      async_load_tile(Stages::stage(ring.slot()), matrix_, origin, ring.expect(rows_ * kRowBytes));
    }
  }

 private:
  static constexpr int kRows = rows_of(C, S);
  static constexpr int kRowBytes = Stages::Stage::kBytes / kRows;

  /// Returns how many rows TMA loads of the tile that starts at row `first`.
  static KACHEL_DEVICE int rows_at([[maybe_unused]] const GemmArguments& arguments, [[maybe_unused]] int first) {
    if constexpr (has_edge_map(C, S)) {
      const int left = arguments.input(S).array.rows - first;
      if (left > 0 && left < kRows) return left;
    }
    return kRows;
  }

  static KACHEL_DEVICE const TensorMap& map_for(const GemmArguments& arguments, int rows) {
    return rows == kRows ? arguments.input(S).map : arguments.input(S).edge_map;
  }

  using Matrix = Conditional<image_dims(C, S) == 0, MapMatrix<1>, MapPatches<image_dims(C, S)>>;

  static KACHEL_DEVICE Matrix matrix_for(const GemmArguments& arguments, const Work& work, int rows) {
    if constexpr (image_dims(C, S) > 0) {
      return {map_for(arguments, rows), described(arguments).patches, work.batch};
    } else {
      return matrix_of(map_for(arguments, rows), work.index_in(arguments.input(S)));
    }
  }

  int rows_;
  Matrix matrix_;
  Coord origin_;
};

}  // namespace kachel::detail

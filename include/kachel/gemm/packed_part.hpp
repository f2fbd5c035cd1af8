// Brings one part of a packed weight to the threads that multiply it: straight into a ring of registers, or through the
// ring of shared-memory stages.
#pragma once

#include "kachel/gemm/feed.hpp"
#include "kachel/tile/prefetch.hpp"

namespace kachel::detail {

/// Returns the distribution of the scales or zeros that the threads need for `k` columns.
KACHEL_CONSTEXPR Distribution groups_in(const Config& c, Part part, int k) {
  const PackedForm form = packing_of(c).form(part);
  const TiledMma whole = mma_of(c);
  const bool for_sums = part == Part::scales && scales_late(c);
  const Distribution scaled = is_packed(c, Side::a) ? whole.c().transposed() : for_sums ? whole.c() : whole.a();
  const Distribution rows = scaled.one_per_row().one_per(form.block);
  return as_stored(rows.repeat(Axis::col, ceil_div(k, form.block.col)), form.unit);
}

/// Returns the distribution of one piece of a part: a slice of codes or metadata, or a whole step's scales or zeros.
KACHEL_CONSTEXPR Distribution piece_of(const Config& c, Part part) {
  const PackedForm form = packing_of(c).form(part);
  const TiledMma whole = mma_of(c);
  if (part == Part::codes) return bits_of(c.b) == 4 ? as_stored(whole.a(), form.unit) : whole.a();
  if (part == Part::annex && c.sparse) return whole.metadata();
  if (!shares_scales(c)) return groups_in(c, part, group_k(c));
  Distribution quarter = groups_in(c, part, group_k(c) / 4);
  quarter.thread.at[0].step = {0, quarter.shape().col};  // The lanes that would hold copies take a quarter each.
  return quarter;
}

template <Config C, Part P>
class PackedPart {
  static constexpr PackedForm kForm = packing_of(C).form(P);
  static constexpr int kIndex = static_cast<int>(P);
  static constexpr Type kType = kForm.type;
  static constexpr Distribution kUnit = kForm.unit;
  static constexpr int kUnitCols = kUnit.shape().col;
  static constexpr int kUnitK = kForm.cover().col;
  static constexpr int kUnits = kForm.units(C.tile.k);
  static constexpr int kBlockRows = kForm.block.row;
  static constexpr bool kDirect = !stages_weights(C);
  static constexpr Distribution kPiece = piece_of(C, P);
  static constexpr int kPieceCols = kPiece.shape().col;

 public:
  using Stage = SharedPackedView<kType, kUnit, Coord{rows_of(C, weight_side(C)) / kBlockRows, kUnits * kUnitCols}>;
  using Piece = Tile<kType, kPiece>;

  static constexpr int kStageBytes = Stage::kBytes;

  /// `row` is the tile's first row in the whole array.
  KACHEL_DEVICE PackedPart(const GemmArguments& arguments, int row, int k, int first_k)
      : arguments_(arguments),
        row_(static_cast<int>(static_cast<u32>(row) / kBlockRows)),
        k_(k),
        first_k_(first_k),
        source_(make_window<kStep>(Source(arguments.packed[kIndex]), {row_, unit_at(0, first_k) * kUnitCols})) {}

  static KACHEL_CONSTEXPR int refill_loads() { return kLoadsOf<Source, kStep>; }

  /// Starts a step's loads into the ring of registers. Steps must come in order.
  KACHEL_DEVICE void refill(int slot, int step) {
    held_[slot].load(source_);
    source_.move({0, (kEven ? kUnits : unit_at(step + 1, 0) - unit_at(step, 0)) * kUnitCols});
  }

  /// Starts a step's copy into a stage, which deliver() completes.
  KACHEL_DEVICE void fetch(int slot, int step) {
    const PackedArray& array = arguments_.packed[kIndex];
    const Words words({array.data, array.slabs, array.units * kUnitWords, array.units * kUnitWords});
    const Coord origin{Stage::slab_of({row_, 0}), unit_at(step, 0) * kUnitWords};
    copy_.fetch(StageWords(stage(slot).start), copy_.window(words, origin));
  }

  KACHEL_DEVICE void deliver(int slot) const { copy_.deliver(StageWords(stage(slot).start)); }

  /// Prefetches the first steps into the L2. A whole warp calls it.
  KACHEL_DEVICE void prefetch(int steps) const {
    constexpr int kSlabs = kForm.slabs(rows_of(C, weight_side(C)));
    const Source whole(arguments_.packed[kIndex]);
    const int first = unit_at(0, 0);
    const int bytes = (lesser(unit_at(steps, 0), whole.array.units) - first) * Source::kUnitBytes;
    KACHEL_NO_UNROLL
    for (int i = lane_index(); i < kSlabs; i += kLanes) {
      const int slab = Source::slab_of({row_, 0}) + i;
      if (!below(slab, whole.array.slabs)) return;
      prefetch_bytes<true>(whole.locate({slab * Source::kUnitRows, first * kUnitCols}), bytes);
    }
  }

  /// Fills a stage by TMA.
  KACHEL_DEVICE void produce(int slot, int step, SharedAddress barrier) const {
    async_load_tile(stage(slot), arguments_.packed_maps[kIndex], {row_, unit_at(step, 0) * kUnitCols}, barrier,
                    arguments_.weight_is_read_once);
  }

  /// Returns a piece of this k group's share of a step.
  KACHEL_DEVICE Piece piece(Slot slot, int index) const {
    if constexpr (!kDirect) {
      return loaded<kPiece>(make_window<kPiece>(stage(slot.shared), {0, first_col()}).moved({0, index * kPieceCols}));
    } else if constexpr (kStep == kPiece) {
      return held_[slot.registers].tile();
    } else {
      return part_of<kPiece>(held_[slot.registers].tile(), {0, index * kPieceCols});
    }
  }

  /// Returns that piece as a wgmma operand in shared memory, for a warpgroup whose rows start at `row`.
  KACHEL_DEVICE auto piece_in_stage(Slot slot, int index, int row) const {
    return PackedOperand(stage(slot.shared), {row, first_col() + index * kPieceCols});
  }

 private:
  static constexpr bool kEven = C.tile.k % kUnitK == 0;
  static constexpr Distribution kStep = kPiece.repeat(Axis::col, ceil_div(group_k(C), kPieceCols* kForm.block.col));
  // A tile for so few tokens is usually the only one along M, so its codes are read once. The smaller parts stay
  // cached, because a warp finds the next steps' bytes in the same line of the L1. So do codes that are expanded to
  // bytes, of which two loads share each sector.
  static constexpr bool kReadOnce = P == Part::codes && C.tile.m <= 32 && !expands_to_bytes(C);
  using Source = PackedView<
      kType, kUnit,
      Access{.guard_rows = C.pad_n, .guard_cols = guards_k(C), .read_once = kReadOnce, .buffered = C.unstable.buffers}>;

  // The warp loop copies a stage as plain words, a row for each slab.
  static constexpr bool kCopied = !kDirect && !is_specialised(C);
  static constexpr int kUnitWords = kForm.bytes() / 4;
  static constexpr Coord kWords{kForm.slabs(C.tile.n), kUnits * kUnitWords};
  using Words = GlobalView<Type::fp32, Access{16, Axis::col, C.pad_n, C.pad_k, kReadOnce}>;
  using StageWords = SharedView<Type::fp32, Layout::strided(kWords.row, kWords.col, kWords.col)>;
  static constexpr Distribution kCopy = kCopied ? coalesced(kWords, 4, kThreads<C>.consumers) : Distribution{};
  using Copy = StageCopy<C.async, kThreads<C>.consumers, Type::fp32, kCopy, kCopy>;

  KACHEL_DEVICE int unit_at(int step, int k_in_stage) const {
    const u32 first = static_cast<u32>(k_) + k_in_stage;
    return static_cast<int>(kEven ? first / kUnitK + step * kUnits : (first + step * C.tile.k) / kUnitK);
  }

  KACHEL_DEVICE int first_col() const { return first_k_ / kUnitK * kUnitCols; }

  static KACHEL_DEVICE Stage stage(int slot) { return stage_at<Stage, kShared<C>.packed[kIndex]>(slot); }

  const GemmArguments& arguments_;
  int row_;
  int k_;
  int first_k_;
  Window<Source, kStep> source_;
  Conditional<kDirect, ArrivingTile<Source, kStep>, Absent> held_[kDirect ? register_stages(C) : 1];
  Copy copy_{thread_index()};
};

/// Stands in for a part that a weight does not have.
struct NoPart {
  using Piece = Absent;

  static constexpr int kStageBytes = 0;

  KACHEL_DEVICE NoPart(const GemmArguments& /*arguments*/, int /*row*/, int /*k*/, int /*first_k*/) {}
  static KACHEL_DEVICE Absent piece(Slot /*slot*/, int /*index*/) { return {}; }
};

}  // namespace kachel::detail

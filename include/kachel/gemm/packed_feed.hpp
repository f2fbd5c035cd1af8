// Feeds a packed weight, and builds the matrix instruction's operand from its codes, scales, zeros and metadata.
#pragma once

#include "kachel/gemm/packed_part.hpp"
#include "kachel/tile/lanes.hpp"

namespace kachel::detail {

template <Config C>
class PackedFeed : public Feed {
  static constexpr ProblemTraits kTraits = C.traits;
  static constexpr bool kHasZeros = has_groups(C) && kTraits.zeros;
  /// One column of the codes stands for this much of K.
  static constexpr int kSpread = C.sparse ? 2 : 1;
  static constexpr Coord kBlock{packing_of(C).scale_rows, kTraits.scale_group / kSpread};

  static constexpr Distribution kRows = kMma<C>.a().one_per_row();

  template <Part P, bool Exists>
  using PartIf = Conditional<Exists, PackedPart<C, P>, NoPart>;
  using CodePart = PackedPart<C, Part::codes>;
  using ScalePart = PartIf<Part::scales, has_groups(C)>;
  using ZeroPart = PartIf<Part::annex, kHasZeros>;
  using MetadataPart = PartIf<Part::annex, C.sparse>;

 public:
  static constexpr bool kDirect = !stages_weights(C);
  static constexpr bool kMayStartEarly = true;

  /// These are the scales and zeros of this k group's share of a step.
  struct Scales {
    typename ScalePart::Piece scales;
    typename ZeroPart::Piece zeros;

    struct Line {
      const Scales& all;
      int first;
      int k;

      KACHEL_DEVICE float at(int row) const {
        constexpr int kSame = rows_with_one_scale(C);
        return all.scales.get(from(all.scales, k).index_for({(first + row) / kSame * kSame, 0}));
      }
    };

    /// See Unscaled for what this returns.
    template <Distribution /*Line*/>
    KACHEL_DEVICE auto along([[maybe_unused]] int first, [[maybe_unused]] int k) const {
      if constexpr (scales_late(C)) {
        return Line{*this, first, k};
      } else {
        return Unscaled{};
      }
    }
  };

  KACHEL_DEVICE PackedFeed(const GemmArguments& arguments, const Work& work, const Role<C>& role)
      : PackedFeed(arguments, work.first(weight_side(C)) + (kTraits.experts ? work.batch * arguments.packed_rows : 0),
                   work, role) {}

  /// Only the codes' loads count, since the compiler may merge or drop the small loads of the other parts.
  static KACHEL_CONSTEXPR LoadCounts loads() { return {.refill = CodePart::refill_loads()}; }

  /// Starts the loads of the next step, if there is one, into a slot whose last contents have been used.
  KACHEL_DEVICE void refill(int slot, int step) {
    if constexpr (kDirect) {
      if (loads_in_every_step(C) || step < steps_)
        for_each_part(*this, [&](auto& part) KACHEL_INLINE_LAMBDA { part.refill(slot, step); });
    }
  }

  KACHEL_DEVICE void fill_registers() {
    constexpr int kDepth = register_stages(C);
    KACHEL_UNROLL
    for (int step = 0; step < kDepth; ++step) refill(step, step);
  }

  KACHEL_DEVICE void fetch(int slot) {
    if constexpr (!kDirect) for_each_part(*this, [&](auto& part) KACHEL_INLINE_LAMBDA { part.fetch(slot, fetched_); });
    ++fetched_;
  }

  KACHEL_DEVICE void deliver(int slot) const {
    if constexpr (!kDirect) for_each_part(*this, [&](auto& part) KACHEL_INLINE_LAMBDA { part.deliver(slot); });
  }

  static KACHEL_DEVICE const TensorMap& map(const GemmArguments& arguments) { return arguments.packed_maps[0]; }

  KACHEL_DEVICE void prefetch(int steps) const {
    for_each_part(*this, [&](auto& part) KACHEL_INLINE_LAMBDA { part.prefetch(lesser(steps, steps_)); });
  }

  /// Fills the ring's current stage. One thread calls it.
  template <class Ring, class Sharers>
  KACHEL_DEVICE void produce(const Ring& ring, int step, const Sharers& /*of_a*/) const {
    const SharedAddress barrier =
        ring.expect(CodePart::kStageBytes + ScalePart::kStageBytes + ZeroPart::kStageBytes + MetadataPart::kStageBytes);
    for_each_part(*this, [&](auto& part) KACHEL_INLINE_LAMBDA { part.produce(ring.slot(), step, barrier); });
  }

  KACHEL_DEVICE Scales scales(Slot slot) const { return {scales_.piece(slot, 0), zeros_.piece(slot, 0)}; }

  /// Returns one slice as mma takes it, with its scales applied unless they are applied late.
  KACHEL_DEVICE auto operand(Slot slot, int slice, const Scales& step_scales) const {
    auto kept = values(slot, slice, step_scales);
    if constexpr (C.sparse) {
      auto metadata = metadata_.piece(slot, slice);
      KACHEL_UNROLL
      for (u32& word : metadata.words) word ^= kMetadataMask * 0x01010101U;
      return SparseOperand<decltype(kept), decltype(metadata)>{kept, metadata};
    } else {
      return kept;
    }
  }

 private:
  KACHEL_DEVICE PackedFeed(const GemmArguments& arguments, int row, const Work& work, const Role<C>& role)
      : role_(role),
        steps_(work.steps),
        codes_(arguments, row, work.k, role.first_k()),
        scales_(arguments, row, work.k, role.first_k()),
        zeros_(arguments, row, work.k, role.first_k()),
        metadata_(arguments, row, work.k, role.first_k()) {
    if constexpr (folds_exponents(C)) load_folding_offsets(arguments, work);
  }

  KACHEL_DEVICE void load_folding_offsets(const GemmArguments& arguments, const Work& work) {
    const GlobalView<Type::fp32> largest(in_batch<Type::fp32>(arguments.row_scales, arguments.n, work.batch));
    KACHEL_UNROLL
    for (int e = 0; e < decltype(offsets_)::kElements; ++e) {
      const Coord where = Coord{work.n, 0} + place<kRows.thread>(thread_index()) + place<kRows.element>(e);
      const int row = plain_row_of(where.row, arguments.n, kTraits.gated);
      offsets_.words[e] = folding_offset(load_element(largest, {row, 0}).get(0));
    }
  }

  template <class Self, class Body>
  static KACHEL_DEVICE void for_each_part(Self& self, const Body& body) {
    body(self.codes_);
    if constexpr (has_groups(C)) body(self.scales_);
    if constexpr (kHasZeros) body(self.zeros_);
    if constexpr (C.sparse) body(self.metadata_);
  }

  /// Returns a step's scales or zeros, for the codes from `k` on.
  template <class Piece>
  static KACHEL_DEVICE auto from(const Piece& piece, [[maybe_unused]] int k) {
    if constexpr (kIsAbsent<Piece>) {
      return piece;
    } else {
      return per_block<kBlock>(piece, k / kSpread);
    }
  }

  /// Returns the scales that dequantize_tile needs for the slice from `k` on.
  static KACHEL_DEVICE auto early_scales(const Scales& step, int k) {
    if constexpr (shares_scales(C)) {
      constexpr Distribution kOfSlice = groups_in(C, Part::scales, slice_k(C));
      auto scales = from(gathered_in_quads<kOfSlice>(fp4_multipliers(step.scales), k / kBlock.col), 0);
      scales.are_multipliers = true;
      return scales;
    } else {
      return from(step.scales, k);
    }
  }

  template <Type T, Distribution D>
  static KACHEL_DEVICE auto as_packed(const Tile<T, D>& codes) {
    if constexpr (T == Type::fp4) {
      return SpreadFp4Tile<D>{codes};
    } else {
      return codes;
    }
  }

  KACHEL_DEVICE auto values(Slot slot, int slice, const Scales& step) const {
    if constexpr (b_stays_in_stage(C)) {
      return codes_.piece_in_stage(slot, slice, kTraits.a_is_packed ? 0 : role_.first_row());
    } else {
      constexpr int kSlice = slice_k(C);
      const auto codes = as_packed(codes_.piece(slot, slice));
      Tile<multiplied_type(C, Side::b), kMma<C>.a()> result;
      convert(result, codes, step, slice * kSlice);
      return result;
    }
  }

  /// Converts the slice from `k` on to the instruction's type.
  template <Type To, Distribution D, class Codes>
  KACHEL_DEVICE void convert(Tile<To, D>& result, const Codes& codes, const Scales& step, int k) const {
    [[maybe_unused]] const auto zeros = from(step.zeros, k);
    if constexpr (C.unstable.scaling == Scaling::fine) {
      dequantize_tile_finely(result, codes, from(step.scales, k), zeros);
    } else if constexpr (dequantizes(C)) {
      dequantize_tile(result, codes, early_scales(step, k), zeros);
    } else if constexpr (folds_exponents(C)) {
      fold_fp4(result, codes, from(step.scales, k), offsets_);
    } else if constexpr (folds_integers(C)) {
      expand_to_int8(result, codes, from(step.scales, k), zeros);
    } else if constexpr (C.b == Type::int4 && To == Type::int8) {
      expand_to_int8(result, codes, Absent{}, zeros);
    } else if constexpr (C.b == Type::int4 && To == Type::fp8) {
      expand_to_fp8(result, codes, zeros);
    } else if constexpr (is_converted(C, Side::b)) {
      centre_tile(result, codes, zeros);
    } else {
      result = codes;
    }
  }

  const Role<C>& role_;
  int steps_;
  int fetched_ = 0;
  CodePart codes_;
  ScalePart scales_;
  ZeroPart zeros_;
  MetadataPart metadata_;
  Conditional<folds_exponents(C), Tile<Type::int32, kRows>, Absent> offsets_;
};

}  // namespace kachel::detail

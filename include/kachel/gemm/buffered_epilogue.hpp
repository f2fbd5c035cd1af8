// This epilogue writes C through small buffers, so that the producers can already fill the stages for the next tile.
#pragma once

#include "kachel/gemm/output.hpp"

namespace kachel::detail {

/// Returns a warpgroup's fragment of one piece of C. With a gated weight, a thread holds both a gate's row and the row
/// that it gates.
KACHEL_CONSTEXPR Distribution piece_of_c(const Config& c) {
  const int cols = store_piece(c).col;
  if (!c.traits.gated) return wgmma(Type::bf16, cols).c();
  return core_matrix().repeat(Axis::col, cols / 8).spread(Axis::row, 4);
}

/// Each warpgroup stores its share of C piece by piece, and goes on to the next tile while the stores drain. It reads
/// no matrix: beta must be 0, and Function has no further inputs.
template <Config C, class Function>
class BufferedEpilogue {
  using Sums = typename Accumulator<C>::Sums;

 public:
  /// The threads write through the sink, and TMA through its own map.
  static constexpr Access kAccess{.vector_bytes = stores_by_tma(C) ? 0 : 16, .vector_axis = Axis::row};

  KACHEL_DEVICE BufferedEpilogue(const GemmArguments& arguments, const Scheduler<C>& /*scheduler*/, const Role<C>& role)
      : arguments_(arguments), role_(role) {}

  /// The sink is any view of the transposed C that has kAccess.
  template <class Sink>
  KACHEL_DEVICE void write(const Sums& sums, const Work& work, const Sink& sink) {
    Terms terms;
    KACHEL_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      terms.rows[half].load(arguments_, work, half * (arguments_.n / 2) + (work.n + role_.first_row()) / kHalves);
    }
    terms.cols.load(arguments_, work, work.m);
    KACHEL_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      const Coord corner = corner_of(i);
      Values values = final_values(sums, terms, corner);
      if (!kAllCols && i + 1 < kPieces) terms.cols.load(arguments_, work, work.m + corner_of(i + 1).col);
      if (C.traits.experts && !work.writes_any(corner.col, kPieceM)) continue;
      if constexpr (Function::kExists) Function::apply(values, {}, work);
      Tile<C.c, kPiece> piece;
      convert_tile(piece, values);
      store_piece_of_c(sink, piece, work, {(corner.row + role_.first_row()) / kHalves, corner.col});
    }
  }

  KACHEL_DEVICE void finish() const {
    if (kByTma && is_leader()) wait_async_stores<0>();
  }

 private:
  static constexpr bool kByTma = stores_by_tma(C);
  static constexpr int kHalves = C.traits.gated ? 2 : 1;
  static constexpr int kBuffers = C.unstable.store_buffers;
  static constexpr int kGroupThreads = kThreads<C>.wave_group;
  static constexpr int kPieceM = store_piece(C).col;
  static constexpr int kPieceN = store_piece(C).row;
  static constexpr int kPiecesAlongM = ceil_div(C.tile.m, kPieceM);
  static constexpr int kPiecesAlongN = C.tile.n / sharing_groups(C) / kPieceN;
  static constexpr int kPieces = kPiecesAlongN * kPiecesAlongM;
  static constexpr Distribution kPiece = piece_of_c(C);
  /// A wide tile's scales and biases along M would take too many registers, so they are loaded piece by piece.
  static constexpr bool kAllCols = C.tile.m <= 192 && !C.traits.bias_along_m;

  using Values = Tile<Type::fp32, kPiece>;
  /// A gated output's lines are too short for the swizzle, and are padded against bank conflicts instead.
  using Buffer = SharedView<C.c, kHalves == 1 ? swizzled_layout(C.c, store_piece(C), c_axis(C))
                                              : Layout::strided(kPieceN / 2, kPieceM, 1, kPieceN / 2 + 8)>;

  struct Terms {
    LineTerms<C, kPiece.repeat(Axis::row, kPiecesAlongN), Axis::row> rows[kHalves];
    LineTerms<C, kAllCols ? Accumulator<C>::kDistribution : kPiece, Axis::col> cols;
  };

  /// Returns a piece's origin in the accumulator. Where pieces do not divide the tile, the last overlaps its neighbour.
  static KACHEL_CONSTEXPR Coord corner_of(int piece) {
    return {piece / kPiecesAlongM * kPieceN, lesser(piece % kPiecesAlongM * kPieceM, C.tile.m - kPieceM)};
  }

  static KACHEL_DEVICE auto piece_at(const Sums& sums, Coord corner) {
    Tile<Accumulator<C>::kType, kPiece> piece;
    KACHEL_UNROLL
    for (int e = 0; e < decltype(piece)::kElements; ++e) {
      piece.words[e] = sums.words[index_at<Accumulator<C>::kDistribution.element>(corner + place<kPiece.element>(e))];
    }
    return piece;
  }

  KACHEL_DEVICE Values final_values(const Sums& sums, const Terms& terms, Coord corner) const {
    return activated<C>([&](int half) KACHEL_INLINE_LAMBDA {
      return linear_values<C>(arguments_, piece_at(sums, corner + Coord{8 * half, 0}), terms.rows[half], terms.cols,
                              {corner.row / kHalves, kAllCols ? corner.col : 0});
    });
  }

  static KACHEL_DEVICE bool is_leader() { return thread_index() % kGroupThreads == 0; }

  /// Stores a piece through the next buffer. `corner` is its origin in the tile of C.
  template <class Sink>
  KACHEL_DEVICE void store_piece_of_c(const Sink& sink, const Tile<C.c, kPiece>& piece, const Work& work,
                                      Coord corner) {
    const int group = role_.wave_group();
    const auto buffer = stage_at<Buffer, kShared<C>.stores>(group * kBuffers + next_);
    next_ = next_ + 1 == kBuffers ? 0 : next_ + 1;
    if (kByTma && is_leader()) wait_async_stores<kBuffers - 1>();
    // With several buffers and no TMA, the barrier of the previous piece has already freed this buffer.
    if constexpr (kByTma || kBuffers == 1) sync_shared(kGroupThreads, 1 + group);
    store_tile(make_window<kPiece>(buffer), piece);
    if constexpr (kByTma) publish_to_async_units();
    sync_shared(kGroupThreads, 1 + group);
    if constexpr (kByTma) {
      if (is_leader())
        async_store_tile(matrix_of(arguments_.c.map, work.index_in(arguments_.c)), Coord{work.n, work.m} + corner,
                         buffer);
    } else {
      copy_out(sink, buffer, {arguments_, work}, corner);
    }
  }

  template <class Sink>
  static KACHEL_DEVICE void copy_out(const Sink& sink, const Buffer& buffer, const OutputRegion<C>& region,
                                     Coord corner) {
    constexpr Distribution kCopy = coalesced({kPieceM, kPieceN / kHalves}, 8, kGroupThreads).transposed();
    constexpr int kCopiers = kCopy.threads();
    const int thread = thread_index() % kGroupThreads;
    if (thread >= kCopiers) return;
    store_tile(make_window<kCopy>(region.of(sink), region.corner() + corner, thread),
               loaded<kCopy>(make_window<kCopy>(buffer, {}, thread)));
  }

  const GemmArguments& arguments_;
  const Role<C>& role_;
  int next_ = 0;
};

}  // namespace kachel::detail

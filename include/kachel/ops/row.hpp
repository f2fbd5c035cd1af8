// In every row-wise kernel a team of threads holds a row, sweeps over it, and folds it to one value.
#pragma once

#include "kachel/ops/row_arguments.hpp"
#include "kachel/tile/prefetch.hpp"
#include "kachel/tile/reduce.hpp"
#include "kachel/tile/straddling.hpp"

namespace kachel::detail {

/// A span is a range of columns in one row.
struct Span {
  int row = 0;
  int first = 0;
  int length = 0;
};

/// An operator sees this of one column.
struct Element {
  float x = 0;  ///< The residual has been added.
  float weight = 1;
  float bias = 0;
  int col = 0;
};

/// Loads and stores single elements.
template <Type T>
KACHEL_DEVICE auto window_at(const StridedArray& array, Coord where) {
  return make_window<Distribution{}>(GlobalView<T>(array), where, 0);
}

template <Type T>
KACHEL_DEVICE void store_value(const StridedArray& array, Coord where, float value) {
  Tile<T, Distribution{}> tile;
  tile.set(0, value);
  store_tile(window_at<T>(array, where), tile);
}

/// A team is the threads that share a segment: some lanes of a warp, or whole warps of a block or a cluster. The number
/// of warps is not compiled in, so one kernel serves all but the shortest rows.
template <int Lanes>
class Team {
 public:
  static_assert(BlockReducer::kBytes <= kRowSharedBytes);

  KACHEL_DEVICE explicit Team(const RowArguments& arguments)
      : reducer_(shared_memory(), arguments.warps, arguments.blocks) {
    const auto block = static_cast<u32>(block_index());
    const auto thread = static_cast<u32>(thread_index());
    if (Lanes == kLanes && arguments.warps * arguments.blocks > 1) {
      index_ = block / arguments.blocks;
      member_ = static_cast<int>(block % arguments.blocks * arguments.threads + thread);
      size_ = arguments.blocks * arguments.threads;
    } else {
      index_ = block * (static_cast<u32>(arguments.threads) / Lanes) + thread / Lanes;
      member_ = static_cast<int>(thread % Lanes);
    }
  }

  KACHEL_DEVICE u32 index() const { return index_; }
  KACHEL_DEVICE int member() const { return member_; }
  KACHEL_DEVICE int size() const { return size_; }

  template <class Value, class Combine>
  KACHEL_DEVICE Value reduce(Value value, Value neutral, const Combine& combine) {
    if constexpr (Lanes == kLanes) {
      return reducer_.reduce(value, neutral, combine);
    } else {
      return reduce_lanes<Lanes>(value, combine);
    }
  }

  KACHEL_DEVICE void sync() const { reducer_.sync(); }

  KACHEL_DEVICE void finish() const {
    if constexpr (Lanes == kLanes) reducer_.finish();
  }

 private:
  BlockReducer reducer_;
  u32 index_ = 0;
  int member_ = 0;
  int size_ = Lanes;
};

/// Holds one thread's registers for a stretch of a span, from column `origin` of the span on.
template <RowConfig C, Distribution D, bool Vectors>
class Piece {
 public:
  static constexpr int kElements = D.elements();
  using Values = Tile<Type::fp32, D>;

  KACHEL_DEVICE Piece(Span span, int origin, const Tile<C.x, D>& x = {}) : span_(span), origin_(origin), x_(x) {}

  KACHEL_DEVICE void load(const RowArguments& arguments) {
    load_like_x(x_, arguments.x);
    Tile<C.x, D> residual;
    if constexpr (C.op == RowOp::add_norm_quantize) load_like_x(residual, arguments.residual);
    // The weight is not needed until after a reduction, which hides the load's latency.
    if constexpr (C.weighted && !C.writes_by_vector() && C.fit != RowFit::shifted) {
      load_tile(weight_, weights<C.weight>(arguments.weight));
    }
    if constexpr (C.op == RowOp::add_norm_quantize) {
      Values sums;
      KACHEL_UNROLL
      for (int e = 0; e < kElements; ++e) sums.words[e] = x_.get(e) + residual.get(e);
      convert_tile(x_, sums);
    }
  }

  /// Loads what only the last sweep needs, where there are too few registers to hold it through a reduction.
  KACHEL_DEVICE void load_rest(const RowArguments& arguments) {
    if constexpr (C.weighted && C.writes_by_vector()) load_tile(weight_, weights<C.weight>(arguments.weight));
    if constexpr (C.biased) load_tile(bias_, weights<C.bias>(arguments.bias));
  }

  /// Calls visit(piece) for each vector of x, or else for all of it.
  template <class Visit>
  KACHEL_DEVICE void for_each_vector(const Visit& visit) {
    if constexpr (Vectors && C.writes_by_vector()) {
      constexpr Distribution kVector = Distribution{}.repeat(Axis::col, C.run).spread(Axis::col, C.lanes);
      KACHEL_UNROLL
      for (int col = 0; col < C.elements * C.lanes; col += C.run * C.lanes) {
        Piece<C, kVector, true> vector(span_, static_cast<int>(static_cast<u32>(origin_) + col),
                                       part_of<kVector>(x_, {0, col}));
        visit(vector);
      }
    } else {
      visit(*this);
    }
  }

  KACHEL_DEVICE void keep_narrow() {
    if constexpr (is_half(C.x)) {
      KACHEL_UNROLL
      for (int i = 0; i < Tile<C.x, D>::kWords; ++i) x_.words[i] = arch::opaque(static_cast<int>(x_.words[i]));
    }
  }

  /// Beyond the span's end its x, weight and bias are zero.
  KACHEL_DEVICE Element at(int e) const {
    Element element{.x = x_.get(e), .col = static_cast<int>(span_.first + offset_of(e))};
    if constexpr (C.weighted) element.weight = weight_.get(e);
    if constexpr (C.biased) element.bias = bias_.get(e);
    return element;
  }

  KACHEL_DEVICE bool contains(int e) const { return offset_of(e) < static_cast<u32>(span_.length); }

  /// Combines term(element) of this thread's elements inside the span.
  template <class Value, class Term, class Combine>
  KACHEL_DEVICE Value fold(Value total, const Term& term, const Combine& combine) const {
    constexpr int kTogether = Vectors ? C.run : 1;  // A vector is all inside or all outside.
    KACHEL_UNROLL
    for (int first = 0; first < kElements; first += kTogether) {
      Value partial = term(at(first));
      KACHEL_UNROLL
      for (int e = 1; e < kTogether; ++e) partial = combine(partial, term(at(first + e)));
      partial = combine(total, partial);
      total = contains(first) ? partial : total;
    }
    return total;
  }

  /// Calls visit(element) where test(x) holds. Registers have no run-time index, so those are read again from `array`.
  template <class Test, class Visit>
  KACHEL_DEVICE void for_the_few(const StridedArray& array, const Test& test, const Visit& visit) const {
    KACHEL_UNROLL
    for (int first = 0; first < kElements; first += 32) {
      u32 hits = 0;
      KACHEL_UNROLL
      for (int e = first; e < lesser(first + 32, int{kElements}); ++e) hits |= test(x_.get(e)) ? 1U << (e - first) : 0;
      KACHEL_NO_UNROLL
      for (; hits != 0; hits &= hits - 1) {
        // The lowest bit's place is its exponent as a float.
        const int e = first + (bit_cast<int>(static_cast<float>(hits & (0 - hits))) >> 23) - 127;
        if (!contains(e)) continue;
        const auto col = static_cast<int>(span_.first + offset_of(e));
        visit(Element{.x = load_element(GlobalView<C.x>(array), {span_.row, col}).get(0), .col = col});
      }
    }
  }

  template <class Function>
  KACHEL_DEVICE Values map(const Function& function) const {
    Values values;
    KACHEL_UNROLL
    for (int e = 0; e < kElements; ++e) values.words[e] = function(at(e));
    return values;
  }

  template <Type T>
  KACHEL_DEVICE auto window(const StridedArray& array) const {
    constexpr Access kAccess{.vector_bytes = kVectorBytes<T>, .guard_rows = false};
    return make_window<D>(GlobalView<T, kAccess>(line<T>(array)), {0, origin_});
  }

  /// Prefetches into the L2 what this warp would load of another array like x.
  KACHEL_DEVICE void prefetch(const StridedArray& array) const {
    constexpr int kCols = D.shape().col;
    const int count = lesser(span_.length - origin_, kCols);
    if (thread_index() % C.lanes != 0) return;
    prefetch_bytes(GlobalView<C.x>(line<C.x>(array)).locate({0, origin_}), bytes_for<C.x>(count));
  }

  KACHEL_DEVICE void store_x(const StridedArray& array) const { store_tile(window<C.x>(array), x_); }

 private:
  template <Type T>
  static constexpr int kVectorBytes = Vectors ? lesser(C.run * bits_of(T) / 8, int{kRowVectorBytes}) : 0;

  template <Type T>
  KACHEL_DEVICE StridedArray line(const StridedArray& array) const {
    const i64 col_stride = Vectors ? 1 : array.col_stride;
    const i64 start = span_.row * array.row_stride + span_.first * col_stride;
    return {static_cast<char*>(array.data) + bytes_for<T>(start), 1, span_.length, 0, col_stride};
  }

  KACHEL_DEVICE void load_like_x(Tile<C.x, D>& tile, const StridedArray& array) const {
    if constexpr (Vectors && C.fit == RowFit::shifted) {
      load_shifted(tile, array);
    } else {
      load_tile(tile, window<C.x>(array));
    }
  }

  /// Straddling loads reach past their vector, so a span's first and last vectors are read element by element.
  KACHEL_DEVICE void load_shifted(Tile<C.x, D>& tile, const StridedArray& array) const {
    constexpr Distribution kVector = Distribution{}.repeat(Axis::col, C.run);
    const GlobalView<C.x> singles = GlobalView<C.x>(array).slice({span_.row, span_.first}, {1, span_.length});
    const int inner = array.col_stride == 1 ? greater(span_.length - 2 * C.run, 0) : 0;
    constexpr int kUnit = C.op == RowOp::add_norm_quantize ? 8 : 16;  // Two arrays leave few registers to shift in.
    const StraddlingView<C.x, kRowVectorBytes, kUnit> vectors({singles.locate({0, C.run}), 1, inner});
    load_tile(tile, make_window<D>(vectors, {0, origin_ - C.run}));
    KACHEL_UNROLL
    for (int first = 0; first < kElements; first += C.run) {
      if (!contains(first) || offset_of(first) - C.run < static_cast<u32>(inner)) continue;
      const auto each = make_window<kVector>(singles, {0, static_cast<int>(offset_of(first))}, 0);
      tile.set_packet(first, loaded<kVector>(each).template packet<kRowVectorBytes>(0));
    }
  }

  /// Each ragged row's vectors start at a column of its own, which a weight cannot follow.
  template <Type T>
  KACHEL_DEVICE auto weights(const StridedArray& array) const {
    if constexpr (Vectors && C.fit == RowFit::ragged) {
      constexpr int kUnit = 8;  // Wider loads take more instructions to shift, and narrower ones more of the L1's time.
      return make_window<D>(StraddlingView<T, kVectorBytes<T>, kUnit>(line<T>(array)), {0, origin_});
    } else {
      return window<T>(array);
    }
  }

  /// The offset is unsigned, as a piece can hang over the end of a row of nearly 2^31.
  KACHEL_DEVICE u32 offset_of(int e) const {
    return static_cast<u32>(origin_) + place<D.thread>(thread_index()).col + place<D.element>(e).col;
  }

  Span span_;
  int origin_;
  Tile<C.x, D> x_;
  Tile<C.weight, D> weight_;
  Tile<C.bias, D> bias_;
};

/// Gives a team its span. Unless the row is streamed, the constructor reads it once into registers.
template <RowConfig C>
class Row {
 public:
  /// The lanes that share a row hold this much of it at a time.
  static constexpr Distribution kShare =
      Distribution{}.repeat(Axis::col, C.run).spread(Axis::col, C.lanes).repeat(Axis::col, C.elements / C.run);

  KACHEL_DEVICE Row(const RowArguments& arguments, Team<C.lanes>& team, Span span)
      : arguments_(arguments),
        team_(team),
        span_(span),
        body_(body_of(span)),
        held_(body_, first_origin()),
        end_(own_end(), 0) {
    constexpr bool kAlignedBody = C.fit == RowFit::aligned || C.fit == RowFit::ragged;
    if constexpr (!C.streamed && kAlignedBody && C.lanes == kLanes && C.group == 0) prefetch_later_row();
    // Shifted vectors are waited for as they are loaded, so the ends go first there.
    if constexpr (kHasEnds && !kRagged) end_.load(arguments);
    if constexpr (!C.streamed) held_.load(arguments);
    if constexpr (kRagged) end_.load(arguments);
  }

  KACHEL_DEVICE Span span() const { return span_; }
  KACHEL_DEVICE Team<C.lanes>& team() const { return team_; }

  /// Makes the next sweep widen x anew. The compiler would keep the floats, and leave no registers for weights.
  KACHEL_DEVICE void keep_narrow() {
    if constexpr (!C.streamed) held_.keep_narrow();
  }

  /// Calls visit(piece) for each of this thread's pieces.
  template <class Visit>
  KACHEL_DEVICE void sweep(const Visit& visit) {
    if constexpr (C.streamed) {
      const auto step = static_cast<u32>(team_.size() * C.elements);
      KACHEL_NO_UNROLL
      for (u32 origin = first_origin(); origin < static_cast<u32>(body_.length); origin += step) {
        Body piece(body_, static_cast<int>(origin));
        piece.load(arguments_);
        visit(piece);
      }
    } else {
      if constexpr (C.elements > 32) keep_narrow();  // As floats they would take all the registers.
      visit(held_);
    }
    if constexpr (kHasEnds) visit(end_);
  }

  /// Combines term(element) over the span, for the whole team. The order depends on the span's length and fit alone.
  template <class Value, class Term, class Combine>
  KACHEL_DEVICE Value fold(Value neutral, const Term& term, const Combine& combine) {
    return team_.reduce(own_fold(neutral, term, combine), neutral, combine);
  }

  /// The same over this thread's elements alone.
  template <class Value, class Term, class Combine>
  KACHEL_DEVICE Value own_fold(Value neutral, const Term& term, const Combine& combine) {
    Value total = neutral;
    sweep([&](const auto& piece) KACHEL_INLINE_LAMBDA {
      if constexpr (C.streamed) {
        total = combine(total, piece.fold(neutral, term, combine));  // A long chain of sums would lose digits.
      } else {
        total = piece.fold(total, term, combine);
      }
    });
    return total;
  }

  /// Calls visit(row) with the row from which results can be written.
  template <class Visit>
  KACHEL_DEVICE void for_writing(const Visit& visit) {
    if constexpr (C.fit == RowFit::shifted) {
      Row<C.writing()> again(arguments_, team_, span_);
      visit(again);
    } else {
      visit(*this);
    }
  }

  /// Writes function(element) to the output.
  template <class Function>
  KACHEL_DEVICE void write(const Function& function) {
    const auto write_piece = [&](auto& each) KACHEL_INLINE_LAMBDA {
      each.load_rest(arguments_);
      convert_and_store_tile(each.template window<C.out>(arguments_.out), each.map(function));
    };
    for_writing([&](auto& row) KACHEL_INLINE_LAMBDA {
      row.sweep([&](auto& piece) KACHEL_INLINE_LAMBDA { piece.for_each_vector(write_piece); });
    });
  }

 private:
  static constexpr bool kRagged = C.fit == RowFit::ragged;
  static constexpr bool kHasEnds = kRagged || (C.fit == RowFit::shifted && C.lanes == kLanes);
  using Body = Piece<C, kShare, C.fit != RowFit::strided>;
  using End = Piece<C, Distribution{}, false>;

  KACHEL_DEVICE int first_origin() const {
    return static_cast<int>(static_cast<u32>(team_.member()) / C.lanes * (C.lanes * C.elements));
  }

  /// A team makes no loads while it folds and writes, so this prefetch keeps the memory busy.
  KACHEL_DEVICE void prefetch_later_row() const {
    if (arguments_.rows_ahead == 0 || span_.row >= arguments_.x.rows - arguments_.rows_ahead) return;
    const Body later(body_of({span_.row + arguments_.rows_ahead, span_.first, span_.length}), first_origin());
    later.prefetch(arguments_.x);
    if constexpr (C.op == RowOp::add_norm_quantize) later.prefetch(arguments_.residual);
  }

  /// Returns the whole vectors of a ragged span. The loads of weights reach one further on either side.
  KACHEL_DEVICE Span body_of(Span span) const {
    if constexpr (kRagged) {
      const u64 start = bit_cast<u64>(arguments_.x.data) / (bits_of(C.x) / 8) + span.row * arguments_.x.row_stride;
      constexpr int kMargin = C.weighted || C.biased ? C.run : 0;
      const int head = lesser(static_cast<int>((0 - start - span.first) % C.run) + kMargin, span.length);
      return {span.row, span.first + head, greater(span.length - head - kMargin, 0) / C.run * C.run};
    } else if constexpr (C.fit == RowFit::shifted) {
      return {span.row, span.first, span.length / C.run * C.run};
    } else {
      return span;
    }
  }

  /// The team's first threads take one element each of what lies before and after the body.
  KACHEL_DEVICE Span own_end() const {
    static_assert(!kRagged || C.lanes >= 4 * C.run);
    const int member = team_.member();
    if (member >= span_.length - body_.length) return {};
    return {span_.row, span_.first + member + (member < body_.first - span_.first ? 0 : body_.length), 1};
  }

  const RowArguments& arguments_;
  Team<C.lanes>& team_;
  Span span_;
  Span body_;
  Body held_;
  End end_;
};

}  // namespace kachel::detail

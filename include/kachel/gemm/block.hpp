// A Block gives one block of a GEMM its arguments, its tiles, and for each tile the operands' views and feeds.
#pragma once

#include "kachel/gemm/described_arguments.hpp"
#include "kachel/gemm/matrix_feed.hpp"
#include "kachel/gemm/packed_feed.hpp"
#include "kachel/gemm/transposing_feed.hpp"
#include "kachel/tile/descriptor_view.hpp"

namespace kachel::detail {

/// These are the forms of the descriptors that a Config's traits announce. They are those of the oriented() problem, so
/// C's rows are N and its columns M.
struct Forms {
  DescriptorForm a = {};
  DescriptorForm b = {};
  DescriptorForm c = {};
};

/// F is a Fusion.
template <Config C, class F, Forms Of>
struct Block {
  /// A gathering feed reads its indices when it is made, so the wait for the previous kernel must come first.
  static constexpr bool kGathers = Of.a.gathers || Of.b.gathers;

  const GemmArguments& arguments;
  Scheduler<C> scheduler;
  Role<C> role = {};

  template <Side S>
  KACHEL_DEVICE auto feed(const Work& work) const {
    if constexpr (is_packed(C, S)) {
      return PackedFeed<C>(arguments, work, role);
    } else if constexpr (by_tma(C, S)) {
      return TmaFeed<C, S>(arguments, work, role);
    } else if constexpr (operand_of(C, S).path == LoadPath::direct) {
      return TransposingFeed<C, S>(source<S>(work), work, role);
    } else {
      using Prologue = Conditional<S == Side::a, typename F::A, typename F::B>;
      const auto view = source<S>(work);
      return MatrixFeed<C, S, decltype(source<S>(work)), Prologue>(view, arguments, work, role);
    }
  }

  /// Returns a feed for the specialised loop's consumers, which only read the stages.
  template <Side S>
  KACHEL_DEVICE auto stages(const Work& work) const {
    if constexpr (is_packed(C, S)) {
      return feed<S>(work);
    } else {
      return MatrixStages<C, S>(role);
    }
  }

  /// Returns the view of the transposed C.
  template <Access A>
  KACHEL_DEVICE auto sink(const Work& work) const {
    if constexpr (C.traits.c_has_descriptor) {
      return DescriptorView<C.c, Of.c, A>(described(arguments).c_descriptor, work.batch);
    } else {
      return GlobalView<C.c, A>(work.array_of<C.c>(arguments.c));
    }
  }

 private:
  /// Returns the view of an unpacked operand, rows by K.
  template <Side S>
  KACHEL_DEVICE auto source(const Work& work) const {
    constexpr Operand kOperand = operand_of(C, S);
    constexpr Access kAccess{.vector_bytes = static_cast<u8>(C.vector_bytes),
                             .vector_axis = kOperand.contiguous,
                             .guard_rows = kOperand.guard_rows && !gathers_rows(C),
                             .guard_cols = guards_k(C),
                             .buffered = C.unstable.buffers && !gathers_rows(C)};
    if constexpr (has_descriptor(C, S)) {
      constexpr DescriptorForm kForm = S == Side::a ? Of.a : Of.b;
      return DescriptorView<kOperand.type, kForm, kAccess>(
          S == Side::a ? described(arguments).a_descriptor : described(arguments).b_descriptor, work.batch);
    } else {
      const GlobalView<kOperand.type, kAccess> matrix(work.array_of<kOperand.type>(arguments.input(S)));
      return routed<C, Axis::row>(matrix, arguments, work);
    }
  }
};

}  // namespace kachel::detail

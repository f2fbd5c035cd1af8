// Multiplies tiles on the tensor cores.
#pragma once

#include "kachel/tile/async.hpp"

namespace kachel {
namespace detail {

KACHEL_DEVICE bool lies_inside(Coord origin, Coord extent, Coord whole) {
  return origin.row >= 0 && origin.col >= 0 && origin.row + extent.row <= whole.row &&
         origin.col + extent.col <= whole.col;
}

}  // namespace detail

/// wgmma reads this operand from shared memory, from `origin` of a view on. The origin is the calling warpgroup's own:
/// a multiple of the layout's swizzle_width along the view's contiguous axis, and of 8 along the other. A view of a
/// 16-bit type may be contiguous along its rows' axis (MN-major).
template <Type T, Layout L>
class SharedOperand {
  using Panels = detail::Panels<T, L>;

 public:
  static constexpr Type kType = T;
  static constexpr bool kMnMajor = !Panels::kAlongCols;
  static_assert(detail::is_half(T) || !kMnMajor, "wgmma needs K to be contiguous, except for fp16 and bf16");

  KACHEL_DEVICE SharedOperand(const SharedView<T, L>& view, Coord origin) : origin_(origin) {
    KACHEL_EXPECT(view.start.value % (8 * Panels::kLineBytes) == 0 && Panels::in_memory(origin).row % 8 == 0 &&
                      Panels::in_memory(origin).col % Panels::kWidth == 0,
                  "a wgmma operand must start at a whole swizzle pattern");
    // In a cluster, the bits above 18 name the block.
    first_ = ((view.start + offset(origin)).value & 0x3ffffU) / 16;
  }

  /// Whether the view has `extent` rows and columns from the origin on.
  KACHEL_DEVICE bool covers(Coord extent) const {
    return detail::lies_inside(origin_, extent, {L.dims[0].extent, L.dims[1].extent});
  }

  /// Returns wgmma's matrix descriptor for the instruction at `step` from the origin. The hardware applies the swizzle.
  KACHEL_DEVICE detail::u64 descriptor(Coord step) const {
    KACHEL_EXPECT(!kMnMajor || step.row % Panels::kWidth == 0, "an MN-major wgmma must start at a whole panel");
    // The modes are 1 for 128 bytes, 2 for 64 and 3 for 32.
    constexpr detail::u64 kMode = Panels::kLineBytes == 16 ? 0 : 3 - Panels::kLineBytes / 64;
    constexpr u32 kToNextEightLines = 8 * Panels::kLineBytes / 16;
    // One K-major instruction stays inside a swizzled panel. The two offsets change places where an MN-major operand
    // has no swizzle.
    constexpr u32 kToNextPanel = kMnMajor || kMode == 0 ? Panels::kPanelBytes / 16 : 0;
    constexpr bool kExchanged = kMnMajor && kMode == 0;
    constexpr u32 kLeading = kExchanged ? kToNextEightLines : kToNextPanel;
    constexpr detail::u64 kStride = kExchanged ? kToNextPanel : kToNextEightLines;
    return kMode << 62 | kStride << 32 | (first_ + ((kLeading << 16) + offset(step) / 16));
  }

 private:
  static KACHEL_DEVICE int offset(Coord where) {
    const Coord stored = Panels::in_memory(where);
    const u32 panel = static_cast<u32>(stored.col) / Panels::kWidth;
    const u32 in_line = detail::bytes_for<T>(static_cast<u32>(stored.col) % Panels::kWidth);
    return static_cast<int>(panel * Panels::kPanelBytes + stored.row * Panels::kLineBytes + in_line);
  }

  Coord origin_;  ///< Only the simulator reads it.
  u32 first_;
};

/// A sparse() instruction's first operand has the kept values, and a uint8 tile in TiledMma::metadata().
template <class Values, class Metadata>
struct SparseOperand {
  static constexpr Type kType = Values::kType;

  Values values;
  Metadata metadata;
};

namespace detail {

template <class Operand>
inline constexpr bool kIsMnMajor = false;
template <Type T, Layout L>
inline constexpr bool kIsMnMajor<SharedOperand<T, L>> = SharedOperand<T, L>::kMnMajor;

template <Type T, Distribution D>
KACHEL_DEVICE void pin(Tile<T, D>& tile) {
  if constexpr (!kSimulated) {  // The checker would take this for a use.
    KACHEL_UNROLL
    for (int i = 0; i < Tile<T, D>::kWords; ++i) arch::pin(tile.words[i]);
  }
}

/// Returns the A fragment of one instruction, as the function in arch/ takes it.
template <TiledMma M, Type T, Distribution D>
KACHEL_DEVICE const auto* a_operand(const Tile<T, D>& a, int m, int k) {
  static_assert(D == M.a(), "mma needs an A tile in the distribution TiledMma::a()");
  static_assert(is_half(T) || !M.instruction.sparse || M.instruction.kind != Instruction::Kind::warpgroup,
                "wgmma takes a sparse A from registers only for fp16 and bf16: give a SharedOperand");
  constexpr int kWords = M.instruction.a().elements() * bits_of(T) / 32;
  return a.words + (m * M.repeats.k + k) * kWords;
}

template <TiledMma M, class InSharedMemory>
KACHEL_DEVICE u64 a_operand(const InSharedMemory& a, int m, int k) {
  constexpr int kCols = M.instruction.a_cols();
  KACHEL_EXPECT(a.covers({(m + 1) * M.instruction.shape.m, (k + 1) * kCols}),
                "mma reads outside the view of its A operand, which needs M rows and K columns from its origin");
  return a.descriptor({m * M.instruction.shape.m, k * kCols});
}

template <TiledMma M, class Values, class Metadata>
KACHEL_DEVICE auto a_operand(const SparseOperand<Values, Metadata>& a, int m, int k) {
  return a_operand<M>(a.values, m, k);
}

template <TiledMma M, class Dense>
KACHEL_DEVICE u32 metadata_of(const Dense& /*a*/, int /*m*/, int /*k*/) {
  static_assert(!M.instruction.sparse, "a sparse instruction needs a SparseOperand");
  return 0;
}

template <TiledMma M, class Values, Distribution D>
KACHEL_DEVICE u32 metadata_of(const SparseOperand<Values, Tile<Type::uint8, D>>& a, int m, int k) {
  static_assert(M.instruction.sparse && D == M.metadata(),
                "a SparseOperand needs a sparse instruction, and metadata in the distribution TiledMma::metadata()");
  constexpr int kBytes = M.instruction.metadata().elements();
  constexpr int kCovered = M.instruction.metadata_k();
  return a.metadata.template packet<kBytes>((m * M.repeats.k + k) * M.instruction.shape.k / kCovered * kBytes).words[0];
}

template <TiledMma M, Type T, Distribution D>
KACHEL_DEVICE const auto* b_operand(const Tile<T, D>& b, int n, int k) {
  static_assert(D == M.b(), "mma needs a B tile in the distribution TiledMma::b()");
  constexpr int kWords = M.instruction.b().elements() * bits_of(T) / 32;
  return b.words + (n * M.repeats.k + k) * kWords;
}

template <TiledMma M, class InSharedMemory>
KACHEL_DEVICE u64 b_operand(const InSharedMemory& b, int n, int k) {
  KACHEL_EXPECT(b.covers({(n + 1) * M.instruction.shape.n, (k + 1) * M.instruction.shape.k}),
                "mma reads outside the view of its B operand, which needs N rows and K columns from its origin");
  return b.descriptor({n * M.instruction.shape.n, k * M.instruction.shape.k});
}

/// Has the compiler finish computing an operand's registers before the fence, and not between two wgmmas.
template <Type T, Distribution D>
KACHEL_DEVICE Tile<T, D> pinned_copy(const Tile<T, D>& tile) {
  if constexpr (requires { tile.words.watch.lend(); }) tile.words.watch.lend();  // The checker watches it from here.
  Tile<T, D> copy = tile;
  pin(copy);
  return copy;
}

template <class InSharedMemory>
KACHEL_DEVICE InSharedMemory pinned_copy(InSharedMemory operand) {
  return operand;
}

template <class Values, class Metadata>
KACHEL_DEVICE SparseOperand<Values, Metadata> pinned_copy(const SparseOperand<Values, Metadata>& operand) {
  return {pinned_copy(operand.values), pinned_copy(operand.metadata)};
}

/// Issues one instruction whose operands are both in registers.
template <Instruction I, class Sum, class Word>
KACHEL_DEVICE void multiply_registers(Sum* c, const Word* a, const Word* b) {
  if constexpr (I.kind == Instruction::Kind::scalar) {
    KACHEL_UNROLL
    for (int i = 0; i < 4 * I.shape.k; ++i) {
      const int k = i / 4;
      c[i % 4] += a[i % 4 / 2 * I.shape.k + k] * b[i % 2 * I.shape.k + k];
    }
    // AMD's compiler would delay the sums until they are needed, and keep all their operands live until then.
    if constexpr (is_amd(kArch)) {
      KACHEL_UNROLL
      for (int i = 0; i < 4; ++i) c[i] = bit_cast<float>(arch::opaque(bit_cast<int>(c[i])));
    }
  } else if constexpr (is_fp8(I.type)) {
    // This is emulated by two fp16 products. That permutes K, but in the same way for both operands.
    KACHEL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32* rows = a + 2 * half;
      const u32 left[4] = {widen_to_fp16_pair<I.type>({rows[0]}), widen_to_fp16_pair<I.type>({rows[1]}),
                           widen_to_fp16_pair<I.type>({rows[0] >> 16}), widen_to_fp16_pair<I.type>({rows[1] >> 16})};
      const u32 right[2] = {widen_to_fp16_pair<I.b_type>({b[half]}), widen_to_fp16_pair<I.b_type>({b[half] >> 16})};
      arch::warp_mma<Type::fp16>(c, left, right);
    }
  } else if constexpr (I.type == Type::fp32) {
    const u32 left[4] = {bit_cast<u32>(a[0]), bit_cast<u32>(a[1]), bit_cast<u32>(a[2]), bit_cast<u32>(a[3])};
    const u32 right[2] = {bit_cast<u32>(b[0]), bit_cast<u32>(b[1])};
    arch::warp_mma<Type::fp32>(c, left, right);
  } else {
    arch::warp_mma<I.type>(c, a, b);
  }
}

/// Issues the hardware instructions that make up one MFMA or WMMA Instruction.
template <Instruction I, class Sum, class Word>
KACHEL_DEVICE void issue_wave_mma(Sum* c, const Word* a, const Word* b, u32 metadata) {
  static_assert(is_amd(kArch) && (I.kind == Instruction::Kind::mfma) == is_gfx9(kArch),
                "mfma is for gfx942 and gfx950, and wmma for gfx1201: warp_instruction gives the target's own");
  static_assert(kArch == Arch::gfx942 ? !is_fp8(I.type) : !is_fnuz(I.type),
                "gfx942 multiplies FNUZ 8-bit floats, and the other targets OCP ones");
  static_assert(I.kind == Instruction::Kind::mfma || I.type != Type::fp32, "wmma has no fp32: use scalar_fma");
  constexpr WaveMmaForm kForm = hardware_form(kArch, I);
  constexpr int kIssues = I.shape.k / kForm.k;
  constexpr int kWords = 4 / kIssues;
  constexpr int kMetadataBits = 8 * I.metadata().elements() / kIssues;
  KACHEL_UNROLL
  for (int issue = 0; issue < kIssues; ++issue) {
    arch::wave_mma<kForm>(c, a + issue * kWords, b + issue * kWords * (I.sparse ? 2 : 1),
                          (metadata >> (issue * kMetadataBits)) & ((1U << kMetadataBits) - 1));
  }
}

/// Where two instructions share a register of metadata, Selector says which lanes supply it.
template <TiledMma M, int Selector, class A, class B, class Sum>
KACHEL_DEVICE void issue_one(Sum* c, const A& a, const B& b, Shape repeat, bool add) {
  constexpr Instruction kOne = M.instruction;
  const auto left = a_operand<M>(a, repeat.m, repeat.k);
  const auto right = b_operand<M>(b, repeat.n, repeat.k);
  [[maybe_unused]] const u32 metadata = metadata_of<M>(a, repeat.m, repeat.k);
  if constexpr (kOne.kind == Instruction::Kind::warpgroup) {
    constexpr WgmmaForm kForm{kOne.shape.n, A::kType, B::kType, kIsMnMajor<A>, kIsMnMajor<B>, kOne.sparse, Selector};
    arch::warpgroup_mma<kForm>(c, left, right, add, metadata);
  } else if constexpr (kOne.is_amd()) {
    issue_wave_mma<kOne>(c, left, right, metadata);
  } else if constexpr (kOne.sparse) {
    arch::warp_sparse_mma<kOne.type, Selector>(c, left, right, metadata);
  } else {
    multiply_registers<kOne>(c, left, right);
  }
}

template <TiledMma M, Repeats R, class Sums, class A, class B>
KACHEL_DEVICE void issue_mma(Sums& c, const A& a, const B& b, bool add) {
  constexpr int kSums = M.instruction.c().elements();
  constexpr int kOddSelector = M.instruction.sparse && M.instruction.shape.k < M.instruction.metadata_k() ? 1 : 0;
  KACHEL_UNROLL
  for (int k = 0; k < R.count.k; ++k) {
    KACHEL_UNROLL
    for (int i = 0; i < R.count.m * R.count.n; ++i) {
      const Shape repeat{R.first.m + i / R.count.n, R.first.n + i % R.count.n, R.first.k + k};
      if constexpr (kOddSelector != 0) {
        if (repeat.k % 2 == 1) {
          issue_one<M, kOddSelector>(c.words + i * kSums, a, b, repeat, add || k > 0);
          continue;
        }
      }
      issue_one<M, 0>(c.words + i * kSums, a, b, repeat, add || k > 0);
    }
  }
}

}  // namespace detail

/// Computes c = a * b^T + (add ? c : 0). With only some of the repeats, c is the accumulator of only(M, R). An operand
/// is a tile or, for wgmma, one in shared memory. wgmma is asynchronous: until wait_mma or finish_mma, leave c and both
/// operands alone. That goes for the tile that `a` is a copy of, too, as the compiler may give both the same registers.
template <TiledMma M, detail::Repeats R = detail::Repeats{{}, M.repeats}, Type Sum, Distribution D, class A, class B>
KACHEL_DEVICE void mma(Tile<Sum, D>& c, const A& a, const B& b, bool add = true) {
  constexpr bool kAsync = M.instruction.kind == Instruction::Kind::warpgroup;
  static_assert(detail::can_multiply(M.instruction.type, M.instruction.b_type),
                "mma needs fp16, bf16, fp32 or int8 for both operands, or fp8 or bf8 for each");
  static_assert(!kAsync || detail::is_wgmma_width(M.instruction.shape.n),
                "wgmma needs a width of 8, or a multiple of 16 up to 256");
  static_assert(D == detail::only(M, R).c(), "mma needs a C tile in the distribution TiledMma::c()");
  static_assert(Sum == M.instruction.sum_type(), "mma needs a C tile of fp32, or of int32 for int8");
  static_assert(A::kType == M.instruction.type && B::kType == M.instruction.b_type,
                "mma needs operands of the instruction's type");
  if constexpr (kAsync) {
    const A ready = detail::pinned_copy(a);
    detail::arch::warpgroup_fence();
    detail::issue_mma<M, R>(c, ready, b, add);
    detail::arch::warpgroup_commit();
  } else {
    if (!add) c = {};
    detail::issue_mma<M, R>(c, a, b, true);
  }
}

/// Waits until all calls of mma but the newest InFlight have read their operands.
template <TiledMma M, int InFlight>
KACHEL_DEVICE void wait_mma() {
  if constexpr (M.instruction.kind == Instruction::Kind::warpgroup) detail::arch::warpgroup_wait<InFlight>();
}

/// Waits for all calls of mma but the newest InFlight, none of which may accumulate into c. Then c may be read.
template <TiledMma M, int InFlight = 0, Type Sum, Distribution D>
KACHEL_DEVICE void finish_mma(Tile<Sum, D>& c) {
  wait_mma<M, InFlight>();
  if constexpr (M.instruction.kind == Instruction::Kind::warpgroup) detail::pin(c);
}

namespace detail {

/// This is SharedOperand for a packed matrix whose unit is core_matrix_unit. The origin is at whole units.
template <Type T, Distribution Unit, Coord Extent>
class PackedOperand {
  using View = SharedPackedView<T, Unit, Extent>;

 public:
  static constexpr Type kType = T;
  static_assert(Unit == core_matrix_unit(T, Unit.shape().col), "wgmma reads a packed matrix only in core_matrix_unit");

  KACHEL_DEVICE PackedOperand(const View& view, Coord origin)
      : origin_(origin), first_((view.locate(origin).value & 0x3ffffU) / 16) {}

  KACHEL_DEVICE bool covers(Coord extent) const { return lies_inside(origin_, extent, Extent); }

  KACHEL_DEVICE u64 descriptor(Coord step) const {
    constexpr u64 kToNextEightRows = u64{View::kUnits * View::kUnitBytes / 16} << 32;
    constexpr u32 kToNextCoreMatrix = 128 / 16 << 16;
    return kToNextEightRows | (first_ + (kToNextCoreMatrix + View(SharedAddress{}).locate(step).value / 16));
  }

 private:
  Coord origin_;  ///< Only the simulator reads it.
  u32 first_;
};

/// Zeroes c ahead of the first mma.
template <TiledMma M, Type Sum, Distribution D>
KACHEL_DEVICE void clear_for_mma(Tile<Sum, D>& c) {
  c = {};
  if constexpr (M.instruction.kind == Instruction::Kind::warpgroup) pin(c);
}

}  // namespace detail
}  // namespace kachel

// A Config is a GEMM kernel's template argument, the planner's result, the cache key and the text that the command line
// prints. The product is C[M, N] = A[M, K] * B[N, K]^T, with A the activations and B the weight, if there is one.
#pragma once

#include "kachel/core/activation.hpp"
#include "kachel/core/instruction.hpp"

namespace kachel {
namespace detail {

enum class Side : u8 { a, b };

enum class Loop : u8 {
  warp,         ///< Every warp loads and multiplies, in a multistage loop (mma.sync, MFMA, WMMA).
  specialised,  ///< Producer warps load, and consumer warpgroups multiply (warp specialisation, wgmma).
};

/// Says where the scales of a packed weight's groups are applied. Each mode accepts all the weights that those before
/// it accept.
enum class Scaling : u8 {
  early,  ///< dequantize_tile applies them to the codes.
  fine,   ///< dequantize_tile_finely applies them to the codes.
  late,   ///< The codes are widened exactly, and the scales are applied to fp32 partial sums.
};

/// Says how the rows of an experts' product find their expert, and their row of A.
enum class Routing : u8 {
  by_offsets,  ///< A's rows are sorted by expert, as C's are.
  by_order,    ///< Only C's rows are sorted, and an order says which row of A each one takes.
  by_id,       ///< Nothing is sorted. Each row of C has an id, and a tile to itself.
};

/// Says what the epilogue does in the place of storing C.
enum class Tail : u8 {
  none,
  add_norm,  ///< It adds a residual, and starts the RMS norm of that sum.
  qkv,       ///< It normalises and turns the heads of Q and K, and writes those of K and V into a cache.
};

/// A kernel is compiled for these facts of a call, besides its types. Every member is one byte.
struct ProblemTraits {
  Type scale = Type::bf16;    ///< The scales of B's groups are stored in this type.
  u8 scale_group = 128;       ///< This many values along K share a scale: 16, 32, 64 or 128, or 0 without groups.
  u8 scale_rows = 1;          ///< This many rows share a stored scale: 1, 16, 32, 64 or 128.
  bool zeros = false;         ///< B's groups have zero points.
  bool row_scales = false;    ///< B has a scale for each row, which the epilogue applies.
  bool gated = false;         ///< Each slab of B is eight rows of a gate, and the eight rows that they gate.
  bool experts = false;       ///< B is several matrices, and offsets say which rows of A each takes.
  u8 a_scale_group = 0;       ///< This many of A's values along K share a scale: 32, 64 or 128, or 0 for none.
  bool a_row_scales = false;  ///< A has a scale for each row, which the epilogue applies.
  bool a_is_packed = false;   ///< The problem is transposed, so A is the packed weight and has B's groups.
  bool a_k_major = true;      ///< A is contiguous along K, and not along M.
  bool b_k_major = true;
  bool c_row_major = true;
  bool c_in_fours = true;  ///< C's address, stride and contiguous extent are multiples of 4 elements.
  bool bias_along_m = false;
  bool fast_math = false;
  bool grouped = false;  ///< One launch runs several products, each with arguments of its own.
  Activation activation = Activation::none;
  u8 a_inputs = 0;  ///< The caller's function that makes A has this many arguments, or 0 if there is none.
  u8 b_inputs = 0;
  u8 c_inputs = 0;
  bool a_has_descriptor = false;  ///< A is a view through a Descriptor, which TMA cannot follow.
  bool b_has_descriptor = false;
  bool c_has_descriptor = false;
  Routing routing = Routing::by_offsets;
  bool a_has_squares = false;  ///< The epilogue finishes the RMS norm of A, from partial sums of squares.
  Tail tail = Tail::none;
  u8 tail_span = 0;  ///< The tail needs this many neighbouring columns of C in one tile: a head, or a sum of squares.
  u8 a_image_dims = 0;  ///< If it is not 0, A is the patches of such images, which TMA loads in im2col mode.
  u8 b_image_dims = 0;
};

}  // namespace detail

struct Config {
  /// These fields may change or go in any release.
  struct Unstable {
    detail::Loop loop = detail::Loop::warp;
    /// The wave groups exist this many times, each copy with its own range of a stage's K (sliced-K).
    int k_groups = 1;
    bool ping_pong = false;  ///< Each wave group has whole tiles, and runs its epilogue while another multiplies.
    int multicast = 1;       ///< This many blocks along N share a tile of A by TMA multicast.
    int store_buffers = 0;   ///< If it is not 0, the epilogue stores C through this many buffers a wave group.
    int blocks_per_sm = 1;   ///< This occupancy must be possible, which limits registers and shared memory.
    bool stream_k = false;   ///< Partial tiles go into the workspace, and a second launch adds them up.
    bool overlap = true;     ///< It is a programmatic dependent launch. This is not compiled into the kernel.
    bool transposing_loads = true;  ///< An operand that is not K-major takes the target's transposing loads.
    bool buffers = false;           ///< AMD's buffer instructions load and store the operands.
    bool may_spill = false;         ///< The warp loop may need more registers than there are, which is slow.
    detail::Scaling scaling = detail::Scaling::early;
    bool serial_segments = false;  ///< One block sums all the segments of K, one after another.
    /// If it is not 1, K is cut into this many segments at places that no tile changes. Each is summed by itself, and
    /// then their sums in order. This is not compiled into the kernel.
    int segments = 1;
    int wave_tile = 16;  ///< The side of an MFMA is 16 or 32.
  };

  // The facts of the problem come first, and then the planner's choices.
  Arch arch = Arch::sm90;
  Type a = Type::bf16;
  Type b = Type::bf16;
  Type c = Type::bf16;
  detail::ProblemTraits traits = {};
  Shape tile = {16, 64, 128};  ///< M and N are one block's share of C, and K is that of one stage.
  int split_k = 1;             ///< This many blocks split a tile's K. It is not compiled into the kernel.
  bool pad_m = true;           ///< Accesses along M are predicated. If not, the tile must divide the dimension.
  bool pad_n = true;
  bool pad_k = true;
  int stages = 3;
  bool transpose_c = true;  ///< B is the matrix instruction's first operand, so that M can be as small as 8.
  bool persistent = false;  ///< A fixed grid walks the tiles.
  int wave_groups = 4;      ///< This many warps (warpgroups in the specialised loop) lie side by side along N.
  bool async = true;        ///< Unpacked operands are copied straight to shared memory, and not through registers.
  bool preshuffle = true;   ///< B is a packed weight.
  int vector_bytes = 16;    ///< One access to an unpacked operand moves this many bytes.
  bool sparse = false;
  Unstable unstable = {};
};

namespace detail {

template <class T>
KACHEL_CONSTEXPR void exchange(T& a, T& b) {
  const T first = a;
  a = b;
  b = first;
}

KACHEL_CONSTEXPR ProblemTraits transposed(ProblemTraits traits) {
  exchange(traits.a_k_major, traits.b_k_major);
  exchange(traits.a_inputs, traits.b_inputs);
  exchange(traits.a_has_descriptor, traits.b_has_descriptor);
  exchange(traits.a_image_dims, traits.b_image_dims);
  exchange(traits.row_scales, traits.a_row_scales);
  traits.a_is_packed = !traits.a_is_packed;
  traits.c_row_major = !traits.c_row_major;
  traits.bias_along_m = !traits.bias_along_m;
  return traits;
}

/// Returns the Config of the same kernel for the transposed problem, C^T = B * A^T.
KACHEL_CONSTEXPR Config transposed(Config c) {
  exchange(c.a, c.b);
  exchange(c.tile.m, c.tile.n);
  exchange(c.pad_m, c.pad_n);
  c.transpose_c = !c.transpose_c;
  c.traits = transposed(c.traits);
  return c;
}

/// Kernels are written for transpose_c. Without it they run the transposed problem, and get their arguments exchanged.
KACHEL_CONSTEXPR Config oriented(const Config& c) { return c.transpose_c ? c : transposed(c); }

}  // namespace detail
}  // namespace kachel

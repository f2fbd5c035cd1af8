// One value that is a GEMM kernel's template argument, the planner's result, the cache key and the text that the
// command line prints. The product is C[M, N] = A[M, K] * B[N, K]^T, with A the activations and B the weight, if there
// is one.
#pragma once

#include "kachel/core/activation.hpp"
#include "kachel/core/instruction.hpp"

namespace kachel {
namespace detail {

enum class Loop : u8 {
  warp,         ///< every warp loads and multiplies (mma.sync, MFMA, WMMA)
  specialised,  ///< producer warps load, and consumer warpgroups multiply (wgmma)
};

/// How the scales of a packed weight's groups are applied. Each way takes all the weights that those before it take.
enum class Scaling : u8 {
  early,  ///< to the codes, by dequantize_tile
  fine,   ///< to the codes, by dequantize_tile_finely
  late,   ///< to fp32 partial sums, for which the codes are widened exactly
};

/// How AMD's compiler is asked to order the main loop.
enum class Hints : u8 {
  none,
  interleaved,  ///< within a wave, loads go between the products
  in_step,      ///< a block's waves load together, and then multiply together
};

/// What a call settles about its kernel, apart from the types. Every member is one byte.
struct Given {
  Type scale = Type::bf16;    ///< how the scales of B's groups are stored
  u8 scale_group = 128;       ///< values along K that share a stored scale: 16, 32, 64 or 128, or 0 without groups
  u8 scale_rows = 1;          ///< rows that share one: 1, 16, 32, 64 or 128
  bool zeros = false;         ///< B's groups have zero points
  bool row_scales = false;    ///< B has a scale for each row, which the epilogue applies
  bool gated = false;         ///< each slab of B is eight rows of a gate, and the eight that they go with
  bool experts = false;       ///< B is several matrices, and offsets say which rows of A each takes
  u8 a_scale_group = 0;       ///< like scale_group, for A: 32, 64, 128 or 0
  bool a_row_scales = false;  ///< like row_scales
  bool a_is_packed = false;   ///< in the transposed problem, and not B. Then the groups of the two change places too
  bool a_k_major = true;      ///< K is the contiguous dimension, and not M
  bool b_k_major = true;
  bool c_row_major = true;
  bool c_in_fours = true;  ///< C's address, stride and contiguous extent are multiples of 4 elements
  bool bias_along_m = false;
  bool fast_math = false;
  bool grouped = false;  ///< one launch runs several products, each with arguments of its own
  Activation activation = Activation::none;
  u8 a_inputs = 0;  ///< arguments of the caller's function that makes A, or 0 without one
  u8 b_inputs = 0;
  u8 c_inputs = 0;
};

}  // namespace detail

struct Config {
  /// These may change or go in any release.
  struct Unstable {
    detail::Loop loop = detail::Loop::warp;
    int k_groups = 1;             ///< copies of the wave groups, each with its own part of a stage's K
    bool take_turns = false;      ///< each wave group has whole tiles, and writes one while another multiplies
    bool shared_weights = false;  ///< a packed B goes through shared memory, not straight into registers
    int multicast = 1;            ///< blocks along N that fetch a tile of A together
    int store_buffers = 0;        ///< if not 0: C leaves piece by piece, through this many buffers for each wave group
    int blocks_per_sm = 1;        ///< how many must fit, which limits registers and shared memory
    bool stream_k = false;        ///< parts of K meet in the workspace, and a second launch adds them up
    bool overlap = true;          ///< start while the previous kernel still runs. Not part of the compiled kernel
    bool transposing_loads = true;  ///< for an operand that is not K-major, where the target has one for it
    bool buffers = false;           ///< AMD's buffer instructions load and store the operands
    bool may_spill = false;         ///< the warp loop may need more registers than there are, which is slow
    detail::Scaling scaling = detail::Scaling::early;
    detail::Hints hints = detail::Hints::none;
    detail::Given given = {};
    int wave_tile = 16;  ///< the side of an MFMA: 16 or 32
  };

  Arch arch = Arch::sm90;
  Type a = Type::bf16;
  Type b = Type::bf16;
  Type c = Type::bf16;
  Shape tile = {16, 64, 128};  ///< one block's part of C, and the K of one stage
  int split_k = 1;             ///< blocks that share a tile. Not part of the compiled kernel
  bool pad_m = true;           ///< guard that edge. Without the guard, the tile must divide the dimension
  bool pad_n = true;
  bool pad_k = true;
  int stages = 3;
  bool transpose_c = true;  ///< B is the matrix instruction's first operand, so that M can be as small as 8
  bool persistent = false;  ///< a fixed grid walks the tiles
  int wave_groups = 4;      ///< warps (or warpgroups, in the specialised loop) that lie side by side along N
  bool async = true;        ///< unpacked operands are copied straight to shared memory, and not through registers
  bool preshuffle = true;   ///< B is packed in fragment order
  int vector_bytes = 16;    ///< of one access to an unpacked operand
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

KACHEL_CONSTEXPR Given transposed(Given given) {
  exchange(given.a_k_major, given.b_k_major);
  exchange(given.a_inputs, given.b_inputs);
  exchange(given.row_scales, given.a_row_scales);
  given.a_is_packed = !given.a_is_packed;
  given.c_row_major = !given.c_row_major;
  given.bias_along_m = !given.bias_along_m;
  return given;
}

/// The Config of the same kernel for the transposed problem, C^T = B * A^T.
KACHEL_CONSTEXPR Config transposed(Config c) {
  exchange(c.a, c.b);
  exchange(c.tile.m, c.tile.n);
  exchange(c.pad_m, c.pad_n);
  c.transpose_c = !c.transpose_c;
  c.unstable.given = transposed(c.unstable.given);
  return c;
}

/// Kernels are written for transpose_c. Without it they run the transposed problem, and get their arguments exchanged.
KACHEL_CONSTEXPR Config oriented(const Config& c) { return c.transpose_c ? c : transposed(c); }

}  // namespace detail
}  // namespace kachel

// What the kernels of rope, append_kv and merge_attention are compiled for, and what they learn at run time.
#pragma once

#include "kachel/core/array.hpp"
#include "kachel/core/descriptor.hpp"
#include "kachel/core/head_array.hpp"

namespace kachel::detail {

/// Deals out the tokens of a batch, and the work within each, to the threads of a grid.
struct TokenGrid {
  int first_token = 0;  ///< A launch counts its threads in 31 bits, so a very large call takes several.
  int tokens = 0;       ///< This launch has so many.
  Divisor sequence = {};
  Divisor groups = {};  ///< A token has so many groups of heads.
  Divisor runs = {};    ///< A group has so many threads, each with its own columns.
};

struct RopeConfig {
  Type type = Type::bf16;
  Type table = Type::fp32;
  bool interleaved = false;
  u8 vector = kHeadRun;  ///< One access may move so many elements of x and out.
  u8 table_vector = kHeadRun;
  u8 heads = 2;  ///< A thread turns so many heads by the same angles.
  u16 threads = 128;
};

struct RopeArguments {
  TokenGrid grid;
  HeadArray x;
  HeadArray out;
  StridedArray cos;
  StridedArray sin;
  StridedArray positions;  ///< It is [batch, sequence], and has no data if a token's place is its position.
  int heads = 0;
  int cols = 0;
  int turning_runs = 0;  ///< So many threads of a group turn values, and the others copy the rest of the head.
};

struct AppendKvConfig {
  static constexpr int kRows = 8;  ///< A block takes so many rows of k and v.
  static constexpr int kThreadsInRow = 32;
  static constexpr int kThreads = kRows * kThreadsInRow;
  static constexpr int kSharedBytes = 1024;

  Type type = Type::bf16;
  Type cache = Type::bf16;
  u8 vector = kHeadRun;
  bool dense_slots = true;
  u8 heads = 2;  ///< A thread moves a run of so many heads.
};

/// The keys or the values.
struct AppendedRows {
  HeadArray rows;
  HeadArray cache;
  StridedArray scales;  ///< It is [heads, 1], or empty if the scale is 1.
  int cols = 0;
};

struct AppendKvArguments {
  AppendedRows k;
  AppendedRows v;
  StridedArray slots;  ///< It is [1, rows].
  Divisor page_size;
  Divisor runs;    ///< The wider of the two heads has so many.
  Divisor pieces;  ///< So many blocks share the same rows.
  int pages = 0;
  int heads = 0;
};

inline constexpr int kMostMergedParts = 32;

struct MergeConfig {
  Type type = Type::bf16;
  Type out = Type::bf16;
  u8 vector = kHeadRun;
  u8 arrays = 1;      ///< The arguments have room for so many parts. With 1, all parts are stacked in the first.
  u16 in_flight = 2;  ///< A thread loads so many parts before it adds them.
  u16 threads = 128;
};

/// A result of attention, and its log-sum-exp as an array with one column.
struct AttentionPart {
  HeadArray out;
  HeadArray lse;
};

/// A kernel's arguments are the start of the host's, which have room for the most parts.
template <int Arrays = kMostMergedParts>
struct MergeArguments {
  TokenGrid grid;
  int cols = 0;
  int count = 0;
  i64 out_step = 0;  ///< These two count the elements from one stacked part to the next.
  i64 lse_step = 0;
  AttentionPart merged;
  AttentionPart parts[Arrays];
};

}  // namespace kachel::detail

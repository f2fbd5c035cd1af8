// What an attention kernel learns at run time.
#pragma once

#include "kachel/core/hardware.hpp"
#include "kachel/ops/kv_cache/arguments.hpp"

namespace kachel::detail {

/// A sequence has at most so many queries and keys, so that an int holds any sum of three such counts.
inline constexpr int kLongestSequence = 1 << 29;

struct DropoutArguments {
  u32 threshold = 0;  ///< A weight is dropped if its random word is below this.
  float factor = 1;   ///< The others are multiplied by this.
  u64 seed = 0;
  StridedArray seed_words;  ///< These are up to two int32 on the device, the low one first, which add to the seed.
};

/// The grid's last blocks share out a prefetch of bytes that a later kernel will read.
struct PrefetchArguments {
  static constexpr int kPieceBytes = 32768;

  const char* first = nullptr;
  int pieces = 0;
  int first_block = 0;
  int blocks = 1;
};

/// An array that the call lacks has no columns. Packed arrays have an outer stride of 0.
struct AttentionArguments {
  StridedArray query_ends;   ///< This is cu_seqlens_q, as one row.
  StridedArray key_ends;     ///< This is cu_seqlens_k.
  StridedArray key_lengths;  ///< This is seqlens_k.
  StridedArray table;
  int sequences = 0;
  int query_rows = 0;  ///< q has so many for each sequence, or for all of them if they are packed.
  int key_rows = 0;    ///< This is the same for k. With a table it counts the places in a sequence's pages.
  int pages = 0;       ///< This is k's outer extent, or without a table the number of sequences.
  Divisor page_size = {};
  int head_size = 0;
  int value_size = 0;

  int group = 1;            ///< So many heads share a head of k and v.
  int chunk_heads = 1;      ///< A job takes so many of those, which are called a chunk.
  Divisor tile_heads = {};  ///< A tile has so many heads side by side: the whole chunk, or one after the other.
  Divisor tile_queries = {};
  Divisor chunks_in_group = {};
  Divisor chunks = {};
  Divisor splits = {};
  Divisor cluster = {};
  bool paired = false;  ///< A block takes tiles in pairs, one from each end of a sequence.

  bool bottom_right = true;
  int left = kLongestSequence;
  int right = kLongestSequence;
  float scale = 1;
  float soft_cap = 0;

  HeadArray q;
  HeadArray k;
  HeadArray v;
  HeadArray out;
  HeadArray lse;
  /// If it is not 0, `out` and `lse` are the first of several partial results in fp32, which lie so far apart.
  i64 out_step = 0;
  i64 lse_step = 0;

  StridedArray sinks;  ///< This and the next three have a column for each head.
  StridedArray slopes;
  StridedArray k_scales;
  StridedArray v_scales;
  HeadArray bias;
  int bias_rows = 0;
  int bias_cols = 0;
  DropoutArguments dropout;
  PrefetchArguments prefetch;

  /// Otherwise a job follows from the sizes alone, and can be worked out while the previous kernel still runs.
  KACHEL_CONSTEXPR bool has_lengths() const { return query_ends.cols > 0 || key_ends.cols > 0 || key_lengths.cols > 0; }
};

/// The maps of k and v have the dimensions [sequence, head, start, key, column], where key j of start i is row i + j.
/// That dimension is one tile long, so a negative coordinate in it cuts a tile off before any row.
struct MappedAttentionArguments {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  AttentionArguments call;
};

}  // namespace kachel::detail

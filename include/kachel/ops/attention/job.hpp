// A job is one tile of rows with its share of the keys. This file finds a job from its number, and a row in its job.
#pragma once

#include "kachel/ops/attention/arguments.hpp"
#include "kachel/ops/attention/config.hpp"
#include "kachel/pipeline/ragged_tiles.hpp"

namespace kachel::detail {

/// Steps go down from `top`, so that the causal diagonal lies in the first ones whatever the two lengths are.
struct alignas(16) AttentionJob {
  int steps = 0;  ///< It is 0 if there is no job. Rows that see no key get one step, all of which is masked.
  int top = 0;
  int open_first = 0;  ///< All rows see the keys of this range, so a step inside it needs no mask.
  int open_end = 0;

  int first = 0;  ///< Some row sees each key of this range.
  int end = 0;
  int lower = 0;  ///< The first query sees the keys from here up to before `upper`. Each later one's are one higher.
  int upper = 0;

  int used_first = 0;  ///< Some query of the sequence sees each key of this range. Any other may hold NaN.
  int used_end = 0;
  int key_row = 0;  ///< The sequence's first key lies in this row of k.
  int kv_head = 0;

  int sequence = 0;
  int head = 0;
  int heads = 0;
  int split = 0;

  int query = 0;
  int queries = 0;
  int query_row = 0;  ///< The sequence's first query lies in this row of q.
  int offset = 0;     ///< Query i is aligned with key i + offset.
};
static_assert(sizeof(AttentionJob) == AttentionResources::kJobBytes);

KACHEL_DEVICE int clamped(int value, int least, int most) { return lesser(greater(value, least), most); }

KACHEL_DEVICE int index_in(const StridedArray& indices, Coord where) {
  return static_cast<int>(load_element(GlobalView<Type::int32>(indices), where).code(0));
}

/// Applies seqlens_k to a sequence that has room for so many keys.
KACHEL_DEVICE int length_of(const AttentionArguments& a, const AttentionJob& job, int room) {
  return a.key_lengths.cols > 0 ? clamped(index_in(a.key_lengths, {0, job.sequence}), 0, room) : room;
}

/// The unit of scheduling is a tile, or a pair of tiles, of one chunk of heads. A run is the units of sequences of one
/// length: all of them, or one if they are packed.
struct UnitRun {
  int first_unit = 0;
  int units_in_chunk = 1;
  int sequence = 0;  ///< It is -1 for packed rows that belong to no sequence.
  int first_row = 0;
  int rows = 0;
};

/// A whole warp constructs it and calls run_of(). Whatever the lengths hold, a job lies within the arrays.
template <AttentionConfig C>
class AttentionJobs {
 public:
  KACHEL_DEVICE explicit AttentionJobs(const AttentionArguments& arguments)
      : a_(arguments), packed_(a_.query_ends, a_.query_rows, a_.tile_queries.value * (a_.paired ? 2 : 1)) {
    if (is_packed()) packed_.scan();
  }

  KACHEL_DEVICE int units() const {
    const int trailing = units_of(a_.query_rows - packed_.end_of_rows());
    return (is_packed() ? packed_.count() + trailing : a_.sequences * trailing) * a_.chunks.value;
  }

  KACHEL_DEVICE UnitRun run_of(int unit) const {
    if (!is_packed()) return {0, units_of(a_.query_rows), 0, 0, a_.query_rows};
    const int rest = a_.query_rows - packed_.end_of_rows();
    const int tile = a_.chunks.quotient(unit);
    UnitRun run{packed_.count() * a_.chunks.value, units_of(rest), -1, packed_.end_of_rows(), rest};
    packed_.look_up(tile, [&](int segment, int first, int rows, int index) KACHEL_INLINE_LAMBDA {
      run = {(tile - index) * a_.chunks.value, units_of(rows), segment - 1, first, rows};
    });
    return run;
  }

  /// A unit's tiles are counted from where causal ones take longest: the sequence's end, or in the transposed problem
  /// its start. The second of a pair is as far from the other end. The middle tile has no second, and that job has no
  /// queries.
  KACHEL_DEVICE AttentionJob job_without_keys(const UnitRun& run, int unit, bool second, int split) const {
    const auto in_run = static_cast<u32>(unit - run.first_unit);
    const auto chunk = static_cast<int>(in_run / run.units_in_chunk);
    const auto index = static_cast<int>(in_run % run.units_in_chunk);
    const int mirrored = tiles_of(run.rows) - 1 - index;
    AttentionJob job;
    if (second && mirrored == index) return job;
    const int end_of_queries = run.rows - (second ? mirrored : index) * a_.tile_queries.value;
    job.query = greater(end_of_queries - a_.tile_queries.value, 0);
    job.queries = end_of_queries - job.query;
    if constexpr (C.is_transposed()) job.query = run.rows - end_of_queries;
    job.query_row = run.first_row;
    job.split = split;
    find_heads(job, run, chunk);
    return job;
  }

  KACHEL_DEVICE void add_keys(AttentionJob& job, const UnitRun& run) const {
    const int queries = C.is_transposed() ? length_of(a_, job, run.rows) : run.rows;
    find_visible_keys(job, queries, find_keys(job, run.sequence >= 0 && (!C.is_transposed() || job.query < queries)));
    find_steps(job);
  }

 private:
  KACHEL_DEVICE bool is_packed() const { return a_.query_ends.cols > 0; }
  static KACHEL_DEVICE int steps_for(int keys) {
    return static_cast<int>(static_cast<u32>(keys + C.keys - 1) / C.keys);
  }
  KACHEL_DEVICE int tiles_of(int rows) const { return a_.tile_queries.quotient(rows - 1) + 1; }
  KACHEL_DEVICE int units_of(int rows) const { return a_.paired ? (tiles_of(rows) + 1) / 2 : tiles_of(rows); }

  KACHEL_DEVICE void find_heads(AttentionJob& job, const UnitRun& run, int chunk_in_run) const {
    const int later = a_.chunks.quotient(chunk_in_run);
    const int chunk = chunk_in_run - later * a_.chunks.value;
    job.sequence = greater(run.sequence, 0) + later;
    job.kv_head = a_.chunks_in_group.quotient(chunk);
    const int in_group = (chunk - job.kv_head * a_.chunks_in_group.value) * a_.chunk_heads;
    job.head = job.kv_head * a_.group + in_group;
    job.heads = lesser(a_.chunk_heads, a_.group - in_group);
  }

  /// Returns how many keys the sequence has.
  KACHEL_DEVICE int find_keys(AttentionJob& job, bool exists) const {
    int length = a_.key_rows;
    if (a_.key_ends.cols > 0) {
      job.key_row = clamped(index_in(a_.key_ends, {0, job.sequence}), 0, a_.key_rows);
      length = clamped(index_in(a_.key_ends, {0, job.sequence + 1}), job.key_row, a_.key_rows) - job.key_row;
    }
    if constexpr (!C.is_transposed()) length = length_of(a_, job, length);
    return exists ? length : 0;
  }

  KACHEL_DEVICE void find_visible_keys(AttentionJob& job, int queries, int keys) const {
    job.offset = a_.bottom_right ? keys - queries : 0;
    const int lowest = job.offset - a_.left;
    const int highest = job.offset + a_.right;
    job.used_end = clamped(highest + queries, 0, keys);
    job.used_first = clamped(lowest, 0, job.used_end);
    job.lower = clamped(lowest + job.query, -C.rows, keys);
    job.upper = clamped(highest + job.query + 1, -C.rows, keys);
    job.end = clamped(job.upper + job.queries - 1, job.used_first, job.used_end);
    job.first = clamped(job.lower, job.used_first, job.end);
  }

  KACHEL_DEVICE void find_steps(AttentionJob& job) const {
    const int top = C.invariant ? steps_for(job.end) * C.keys : job.end;
    const int steps = steps_for(top - job.first);
    const int share = a_.splits.quotient(steps - 1) + 1;
    const int before = lesser(job.split * share, steps);
    job.steps = clamped(steps - before, 1, greater(share, 1));
    job.top = greater(top - before * C.keys, job.first);
    job.end = lesser(job.end, job.top);
    job.open_first = greater(job.lower + job.queries - 1, job.first);
    job.open_end = lesser(job.upper, job.end);
  }

  const AttentionArguments& a_;
  RaggedTiles<int> packed_;
};

/// The compiler would branch around the address's arithmetic, which costs more than it saves.
KACHEL_DEVICE char* address_if(bool exists, char* address) {
  return bit_cast<char*>(bit_cast<u64>(address) & (exists ? ~u64{0} : 0));
}

/// One row of a tile. A query's heads lie side by side.
struct TileRow {
  int query;  ///< It counts from the job's first.
  int head;
  bool exists;

  KACHEL_DEVICE TileRow(const AttentionArguments& a, const AttentionJob& job, int row)
      : query(a.tile_heads.quotient(row)),
        head(job.head + row - query * a.tile_heads.value),
        exists(query < job.queries && head - job.head < job.heads) {}

  /// Returns the row's address in q or in a result, or null. `extra` counts elements.
  template <Type T>
  KACHEL_DEVICE char* in(const HeadArray& array, const AttentionJob& job, i64 extra = 0) const {
    const i64 offset = job.sequence * array.outer_stride + (job.query_row + job.query + query) * array.inner_stride +
                       head * array.head_stride + extra;
    return address_if(exists, static_cast<char*>(array.data) + bytes_for<T>(offset));
  }
};

/// One key of a job, with its value. It starts to read the table when it is made, and waits for that in in().
class KeyRow {
 public:
  KeyRow() = default;

  KACHEL_DEVICE KeyRow(const AttentionArguments& a, const AttentionJob& job, int key)
      : page_(job.sequence), row_(job.key_row + key) {
    const bool is_seen = key >= job.first && key < job.end;
    if (a.table.cols > 0) {
      const int entry = a.page_size.quotient(key);
      page_ = index_in(a.table, {job.sequence, is_seen ? entry : -1});
      row_ = key - entry * a.page_size.value;
    }
    if (!is_seen) row_ = -1;
  }

  /// Returns its address in k or v. That is null if no row sees the key, or if its page is out of range.
  template <Type T>
  KACHEL_DEVICE char* in(const HeadArray& array, const AttentionArguments& a, const AttentionJob& job) const {
    const i64 offset = page_ * array.outer_stride + row_ * array.inner_stride + job.kv_head * array.head_stride;
    return address_if(row_ >= 0 && below(page_, a.pages), static_cast<char*>(array.data) + bytes_for<T>(offset));
  }

 private:
  int page_ = 0;
  int row_ = -1;
};

}  // namespace kachel::detail

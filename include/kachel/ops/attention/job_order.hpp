// The order in which the blocks of a persistent grid take attention's jobs.
#pragma once

#include "kachel/ops/attention/job.hpp"

namespace kachel::detail {

/// Units follow each other head by head, so blocks that run together find the same keys in the L2. Under a causal mask
/// all pairs of a sequence take equally long, and they are dealt out in rounds. A last, partial round would leave
/// blocks idle for a whole pair. So it and the round before are the tail, whose tiles are sorted by their length and
/// dealt out back and forth.
template <AttentionConfig C>
class JobOrder {
 public:
  KACHEL_DEVICE explicit JobOrder(const AttentionArguments& arguments)
      : a_(arguments), jobs_(arguments), units_(jobs_.units()), rounds_(greater(units_ / block_count() - 1, 0)) {}

  /// The whole warp calls it, and each lane may ask for another turn. A turn may be idle, and its job then has no
  /// queries. After the last turn, a job has queries and no steps.
  KACHEL_DEVICE AttentionJob at(int turn) const {
    const Pick pick = !a_.paired ? single(turn) : turn < 2 * rounds_ ? in_round(turn) : in_tail(turn - 2 * rounds_);
    const UnitRun run = jobs_.run_of(lesser(pick.unit, units_ - 1));
    if (pick.unit >= units_) return {.queries = 1};
    AttentionJob job =
        jobs_.job_without_keys(run, pick.sorted ? by_length(run, pick.unit) : pick.unit, pick.second, pick.split);
    if (job.queries > 0) jobs_.add_keys(job, run);
    return job;
  }

 private:
  struct Pick {
    int unit = 0;
    int split = 0;
    bool second = false;
    bool sorted = false;
  };

  static KACHEL_DEVICE int back_and_forth(int turn) {
    return turn * block_count() + (turn % 2 == 0 ? block_index() : block_count() - 1 - block_index());
  }

  KACHEL_DEVICE Pick single(int turn) const {
    const int index = back_and_forth(turn);
    const int unit = a_.splits.quotient(index);
    return {unit, index - unit * a_.splits.value};
  }

  /// The blocks rotate, so that the lone middle tiles do not always go to the same ones.
  static KACHEL_DEVICE Pick in_round(int turn) {
    const int round = turn / 2;
    return {.unit = round * block_count() + (block_index() + round) % block_count(), .second = turn % 2 == 1};
  }

  KACHEL_DEVICE int tail_start() const { return rounds_ * block_count(); }

  KACHEL_DEVICE Pick in_tail(int turn) const {
    const int pairs = units_ - tail_start();
    const int index = back_and_forth(turn);
    if (index >= 2 * pairs) return {units_};
    const bool second = index >= pairs;
    return {.unit = tail_start() + (second ? 2 * pairs - 1 - index : index), .second = second, .sorted = true};
  }

  /// Renumbers the units that a run has in the tail, so that those with the longest first tiles come first. The tail
  /// may start inside a chunk, which then lacks its longest.
  KACHEL_DEVICE int by_length(const UnitRun& run, int unit) const {
    const int each = run.units_in_chunk;
    const int start = greater(tail_start(), run.first_unit);
    const int end = a_.query_ends.cols > 0 ? run.first_unit + each * a_.chunks.value : units_;
    const int whole = (end - start) / each;
    const int lacking = each - (end - start - whole * each);
    const bool is_late = unit - start >= lacking * whole;
    const int chunks = is_late ? whole + 1 : whole;
    const int rank = unit - start + (is_late ? lacking : 0);
    return end - (chunks - rank % chunks) * each + rank / chunks;
  }

  const AttentionArguments& a_;
  AttentionJobs<C> jobs_;
  int units_;
  int rounds_;
};

}  // namespace kachel::detail

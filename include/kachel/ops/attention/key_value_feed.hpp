// The feed of the warp loop.
#pragma once

#include "kachel/ops/attention/job.hpp"
#include "kachel/ops/attention/row_copy.hpp"
#include "kachel/ops/attention/stages.hpp"
#include "kachel/pipeline/multistage.hpp"

namespace kachel::detail {

/// Brings the keys and the values of one step after another. It looks their pages up a step ahead.
template <AttentionConfig C>
class KeyValueFeed : public Feed {
 public:
  static constexpr AttentionResources kResources{C, kArch};
  static constexpr Multistage kLoop{
      .async = kResources.path == CopyPath::async, .stages = C.stages, .threads = kResources.threads};

  KACHEL_DEVICE KeyValueFeed(const AttentionArguments& arguments, const AttentionJob& job, int warp)
      : a_(arguments), job_(job), first_row_(warp * kRows), key_(job.top + first_row_ + KeyCopy::own_row()) {
    look_ahead();
  }

  KACHEL_DEVICE void fetch(int slot) {
    char* const key = next_.in<C.cache_type>(a_.k, a_, job_);
    char* const value = next_.in<C.cache_type>(a_.v, a_, job_);
    look_ahead();
    keys_.fetch(keys(slot), first_row_, {key, a_.head_size, a_.k.col_stride});
    values_.fetch(values(slot), first_row_, {value, a_.value_size, a_.v.col_stride});
  }

  KACHEL_DEVICE void deliver(int slot) const {
    keys_.deliver(keys(slot), first_row_);
    values_.deliver(values(slot), first_row_);
  }

  static KACHEL_DEVICE auto keys(int slot) { return stage_at<typename Stages::Keys, kResources.keys>(slot); }
  static KACHEL_DEVICE auto values(int slot) { return stage_at<typename Stages::Values, kResources.values>(slot); }

 private:
  using Stages = AttentionStages<C>;
  static constexpr int kRows = C.keys / (kResources.threads / kLanes);
  using KeyCopy = RowCopy<C.cache_type, typename Stages::Keys, kRows, kResources.key_width, kResources.path, C.aligned>;
  using ValueCopy =
      RowCopy<C.cache_type, typename Stages::Values, kRows, kResources.value_width, kResources.path, C.aligned>;

  KACHEL_DEVICE void look_ahead() {
    key_ -= C.keys;
    next_ = KeyRow(a_, job_, key_);
  }

  const AttentionArguments& a_;
  const AttentionJob& job_;
  int first_row_;
  int key_;
  KeyRow next_;
  KeyCopy keys_;
  ValueCopy values_;
};

}  // namespace kachel::detail

// Unfinished operations that are committed in groups and waited for by a count: cp.async, TMA stores and wgmma.
#pragma once

#include <cstdint>
#include <vector>

namespace kachel::detail::sim {

template <class Operation>
class GroupQueue {
 public:
  void add(const Operation& operation) { entries_.push_back({operation, committed_}); }

  /// A group may be empty, and counts all the same.
  void commit() { ++committed_; }

  bool empty() const { return entries_.empty(); }
  const Operation& oldest() const { return entries_.front().operation; }

  /// Operations are numbered from 0 as they are added. Only those from finished() on can be looked at.
  std::size_t finished() const { return finished_; }
  std::size_t added() const { return finished_ + entries_.size(); }
  const Operation& operator[](std::size_t number) const { return entries_[number - finished_].operation; }

  /// Whether a wait that leaves the newest `in_flight` groups has anything to finish.
  bool has_due(int in_flight) const { return !empty() && is_due(entries_.front(), in_flight); }

  /// Oldest first. No wait covers an operation that has not been committed.
  template <class Finish>
  void finish_due(int in_flight, const Finish& finish) {
    auto entry = entries_.begin();
    for (; entry != entries_.end() && is_due(*entry, in_flight); ++entry) finish(entry->operation);
    finished_ += static_cast<std::size_t>(entry - entries_.begin());
    entries_.erase(entries_.begin(), entry);
  }

  void clear() {
    entries_.clear();
    finished_ = 0;
  }

 private:
  struct Entry {
    Operation operation;
    std::int64_t group = 0;
  };

  bool is_due(const Entry& entry, int in_flight) const { return entry.group < committed_ - in_flight; }

  std::vector<Entry> entries_;
  std::size_t finished_ = 0;
  std::int64_t committed_ = 0;
};

}  // namespace kachel::detail::sim

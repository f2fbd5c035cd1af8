// One query's scores in fp64, on which the references of both passes stand.
#pragma once

#include "ops/attention/inputs.hpp"

namespace kachel::detail::op {

inline constexpr double kNoScore = -std::numeric_limits<double>::infinity();

/// Says whose offsets cut their array into sequences, so that one below the one before it counts as that one. The other
/// side's are only clamped. That matters where the offsets are not in order.
enum class TiledSide : u8 { queries, keys };

struct ExactSequence {
  struct Span {
    std::int64_t first = 0;
    std::int64_t count = 0;
  };

  std::int64_t number = 0;
  Span queries = {};
  Span keys = {};

  static ExactSequence numbered(const AttentionInputs& call, std::int64_t number, TiledSide side);
  /// Finds that of a row of q or of k, and the row's place in it. A packed row may have none.
  static std::optional<std::pair<ExactSequence, std::int64_t>> of_row(const AttentionInputs& call, const Extents& index,
                                                                      TiledSide side);
};

/// One query of one head, and the keys of its sequence.
class ExactQuery {
 public:
  ExactQuery(const AttentionInputs& call, const ExactSequence& sequence, std::int64_t query, std::int64_t head);

  /// It sees the keys from first() up to before end().
  std::int64_t first() const { return std::max<std::int64_t>(aligned_ - call_.left(), 0); }
  std::int64_t end() const { return std::min(aligned_ + call_.right() + 1, sequence_.keys.count); }
  const Extents& index() const { return index_; }
  const std::vector<double>& values() const { return values_; }
  std::vector<double> key_at(std::int64_t key) const { return cached(call_.k, call_.k_scale, key); }
  std::vector<double> value_at(std::int64_t key) const { return cached(call_.v, call_.v_scale, key); }

  struct Score {
    Expected score;
    double slope = 1;  ///< This is the derivative of the soft cap.
  };
  Score score_of(std::int64_t key) const;

  /// Returns what dropout multiplies the key's weight by.
  double kept(std::int64_t key) const;

 private:
  std::vector<double> cached(const Array& cache, const Array& scales, std::int64_t key) const;
  double bias_of(std::int64_t key) const;

  const AttentionInputs& call_;
  ExactSequence sequence_;
  std::int64_t query_;
  std::int64_t head_;
  std::int64_t aligned_;
  Extents index_;
  std::vector<double> values_;
};

inline double sink_of(const AttentionInputs& call, std::int64_t head) {
  return call.sinks ? element_at(call.sinks, {head}) : kNoScore;
}

/// Rounding to q's type changes a number by at most so much of itself.
inline double rounding_of(const AttentionInputs& call) { return call.q.type == Type::bf16 ? 0x1p-8 : 0x1p-11; }

}  // namespace kachel::detail::op

#include "ops/weight/reorder.hpp"

#include <algorithm>
#include <cstring>

#include "kachel/core/spread_fp4.hpp"

namespace kachel::detail {
namespace {

/// Finds the elements of one part.
class PartOrder {
 public:
  PartOrder(const WeightPlan& plan, int part)
      : form_(plan.packing.form(static_cast<Part>(part))),
        array_(plan.parts.at(part)),
        start_(plan.offsets.parts.at(part)),
        unit_(form_.unit.shape()) {
    const Digits order = storage_order(form_.unit);
    for (int i = 0; i < unit_.row * unit_.col; ++i) indices_.push_back(order.index_at({i / unit_.col, i % unit_.col}));
  }

  Coord shape() const { return {array_.slabs * unit_.row, array_.units * unit_.col}; }
  int bits() const { return bits_of(form_.type); }

  std::size_t first_bit(int row, int col) const {
    const std::size_t unit = (static_cast<std::size_t>(row / unit_.row) * array_.units) + (col / unit_.col);
    const std::size_t index = indices_[(row % unit_.row * unit_.col) + (col % unit_.col)];
    return (8 * (start_ + (unit * unit_bytes_))) + (index * bits());
  }

 private:
  PackedForm form_;
  PackedArray array_;
  std::size_t start_;
  Coord unit_;
  std::size_t unit_bytes_ = form_.bytes();
  std::vector<int> indices_;
};

void reorder_part(const std::vector<char>& memory, const PartOrder& from, std::vector<char>& result,
                  const PartOrder& to) {
  const Coord shape = to.shape();
  for (int row = 0; row < shape.row; ++row) {
    for (int col = 0; col < shape.col; ++col) {
      const std::size_t source = from.first_bit(row, col);
      const std::size_t target = to.first_bit(row, col);
      if (to.bits() >= 8) {
        std::memcpy(&result[target / 8], &memory[source / 8], to.bits() / 8);
      } else {
        result[target / 8] =
            static_cast<char>(result[target / 8] | ((memory[source / 8] >> (source % 8)) & 0xf) << (target % 8));
      }
    }
  }
}

/// The reordering moves whole nibbles, so spread fp4 must be gathered before it and spread again afterwards.
void change_fp4_words(std::vector<char>& memory, const WeightPlan& plan, u32 (*change)(u32)) {
  if (plan.packing.codes != Type::fp4) return;
  const auto codes = static_cast<int>(Part::codes);
  const PackedArray& array = plan.parts.at(codes);
  const std::size_t bytes = std::size_t{1} * array.slabs * array.units * plan.packing.form(Part::codes).bytes();
  for (std::size_t at = plan.offsets.parts.at(codes), end = at + bytes; at < end; at += sizeof(u32)) {
    u32 word = 0;
    std::memcpy(&word, &memory[at], sizeof(word));
    word = change(word);
    std::memcpy(&memory[at], &word, sizeof(word));
  }
}

}  // namespace

std::vector<char> reordered(std::vector<char> memory, const WeightPlan& from, const WeightPlan& to) {
  std::vector<char> result(to.offsets.end);
  change_fp4_words(memory, from, gather_fp4);
  for (int part = 0; part < kPartCount; ++part) reorder_part(memory, {from, part}, result, {to, part});
  change_fp4_words(result, to, spread_fp4);
  // The arrays behind the parts are in plain order.
  std::ranges::copy(std::span(memory).subspan(from.offsets.row_scales),
                    std::span(result).subspan(to.offsets.row_scales).begin());
  return result;
}

}  // namespace kachel::detail

// Finds a tile's expert from offsets or ids that only the device knows.
#pragma once

#include "kachel/core/descriptor.hpp"
#include "kachel/pipeline/ragged_tiles.hpp"

namespace kachel::detail {

struct ExpertRows {
  int expert = 0;
  int first = 0;
  int count = 0;  ///< It is 0 for a tile that no expert needs.
};

/// A whole warp makes every call. Whatever the offsets hold, the results lie within `rows`.
template <int TileRows>
class ExpertTiles : public RaggedTiles<Constant<TileRows>> {
 public:
  KACHEL_DEVICE ExpertTiles(const StridedArray& offsets, int rows)
      : RaggedTiles<Constant<TileRows>>(offsets, rows, {}) {
    this->scan();
  }

  /// Each lane may ask for another tile.
  KACHEL_DEVICE ExpertRows find(int tile) const {
    ExpertRows found;
    this->look_up(tile, [&](int expert, int first, int count, int index) KACHEL_INLINE_LAMBDA {
      found = {expert, first + index * TileRows, lesser(count - index * TileRows, TileRows)};
    });
    return found;
  }
};

/// Returns the id at a place of ids [tokens, slots], or -1 if it is no expert's.
KACHEL_DEVICE int expert_at(const StridedArray& ids, const Divisor& slots, int experts, int place) {
  const int token = slots.quotient(place);
  const auto id =
      static_cast<int>(load_element(GlobalView<Type::int32>(ids), {token, place - token * slots.value}).code(0));
  return below(id, experts) ? id : -1;
}

}  // namespace kachel::detail

// Rows that start anywhere can still have wide loads, since an unaligned vector straddles some aligned ones.
#pragma once

#include "kachel/tile/load_store.hpp"

namespace kachel::detail {

/// Returns Bytes bytes, from `first` on, of what read(offset) gives in packets of Unit bytes. `first` is less than
/// Unit.
template <int Bytes, int Unit, class Read>
KACHEL_DEVICE Packet<Bytes> straddled(u32 first, const Read& read) {
  static_assert(Unit >= 4 && Bytes >= Unit, "only whole words can be straddled");
  u32 words[(Bytes + Unit) / 4];
  KACHEL_UNROLL
  for (int offset = 0; offset <= Bytes; offset += Unit) {
    const Packet<Unit> packet = read(offset);
    KACHEL_UNROLL
    for (int i = 0; i < Unit / 4; ++i) words[offset / 4 + i] = packet.words[i];
  }
  // Registers have no run-time index, so they move down by one bit of it at a time.
  KACHEL_UNROLL
  for (int distance = Unit / 8; distance > 0; distance /= 2) {
    const bool moves = (first & (4 * distance)) != 0;
    KACHEL_UNROLL
    for (int i = 0; i < Bytes / 4 + distance; ++i) {
      // Read both, or clang chooses between their addresses and moves the words to memory.
      const u32 own = words[i];
      const u32 later = words[i + distance];
      words[i] = moves ? later : own;
    }
  }
  Packet<Bytes> result{};
  KACHEL_UNROLL
  for (int i = 0; i < Bytes / 4; ++i) {
    result.words[i] = static_cast<u32>((static_cast<u64>(words[i + 1]) << 32 | words[i]) >> (first % 4 * 8));
  }
  return result;
}

/// This view loads from contiguous rows of any alignment. Its loads are made of aligned ones of Unit bytes, and so
/// reach up to that much further on either side.
template <Type T, int VectorBytes, int Unit = VectorBytes>
struct StraddlingView : GlobalView<T, Access{.vector_bytes = VectorBytes}> {
  using GlobalView<T, Access{.vector_bytes = VectorBytes}>::GlobalView;

  template <int Bytes>
  static KACHEL_DEVICE Packet<Bytes> read(const char* address, bool valid) {
    const auto first = static_cast<u32>(bit_cast<u64>(address)) % Unit;
    return straddled<Bytes, Unit>(
        first, [&](int offset) KACHEL_INLINE_LAMBDA { return arch::load<Unit>(address - first + offset, valid); });
  }
};

}  // namespace kachel::detail

// A tile lies in registers, spread over threads by a distribution.
#pragma once

#include "kachel/arch/arch.hpp"
#include "kachel/core/distribution.hpp"
#include "kachel/core/number.hpp"

namespace kachel {

/// Holds one thread's fragment. Index it only with constants or in KACHEL_UNROLL loops, or it moves to local memory.
template <Type T, Distribution D>
struct Tile {
  static constexpr Type kType = T;
  static constexpr Distribution kDistribution = D;
  static constexpr int kBits = bits_of(T);
  static constexpr int kElements = D.elements();
  static constexpr int kWords = ceil_div(kElements * kBits, 32);
  using Word = detail::Conditional<T == Type::fp32, float, u32>;

#if defined(KACHEL_SIMULATED)
  detail::sim::TileWords<Word, kWords, T, kArch == Arch::sm90 && D.threads() >= 128> words = {};
#else
  Word words[kWords] = {};
#endif

  KACHEL_DEVICE u32 code(int element) const {
    return (detail::bit_cast<u32>(words[element * kBits / 32]) >> (element * kBits % 32)) & kMask;
  }

  KACHEL_DEVICE float get(int element) const {
    if constexpr (T == Type::fp32) {
      return words[element];
    } else if constexpr (T == Type::fp16) {
      return detail::arch::widen_fp16(code(element));
    } else if constexpr (T == Type::bf16) {
      return detail::bit_cast<float>(code(element) << 16);  // decode() would be slower to compile.
    } else if constexpr (T == Type::int32) {
      return static_cast<float>(static_cast<int>(words[element]));
    } else {
      return detail::decode(T, code(element));
    }
  }

  /// Rounds as encode() does.
  KACHEL_DEVICE void set(int element, float value) {
    if constexpr (T == Type::fp32) {
      words[element] = value;
    } else if constexpr (detail::is_half(T)) {
      set_bits<kBits>(element, detail::arch::round_to_pair<T>(value, 0));
    } else {
      set_code(element, detail::encode(T, value));
    }
  }

  KACHEL_DEVICE void set_code(int element, u32 bits) {
    if constexpr (kBits == 32) {
      words[element] = detail::bit_cast<Word>(bits);
    } else {
      set_bits<kBits>(element, bits);
    }
  }

  /// Returns the elements from `first` on, as one access moves them.
  template <int Bytes>
  KACHEL_DEVICE detail::Packet<Bytes> packet(int first) const {
    detail::Packet<Bytes> result{};
    if constexpr (Bytes < 4) {
      result.words[0] = (words[first * kBits / 32] >> (first * kBits % 32)) & ((1U << (8 * Bytes)) - 1);
    } else {
      KACHEL_UNROLL
      for (int i = 0; i < Bytes / 4; ++i) result.words[i] = detail::bit_cast<u32>(words[first * kBits / 32 + i]);
    }
    return result;
  }

  template <int Bytes>
  KACHEL_DEVICE void set_packet(int first, const detail::Packet<Bytes>& packet) {
    if constexpr (Bytes < 4) {
      set_bits<8 * Bytes>(first, packet.words[0]);
    } else {
      KACHEL_UNROLL
      for (int i = 0; i < Bytes / 4; ++i) words[first * kBits / 32 + i] = detail::bit_cast<Word>(packet.words[i]);
    }
  }

 private:
  static constexpr u32 kMask = ~0U >> (32 - kBits);

  template <int Bits>
  KACHEL_DEVICE void set_bits(int first, u32 bits) {
    const int shift = first * kBits % 32;
    u32& word = words[first * kBits / 32];
    word = (word & ~(((1U << Bits) - 1) << shift)) | (bits << shift);
  }
};

/// Returns the same registers under any other distribution and type of their size. It moves nothing. A product stays
/// right if both of its operands have K permuted alike in this way.
template <Distribution To, Type As, Type T, Distribution D>
KACHEL_DEVICE auto reinterpreted(const Tile<T, D>& tile) {
  static_assert(Tile<As, To>::kWords == Tile<T, D>::kWords, "reinterpreted needs as many registers as the tile has");
  Tile<As, To> result;
  KACHEL_UNROLL
  for (int i = 0; i < Tile<T, D>::kWords; ++i) result.words[i] = tile.words[i];
  return result;
}

/// Returns the same registers, read as the transposed matrix.
template <Type T, Distribution D>
KACHEL_DEVICE auto transposed(const Tile<T, D>& tile) {
  return reinterpreted<D.transposed(), T>(tile);
}

/// Returns the same matrix with each thread's elements in another order, which is a transpose in registers.
template <Distribution To, Type T, Distribution D>
KACHEL_DEVICE auto rearranged(const Tile<T, D>& tile) {
  static_assert(To.thread == D.thread && To.shape() == D.shape(), "rearranged cannot move elements between threads");
  if constexpr (To == D) {
    return tile;
  } else {
    Tile<T, To> result;
    KACHEL_UNROLL
    for (int e = 0; e < Tile<T, To>::kElements; ++e)
      result.set_code(e, tile.code(detail::index_at<D.element>(detail::place<To.element>(e))));
    return result;
  }
}

/// Returns the subtile that starts at `origin`, which must be a constant. Each thread must hold its share already.
template <Distribution Part, Type T, Distribution D>
KACHEL_DEVICE auto part_of(const Tile<T, D>& tile, Coord origin) {
  static_assert(D.element.starts_with(Part.element), "part_of needs a part that the tile repeats");
  static_assert(D.thread.starts_with(Part.thread), "part_of needs a part that lies in the same threads");
  const int first = detail::index_at<D.element>(origin);
  Tile<T, Part> part;
  if constexpr (Tile<T, Part>::kElements * bits_of(T) % 32 == 0) {
    KACHEL_UNROLL
    for (int i = 0; i < Tile<T, Part>::kWords; ++i) part.words[i] = tile.words[first * Tile<T, D>::kBits / 32 + i];
  } else {
    KACHEL_UNROLL
    for (int e = 0; e < Tile<T, Part>::kElements; ++e) part.set_code(e, tile.code(first + e));
  }
  return part;
}

/// Puts back what part_of has taken out. The part must fill whole registers.
template <Type T, Distribution D, Distribution Part>
KACHEL_DEVICE void set_part(Tile<T, D>& tile, Coord origin, const Tile<T, Part>& part) {
  static_assert(D.element.starts_with(Part.element) && D.thread.starts_with(Part.thread),
                "set_part needs a part that the tile repeats, in the same threads");
  static_assert(Part.elements() * bits_of(T) % 32 == 0, "set_part needs a part of whole registers");
  const int first = detail::index_at<D.element>(origin) * Tile<T, D>::kBits / 32;
  KACHEL_UNROLL
  for (int i = 0; i < Tile<T, Part>::kWords; ++i) tile.words[first + i] = part.words[i];
}

KACHEL_DEVICE int thread_index() { return detail::arch::thread_index(); }
KACHEL_DEVICE int block_index() { return detail::arch::block_index(); }
KACHEL_DEVICE int block_count() { return detail::arch::block_count(); }

/// Returns the start of the block's shared memory, which is aligned to 1024 bytes.
KACHEL_DEVICE SharedAddress shared_memory() { return detail::arch::shared_memory(); }

/// Returns this thread's warp in the block, in a form that the compiler knows to be warp-uniform.
KACHEL_DEVICE int warp_index() {
  return static_cast<int>(detail::arch::broadcast(static_cast<u32>(detail::arch::thread_index()) / kLanes, 0));
}

KACHEL_DEVICE int lane_index() { return static_cast<int>(static_cast<u32>(detail::arch::thread_index()) % kLanes); }

namespace detail {

/// Returns the value at `where`, counted from this thread's first element.
template <Type T, Distribution D>
KACHEL_DEVICE float value_at(const Tile<T, D>& tile, Coord where) {
  return tile.get(index_at<D.element>(where));
}

}  // namespace detail
}  // namespace kachel

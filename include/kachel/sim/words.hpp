// A tile's registers on the simulator. Those that wgmma could own tell the checker when they are used too soon.
#pragma once

#include "kachel/sim/machine.hpp"

namespace kachel::detail::sim {

/// The checker replaces sums by kRunningSum while wgmma computes them, so any word says by itself if it may be used.
struct WatchSums {
  template <class Word>
  void read(const Word& word) const {
    if (__builtin_bit_cast(u32, word) == kRunningSum) current_machine->use_running_sum(&word);
  }

  template <class Word>
  void write(const Word& word) const {
    read(word);
  }
};

/// An operand may be read while wgmma reads it, so its values stay. The flag is part of the tile so that a new tile,
/// which takes a dead one's place on the stack, is not mistaken for it.
class WatchOperand {
 public:
  WatchOperand() = default;
  WatchOperand(const WatchOperand& /*other*/) {}
  ~WatchOperand() = default;

  // NOLINTNEXTLINE(*-unhandled-self-assignment,cert-oop54-cpp): it copies nothing
  WatchOperand& operator=(const WatchOperand& /*other*/) {
    write(0);
    return *this;
  }

  /// Comes before the wgmma that reads the tile.
  void lend() const {
    lent_ = true;
    current_machine->lend_operand(this);
  }

  void read(u32 /*word*/) const {}

  void write(u32 /*word*/) const {
    if (!lent_) return;
    current_machine->overwrite_operand(this);
    lent_ = false;
  }

 private:
  mutable bool lent_ = false;
};

/// Stands for Word[Count]. A reference that is not const counts as a write. The pointer that `+` gives is not watched:
/// it is for the matrix instructions.
template <class Word, int Count, class Watch>
struct WatchedWords {
  Word values[Count] = {};
  [[no_unique_address]] Watch watch = {};

  const Word& operator[](int index) const {
    watch.read(values[index]);
    return values[index];
  }

  Word& operator[](int index) {
    watch.write(values[index]);
    return values[index];
  }

  const Word* begin() const {
    for (const Word& word : values) watch.read(word);
    return values;
  }

  Word* begin() {
    for (const Word& word : values) watch.write(word);
    return values;
  }

  const Word* end() const { return values + Count; }
  Word* end() { return values + Count; }
  const Word* operator+(int index) const { return values + index; }
  Word* operator+(int index) { return values + index; }
};

/// Watching slows the compiler, so tiles that cannot be wgmma's have a plain array.
template <class Word, int Count, Type T, bool OfWarpgroup>
using TileWords = Conditional<
    OfWarpgroup && (T == Type::fp32 || T == Type::int32) && Count % 4 == 0, WatchedWords<Word, Count, WatchSums>,
    Conditional<OfWarpgroup && (((is_half(T) || is_fp8(T) || T == Type::int8) && Count % 4 == 0) || T == Type::uint8),
                WatchedWords<Word, Count, WatchOperand>, Word[Count]>>;

}  // namespace kachel::detail::sim

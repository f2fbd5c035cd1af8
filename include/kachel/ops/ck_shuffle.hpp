// Converts a weight to or from the (16, 16) shuffle of CK and AITER. It goes element by element, and serves only
// where the shuffled rows have gaps between them, so that the shuffle is no permutation of dimensions.
#pragma once

#include "kachel/ops/ck_shuffle_arguments.hpp"
#include "kachel/tile/load_store.hpp"

namespace kachel::detail {

/// Only the size of T matters.
template <Type T>
struct CkShuffleKernel {
  using Arguments = CkShuffleArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kBlocksPerSm = 4;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    const GlobalView<T> from(arguments.x);
    const GlobalView<T> to(arguments.out);
    const int cols = arguments.x.cols;
    const i64 count = i64{arguments.x.rows} * cols;
    KACHEL_NO_UNROLL
    for (i64 i = i64{block_index()} * kThreads + thread_index(); i < count; i += i64{block_count()} * kThreads) {
      const Coord shuffled{static_cast<int>(i / cols), static_cast<int>(i % cols)};
      const Coord plain = plain_place(i, cols);
      store_element(to, arguments.shuffles ? shuffled : plain,
                    load_element(from, arguments.shuffles ? plain : shuffled));
    }
  }

 private:
  static constexpr int kRun = 8 * Arguments::kRunBytes / bits_of(T);

  /// The shuffled order goes along a run, down 16 rows, on to the next runs, and then to the next 16 rows.
  static KACHEL_DEVICE Coord plain_place(i64 index, int cols) {
    const i64 block = index / (kRun * Arguments::kRows);
    const int runs = cols / kRun;
    return {static_cast<int>(block / runs * Arguments::kRows + index / kRun % Arguments::kRows),
            static_cast<int>(block % runs * kRun + index % kRun)};
  }
};

}  // namespace kachel::detail

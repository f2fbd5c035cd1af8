#include "sim/own_kernel.hpp"

#include "kachel/tile/sync.hpp"

namespace kachel::detail::test {
namespace {

constexpr int kLineOfRun = __LINE__ + 9;

struct Transpose {
  using Arguments = bool;
  static constexpr int kThreads = 64;
  static constexpr int kBlocksPerSm = 1;
  using Stage = SharedView<Type::fp32, Layout::strided(8, 8, 8)>;
  static constexpr Distribution kRows = Distribution{}.spread(Axis::col, 8).spread(Axis::row, 8);

  static void run(bool with_barrier) {
    const Stage stage(shared_memory());
    store_tile(make_window<kRows>(stage), Tile<Type::fp32, kRows>{});
    if (with_barrier) sync_threads(64);
    Tile<Type::fp32, kRows.transposed()> columns;
    load_tile(columns, make_window<kRows.transposed()>(stage));
  }
};

}  // namespace

KACHEL_EXPORT_KERNEL(own_transpose, Transpose)

OwnKernel own_kernel() { return {own_transpose, kLineOfRun + 2, kLineOfRun + 5}; }

}  // namespace kachel::detail::test

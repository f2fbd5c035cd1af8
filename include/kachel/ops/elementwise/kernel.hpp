// The map kernel makes each element of a result from the same element of its inputs, whatever their strides. A block
// has one tile, and reads and writes each array along the axis on which that array is contiguous.
#pragma once

#include "kachel/ops/elementwise/arguments.hpp"
#include "kachel/pipeline/stages.hpp"
#include "kachel/tile/arithmetic.hpp"
#include "kachel/tile/descriptor_view.hpp"

namespace kachel::detail {

/// Neighbouring threads lie on neighbouring vectors along an axis, line after line.
KACHEL_CONSTEXPR Distribution along_lines(const MapConfig& c, Axis axis, const MapArray& array) {
  const int length = c.tile.along(axis);
  const int widest = lesser(length, c.tile.row * c.tile.col / c.threads);
  const int run = lesser(greater(array.vector_bytes * 8 / bits_of(array.type), 1), widest);
  const int across = lesser(length / run, c.threads);
  const int down = c.threads / across;
  const Distribution once = Distribution{}.repeat(axis, run).spread(axis, across).spread(other(axis), down);
  return once.repeat(axis, length / run / across).repeat(other(axis), c.tile.along(other(axis)) / down);
}

/// In place of a function, this keeps every bit of the only input.
struct Unchanged {};

/// Function takes a float for each input, and Inputs counts them from 0.
template <MapConfig C, class Function, int... Inputs>
struct MapKernel {
  using Arguments = MapArguments<sizeof...(Inputs)>;
  static constexpr int kThreads = C.threads;
  static constexpr int kBlocksPerSm = 512 / C.threads;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    const int line = arguments.tiles_across.quotient(block_index());
    const int batch = arguments.tiles_down.quotient(line);
    const Coord corner{(line - batch * arguments.tiles_down.value) * C.tile.row,
                       (block_index() - line * arguments.tiles_across.value) * C.tile.col};
    wait_for_previous_kernel();
    let_next_kernel_start();
    if constexpr (C.ragged_end) {
      if (arguments.out.cols - corner.col < C.tile.col) return map<false>(arguments, batch, corner);
    }
    map<true>(arguments, batch, corner);
  }

 private:
  static constexpr Distribution kResult = along_lines(C, Axis::col, C.out);

  template <bool Vectors>
  static KACHEL_DEVICE void map(const Arguments& arguments, int batch, Coord corner) {
    // All loads are in flight before the first is waited for.
    [&](const auto&... arrived) KACHEL_INLINE_LAMBDA {
      (put_in_stage<Inputs>(arrived), ...);
      if constexpr (C.shared_bytes() > 0) sync_shared(kThreads);
      store_tile(window<C.out, Vectors>(arguments.out, batch, corner),
                 result_of(Function{}, as_result_lies<Inputs>(arrived)...));
    }(load(window<C.inputs[Inputs], Vectors>(arguments.inputs[Inputs], batch, corner))...);
  }

  template <MapArray Array, bool Vectors>
  static KACHEL_DEVICE auto window(const Descriptor& descriptor, int batch, Coord corner) {
    constexpr Access kAccess{Vectors ? Array.vector_bytes : u8{0}, Array.staged ? Axis::row : Axis::col};
    constexpr Distribution kOwn = Array.staged ? along_lines(C, Axis::row, Array) : kResult;
    return make_window<kOwn>(DescriptorView<Array.type, Array.form, kAccess>(descriptor, batch), corner);
  }

  template <class View, Distribution D>
  static KACHEL_DEVICE auto load(const Window<View, D>& from) {
    return loaded<D>(from);
  }

  template <int Input>
  static KACHEL_DEVICE auto stage() {
    constexpr Type kType = C.inputs[Input].type;
    return stage_at<SharedView<kType, C.stage_layout(kType)>, C.stage(Input)>(0);
  }

  template <int Input, Type T, Distribution D>
  static KACHEL_DEVICE void put_in_stage([[maybe_unused]] const Tile<T, D>& tile) {
    if constexpr (C.inputs[Input].staged) store_tile(make_window<D>(stage<Input>()), tile);
  }

  template <int Input, class Arrived>
  static KACHEL_DEVICE auto as_result_lies([[maybe_unused]] const Arrived& tile) {
    if constexpr (C.inputs[Input].staged) {
      return load(make_window<kResult>(stage<Input>()));
    } else {
      return tile;
    }
  }

  template <class Only>
  static KACHEL_DEVICE Only result_of(Unchanged /*function*/, const Only& tile) {
    return tile;
  }

  template <class Any, class... Tiles>
  static KACHEL_DEVICE auto result_of(const Any& function, const Tiles&... tiles) {
    Tile<C.out.type, kResult> result;
    map_tile(result, function, tiles...);
    return result;
  }
};

}  // namespace kachel::detail

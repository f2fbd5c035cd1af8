// The map kernel makes each element of a result from the same element of its inputs, whatever their strides. A block
// has one tile, and reads and writes each array along the axis on which that array is contiguous.
#pragma once

#include "kachel/ops/elementwise/arguments.hpp"
#include "kachel/ops/elementwise/mapped.hpp"
#include "kachel/pipeline/stages.hpp"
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

/// Function is as for mapped(), and Inputs counts the inputs from 0.
template <MapConfig C, class Function, int... Inputs>
struct MapKernel {
  using Arguments = MapArguments<C.descriptor_offset(1 + C.input_count)>;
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
      if (descriptor<0>(arguments).cols - corner.col < C.tile.col) return map<false>(arguments, batch, corner);
    }
    map<true>(arguments, batch, corner);
  }

 private:
  static constexpr Distribution kResult = along_lines(C, Axis::col, C.out);

  template <int Array>
  static KACHEL_DEVICE const Descriptor& descriptor(const Arguments& arguments) {
    constexpr int kOffset = C.descriptor_offset(Array);
    return *reinterpret_cast<const Descriptor*>(arguments.descriptors + kOffset);
  }

  template <bool Vectors>
  static KACHEL_DEVICE void map(const Arguments& arguments, int batch, Coord corner) {
    // All loads are in flight before the first is waited for.
    [&](const auto&... arrived) KACHEL_INLINE_LAMBDA {
      (put_in_stage<Inputs>(arrived), ...);
      if constexpr (C.shared_bytes() > 0) sync_shared(kThreads);
      store_tile(window<C.out, Vectors>(descriptor<0>(arguments), batch, corner),
                 mapped<C.out.type, Function>(arguments.numbers, as_result_lies<Inputs>(arrived)...));
    }(load_input<C.inputs[Inputs], Vectors>(descriptor<1 + Inputs>(arguments), batch, corner)...);
  }

  template <MapArray Array, bool Vectors>
  static KACHEL_DEVICE auto window(const Descriptor& descriptor, int batch, Coord corner) {
    constexpr Access kAccess{Vectors ? Array.vector_bytes : u8{0}, Array.staged ? Axis::row : Axis::col};
    constexpr Distribution kOwn = Array.staged ? along_lines(C, Axis::row, Array) : kResult;
    return make_window<kOwn>(DescriptorView<Array.type, Array.form, kAccess>(descriptor, batch), corner);
  }

  template <MapArray Array, bool Vectors>
  static KACHEL_DEVICE auto load_input(const Descriptor& descriptor, int batch, Coord corner) {
    if constexpr (Array.stepwise && Vectors) {
      return load_steps(DescriptorView<Array.type, Array.form>(descriptor, batch), descriptor.digits[0].extent, corner);
    } else {
      return load(window<Array, Vectors>(descriptor, batch, corner));
    }
  }

  /// Loads only the ends of each run, from a view in which `repeats` columns on end have the same element.
  template <class View>
  static KACHEL_DEVICE auto load_steps(const View& view, const Divisor& repeats, Coord corner) {
    constexpr int kElements = kResult.elements();
    constexpr int kRun = lesser(kResult.run(Axis::col), C.out.vector_bytes * 8 / bits_of(C.out.type));
    Tile<View::kType, kResult> tile;
    KACHEL_UNROLL
    for (int first = 0; first < kElements; first += kRun) {
      const Coord where = corner + place<kResult.thread>(thread_index()) + place<kResult.element>(first);
      const int equal = repeats.value - (where.col - repeats.quotient(where.col) * repeats.value);
      const u32 before = load_element(view, where).code(0);
      const u32 after = load_element(view, where + Coord{0, kRun - 1}).code(0);
      KACHEL_UNROLL
      for (int e = 0; e < kRun; ++e) tile.set_code(first + e, e < equal ? before : after);
    }
    return tile;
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
};

}  // namespace kachel::detail

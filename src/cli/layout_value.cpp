// The library refuses a bad step only in a constant expression, so each step's conditions are tested here first.
#include "cli/layout_value.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "kachel/core/array.hpp"

namespace kachel::detail::cli {
namespace {

constexpr int kMostThreads = 1024;

using Value = std::variant<Distribution, TypedLayout, Instruction, TiledMma>;

Value value_of(const Expression& expression);

void require(const Expression& where, bool condition, std::string_view fix) {
  if (!condition) throw bad_expression(where, fix);
}

template <class Wanted>
Wanted value_as(const Expression& expression, std::string_view what) {
  const Value value = value_of(expression);
  require(expression, std::holds_alternative<Wanted>(value), fmt::format("{} belongs here", what));
  return std::get<Wanted>(value);
}

int number_of(const Expression& expression, int least = 1, int most = kLargestInLayout) {
  require(expression,
          expression.kind == Expression::Kind::number && expression.number >= least && expression.number <= most,
          fmt::format("a number from {} to {} belongs here", least, most));
  return expression.number;
}

/// Gives the numbers in braces, such as the 16 and 64 of {16, 64}.
const std::vector<Expression>& members_of(const Expression& expression, std::size_t count) {
  const bool in_braces = expression.kind == Expression::Kind::call && expression.text.ends_with('}');
  const auto in_order = [](const Expression& member) { return member.field.empty(); };
  require(expression,
          in_braces && expression.arguments.size() == count && std::ranges::all_of(expression.arguments, in_order),
          fmt::format("{} numbers in braces belong here", count));
  return expression.arguments;
}

Coord shape_of(const Expression& expression) {
  const auto& sides = members_of(expression, 2);
  return {number_of(sides[0]), number_of(sides[1])};
}

Axis axis_of(const Expression& expression) {
  require(expression, expression.name == "row" || expression.name == "col", "Axis::row or Axis::col belongs here");
  return expression.name == "row" ? Axis::row : Axis::col;
}

Type type_of(const Expression& expression) {
  for (int type = 0; type < kTypeCount; ++type) {
    if (expression.name == name_of(static_cast<Type>(type))) return static_cast<Type>(type);
  }
  throw bad_expression(expression, "a type such as Type::bf16 belongs here");
}

/// Says whether the call has this name. If so, it must have all the arguments that `parameters` names outside brackets.
bool is_call(const Expression& call, std::string_view name, std::string_view parameters = "") {
  if (call.name != name) return false;
  const auto most = parameters.empty() ? 0 : 1 + std::ranges::count(parameters, ',');
  const auto least = most - std::ranges::count(parameters, '[');
  require(call, std::ssize(call.arguments) >= least && std::ssize(call.arguments) <= most,
          fmt::format("write {}({})", name, parameters));
  return true;
}

// ---- Distributions

Distribution coalesced_of(const Expression& call) {
  const Coord shape = shape_of(call.arguments[0]);
  const int run = number_of(call.arguments[1]);
  require(call, shape.col % run == 0, "the run must divide the columns");
  return coalesced(shape, run, number_of(call.arguments[2], 1, kMostThreads));
}

Distribution interleaved_of(const Expression& call) {
  const auto wide = value_as<Distribution>(call.arguments[0], "a distribution");
  require(call, wide.element.splits_at(8), "a thread's elements must come in eights");
  require(call, wide.element.count + 3 <= Digits::kCapacity, "the distribution has too many steps");
  return interleaved(wide);
}

Value step(const Distribution& from, const Expression& call) {
  const auto& given = call.arguments;
  const auto require_room = [&](const Digits& digits) {
    require(call, digits.count < Digits::kCapacity,
            "a distribution has at most 8 steps in registers, and 8 in threads");
  };
  if (is_call(call, "transposed")) return from.transposed();
  if (is_call(call, "one_per_row")) return from.one_per_row();
  if (is_call(call, "repeat", "axis, count")) {
    require_room(from.element);
    return from.repeat(axis_of(given[0]), number_of(given[1]));
  }
  require_room(from.thread);
  if (is_call(call, "spread", "axis, count")) return from.spread(axis_of(given[0]), number_of(given[1]));
  if (is_call(call, "replicate", "count")) return from.replicate(number_of(given[0]));
  throw bad_expression(call, "a distribution has repeat, spread, replicate, transposed and one_per_row");
}

// ---- Matrix instructions

Instruction instruction_of(const Expression& call) {
  const bool is_wgmma = call.name == "wgmma";
  const Type a = type_of(call.arguments.front());
  const Type b = type_of(call.arguments[call.arguments.size() - (is_wgmma ? 2 : 1)]);
  require(call, can_multiply(a, b), "the operands must both be fp16, bf16, fp32 or int8, or each fp8 or bf8");
  if (!is_wgmma) return mma_sync(a, b);
  const int n = number_of(call.arguments.back());
  require(call, is_wgmma_width(n), "n must be 8, or a multiple of 16 up to 256");
  return wgmma(a, b, n);
}

TiledMma tiled_mma_of(const Expression& call) {
  constexpr std::array<std::string_view, 4> kFields{"instruction", "repeats", "groups_m", "groups_n"};
  constexpr int kMost = 32;
  TiledMma mma;
  auto next = kFields.begin();
  for (const Expression& member : call.arguments) {
    const auto field = member.field.empty() ? next : std::find(next, kFields.end(), member.field);
    require(call, field != kFields.end() && (next != kFields.begin() || field == next),
            "give instruction, and then any of repeats, groups_m and groups_n, in this order");
    next = field + 1;
    if (*field == "instruction") {
      mma.instruction = value_as<Instruction>(member, "an instruction");
    } else if (*field == "repeats") {
      const auto& counts = members_of(member, 3);
      mma.repeats = {number_of(counts[0], 1, kMost), number_of(counts[1], 1, kMost), number_of(counts[2], 1, kMost)};
    } else {
      (*field == "groups_m" ? mma.groups_m : mma.groups_n) = number_of(member, 1, kMost);
    }
  }
  return mma;
}

Value step(const TiledMma& mma, const Expression& call) {
  if (is_call(call, "a")) return mma.a();
  if (is_call(call, "c")) return mma.c();
  require(call, is_call(call, "b"), "a product has a(), b() and c()");
  require(call, mma.instruction.kind != Instruction::Kind::warpgroup,
          "wgmma reads B from shared memory. Draw its swizzled_layout");
  return mma.b();
}

Value step(const Instruction& instruction, const Expression& call) { return step(TiledMma{instruction}, call); }

// ---- Layouts

TypedLayout swizzled_of(const Expression& call) {
  const Type type = type_of(call.arguments[0]);
  const Coord shape = shape_of(call.arguments[1]);
  const Axis contiguous = call.arguments.size() > 2 ? axis_of(call.arguments[2]) : Axis::col;
  require(call, shape.row * shape.col <= kLargestInLayout, "that is too large to draw. Use a smaller shape");
  require(call, shape.along(contiguous) % swizzle_width(type) == 0 && shape.along(other(contiguous)) % 8 == 0,
          fmt::format("the contiguous side must be a multiple of {}, and the other of 8", swizzle_width(type)));
  return {swizzled_layout(type, shape, contiguous), type};
}

Layout swizzle_step(const Layout& from, int dim, const Expression& call) {
  constexpr int kMostBits = 15;
  const int bits = number_of(call.arguments[1], 0, kMostBits);
  const int base = number_of(call.arguments[2], 0, kMostBits - bits);
  const int shift = number_of(call.arguments[3], 0, kMostBits - bits - base);
  require(call, shift >= bits && from.dims[dim].extent % (1 << (base + bits)) == 0,
          "it needs shift >= bits, and a dimension that is a multiple of 2^(base + bits)");
  return from.swizzle(dim, bits, base, shift);
}

Layout transformed(const Layout& from, const Expression& call) {
  const auto number = [&](int index, int least = 0) { return number_of(call.arguments[index], least); };
  const auto dim = [&](int index = 0) { return number_of(call.arguments[index], 0, from.rank - 1); };
  const auto extent = [&] { return from.dims[dim()].extent; };
  const auto require_room = [&] { require(call, from.rank < kMaxLayoutRank, "a layout has at most 4 dimensions"); };
  require(call, from.depth < Layout::kMaxTransforms, "a layout has at most 8 transforms");
  if (is_call(call, "swizzle", "dim, bits, base, shift")) return swizzle_step(from, dim(), call);
  if (is_call(call, "swap", "dim, other")) return from.swap(dim(), dim(1));
  if (is_call(call, "pad", "dim, before, after")) return from.pad(dim(), number(1), number(2));
  if (is_call(call, "merge", "dim")) {
    require(call, dim() + 1 < from.rank, "it needs a dimension after this one");
    return from.merge(dim());
  }
  if (is_call(call, "slice", "dim, begin, extent")) {
    require(call, number(1) + number(2, 1) <= extent(), fmt::format("the dimension has only {}", extent()));
    return from.slice(dim(), number(1), number(2));
  }
  if (is_call(call, "unmerge", "dim, inner")) {
    require_room();
    require(call, extent() % number(1, 1) == 0, fmt::format("inner must divide the dimension, {}", extent()));
    return from.unmerge(dim(), number(1));
  }
  if (is_call(call, "embed", "dim, outer, outer_stride, inner, inner_stride")) {
    require_room();
    require(call, (number(1, 1) - 1) * number(2) + (number(3, 1) - 1) * number(4) < extent(),
            fmt::format("it reaches past the end of the dimension, {}", extent()));
    return from.embed(dim(), number(1), number(2), number(3), number(4));
  }
  require(call, is_call(call, "replicate", "dim, extent"),
          "a layout has unmerge, embed, merge, swap, slice, pad, replicate and swizzle");
  require_room();
  return from.replicate(number_of(call.arguments[0], 0, from.rank), number(1, 1));
}

Value step(const TypedLayout& from, const Expression& call) {
  return TypedLayout{transformed(from.layout, call), from.type};
}

// ---- Whole expressions

Value start(const Expression& call) {
  const auto& given = call.arguments;
  if (is_call(call, "Distribution")) return Distribution{};
  if (is_call(call, "coalesced", "shape, run, threads")) return coalesced_of(call);
  if (is_call(call, "interleaved", "distribution")) return interleaved_of(call);
  if (is_call(call, "mma_sync", "type, [b]") || is_call(call, "wgmma", "type, [b], n")) return instruction_of(call);
  if (is_call(call, "scalar_fma")) return scalar_fma();
  if (is_call(call, "TiledMma", "instruction, [repeats], [groups_m], [groups_n]")) return tiled_mma_of(call);
  if (is_call(call, "swizzled_layout", "type, shape, [contiguous]")) return swizzled_of(call);
  if (is_call(call, "linear", "size")) return TypedLayout{Layout::linear(number_of(given[0]))};
  if (is_call(call, "strided", "rows, cols, row_stride, [col_stride]")) {
    return TypedLayout{Layout::strided(number_of(given[0]), number_of(given[1]), number_of(given[2], 0),
                                       given.size() > 3 ? number_of(given[3], 0) : 1)};
  }
  throw bad_expression(call,
                       "start with Distribution{}, coalesced, interleaved, mma_sync, wgmma, scalar_fma, TiledMma, "
                       "swizzled_layout, Layout::linear or Layout::strided");
}

/// This is checked after every step, which keeps the next one from overflowing.
bool is_small(const Value& value) {
  if (const auto* distribution = std::get_if<Distribution>(&value)) {
    const Coord shape = distribution->shape();
    return i64{shape.row} * shape.col <= kLargestInLayout && distribution->threads() <= kMostThreads;
  }
  if (const auto* typed = std::get_if<TypedLayout>(&value)) {
    i64 elements = 1;
    for (int dim = 0; dim < typed->layout.rank; ++dim) {
      elements *= typed->layout.dims[dim].extent;
      if (elements > kLargestInLayout || typed->layout.dims[dim].period > kLargestInLayout) return false;
    }
  }
  return true;
}

Value value_of(const Expression& expression) {
  require(expression, expression.kind == Expression::Kind::call,
          "a call belongs here, such as coalesced({8, 32}, 8, 32)");
  const Value value = expression.receiver.empty() ? start(expression)
                                                  : std::visit([&](const auto& from) { return step(from, expression); },
                                                               value_of(expression.receiver.front()));
  require(
      expression, is_small(value),
      fmt::format("that is too large to draw. Use at most {} elements and {} threads", kLargestInLayout, kMostThreads));
  return value;
}

}  // namespace

std::variant<Distribution, TypedLayout> evaluate(const Expression& expression) {
  const Value value = value_of(expression);
  if (const auto* distribution = std::get_if<Distribution>(&value)) return *distribution;
  const auto* typed = std::get_if<TypedLayout>(&value);
  if (typed == nullptr) throw bad_expression(expression, "add .a(), .b() or .c()");
  require(expression, typed->layout.rank == 2,
          fmt::format("a view needs 2 dimensions, not {}. Add unmerge or merge", typed->layout.rank));
  return *typed;
}

std::optional<int> offset_in(const Layout& layout, Coord where) {
  using Kind = Transform::Kind;
  std::vector<int> at = {where.row, where.col};
  for (int depth = layout.depth - 1; depth >= 0; --depth) {
    const auto [kind, dim, first, second] = layout.transforms[depth];
    const int x = at[dim];
    switch (kind) {
      case Kind::embed:
        at[dim] = x * first + at[dim + 1] * second;
        at.erase(at.begin() + dim + 1);
        break;
      case Kind::merge:
        at[dim] = x / first;
        at.insert(at.begin() + dim + 1, x % first);
        break;
      case Kind::pad:
        if (x < first || x >= first + second) return std::nullopt;
        at[dim] = x - first;
        break;
      case Kind::swap: std::swap(at[dim], at[first]); break;
      case Kind::slice: at[dim] = x + first; break;
      case Kind::replicate: at.erase(at.begin() + dim); break;
      case Kind::swizzle: at[dim] = x ^ ((x >> first) & second); break;
    }
  }
  return at.front();
}

}  // namespace kachel::detail::cli

#include "cli/layout.hpp"

#include <fmt/format.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <functional>

#include "cli/layout_picture.hpp"
#include "cli/layout_value.hpp"
#include "cli/values.hpp"
#include "kachel/gemm/packing.hpp"
#include "ops/weight/format.hpp"

namespace kachel::detail::cli {
namespace {

constexpr int kBanks = 32;
constexpr int kBankBits = 32;
constexpr int kAccessBits = 128;

/// Each element of a matrix has a position in some order: that of threads and registers, or of memory.
struct Order {
  const char* kind;
  Coord shape;
  int group;  ///< So many positions belong together: those of one thread, or of 16 bytes.
  std::string legend;
  std::function<std::optional<int>(Coord)> position_of;
  std::function<Box(int first, int last)> box_of;
};

std::string range(int first, int last) {
  return first == last ? std::to_string(first) : fmt::format("{}-{}", first, last);
}

auto boxes_by_group(int group) {
  return [group](int first, int last) {
    return Box{fmt::format("{}:{}", first / group, range(first % group, last % group)), first / group % kColours};
  };
}

Order order_in_threads(const Distribution& distribution) {
  const Coord shape = distribution.shape();
  const int elements = distribution.elements();
  const int holders = distribution.threads() * elements / (shape.row * shape.col);
  return {"distribution",
          shape,
          elements,
          fmt::format("thread:elements, of {} with {} each{}", count_text(distribution.threads(), "thread", "threads"),
                      elements, holders > 1 ? fmt::format("; the first of {} holders", holders) : ""),
          [=](Coord where) {
            return distribution.thread.index_at(where) * elements + distribution.element.index_at(where);
          },
          boxes_by_group(elements)};
}

Order order_in_unit(const Distribution& unit, Type type) {
  const Digits stored = storage_order(unit);
  const int piece = kAccessBits / bits_of(type);
  return {"packed",
          unit.shape(),
          piece,
          fmt::format("16-byte piece:elements, of a unit of {} bytes of {}", unit_bytes(type, unit), name_of(type)),
          [stored](Coord where) { return stored.index_at(where); },
          boxes_by_group(piece)};
}

Order order_in_shared_memory(const Layout& layout, Type type) {
  const int per_bank = kBankBits / bits_of(type);
  const auto box_of = [per_bank](int first, int last) {
    const int bank = first / per_bank % kBanks;
    return Box{fmt::format("{}:{}", first / per_bank / kBanks, range(bank, last / per_bank % kBanks)),
               bank / (kBanks / kColours)};
  };
  return {"shared",
          {layout.dims[0].extent, layout.dims[1].extent},
          kAccessBits / bits_of(type),
          fmt::format("128-byte line:banks, of {} bytes of {}", ceil_div(i64{layout.size} * bits_of(type), i64{8}),
                      name_of(type)),
          [layout](Coord where) { return offset_in(layout, where); },
          box_of};
}

Type type_named(const std::string& name) {
  std::vector<Type> types(kTypeCount);
  for (int type = 0; type < kTypeCount; ++type) types[type] = static_cast<Type>(type);
  return parse_choice("--type", name, types);
}

Order order_of_format(const std::string& name) {
  std::string names;
  for (const FormatTraits& format : all_formats()) {
    if (name == format.name) {
      const PackedForm codes = Packing{.codes = format.codes}.form(Part::codes);
      return order_in_unit(codes.unit, codes.type);
    }
    names.append(names.empty() ? "" : "|").append(format.name);
  }
  throw bad_value("--packed", name, "Use one of " + names);
}

Order order_of_expression(const std::string& text, const LayoutOptions& options) {
  const auto value = evaluate(parse_expression(text));
  if (const auto* typed = std::get_if<TypedLayout>(&value)) {
    if (options.unit) throw BadCall("--unit needs a distribution, and the expression is a layout. Leave it out");
    return order_in_shared_memory(typed->layout,
                                  options.type ? type_named(*options.type) : typed->type.value_or(Type::bf16));
  }
  const auto& distribution = std::get<Distribution>(value);
  if (!options.unit) {
    if (options.type)
      throw bad_value("--type", *options.type, "A distribution has no type. Leave it out, or add --unit");
    return order_in_threads(distribution);
  }
  if (!is_power_of_two(distribution.shape().row) || !is_power_of_two(distribution.shape().col)) {
    throw BadCall(fmt::format("--unit is given a distribution of {} x {}. A unit's sides must be powers of two",
                              distribution.shape().row, distribution.shape().col));
  }
  return order_in_unit(distribution, type_named(options.type.value_or("bf16")));
}

/// Says whether each `run` columns can be one box: they are padding, or they follow each other within a group.
bool comes_in_runs(const Order& order, int run) {
  if (order.shape.col % run != 0) return false;
  for (int row = 0; row < order.shape.row; ++row) {
    for (int col = 0; col < order.shape.col; ++col) {
      const auto first = order.position_of({row, col - col % run});
      const auto own = order.position_of({row, col});
      if (first.has_value() != own.has_value()) return false;
      if (own && (*own != *first + col % run || *own / order.group != *first / order.group)) return false;
    }
  }
  return true;
}

Picture picture_of(const Order& order, std::string title) {
  Picture picture{std::move(title), order.legend};
  while (comes_in_runs(order, 2 * picture.run)) picture.run *= 2;
  for (int row = 0; row < order.shape.row; ++row) {
    auto& boxes = picture.rows.emplace_back();
    for (int col = 0; col < order.shape.col; col += picture.run) {
      const auto first = order.position_of({row, col});
      boxes.push_back(first ? order.box_of(*first, *first + picture.run - 1) : Box{"-"});
    }
  }
  return picture;
}

void write_svg(const std::string& path, const std::string& svg) {
  std::ofstream file(path, std::ios::binary);
  file << svg;
  file.close();
  if (file) return;
  throw BadCall(
      fmt::format("--svg is '{}', which cannot be written: {}. Give another file", path, std::strerror(errno)));
}

void report_positions(Report& report, const Order& order) {
  report.set("/kind", order.kind);
  report.set("/rows", order.shape.row);
  report.set("/cols", order.shape.col);
  report.set("/group", order.group);
  for (int row = 0; row < order.shape.row; ++row) {
    for (int col = 0; col < order.shape.col; ++col) {
      const auto position = order.position_of({row, col});
      report.set(fmt::format("/positions/{}/{}", row, col), position ? Report::Value(*position) : nullptr);
    }
  }
}

}  // namespace

Report run_layout(const LayoutOptions& options) {
  if (options.expression.has_value() == options.packed.has_value()) {
    throw BadCall("give either an expression or --packed FORMAT. See kachel layout --help");
  }
  if (options.packed && (options.type || options.unit)) {
    throw BadCall("--packed has its format's type and unit. Leave out --type and --unit");
  }
  const Order order =
      options.packed ? order_of_format(*options.packed) : order_of_expression(*options.expression, options);
  const std::string subject =
      options.packed ? "A unit of a packed " + *options.packed + " weight" : *options.expression;
  const Picture picture = picture_of(order, options.title.value_or(subject));

  Report report;
  report_positions(report, order);
  report.set("/svg", options.svg ? Report::Value(*options.svg) : nullptr);
  if (options.svg) {
    write_svg(*options.svg, to_svg(picture));
    report.say("svg", fmt::format("{} x {} elements, in {}", order.shape.row, order.shape.col, *options.svg));
  } else {
    report.show(to_text(picture));
  }
  return report;
}

}  // namespace kachel::detail::cli

#include "cli/layout_picture.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace kachel::detail::cli {
namespace {

// These are light enough for black text. Neighbours differ in lightness too, for readers who cannot tell hues apart.
constexpr std::array<const char*, kColours + 1> kFills{"#9cc7ee", "#fde3b0", "#8fd3b6", "#fbd0dc", "#c3b1e6",
                                                       "#f3f0a0", "#f2a98c", "#c9eff2", "#e4e4e4"};

// These are in pixels, for a monospace font of 11.
constexpr int kLetterWidth = 7;
constexpr int kRowHeight = 18;
constexpr int kBaseline = 13;
constexpr int kMargin = 8;

/// Gives one line of valid UTF-8, with nothing that steers a terminal or that XML forbids.
std::string printable(const std::string& bytes) {
  using Json = nlohmann::json;
  auto text = Json::parse(Json(bytes).dump(-1, ' ', false, Json::error_handler_t::replace)).get<std::string>();
  const auto byte = [&](std::size_t at) { return at < text.size() ? static_cast<unsigned char>(text[at]) : 0; };
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (byte(at) < 0x20 || byte(at) == 0x7f) text[at] = ' ';
    if (byte(at) == 0xc2 && byte(at + 1) < 0xa0) text.replace(at, 2, " ");                           // U+0080 to U+009F
    if (byte(at) == 0xef && byte(at + 1) == 0xbf && byte(at + 2) >= 0xbe) text.replace(at, 3, " ");  // U+FFFE, U+FFFF
  }
  return text;
}

std::string as_xml_text(const std::string& bytes) {
  std::string escaped;
  for (const char c : printable(bytes)) {
    switch (c) {
      case '<': escaped += "&lt;"; break;
      case '>': escaped += "&gt;"; break;
      case '&': escaped += "&amp;"; break;
      default: escaped += c;
    }
  }
  return escaped;
}

/// Counts how many letters the row numbers and the boxes need.
struct Widths {
  int numbers = 0;
  int box = 0;
};

Widths widths_of(const Picture& picture) {
  std::size_t box = fmt::formatted_size("{}", (picture.rows.front().size() - 1) * picture.run);
  for (const auto& row : picture.rows) {
    for (const Box& each : row) box = std::max(box, each.label.size());
  }
  return {static_cast<int>(fmt::formatted_size("{}", picture.rows.size() - 1)), static_cast<int>(box)};
}

std::string text_at(int x, int top, std::string_view xml) {
  return fmt::format(R"(<text x="{}" y="{}">{}</text>)", x, top + kBaseline, xml);
}

}  // namespace

std::string to_text(const Picture& picture) {
  const Widths widths = widths_of(picture);
  std::string text = fmt::format("{}\n{}\n\n{:{}}", printable(picture.title), picture.legend, "", widths.numbers);
  for (std::size_t i = 0; i < picture.rows.front().size(); ++i)
    text += fmt::format("  {:>{}}", i * picture.run, widths.box);
  for (std::size_t row = 0; row < picture.rows.size(); ++row) {
    text += fmt::format("\n{:>{}}", row, widths.numbers);
    for (const Box& box : picture.rows[row]) text += fmt::format("  {:>{}}", box.label, widths.box);
  }
  return text + "\n";
}

std::string to_svg(const Picture& picture) {
  const Widths widths = widths_of(picture);
  const int box_width = (widths.box + 1) * kLetterWidth;
  const int left = kMargin + (widths.numbers + 1) * kLetterWidth;
  const int top = kMargin + 3 * kRowHeight;
  const auto rows = static_cast<int>(picture.rows.size());
  const auto cols = static_cast<int>(picture.rows.front().size());

  std::array<std::string, kFills.size()> outlines;
  std::string labels;
  std::string numbers;
  for (int col = 0; col < cols; ++col) {
    numbers += text_at(left + col * box_width + 2, top - kRowHeight, std::to_string(col * picture.run));
  }
  for (int row = 0; row < rows; ++row) {
    const int y = top + row * kRowHeight;
    numbers += text_at(kMargin, y, std::to_string(row));
    for (int col = 0; col < cols; ++col) {
      const Box& box = picture.rows[row][col];
      const int x = left + col * box_width;
      outlines.at(box.colour) += fmt::format("M{0} {1}h{2}v{3}h-{2}z", x, y, box_width, kRowHeight);
      labels += text_at(x + box_width / 2, y, as_xml_text(box.label));
    }
    labels += '\n';
  }
  std::string boxes;
  for (std::size_t colour = 0; colour < kFills.size(); ++colour) {
    if (!outlines[colour].empty())
      boxes += fmt::format("<path fill=\"{}\" d=\"{}\"/>\n", kFills[colour], outlines[colour]);
  }

  const auto heading = static_cast<int>(std::max(picture.title.size(), picture.legend.size()));
  const int width = std::max(left + cols * box_width, kMargin + heading * kLetterWidth) + kMargin;
  return fmt::format(R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
                     R"(font-family="monospace" font-size="11">
<rect width="{0}" height="{1}" fill="#fff"/>
<g font-weight="bold">{2}</g>
<g fill="#555">{3}{4}</g>
<g stroke="#fff">
{5}</g>
<g text-anchor="middle">
{6}</g>
</svg>
)",
                     width, top + rows * kRowHeight + kMargin, text_at(kMargin, kMargin, as_xml_text(picture.title)),
                     text_at(kMargin, kMargin + kRowHeight, as_xml_text(picture.legend)), numbers, boxes, labels);
}

}  // namespace kachel::detail::cli

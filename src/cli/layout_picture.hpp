// Draws a matrix of labelled boxes, as text or as SVG.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kachel::detail::cli {

inline constexpr int kColours = 8;

struct Box {
  std::string label;
  int colour = kColours;  ///< kColours is the grey of padding.
};

struct Picture {
  std::string title;  ///< It may hold any bytes.
  std::string legend;
  int run = 1;  ///< One box covers so many columns of the matrix.
  std::vector<std::vector<Box>> rows = {};
};

std::string to_text(const Picture& picture);
std::string to_svg(const Picture& picture);

}  // namespace kachel::detail::cli

#include "cli/report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace kachel::detail::cli {

std::string Report::text() const {
  std::size_t width = 0;
  for (const auto& [label, text] : lines_) width = std::max(width, label.size());
  std::string all;
  for (const auto& [label, text] : lines_) all += fmt::format("{:{}}  {}\n", label, width, text);
  return all + picture_;
}

std::string Report::json() const {
  using Json = nlohmann::ordered_json;
  Json object = Json::object();
  for (const auto& [pointer, value] : fields_) {
    object[Json::json_pointer(pointer)] = std::visit([](const auto& held) { return Json(held); }, value);
  }
  return object.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

std::string size_text(double bytes) {
  constexpr std::array kUnits{"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  std::size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return fmt::format("{:.{}f} {}", bytes, unit == 0 ? 0 : 1, kUnits.at(unit));
}

std::string count_text(std::int64_t count, const char* one, const char* many) {
  return fmt::format("{} {}", count, count == 1 ? one : many);
}

}  // namespace kachel::detail::cli

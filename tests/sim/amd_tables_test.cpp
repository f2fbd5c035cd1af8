// Compares the model of AMD's matrix instructions with the tables that AMD's Matrix Instruction Calculator prints.
// KACHEL_AMD_LAYOUTS names their folder. A product would not do: it hides an order along K that is wrong in both
// operands.
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "sim/matrix_core.hpp"

namespace kachel::detail::test {
namespace {

using sim::MatrixCore;

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

/// The number that follows the last `mark`.
int number_after(const std::string& text, char mark) { return std::stoi(text.substr(text.rfind(mark) + 1)); }

/// Some bits of one lane's registers, and the elements that they hold or, if sparse, choose among.
struct Cell {
  int lane = 0;
  int first_bit = 0;  ///< counted through all the operand's registers
  std::vector<Coord> elements;
};

/// After two lines of title, columns are headed "v1" or "v1.[31:16]", and a cell is "A[2][8]" or several such.
std::vector<Cell> read_table(const std::filesystem::path& path) {
  std::ifstream file(path);
  std::string line;
  for (int i = 0; i < 3; ++i) std::getline(file, line);
  const std::vector<std::string> heads = split(line, ',');
  std::vector<Cell> cells;
  while (std::getline(file, line)) {
    const std::vector<std::string> row = split(line, ',');
    for (std::size_t i = 1; i < row.size(); ++i) {
      const int bit = heads.at(i).ends_with(']') ? number_after(heads[i], ':') : 0;
      Cell cell{std::stoi(row[0]), (32 * number_after(heads[i], 'v')) + bit, {}};
      for (const std::string& element : split(row[i], ' ')) {
        cell.elements.push_back({std::stoi(element.substr(2)), number_after(element, '[')});
      }
      cells.push_back(cell);
    }
  }
  return cells;
}

Type type_named(const std::string& name, Arch arch) {
  const bool fnuz = arch == Arch::gfx942;
  const std::map<std::string, Type> types = {{"f32", Type::fp32},
                                             {"f16", Type::fp16},
                                             {"bf16", Type::bf16},
                                             {"i8", Type::int8},
                                             {"iu8", Type::int8},
                                             {"fp8", fnuz ? Type::fp8_fnuz : Type::fp8},
                                             {"bf8", fnuz ? Type::bf8_fnuz : Type::bf8}};
  return types.at(name);
}

/// From such as "v_smfmac_f32_16x16x64_fp8_bf8".
WaveMmaForm form_named(const std::string& instruction, Arch arch) {
  const std::vector<std::string> words = split(instruction, '_');
  return {.a = type_named(words.at(4), arch),
          .b = type_named(words.back(), arch),
          .sparse = words[1] == "smfmac" || words[1] == "swmmac",
          .side = std::stoi(words[3]),
          .k = number_after(words[3], 'x')};
}

/// Under each valid nibble, the two values from `first` on must stand for the elements that it names.
bool chooses_among(const MatrixCore& core, const Cell& cell, int first) {
  for (u32 high = 1; high < 4; ++high) {
    for (u32 low = 0; low < high; ++low) {
      const u32 places = (low | high << 2) << (2 * first);  // the other nibbles are not valid
      if (core.place_of_kept_value(cell.lane, first, places) != cell.elements.at(low)) return false;
      if (core.place_of_kept_value(cell.lane, first + 1, places) != cell.elements.at(high)) return false;
    }
  }
  return true;
}

bool agrees(const MatrixCore& core, const WaveMmaForm& form, char operand, const Cell& cell) {
  const int index = cell.first_bit / bits_of(form.a);
  const Coord element = cell.elements.at(0);
  if (operand == 'D') return core.place_of_sum(cell.lane, cell.first_bit / 32) == element;
  if (operand == 'B') return core.place_of_value(cell.lane, index) == Coord{element.col, element.row};
  if (operand == 'k') return chooses_among(core, cell, cell.first_bit / 2);
  return form.sparse ? chooses_among(core, cell, index) : core.place_of_value(cell.lane, index) == element;
}

void expect_model_agrees(Arch arch, const std::string& instruction, char operand, const std::vector<Cell>& cells) {
  SCOPED_TRACE(traits_of(arch).name);
  const WaveMmaForm form = form_named(instruction, arch);
  const MatrixCore core(arch, form);
  const int in_a_lane = operand == 'D' ? core.sums() : core.values() / (form.sparse && operand != 'B' ? 4 : 1);
  ASSERT_EQ(std::ssize(cells), traits_of(arch).lanes * in_a_lane);
  for (const Cell& cell : cells) {
    ASSERT_TRUE(agrees(core, form, operand, cell)) << "lane " << cell.lane << ", from bit " << cell.first_bit;
  }
}

TEST(AmdTables, AgreeWithTheModelOfEveryInstruction) {
  const char* folder = std::getenv("KACHEL_AMD_LAYOUTS");
  if (folder == nullptr || *folder == '\0') GTEST_SKIP() << "KACHEL_AMD_LAYOUTS names no folder of AMD's tables";
  // gfx950 has no tables of its own, and keeps these instructions of gfx942.
  const std::map<std::string, std::vector<Arch>> chips = {{"cdna3", {Arch::gfx942, Arch::gfx950}},
                                                          {"rdna4", {Arch::gfx1201}}};
  int compared = 0;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().extension() != ".csv") continue;
    SCOPED_TRACE(entry.path().string());
    const std::vector<std::string> name = split(entry.path().stem().string(), '.');
    if (name.at(1).ends_with("_xf32")) continue;  // Kachel uses neither of the two xf32 instructions
    for (const Arch arch : chips.at(name[0])) expect_model_agrees(arch, name[1], name.at(2)[0], read_table(entry));
    ++compared;
  }
  EXPECT_GT(compared, 0) << folder << " has no tables";
  RecordProperty("tables", compared);
}

}  // namespace
}  // namespace kachel::detail::test

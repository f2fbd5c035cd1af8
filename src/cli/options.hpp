// Holds what the user typed as plain values, so that only one file has to include the parser.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "op/operator.hpp"
#include "ops/weight/described.hpp"

namespace kachel::detail::cli {

/// A leading dimension counts elements, and is 0 for a packed matrix. It has two flags, and errors name the typed one.
struct StrideOption {
  std::int64_t elements = 0;
  std::string flag = {};
};

/// This block of a packed B shares one scale. Either side may be -1, for all.
struct GroupOption {
  std::int64_t size = -1;  ///< It runs along K.
  std::int64_t rows = 1;
};

/// These flags describe C[m, n] = activation(alpha * A[m, k] * B[k, n] + beta * C + bias[n]).
struct ProblemOptions {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  Type a = Type::bf16;
  Type b = Type::bf16;
  Format fp4_format = Format::mxfp4;  ///< Two formats have codes of that type.
  Type c = Type::bf16;
  std::string layout = "rcr";
  StrideOption stride_a = {};
  StrideOption stride_b = {};
  StrideOption stride_c = {};
  std::int64_t batch = 1;
  bool preshuffle = false;
  std::optional<GroupOption> group = {};
  std::optional<std::int64_t> a_group_size = {};
  ScaleTraits scales = {};
  bool zeros = false;
  bool sparse = false;
  float alpha = 1;
  float beta = 0;
  bool bias = false;
  Activation activation = Activation::none;
  bool fast_math = false;
  std::string constraints = {};
  std::string ck_constraints = {};  ///< These are CK Tile's flags among the constraints, as they were typed.
};

/// These flags describe a call of any operator in the table.
struct CallOptions {
  const op::Operator* entry = nullptr;
  std::map<std::string_view, std::vector<std::string>> typed = {};  ///< The key is a parameter's name.
  std::optional<std::int64_t> sample = {};
  std::optional<op::SampleSize> sample_size = {};
  ScaleTraits scales = {};
  std::string constraints = {};
};

struct RunOptions {
  std::string target = "auto";
  bool verify = false;
  bool check = false;
  Replays replays = {};
};

struct GemmOptions : RunOptions {
  ProblemOptions problem;
};

struct CompileOptions {
  std::string arch;
  std::optional<std::string> output;
  bool for_loader = false;  ///< Only the JSON has room for the kernel's arguments and launches.
};

struct SearchFlags {
  std::string target = "auto";
  std::int64_t kernels = 24;
};

/// It includes both ends.
struct SizeRange {
  std::int64_t first = 0;
  std::int64_t last = 0;
};

struct TuneOptions {
  ProblemOptions problem;  ///< Its own sizes are not used.
  std::vector<SizeRange> m;
  std::vector<std::int64_t> n;
  std::vector<std::int64_t> k;
  SearchFlags search = {};
};

struct CacheOptions {
  bool clear = false;
  bool clear_tuned = false;
};

}  // namespace kachel::detail::cli

// What the user typed, as plain values, so that only one file has to include the parser.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kachel/core/activation.hpp"
#include "kachel/core/number.hpp"
#include "kachel/host/weight.hpp"
#include "runtime/target.hpp"

namespace kachel::detail::cli {

/// A leading dimension in elements, or 0 for a packed matrix. It has two spellings, and an error names the one typed.
struct StrideOption {
  std::int64_t elements = 0;
  std::string flag = {};
};

/// The part of a packed B that shares one scale. Either side may be -1, for all.
struct GroupOption {
  std::int64_t size = -1;  ///< along K
  std::int64_t rows = 1;
};

/// C[m, n] = activation(alpha * A[m, k] * B[k, n] + beta * C + bias[n]). `gemm`, `compile` and `tune` share these.
struct ProblemOptions {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  Type a = Type::bf16;
  Type b = Type::bf16;
  Format fp4_format = Format::mxfp4;  ///< two formats have codes of that type
  Type c = Type::bf16;
  std::string layout = "rcr";
  StrideOption stride_a = {};
  StrideOption stride_b = {};
  StrideOption stride_c = {};
  std::int64_t batch = 1;
  bool preshuffle = false;
  std::optional<GroupOption> group = {};
  std::optional<std::int64_t> a_group_size = {};
  std::optional<Type> scale_type = {};
  bool late_scales = false;
  bool zeros = false;
  bool sparse = false;
  float alpha = 1;
  float beta = 0;
  bool bias = false;
  Activation activation = Activation::none;
  bool fast_math = false;
  std::string constraints = {};
  std::string ck_constraints = {};  ///< the flags of CK Tile that are among the constraints, as typed
};

struct GemmOptions {
  ProblemOptions problem;
  std::string target = "auto";
  bool verify = false;
  bool check = false;
  Replays replays = {};
};

struct CompileOptions {
  ProblemOptions problem;
  std::string arch;
  std::optional<std::string> output;
  bool describe = false;  ///< the kernel's arguments and launches, which only the JSON has room for
};

/// From `first` to `last`, both included.
struct SizeRange {
  std::int64_t first = 0;
  std::int64_t last = 0;
};

struct TuneOptions {
  ProblemOptions problem;  ///< without its sizes
  std::vector<SizeRange> m;
  std::vector<std::int64_t> n;
  std::vector<std::int64_t> k;
  std::string target = "auto";
  std::int64_t kernels = 24;
};

struct CacheOptions {
  bool clear = false;
  bool clear_tuned = false;
};

}  // namespace kachel::detail::cli

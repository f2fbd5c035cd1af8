#include "ops/gemm/matmul_entry.hpp"

#include "kachel/gemm/config_error.hpp"
#include "ops/gemm/function.hpp"
#include "ops/gemm/reference.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {
namespace {

/// Where an array's matrices are. A vector lacks one of their two dimensions, and a product those that its operands do.
struct Stack {
  Stack(const Array& whole, bool with_rows, bool with_cols)
      : array(whole),
        has_rows(with_rows),
        has_cols(with_cols),
        batch_rank(whole.rank() - (with_rows ? 1 : 0) - (with_cols ? 1 : 0)) {}

  std::int64_t rows() const { return has_rows ? array.shape[batch_rank] : 1; }

  Matrix first_matrix() const {
    return matrix_in(array, has_cols ? array.rank() - 1 : array.rank(), 0, rows(),
                     has_rows ? array.strides[batch_rank] : 0);
  }

  /// The matrix at a place in the batch of the result.
  ConstTensor matrix_at(const Extents& place) const {
    const Extents index = broadcast_index(array.shape.first(batch_rank), place);
    Matrix matrix = first_matrix();
    for (std::size_t dim = 0; dim < batch_rank; ++dim) {
      matrix.data = advanced(matrix.data, index[dim] * array.strides[dim], array.type);
    }
    return matrix;
  }

  const Array& array;
  bool has_rows;
  bool has_cols;
  std::size_t batch_rank;
};

struct Stacks {
  Stacks(const Array& left, const Array& right, const Array& result)
      : a(left, left.rank() > 1, true), b(right, true, right.rank() > 1), out(result, a.has_rows, b.has_cols) {}

  Stack a;
  Stack b;
  Stack out;
};

void check_operand_types(const Array& a, const Array& b) {
  if (!is_fnuz(a.type))
    check_type(a.name, a.type, {Type::bf16, Type::fp16, Type::fp32, Type::int8, Type::fp8, Type::bf8});
  if (can_multiply_unpacked(a.type, b.type)) return;
  if (is_half(a.type)) check_type(b.name, b.type, {a.type, Type::fp8, Type::bf8, Type::int8});
  if (is_fp8(a.type)) check_type(b.name, b.type, {Type::fp8, Type::bf8, Type::bf16, Type::fp16});
  if (is_fnuz(a.type)) check_type(b.name, b.type, {Type::fp8_fnuz, Type::bf8_fnuz});
  if (a.type == Type::int8) check_type(b.name, b.type, {a.type, Type::bf16, Type::fp16});
  check_type(b.name, b.type, {a.type});
}

/// It is the wider operand's type, unless both have 8 bits.
Type usual_result(Type a, Type b) {
  if (bits_of(a) > 8 || bits_of(b) > 8) return bits_of(a) > 8 ? a : b;
  return a == Type::int8 ? Type::int32 : Type::bf16;
}

[[noreturn]] void refuse_epilogue_of_int32() {
  throw BadCall(
      "out has type int32, which holds the exact product alone. For alpha, beta, a bias, an activation or an epilogue, "
      "use fp32");
}

[[noreturn]] void refuse_shapes(const Array& a, const Array& b, std::string_view fix) {
  throw BadCall(fmt::format("{} has shape {} and {} has shape {}: {}", a.name.text(), shape_text(a.shape),
                            b.name.text(), shape_text(b.shape), fix));
}

Sizes product_shape(const Results& results, const Array& a, const Array& b) {
  for (const Array* operand : {&a, &b}) {
    if (operand->rank() > 0) continue;
    throw BadCall(operand->name.text() + " has shape (): it must have one dimension or more. To scale, use alpha");
  }
  const Stack left(a, a.rank() > 1, true);
  const Stack right(b, true, b.rank() > 1);
  if (a.shape.back() != right.rows()) {
    refuse_shapes(a, b, fmt::format("the last dimension of the first must be {}, the second's K", right.rows()));
  }
  const Sizes of_a = results.shape_of(a);
  const Sizes of_b = results.shape_of(b);
  std::optional<Sizes> shape = broadcast(of_a.first(left.batch_rank), of_b.first(right.batch_rank));
  if (!shape) refuse_shapes(a, b, "their batch dimensions must be equal, or 1 in one of them");
  if (left.has_rows) shape->push_back(of_a[left.batch_rank]);
  if (right.has_cols) shape->push_back(of_b.back());
  return *shape;
}

/// Makes more rows of the batch's dimensions that share b, since one large product wastes less of its tiles than many.
void absorb_into_rows(Call& call, Walks& walks) {
  Walk rows{call.a.rows, {call.a.row_stride, 0, call.c.row_stride}};
  // A single row has no stride to keep to.
  Walk* longest =
      std::ranges::max_element(walks, {}, [](const Walk& walk) { return walk.strides[1] == 0 ? walk.extent : 0; });
  if (rows.extent == 1 && longest != walks.end() && longest->strides[1] == 0) {
    rows = *longest;
    walks.erase(longest);
  }
  rows = absorb(rows, walks);
  call.a.rows = call.c.rows = rows.extent;
  call.a.row_stride = rows.strides[0];
  call.c.row_stride = rows.strides[2];
}

}  // namespace

Parameters MatmulSettings::after(Parameters arrays) {
  using Self = MatmulSettings;
  arrays.insert(arrays.end(),
                {value("activation", &Self::activation), value("alpha", &Self::alpha), value("beta", &Self::beta),
                 value("out_dtype", &Self::out_dtype), value("fast_math", &Self::fast_math)});
  return arrays;
}

Type MatmulSettings::checked_type(const Array& a, const Array& b, const Array& bias, const Array& out,
                                  std::int64_t k) const {
  check_operand_types(a, b);
  check_activation(activation);
  const Type type = result_type(out, out_dtype, usual_result(a.type, b.type));
  const bool sums_integers = a.type == Type::int8 && b.type == Type::int8;
  if (!sums_integers) check_float(out.name, type);
  check_type(out.name, type, {Type::int32, Type::bf16, Type::fp16, Type::fp32});
  if (type == Type::int32 && (alpha != 1 || beta != 0 || bias || activation != Activation::none)) {
    refuse_epilogue_of_int32();
  }
  if (sums_integers && type != Type::int32 && k > kLongestInt8Sum) {
    throw BadCall(
        fmt::format("{} has K = {}, but int8 products are summed in int32, which can wrap above K = {}. Split K "
                    "and add the parts with beta = 1",
                    a.name.text(), k, kLongestInt8Sum));
  }
  return type;
}

ProductPrecision MatmulSettings::precision_of(const Array& a, const Array& b, const Array& out, std::int64_t k) const {
  const bool is_cut = bits_of(a.type) == 8 && bits_of(b.type) == 8 && a.type != Type::int8;
  return {is_cut ? Type::fp8 : Type::fp32, out.type == Type::int32 ? out.type : Type::fp32,
          fast_math && (is_cut || a.type == Type::fp32), k};
}

void MatmulSettings::check_product(Results& results, const Array& a, const Array& b, const Array& bias,
                                   Array& out) const {
  const Type type = checked_type(a, b, bias, out, a.rank() > 0 ? a.shape.back() : 0);
  const Sizes shape = product_shape(results, a, b);
  if (beta != 0 && out.state != Array::State::given) {
    throw BadCall(fmt::format("beta is {}, and there is no out for it to scale. Pass out, or leave beta out", beta));
  }
  if (bias) {
    check_float(bias.name, bias.type);
    check_shape(bias.name, bias, {b.rank() > 1 ? b.shape.back() : 1}, "one for each column of the result");
  }
  results.define(out, type, shape);
}

Call MatmulSettings::first_product(const Array& a, const Array& b, const Array& bias, const Array& out) const {
  const Stacks stacks(a, b, out);
  return {.a = ConstMatrix(stacks.a.first_matrix()),
          .b = transposed(Matrices(stacks.b.first_matrix())),
          .c = ConstMatrix(stacks.out.first_matrix()),
          .k = a.shape.back(),
          .bias = bias.optional_vector(),
          .activation = activation,
          .alpha = alpha,
          .beta = beta,
          .fast_math = fast_math};
}

ExpectedRow MatmulSettings::expected_row(const Array& a, const Array& b, const Array& bias, const Array& out,
                                         const Extents& index) const {
  const Stacks stacks(a, b, out);
  const ProductPrecision precision = precision_of(a, b, out, a.shape.back());
  ExpectedRow row;
  for (std::int64_t last = 0; last < (out.rank() == 0 ? 1 : out.shape.back()); ++last) {
    Extents place = index;
    if (out.rank() > 0) place.push_back(last);
    const std::int64_t m = stacks.out.has_rows ? place[stacks.out.batch_rank] : 0;
    const std::int64_t n = stacks.out.has_cols ? last : 0;
    const Extents batch = place.first(stacks.out.batch_rank);
    ConstTensor columns = stacks.b.matrix_at(batch);
    std::swap(columns.shape[0], columns.shape[1]);
    std::swap(columns.strides[0], columns.strides[1]);
    const Expected sum = expected_dot(row_at(stacks.a.matrix_at(batch), {m}), row_at(columns, {n}), precision);
    const double addend = (beta == 0 ? 0 : beta * element_at(out, place)) + (bias ? element_at(bias, {n}) : 0);
    row.push_back(out.type == Type::int32 ? sum : expected_epilogue(sum, alpha, addend, activation));
  }
  return row;
}

Parameters Matmul::parameters() {
  return after({input("a", &Matmul::a), input("b", &Matmul::b), input("bias", &Matmul::bias).optional(),
                output("out", &Matmul::out), input("prologue_a.inputs", &Matmul::prologue_a_inputs).cpp_only(),
                input("prologue_b.inputs", &Matmul::prologue_b_inputs).cpp_only(),
                input("epilogue.inputs", &Matmul::epilogue_inputs).cpp_only()});
}

void Matmul::check(Results& results) {
  check_product(results, a, b, bias, out);
  if (out.type == Type::int32 && epilogue.arguments() > 0) refuse_epilogue_of_int32();
  check_function("prologue_a", prologue_a, prologue_a_inputs, a);
  check_function("prologue_b", prologue_b, prologue_b_inputs, b);
  check_function("epilogue", epilogue, epilogue_inputs, out);
}

Call Matmul::merged_product(Walks& loops) const {
  Call call = first_product(a, b, bias, out);
  call.of_a = function_of(prologue_a, prologue_a_inputs);
  call.of_b = function_of(prologue_b, prologue_b_inputs);
  call.of_c = function_of(epilogue, epilogue_inputs);
  for (Matrices& input : call.of_b.inputs) input = transposed(input);
  const Stacks stacks(a, b, out);
  const std::size_t rank = stacks.out.batch_rank;
  if (rank == 0) return call;
  loops =
      merge_dimensions(out.shape.first(rank), std::array{broadcast_strides(a, stacks.a.batch_rank, rank),
                                                         broadcast_strides(b, stacks.b.batch_rank, rank), out.strides});
  if (!keeps_batch) absorb_into_rows(call, loops);
  const Walk batch = take_longest(loops);
  call.a = {call.a, batch.extent, batch.strides[0]};
  call.b = {call.b, batch.extent, batch.strides[1]};
  call.c = {call.c, batch.extent, batch.strides[2]};
  call.batches = batch.extent;
  return call;
}

void Matmul::launch(Launcher& launcher) const {
  Walks loops;
  Call call = merged_product(loops);
  launch_each_step(launcher, loops, [&](Launcher& each, const Steps& offsets) {
    call.a.data = advanced(a.data, offsets[0], a.type);
    call.b.data = advanced(b.data, offsets[1], b.type);
    call.c.data = advanced(out.data, offsets[2], out.type);
    launch_gemm(each, call);
  });
}

double Matmul::operations() const {
  return 2 * static_cast<double>(count_elements(out.shape)) * static_cast<double>(a.shape.back());
}

Matmul Matmul::sample(Sampler& draw) {
  const Type type =
      draw.is_large() ? Type::bf16 : draw.pick({draw.float_type(), draw.float_type(), Type::int8, Type::fp8});
  const Extents batch = draw.one_in(3) ? draw.leading({3, 2, 4}) : Extents{};
  const std::int64_t m = draw.extent({70, 128, 4096});
  const std::int64_t n = draw.extent({70, 512, 8192, 64});
  const std::int64_t k = draw.extent({200, 512, 8192, 64});
  Matmul call{
      {}, Sampler::array(type, batch, {m, k}), Sampler::array(type, draw.one_in(2) ? batch : Extents{}, {k, n})};
  if (draw.one_in(2)) {
    call.b.strides[call.b.rank() - 2] = 1;
    call.b.strides.back() = k;
  }
  if (type != Type::int8 && draw.one_in(3)) {
    call.bias = Sampler::array(Type::fp32, {n});
    call.alpha = 0.5F;
  }
  return call;
}

Operators matmul_operators() { return operators_of<Matmul>(); }

}  // namespace kachel::detail::op

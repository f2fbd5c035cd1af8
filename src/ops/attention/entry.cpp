// The parameters and results of attention's two passes, and their C++ functions.
#include "ops/attention/entry.hpp"

#include "ops/kv_cache/heads.hpp"
#include "ops/table.hpp"
#include "ops/weight/weight.hpp"

namespace kachel::detail::op {
namespace {

Array memory_of(const PackedWeight* weight) {
  if (weight == nullptr) return {};
  return ConstTensor(weight->internals().memory.get(), Type::uint8, weight->device(),
                     {static_cast<std::int64_t>(weight->bytes())});
}

Attention forward_entry(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& out,
                        const AttentionOptions& options) {
  return {AttentionInputs::of(q, k, v, options), options.lse.has_value(), out, options.lse,
          memory_of(options.prefetch)};
}

AttentionBackward backward_entry(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v,
                                 const AttentionResults& results, const AttentionGradients& gradients,
                                 const AttentionOptions& options) {
  return {AttentionInputs::of(q, k, v, options),
          results.dy,
          results.y,
          results.lse,
          results.dlse,
          gradients.dbias.has_value(),
          gradients.dsinks.has_value(),
          gradients.dq,
          gradients.dk,
          gradients.dv,
          gradients.dbias,
          gradients.dsinks};
}

void check_forward_results(const AttentionBackward& call) {
  Extents shape = call.q.shape;
  shape.back() = call.v.shape.back();
  for (const Array* each : {&call.y, &call.dy}) {
    check_type(each->name, each->type, {call.q.type});
    check_shape(each->name, *each, shape, "like the result of attention");
  }
  for (const Array* each : {&call.lse, &call.dlse}) {
    if (!*each) continue;
    check_type(each->name, each->type, {Type::fp32});
    check_shape(each->name, *each, as_in_lse(shape), "like the log-sum-exps of attention");
  }
}

}  // namespace

Parameters Attention::parameters() {
  using Self = Attention;
  return parameters_before({value("return_lse", &Self::return_lse), input("prefetch", &Self::prefetch).optional(),
                            output("out", &Self::out), result("lse", &Self::lse)});
}

void Attention::check(Results& results) {
  const Sizes shape = check_inputs(results);
  if (prefetch) {
    check_type(prefetch.name, prefetch.type, {Type::uint8});
    check_rank(prefetch.name, prefetch, 1);
  }
  results.define(out, q.type, shape);
  results.define(lse, Type::fp32, return_lse ? as_in_lse(shape) : Sizes{0});
}

Parameters AttentionBackward::parameters() {
  using Self = AttentionBackward;
  return parameters_before({input("dy", &Self::dy), input("y", &Self::y), input("lse", &Self::lse),
                            input("dlse", &Self::dlse).optional(), value("bias_gradient", &Self::bias_gradient),
                            value("sink_gradient", &Self::sink_gradient), result("dq", &Self::dq),
                            result("dk", &Self::dk), result("dv", &Self::dv), result("dbias", &Self::dbias),
                            result("dsinks", &Self::dsinks)});
}

void AttentionBackward::check(Results& results) {
  if (block_table) throw BadCall("block_table is given, but a paged cache has no gradients. Gather its pages first");
  check_inputs(results);
  check_forward_results(*this);
  if (bias_gradient && (!bias || bias.type == Type::uint8))
    throw BadCall("the gradient of bias is asked for, but only a bias of floats has one");
  if (sink_gradient && !sinks) throw BadCall("the gradient of sinks is asked for, but the call has none");
  results.define(dq, q.type, results.shape_of(q));
  results.define(dk, q.type, results.shape_of(k));
  results.define(dv, q.type, results.shape_of(v));
  results.define(dbias, bias_gradient ? bias.type : Type::fp32, bias_gradient ? results.shape_of(bias) : Sizes{0});
  results.define(dsinks, Type::fp32, sink_gradient ? results.shape_of(sinks) : Sizes{0});
}

Operators attention_operators() { return operators_of<Attention, AttentionBackward>(); }

}  // namespace kachel::detail::op

void kachel::attention(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& out,
                       const AttentionOptions& options) {
  detail::op::run(detail::op::forward_entry(q, k, v, out, options), options);
}

std::size_t kachel::attention_workspace_bytes(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v,
                                              const Tensor& out, const AttentionOptions& options) {
  detail::op::Attention call = detail::op::forward_entry(q, k, v, out, options);
  return detail::op::rehearse(call, detail::op::run_options(options)).scratch_bytes;
}

void kachel::attention_backward(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v,
                                const AttentionResults& results, const AttentionGradients& gradients,
                                const AttentionOptions& options) {
  detail::op::run(detail::op::backward_entry(q, k, v, results, gradients, options), options);
}

std::size_t kachel::attention_backward_workspace_bytes(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v,
                                                       const AttentionResults& results,
                                                       const AttentionGradients& gradients,
                                                       const AttentionOptions& options) {
  detail::op::AttentionBackward call = detail::op::backward_entry(q, k, v, results, gradients, options);
  return detail::op::rehearse(call, detail::op::run_options(options)).scratch_bytes;
}

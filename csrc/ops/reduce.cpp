// Reductions of each item to one row. One private operator, which takes the public one's name, does them all.
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/DefaultDtype.h>

#include "ops/composed.h"
#include "ops/copying.h"
#include "ops/operator.h"

namespace ragged {
namespace {

using MaybeScalar = std::optional<Scalar>;

struct Kind {
  const char* op;
  Reduction reduction;
  bool with_indices = false;

  bool orders() const { return reduction == Reduction::kMax || reduction == Reduction::kMin; }
  bool accumulates() const { return reduction == Reduction::kSum || reduction == Reduction::kProd; }
};

const Kind& kind_of(std::string_view name) {
  static constexpr Kind kKinds[] = {{"sum", Reduction::kSum},       {"mean", Reduction::kMean},
                                    {"max", Reduction::kMax, true}, {"min", Reduction::kMin, true},
                                    {"amax", Reduction::kMax},      {"amin", Reduction::kMin},
                                    {"prod", Reduction::kProd},     {"logsumexp", Reduction::kLogSumExp},
                                    {"var", Reduction::kVar}};
  const Kind* kind =
      std::find_if(std::begin(kKinds), std::end(kKinds), [&](const Kind& each) { return name == each.op; });
  TORCH_CHECK(kind != std::end(kKinds), "'", name, "' is not a reduction.");
  return *kind;
}

// The dtype in which a kernel reads the values.
at::ScalarType kernel_dtype(const Kind& kind, at::ScalarType dtype) {
  if (is_kernel_float(dtype)) return dtype;
  if (kind.reduction == Reduction::kProd && at::isComplexType(dtype)) return at::kComplexDouble;
  TORCH_CHECK(at::isIntegralType(dtype, true) && (kind.accumulates() || (kind.orders() && dtype != at::kUInt64)),
              kind.op, ": values of dtype ", dtype, " are not supported. Convert them to float32.");
  return (dtype == at::kBool || dtype == at::kByte) && !kind.with_indices ? at::kByte : at::kLong;
}

std::tuple<Tensor, Tensor> reduce(const Tensor& values, const Tensor& offsets, std::string_view name,
                                  const MaybeScalar& initial, double correction) {
  const Kind& kind = kind_of(name);
  const auto dtype = values.scalar_type();
  const CheckedBatch batch(kind.op, values, offsets, kernel_dtype(kind, dtype), kind.orders() && !initial ? 1 : 0,
                           " Pass an initial value to allow empty items.");
  TORCH_CHECK(kind.orders() || !initial, kind.op, " takes no initial value.");
  if (initial) Fill(kind.op, "initial", *initial, dtype);

  const bool counts = kind.accumulates() && at::isIntegralType(dtype, true);
  Tensor result = batch.allocate({batch.offsets.items}, counts ? at::kLong : batch.dtype);
  const Tensor indices = batch.allocate({kind.with_indices ? batch.offsets.items : 0}, at::kLong);
  if (result.numel() > 0) {
    batch.on_device()->items.reduce(kind.reduction, batch, correction, result.mutable_data_ptr(),
                                    kind.with_indices ? indices.mutable_data_ptr<int64_t>() : nullptr);
  }
  if (initial) {
    const Tensor bound = at::scalar_tensor(*initial, values.options()).to(result.dtype());
    const Tensor bounded = kind.reduction == Reduction::kMax ? at::maximum(result, bound) : at::minimum(result, bound);
    if (kind.with_indices) indices.masked_fill_(bounded.ne(result).logical_and_(result.eq(result)), -1);
    result = bounded;
  }
  return {dense_as(result, counts ? at::kLong : dtype), indices};
}

Tensor reduce_backward(const Tensor& grad, const Tensor& values, const Tensor& offsets, const Tensor& result,
                       std::string_view name, double correction) {
  const Kind& kind = kind_of(name);
  const auto dtype = values.scalar_type();
  const CheckedBatch batch(kind.op, values, offsets, dtype);
  const Shape shape = shape_of({batch.offsets.items}, values, 1);
  check_like(kind.op, "grad", grad, values, shape);
  check_like(kind.op, "result", result, values, shape);
  if (!is_kernel_float(dtype)) {
    return dense_as(composed::reduce_backward(kind.reduction, grad, values, offsets, result, correction), dtype);
  }
  Tensor output = batch.allocate({batch.offsets.total}, dtype);
  if (output.numel() == 0) return output;
  batch.on_device()->items.reduce_backward(kind.reduction, batch, correction, dense_as(result, dtype).const_data_ptr(),
                                           dense_as(grad, dtype).const_data_ptr(), output.mutable_data_ptr());
  return output;
}

std::tuple<Tensor, Tensor> reduce_with_history(const Tensor& values, const Tensor& offsets, std::string_view name,
                                               const MaybeScalar& initial, double correction) {
  const auto [result, indices] = Operator<reduce>::below_autograd(values, offsets, name, initial, correction);
  if (!needs_history(values)) return {result, indices};
  const Kind& kind = kind_of(name);
  const SymInt total = values.sym_size(0);
  if (kind.with_indices) {
    record("MaxBackward", values, result, {offsets, indices}, [total](const Backward& b) {
      const Tensor one_each = call::even_offsets(b.grad.sym_size(0), 1, b.grad);
      return Tensors{call::scatter_add(b.grad, b.saved[0], b.saved[1], one_each, Bounds::kSkip, total)};
    });
  } else if (kind.reduction == Reduction::kSum || kind.reduction == Reduction::kMean) {
    record("SumBackward", values, result, offsets, [total, &kind](const Backward& b) {
      Tensor grad = b.grad;
      if (kind.reduction == Reduction::kMean) {
        // An empty item's share is never used, but must not be a nan in the next derivative.
        const Tensor lengths = call::lengths(kind.op, b.saved[0], total);
        grad = composed::widened(grad) / per_row(c10::GradMode::is_enabled() ? lengths.clamp_min(1) : lengths, grad);
        if (grad.dtype() != b.grad.dtype()) grad = grad.to(b.grad.dtype());
      }
      return Tensors{call::spread(grad, b.saved[0], total)};
    });
  } else {
    record("ReduceBackward", values, result, {values, offsets, result}, [&kind, correction](const Backward& b) {
      const Tensor &values = b.saved[0], &offsets = b.saved[1], &result = b.saved[2];
      return Tensors{c10::GradMode::is_enabled()
                         ? composed::reduce_backward(kind.reduction, b.grad, values, offsets, result, correction)
                         : Operator<reduce_backward>::call(b.grad, values, offsets, result, kind.op, correction)};
    });
  }
  return {result, indices};
}

Tensor var(const Tensor& values, const Tensor& offsets, double correction) {
  if (values.is_complex()) return var(at::view_as_real(values.resolve_conj()), offsets, correction).sum(-1);
  return std::get<0>(Operator<reduce>::call(values, offsets, "var", std::nullopt, correction));
}

Tensor logsumexp(const Tensor& values, const Tensor& offsets) {
  const bool exact = at::isIntegralType(values.scalar_type(), true);
  return call::reduce("logsumexp", exact ? values.to(c10::get_default_dtype()) : values, offsets);
}

// As in torch, the result for uint8 is uint8.
Tensor any_or_all(bool any, const Tensor& values, const Tensor& offsets) {
  const Tensor result =
      call::reduce(any ? "amax" : "amin", values.scalar_type() == at::kBool ? values : values.ne(0), offsets, !any);
  return values.scalar_type() == at::kByte ? result.to(at::kByte) : result;
}

}  // namespace

Tensor call::reduce(const char* op, const Tensor& values, const Tensor& offsets, const MaybeScalar& initial) {
  if (values.is_complex() && values.dim() > 0 && (op == std::string_view("sum") || op == std::string_view("mean"))) {
    return at::view_as_complex(call::reduce(op, at::view_as_real(values.resolve_conj()), offsets));
  }
  return std::get<0>(Operator<ragged::reduce>::call(values, offsets, op, initial, 0));
}

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<reduce>::define(
      library, "_reduce(Tensor values, Tensor offsets, str op, Scalar? initial, float correction) -> (Tensor, Tensor)",
      reduce_with_history);
  Operator<reduce_backward>::define(library,
                                    "_reduce_backward(Tensor grad, Tensor values, Tensor offsets, Tensor result, str "
                                    "op, float correction) -> Tensor");
  const auto schema = [](const char* op, const char* more = ") -> Tensor") {
    return c10::str(op, "(Tensor values, Tensor offsets", more);
  };
  for (const char* op : {"sum", "mean", "prod"}) {
    define_composite(library, schema(op).c_str(),
                     [op](const Tensor& values, const Tensor& offsets) { return call::reduce(op, values, offsets); });
  }
  for (const char* op : {"amax", "amin"}) {
    define_composite(library, schema(op, ", Scalar? initial=None) -> Tensor").c_str(),
                     [op](const Tensor& values, const Tensor& offsets, const MaybeScalar& initial) {
                       return call::reduce(op, values, offsets, initial);
                     });
  }
  for (const char* op : {"max", "min"}) {
    define_composite(library, schema(op, ", Scalar? initial=None) -> (Tensor values, Tensor indices)").c_str(),
                     [op](const Tensor& values, const Tensor& offsets, const MaybeScalar& initial) {
                       return Operator<reduce>::call(values, offsets, op, initial, 0);
                     });
  }
  for (const bool any : {true, false}) {
    define_composite(library, schema(any ? "any" : "all").c_str(),
                     [any](const Tensor& values, const Tensor& offsets) { return any_or_all(any, values, offsets); });
  }
  define_composite(library, schema("logsumexp").c_str(), logsumexp);
  define_composite(library, schema("var", ", float correction=1) -> Tensor").c_str(), var);
}

}  // namespace ragged

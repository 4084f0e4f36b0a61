// The ops of an optimizer step. core/step/abi.h defines `flags`, `scalars` and `options`.
#include "absl/status/status_macros.h"
#include "core/step/plan.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tf/adapter.h"

namespace keras_opt {
namespace {

using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::ShapeHandle;

absl::Status InferNormsShape(InferenceContext* c, bool has_norms) {
  std::vector<int64_t> flags;
  ABSL_RETURN_IF_ERROR(c->GetAttr("flags", &flags));
  c->set_output(0, c->Vector(has_norms ? flags.size() : 0));
  return absl::OkStatus();
}

absl::Status InferSummedRowsShapes(InferenceContext* c) {
  const int count = c->num_inputs() / 2;
  for (int i = 0; i < count; ++i) {
    ShapeHandle values, indices;
    ABSL_RETURN_IF_ERROR(c->WithRankAtLeast(c->input(i), 1, &values));
    ABSL_RETURN_IF_ERROR(c->WithRank(c->input(count + i), 1, &indices));
    c->set_output(i, values);
    c->set_output(count + i, indices);
  }
  return absl::OkStatus();
}

absl::Status InferApplyShape(InferenceContext* c) {
  bool measure;
  ABSL_RETURN_IF_ERROR(c->GetAttr("measure", &measure));
  return InferNormsShape(c, measure);
}

absl::Status InferShapeFromSizes(InferenceContext* c, int output) {
  std::vector<int64_t> sizes;
  ABSL_RETURN_IF_ERROR(c->GetAttr("sizes", &sizes));
  tensorflow::TensorShape known;
  ABSL_RETURN_IF_ERROR(tensorflow::TensorShape::BuildTensorShape(sizes, &known));
  ShapeHandle shape;
  ABSL_RETURN_IF_ERROR(c->MakeShapeFromTensorShape(known, &shape));
  c->set_output(output, shape);
  return absl::OkStatus();
}

// Computes the norm of `gradient * unscale + accumulator` for each entry. It is not finite if any
// element is not finite. `rows` has one tensor for each sparse gradient that has an accumulator.
REGISTER_OP("KerasOptMeasure")
    .Input("unscale: float64")
    .Input("gradients: Tgradients")
    .Input("accumulators: Taccumulators")
    .Input("rows: Nrows * int64")
    .Output("norms: float64")
    .Attr("flags: list(int)")
    .Attr("slices: list(int) = []")  // Of `accumulators`. See core/slices.h.
    .Attr("Tgradients: list({half, bfloat16, float, double}) >= 0")
    .Attr("Taccumulators: list({float, double}) >= 0")
    .Attr("Nrows: int >= 0")
    .SetShapeFn([](InferenceContext* c) { return InferNormsShape(c, true); });

// Computes the `scalars` and `clip_factors` of Apply, and the next values of the optimizer's scalar
// state. It writes no variable, because the state may be spread over several devices, and must not
// advance unless Apply succeeds. `entries` has a row for each gradient: its row in `options`, and
// its DecisionEntryFlag bits. `flags` selects the tensors in `state`, which are, in order:
//   norms                       The result of Measure.
//   loss_scale_hyperparameters  With the next two, a dynamic loss scale.
//   loss_scale
//   finite_step_count           The consecutive finite steps since the scale last changed.
//   has_average                 Whether a step has filled the moving averages.
//   rule_state                  Nadam's product of momentum coefficients.
//   are_overwrites_finite       Whether the gradients that overwrite their variables are finite.
//   are_indices_valid           Whether all sparse indices are in range.
REGISTER_OP("KerasOptDecide")
    .Input("hyperparameters: float64")
    .Input("options: float64")
    .Input("entries: int64")
    .Input("learning_rate: float64")
    .Input("call_count: int64")
    .Input("state: Tstate")
    .Output("scalars: float64")
    .Output("clip_factors: float64")
    .Output("call_increment: int64")
    .Output("skip_increment: int64")
    .Output("grad_norm: float")
    .Output("loss_scale: float")
    .Output("finite_step_count: int64")
    .Output("has_average: int64")
    .Output("rule_state: float64")
    .Attr("rule: string")
    .Attr("flags: int")
    .Attr("true_arguments: int")
    .Attr("Tstate: list({float, double, int64}) >= 0")
    .SetShapeFn([](InferenceContext* c) -> absl::Status {
      enum { kEntriesInput = 2 };
      enum { kScalarsOutput, kClipFactorsOutput, kFirstScalarOutput };
      ShapeHandle entries;
      ABSL_RETURN_IF_ERROR(c->WithRank(c->input(kEntriesInput), 2, &entries));
      c->set_output(kScalarsOutput, c->Vector(InferenceContext::kUnknownDim));
      c->set_output(kClipFactorsOutput, c->Vector(c->Dim(entries, 0)));
      for (int i = kFirstScalarOutput; i < c->num_outputs(); ++i) c->set_output(i, c->Scalar());
      return absl::OkStatus();
    });

// Updates many weights and their state in place. Each element of `variables` is a handle or a
// vector of handles. If `measure` is true, `norms` is the result of KerasOptMeasure. With
// `gradient_slices`, `gradients` is one tensor, of which each gradient is a slice at any offset.
REGISTER_OP("KerasOptApply")
    .Input("variables: Nvariables * resource")
    .Input("scalars: float64")
    .Input("options: float64")
    .Input("clip_factors: float64")
    .Input("gradients: Tgradients")
    .Input("rows: Nrows * int64")
    .Output("norms: float64")
    .Attr("rule: string")
    .Attr("slots: int")
    .Attr("flags: list(int)")
    .Attr("positions: list(int)")
    .Attr("decays: list(int)")
    .Attr("names: string")
    .Attr("measure: bool")
    .Attr("slices: list(int) = []")  // Of `variables`. See core/slices.h.
    .Attr("Nvariables: int >= 1")
    .Attr("Tgradients: list({half, bfloat16, float, double}) >= 0")
    .Attr("Nrows: int >= 0")
    .Attr("gradient_slices: list(int) = []")
    .SetIsStateful()
    .SetShapeFn(InferApplyShape);

// As Apply, for a rule with kOutputsDirection. It updates the slots and accumulators, and leaves
// the weights unchanged. `directions` has the shape `sizes`, and holds the entries' results in
// order.
REGISTER_OP("KerasOptComputeDirections")
    .Input("variables: Nvariables * resource")
    .Input("scalars: float64")
    .Input("options: float64")
    .Input("clip_factors: float64")
    .Input("gradients: Tgradients")
    .Input("rows: Nrows * int64")
    .Output("norms: float64")
    .Output("directions: T")
    .Attr("rule: string")
    .Attr("slots: int")
    .Attr("flags: list(int)")
    .Attr("positions: list(int)")
    .Attr("decays: list(int)")
    .Attr("names: string")
    .Attr("measure: bool")
    .Attr("slices: list(int)")
    .Attr("sizes: list(int)")
    .Attr("T: {float, double}")
    .Attr("Nvariables: int >= 1")
    .Attr("Tgradients: list({half, bfloat16, float, double}) >= 1")
    .Attr("Nrows: int >= 0")
    .SetIsStateful()
    .SetShapeFn([](InferenceContext* c) -> absl::Status {
      ABSL_RETURN_IF_ERROR(InferApplyShape(c));
      return InferShapeFromSizes(c, 1);
    });

// Applies a rule to tensors instead of variables. `values` holds a weight followed by its slots.
REGISTER_OP("KerasOptUpdate")
    .Input("scalars: float64")
    .Input("options: float64")
    .Input("gradient: T")
    .Input("values: N * T")
    .Output("results: N * T")
    .Attr("rule: string")
    .Attr("constants: list(int) = []")  // Ignored. Older SavedModels contain it.
    .Attr("N: int >= 1")
    .Attr("T: {half, bfloat16, float, double}")
    .SetShapeFn([](InferenceContext* c) -> absl::Status {
      enum { kScalars, kOptions, kGradient, kFirstValue };
      ShapeHandle shape = c->input(kGradient);
      for (int i = kFirstValue; i < c->num_inputs(); ++i) {
        ABSL_RETURN_IF_ERROR(c->Merge(shape, c->input(i), &shape));
      }
      for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, shape);
      return absl::OkStatus();
    });

// The backward pass of Update for the rules Sgd and Adam with only their required slots, and with
// the default options. `new_weight_grad` is also the gradient of the old weight.
REGISTER_OP("KerasOptUpdateGrad")
    .Input("scalars: float64")
    .Input("gradient: T")
    .Input("new_weight_grad: T")
    .Input("slots: N * T")
    .Input("new_slot_grads: N * T")
    .Output("scalar_grads: float64")
    .Output("gradient_grad: T")
    .Output("slot_grads: N * T")
    .Attr("rule: string")
    .Attr("N: int >= 0")
    .Attr("T: {half, bfloat16, float, double}")
    .SetShapeFn([](InferenceContext* c) {
      enum { kScalars, kGradient };
      c->set_output(0, c->input(kScalars));
      for (int i = 1; i < c->num_outputs(); ++i) c->set_output(i, c->input(kGradient));
      return absl::OkStatus();
    });

// Sums the rows that share an index. XLA requires static shapes, so both outputs are padded to the
// length of the input: `rows` with the largest int64, and `sums` with zeros. A negative `row_count`
// accepts any non-negative index.
REGISTER_OP("KerasOptSumRows")
    .Input("values: T")
    .Input("indices: Tindices")
    .Output("sums: Tsums")
    .Output("rows: int64")
    .Attr("row_count: int")
    .Attr("owner: string")
    .Attr("Tsums: {float, double}")
    .Attr("T: {half, bfloat16, float, double}")
    .Attr("Tindices: {int32, int64}")
    .SetShapeFn(InferSummedRowsShapes);

// SumRows for many gradients. `row_count` has one element for each, and `owner` one line.
REGISTER_OP("KerasOptSumRowsN")
    .Input("values: N * T")
    .Input("indices: N * Tindices")
    .Output("sums: N * Tsums")
    .Output("rows: N * int64")
    .Attr("row_count: list(int)")
    .Attr("owner: string")
    .Attr("Tsums: {float, double}")
    .Attr("N: int >= 1")
    .Attr("T: {half, bfloat16, float, double}")
    .Attr("Tindices: {int32, int64}")
    .SetShapeFn(InferSummedRowsShapes);

// Conversions to and from the int8 state of one of a rule's slots.
REGISTER_OP("KerasOptEncodeState")
    .Input("values: float")
    .Output("state: int8")
    .Attr("rule: string")
    .Attr("slot: int")
    .Attr("blocks_within_rows: bool")
    .SetShapeFn([](InferenceContext* c) -> absl::Status {
      bool within_rows;
      ABSL_RETURN_IF_ERROR(c->GetAttr("blocks_within_rows", &within_rows));
      int64_t size = InferenceContext::kUnknownDim;
      if (const auto values = c->input(0); c->FullyDefined(values)) {
        Shape shape;
        for (int i = 0; i < c->Rank(values); ++i) shape.push_back(c->Value(c->Dim(values, i)));
        size = GetInt8StateSize(shape, within_rows);
      }
      c->set_output(0, c->Vector(size));
      return absl::OkStatus();
    });

REGISTER_OP("KerasOptDecodeState")
    .Input("state: int8")
    .Output("values: float")
    .Attr("rule: string")
    .Attr("slot: int")
    .Attr("blocks_within_rows: bool")
    .Attr("sizes: list(int)")
    .SetShapeFn([](InferenceContext* c) { return InferShapeFromSizes(c, 0); });

// Access to a slice of a flat buffer. `range` is its offset and size. It is an input rather than an
// attribute because eager mode caches a kernel for each set of attributes. `value` shares memory
// with `buffer`.
REGISTER_OP("KerasOptReadSlice")
    .Input("buffer: T")
    .Input("range: int64")
    .Output("value: T")
    .Attr("T: {half, bfloat16, float, double, int8}")
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->Vector(InferenceContext::kUnknownDim));
      return absl::OkStatus();
    });

REGISTER_OP("KerasOptWriteSlice")
    .Input("buffer: resource")
    .Input("value: T")
    .Input("range: int64")
    .Attr("T: {half, bfloat16, float, double, int8}")
    .SetIsStateful()
    .SetShapeFn([](InferenceContext*) { return absl::OkStatus(); });

const RegisterWithTensorFlow kOps[] = {
    RegisterWithTensorFlow("KerasOptDecide"),
    RegisterWithTensorFlow("KerasOptReadSlice", RegisterWithTensorFlow::kCpuAndGpu, "range"),
    RegisterWithTensorFlow("KerasOptWriteSlice", RegisterWithTensorFlow::kCpuAndGpu, "range"),
    RegisterWithTensorFlow("KerasOptMeasure"),
    RegisterWithTensorFlow("KerasOptApply"),
    RegisterWithTensorFlow("KerasOptComputeDirections"),
    RegisterWithTensorFlow("KerasOptUpdate"),
    RegisterWithTensorFlow("KerasOptUpdateGrad"),
    RegisterWithTensorFlow("KerasOptSumRows"),
    RegisterWithTensorFlow("KerasOptSumRowsN"),
    RegisterWithTensorFlow("KerasOptEncodeState", RegisterWithTensorFlow::kCpuOnly),
    RegisterWithTensorFlow("KerasOptDecodeState", RegisterWithTensorFlow::kCpuOnly)};

}  // namespace
}  // namespace keras_opt

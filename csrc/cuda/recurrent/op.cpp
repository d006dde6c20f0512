// The recurrent layers' CUDA backend: turns tensors into views, plans a pass and runs it.
#include <ATen/ops/argsort.h>
#include <c10/core/DeviceGuard.h>

#include <cmath>

#include "args/common.h"
#include "core/cells/cells.h"
#include "cuda/recurrent/host_lengths.h"
#include "cuda/recurrent/pipeline/stack.h"
#include "cuda/recurrent/plan_costs.h"
#include "cuda/recurrent/torch_resources.h"
#include "drivers/recurrent.h"
#include "runtime/cuda_pipeline.h"
#include "runtime/plan_hooks.h"

namespace seqfuse::cuda::recurrent {
namespace {

// A vector is one column; the leading axes of a contiguous tensor are all rows.
Matrix matrix_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const int64_t columns = tensor.dim() == 1 ? 1 : tensor.size(-1);
  Matrix matrix{tensor.data_ptr(), args::dtype_of(tensor), tensor.size(0), columns,
                tensor.stride(0)};
  if (tensor.dim() == 2) matrix.column_stride = tensor.stride(1);
  if (tensor.dim() == 3) {
    matrix.rows *= tensor.size(1);
    matrix.row_stride = columns;
  }
  return matrix;
}

Array3 array_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.data_ptr(), args::dtype_of(tensor), tensor.size(-1),
          tensor.stride(0),  tensor.stride(-2),      tensor.stride(-1)};
}

Parameters parameters_of(const args::RecurrentWeights& own) {
  return {matrix_of(own.input), matrix_of(own.hidden), matrix_of(own.input_bias),
          matrix_of(own.hidden_bias), matrix_of(own.projection)};
}

std::array<Parameters, 2> parameters_of(const std::array<args::RecurrentWeights, 2>& weights) {
  return {parameters_of(weights[0]), parameters_of(weights[1])};
}

std::vector<Parameters> parameters_of(const std::vector<args::RecurrentWeights>& layers) {
  std::vector<Parameters> all;
  all.reserve(layers.size());
  for (const args::RecurrentWeights& own : layers) all.push_back(parameters_of(own));
  return all;
}

std::span<const int64_t> values_of(const at::Tensor& tensor) {
  return {tensor.const_data_ptr<int64_t>(), size_t(tensor.numel())};
}

// See direct.h.
bool can_be_direct(const args::RecurrentLayer& given) {
  if (given.has_projection() || given.lengths.defined() || given.has_packed_input()) return false;
  const at::ScalarType type = given.weights[0].input.scalar_type();
  const auto is_plain = [&](const at::Tensor& weight) {
    if (!weight.defined()) return true;
    return weight.scalar_type() == type &&
           (weight.dim() == 1 || (weight.stride(1) == 1 && weight.stride(0) >= weight.size(1)));
  };
  return (type == given.dtype || type == at::kFloat) &&
         std::ranges::all_of(given.weights, [&](const auto& own) {
           return is_plain(own.input) && is_plain(own.hidden) && is_plain(own.input_bias) &&
                  is_plain(own.hidden_bias);
         });
}

Problem inner_layer_of(const StackSizes& stack, Pass pass, bool allows_tf32) {
  const int64_t width = round_up(stack.hidden, args::kHiddenMultiple);
  return {
      traits_of(stack.cell),     pass,  stack.dtype, allows_tf32,      stack.steps,     stack.batch,
      stack.steps * stack.batch, width, width,       /*projection=*/0, /*directions=*/1};
}

PipelinePlan plan_stack(const Problem& inner, int64_t layers) {
  return plan_pipeline(inner, layers, current_device_facts(), plan_overrides(inner.cell.name),
                       CostModel());
}

bool pipeline_pays(const StackSizes& stack) {
  const c10::DeviceGuard guard(at::Device(at::kCUDA, at::DeviceIndex(stack.device)));
  const auto saved = [&](Pass pass) {
    return plan_stack(inner_layer_of(stack, pass, args::recurrence_allows_tf32()), stack.layers)
        .saved_microseconds;
  };
  if (stack.batch <= 0 || stack.hidden <= 0) return false;
  const double forward = saved(Pass::kForward);
  return std::isfinite(forward) && forward + (stack.trains ? saved(Pass::kBackward) : 0) > 0;
}

// One pass over a layer, and the owner of its temporaries.
class Call {
  TorchResources resources_;

 public:
  Call(const args::RecurrentLayer& given, Pass pass, const at::Tensor& gates,
       const at::Tensor& states, bool allow_tf32)
      : context(resources_.context(allow_tf32 && args::recurrence_allows_tf32())) {
    describe_layer(given, gates, states);
    const Dtype dtype = layer.recurrence.dtype;
    if (given.layers() > 1) {
      plan_layers(given, pass);
      return;
    }
    const Problem problem{
        given.cell,
        pass,
        dtype,
        context.allows_tf32,
        given.steps,
        given.batch,
        given.frames,
        given.features,
        given.padded_hidden(),
        given.has_projection() ? given.outputs : 0,
        int(given.directions),
        can_be_direct(given) ? std::optional(layer.parameters[0].input.dtype) : std::nullopt,
        given.features % 8 == 0 && given.hidden % 8 == 0};
    plan =
        choose_plan(problem, current_device_facts(), plan_overrides(given.cell.name), CostModel());
    if (plan.declines_tf32) context.allows_tf32 = false;
    report_plan(given.cell.name, [&] { return describe(problem, plan); });
    describe_batch(given);
  }

  Context context;
  Layer layer{};
  Plan plan;
  Stack stack{};  // these two, if there are several layers
  PipelinePlan pipeline;

 private:
  void plan_layers(const args::RecurrentLayer& given, Pass pass) {
    const Problem inner = inner_layer_of({given.cell.kind, layer.recurrence.dtype, 0, given.steps,
                                          given.batch, given.hidden, given.layers()},
                                         pass, context.allows_tf32);
    pipeline = plan_stack(inner, given.layers());
    if (pipeline.steps.declines_tf32) context.allows_tf32 = false;
    report_plan(given.cell.name, [&] {
      return c10::str(describe(inner, pipeline.steps), " layers=", given.layers(),
                      " chunk=", pipeline.chunk_steps);
    });
    describe_batch(given);
    upper_ = parameters_of(given.upper_weights);
    const Matrix& own = layer.recurrence.gates;
    stack = {layer, upper_, own.row_range(given.layers() * own.rows, 0).data};
  }

  void describe_layer(const args::RecurrentLayer& given, const at::Tensor& gates,
                      const at::Tensor& states) {
    Recurrence& pass = layer.recurrence;
    pass.cell = given.cell;
    pass.dtype = args::dtype_of(given.dtype);
    pass.directions = int(given.directions);
    pass.reverse = given.reverse;
    pass.hidden = given.hidden;
    pass.padded_hidden = given.padded_hidden();
    pass.outputs = given.outputs;
    pass.padded_outputs = round_up(given.outputs, 16);
    pass.initial = {array_of(given.h_0),
                    array_of(given.cell.has_own_state ? given.c_0 : given.h_0)};
    const int64_t columns = given.directions * given.cell.sums() * pass.padded_hidden;
    const bool saves = gates.numel() > 0;
    pass.saves = saves ? 1 : 0;
    pass.gates = {saves ? gates.data_ptr() : nullptr, pass.dtype, given.frames, columns, columns};
    if (states.numel() > 0) pass.states = matrix_of(states);
    layer.input = array_of(given.input);
    layer.has_packed_input = given.has_packed_input();
    layer.parameters = parameters_of(given.weights);
  }

  void describe_batch(const args::RecurrentLayer& given) {
    Batch& batch = layer.recurrence.batch;
    batch = {given.steps, given.batch};
    batch.packed = given.packs_output;
    if (given.resets.defined()) {
      resets_ = given.resets.contiguous();
      batch.resets = resets_.const_data_ptr<bool>();
    }
    if (given.batch_sizes.defined())
      return apply_batch_sizes(context, values_of(given.batch_sizes), layer);
    if (!given.lengths.defined()) return;
    if (given.lengths.is_cpu()) return apply_lengths(context, values_of(given.lengths), layer);
    batch.lengths = given.lengths.const_data_ptr<int64_t>();
    // A team's short tiles end early. With one tile a team, the longest sets the time anyway.
    if (plan.strategy == Strategy::kPersistent && plan.tiles > 1) {
      order_ = at::argsort(given.lengths, /*stable=*/true, 0, /*descending=*/true);
      batch.order = order_.const_data_ptr<int64_t>();
    }
  }

  at::Tensor resets_, order_;
  std::vector<Parameters> upper_;
};

// Contiguous, in memory that the persistent kernels may read in aligned words of 4 bytes.
at::Tensor in_whole_words(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  const auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  if (tensor.is_contiguous() && address % 4 == 0 && tensor.nbytes() % 4 == 0) return tensor;
  return tensor.new_empty({tensor.numel() + 1}).resize_(tensor.sizes()).copy_(tensor);
}

struct Backend {
  static void forward(const args::RecurrentLayer& given, const drivers::RecurrentOutputs& outputs) {
    const Call call(given, Pass::kForward, outputs.activations, outputs.states,
                    /*allow_tf32=*/true);
    const Array3 h_n = array_of(outputs.h_n);
    const Matrix output = matrix_of(outputs.output);
    const State final =
        given.cell.has_own_state ? State{h_n, array_of(outputs.c_n)} : State{{}, h_n};
    if (given.layers() > 1)
      return run_forward(call.context, call.pipeline, call.stack, output, final);
    run_forward(call.context, call.plan, call.layer, output, final);
  }

  static void backward(const args::RecurrentLayer& given,
                       const drivers::RecurrentUpstream& upstream,
                       const drivers::RecurrentGradients& gradients) {
    const Call call(given, Pass::kBackward, upstream.activations, upstream.states,
                    upstream.allow_tf32);
    const at::Tensor grad_output = in_whole_words(upstream.grad_output);
    const State grad_final{array_of(upstream.grad_h_n), array_of(upstream.grad_c_n)};
    const Gradients wanted{array_of(gradients.input),
                           {array_of(gradients.h_0), array_of(gradients.c_0)},
                           parameters_of(gradients.weights),
                           upstream.may_overwrite_activations};
    if (given.layers() > 1) {
      return run_backward(call.context, call.pipeline, call.stack, matrix_of(grad_output),
                          grad_final, wanted, parameters_of(gradients.upper_weights));
    }
    run_backward(call.context, call.plan, call.layer, matrix_of(grad_output), grad_final, wanted);
  }
};

TORCH_LIBRARY_IMPL(seqfuse, CUDA, library) {
  drivers::RecurrentKernels<Backend>::register_in(library);
  cuda_pipeline_pays() = pipeline_pays;
}

}  // namespace
}  // namespace seqfuse::cuda::recurrent

// The general path: for each step, cuBLAS multiplies both directions' states and one kernel
// updates their cells. A projection adds a product and a kernel.
#include "cuda/lstm/ends.h"
#include "cuda/lstm/staging.h"
#include "cuda/lstm/stepwise/kernels.h"
#include "cuda/lstm/strategies.h"

namespace seqfuse::cuda::lstm {
namespace {

Step step_at(const Recurrence& pass, int64_t index) {
  return {index, pass.active_slots.empty() ? pass.batch.size : pass.active_slots[index]};
}

Matrix of_slots(const Context& context, const Recurrence& pass, Dtype dtype, int64_t columns) {
  return context.matrix(dtype, pass.directions * pass.batch.size, columns);
}

// Padding that has rows of its own must not reach the weights' gradients.
Matrix of_rows(const Context& context, const Recurrence& pass, int64_t columns) {
  const Matrix rows = context.rows_like(pass, columns);
  clear_padding_rows(pass.batch, rows, context.stream);
  return rows;
}

}  // namespace

void run_stepwise(const Context& context, const Forward& pass) {
  const StagedState state{of_slots(context, pass, pass.dtype, pass.padded_outputs),
                          of_slots(context, pass, accumulator_of(pass.dtype), pass.padded_hidden)};
  const Matrix products = of_slots(context, pass, pass.dtype, 4 * pass.padded_hidden);
  const Context::StepProduct recurrent{products,
                                       state.hidden,
                                       pass.weight,
                                       pass.directions,
                                       /*transposes_weight=*/true,
                                       /*accumulates=*/false};
  Context::StepProduct projecting = recurrent;
  if (pass.has_projection()) {
    projecting.result = of_slots(context, pass, pass.dtype, pass.padded_outputs);
    projecting.left = of_slots(context, pass, pass.dtype, pass.padded_hidden);
    projecting.weight = pass.projection;
  }

  stage_state(pass.batch, pass.initial, state, context.stream);
  for (int64_t index = 0; index < pass.batch.steps; ++index) {
    const Step step = step_at(pass, index);
    if (step.slots == 0) break;
    context.multiply(recurrent, step.slots);
    advance_cells(pass, step, products, {projecting.left, state.cell}, context.stream);
    if (!pass.has_projection()) continue;
    context.multiply(projecting, step.slots);
    emit_projected(pass, step, projecting.result, state.hidden, context.stream);
  }
  unstage_state(pass.batch, state, pass.final, context.stream);
}

void run_stepwise(const Context& context, const Backward& pass) {
  const Dtype wide = accumulator_of(pass.dtype);
  const bool trains_weights = pass.hidden_before.data != nullptr;
  const StagedState grad{of_slots(context, pass, wide, pass.padded_outputs),
                         of_slots(context, pass, wide, pass.padded_hidden)};
  const StepResult grad_gates{of_slots(context, pass, pass.dtype, 4 * pass.padded_hidden),
                              pass.grad_gates};
  Matrix unprojected_before = pass.hidden_before;
  // It accumulates, so that a sequence's final gradient waits there until its last step comes.
  const Context::StepProduct recurrent{grad.hidden,
                                       grad_gates.operand,
                                       pass.weight,
                                       pass.directions,
                                       /*transposes_weight=*/false,
                                       /*accumulates=*/true};
  Context::StepProduct projecting = recurrent;
  StepResult grad_projected;
  if (pass.has_projection()) {
    if (trains_weights) unprojected_before = of_rows(context, pass, pass.padded_hidden);
    grad_projected = {of_slots(context, pass, pass.dtype, pass.padded_outputs),
                      of_rows(context, pass, pass.padded_outputs)};
    projecting = {of_slots(context, pass, wide, pass.padded_hidden),
                  grad_projected.operand,
                  pass.projection,
                  pass.directions,
                  /*transposes_weight=*/false,
                  /*accumulates=*/false};
  }

  stage_state(pass.batch, pass.grad_final, grad, context.stream);
  for (int64_t index = pass.batch.steps - 1; index >= 0; --index) {
    const Step step = step_at(pass, index);
    if (step.slots == 0) continue;
    if (pass.has_projection()) {
      collect_projected(pass, step, grad.hidden, grad_projected, context.stream);
      context.multiply(projecting, step.slots);
    }
    retreat_cells(pass, step, {projecting.result, grad.cell}, grad_gates, unprojected_before,
                  context.stream);
    context.multiply(recurrent, step.slots);
  }
  unstage_state(pass.batch, grad, pass.grad_initial, context.stream);
  if (!trains_weights) return;
  if (pass.has_projection())
    return finish_projection(context, pass, grad_projected.rows, unprojected_before);
  add_to_ends(pass, End::kFirst, pass.initial.hidden, pass.hidden_before, context.stream);
}

}  // namespace seqfuse::cuda::lstm

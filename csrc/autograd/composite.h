// Each op has a composite twin made of stock differentiable ATen ops. It serves what a C++ autograd
// node cannot: forward mode, double backward and, registered at FuncTorchDynamicLayerFrontMode,
// torch.func.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace seqfuse::autograd {

// Whether any of the tensors, which may be undefined, carries a forward-mode tangent.
bool has_tangent(at::TensorList tensors);

// Whether a backward pass must go through the twin: it is itself being differentiated, in either
// mode, or its upstream gradients are batched by vmap.
bool needs_composite_backward(at::TensorList upstream);

// An alias of each input for a composite twin to run on. Gradients taken at the aliases are partial
// ones, even where one input is, or was computed from, another.
std::vector<at::Tensor> fresh_aliases(at::TensorList inputs);

// The gradients of `inputs`, themselves differentiable. Undefined entries of `grad_outputs` count
// as zero; an input that is undefined or needs no gradient gets an undefined one.
std::vector<at::Tensor> differentiable_gradients(at::TensorList outputs, at::TensorList inputs,
                                                 at::TensorList grad_outputs);

}  // namespace seqfuse::autograd

// What surrounds every backend's recurrent kernels: checks, allocation and empty inputs. A backend
// has `static void forward(...)` and `backward(...)`, and is registered by
//
//   TORCH_LIBRARY_IMPL(seqfuse, CPU, m) { drivers::RecurrentKernels<Backend>::register_in(m); }
//
// The backend `void` only allocates, with sizes that may be symbolic.
#pragma once

#include <torch/library.h>

#include <tuple>
#include <vector>

#include "args/recurrent.h"

namespace seqfuse::drivers {

// All contiguous. The order of what is saved is the backend's own affair. It is empty unless
// saving. A stack has each layer's rows in turn, and after the activations, room for the inner
// layers' outputs and initial states.
struct RecurrentOutputs {
  at::Tensor output;       // padded or packed, with directions * outputs features, of dtype
  at::Tensor h_n;          // [directions, batch, outputs] of h_n_dtype()
  at::Tensor c_n;          // [directions, batch, hidden] of state_dtype; empty if the cell has no c
  at::Tensor activations;  // [frames, directions * padded_hidden * sums] of dtype
  // [frames, directions * padded_hidden]: c in float32 or float64, or else h of dtype. It has no
  // columns unless the cell reads its state.
  at::Tensor states;
};

// What reaches the backward pass. An undefined gradient is zero.
struct RecurrentUpstream {
  at::Tensor grad_output, grad_h_n, grad_c_n;  // shapes and types of the outputs, any strides
  at::Tensor activations, states;              // contiguous
  bool may_overwrite_activations;
  bool allow_tf32;  // as the forward pass found it
};

// All contiguous. Those that are not needed are undefined; weights are needed all or none.
struct RecurrentGradients {
  at::Tensor input, h_0, c_0;
  std::array<args::RecurrentWeights, 2> weights;
  std::vector<args::RecurrentWeights> upper_weights;
};

// A backend fills tensors that are already allocated: every element, but of what it saves only
// those that it will read. It is called only when there are frames, with the input's device
// current.
using RecurrentForward = void (*)(const args::RecurrentLayer&, const RecurrentOutputs&);
using RecurrentBackward = void (*)(const args::RecurrentLayer&, const RecurrentUpstream&,
                                   const RecurrentGradients&);

using RecurrentResult = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>;
using RecurrentBackwardResult =
    std::tuple<at::Tensor, at::Tensor, at::Tensor, std::vector<at::Tensor>>;

// Which gradients are wanted: the input's, the state's, the weights'.
using RecurrentNeeds = std::array<bool, 3>;

// A null backend only allocates.
RecurrentResult run_recurrent_forward(RecurrentForward backend, args::RecurrentLayer layer,
                                      bool save);
RecurrentBackwardResult run_recurrent_backward(RecurrentBackward backend,
                                               args::RecurrentLayer layer,
                                               RecurrentUpstream upstream, RecurrentNeeds needs);

template <class Backend, class = decltype(args::check_recurrent_shapes)>
struct RecurrentKernels;

// `Arguments` are those that describe the layer.
template <class Backend, class... Arguments>
struct RecurrentKernels<Backend, args::RecurrentLayer(Arguments...)> {
  using Optional = const std::optional<at::Tensor>&;

  static RecurrentResult forward(Arguments... arguments, bool save) {
    RecurrentForward backend = nullptr;
    if constexpr (!std::is_void_v<Backend>) backend = Backend::forward;
    return run_recurrent_forward(backend, args::check_recurrent_shapes(arguments...), save);
  }

  template <bool kIsLast>
  static RecurrentBackwardResult backward(Optional grad_output, Optional grad_h_n,
                                          Optional grad_c_n, const at::Tensor& activations,
                                          const at::Tensor& states, Arguments... arguments,
                                          RecurrentNeeds needs, bool allow_tf32) {
    RecurrentBackward backend = nullptr;
    if constexpr (!std::is_void_v<Backend>) backend = Backend::backward;
    const at::Tensor zero;
    return run_recurrent_backward(
        backend, args::check_recurrent_shapes(arguments...),
        {grad_output.value_or(zero), grad_h_n.value_or(zero), grad_c_n.value_or(zero), activations,
         states, kIsLast, allow_tf32},
        needs);
  }

  static void register_in(torch::Library& library) {
    library.impl("_recurrent_layer", TORCH_FN(forward));
    library.impl("_recurrent_layer_backward", TORCH_FN(backward<false>));
    library.impl("_recurrent_layer_last_backward", TORCH_FN(backward<true>));
  }
};

}  // namespace seqfuse::drivers

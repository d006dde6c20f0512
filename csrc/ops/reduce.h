// The dispatcher's entries for the reductions. ops/reduce.cpp has their schemas.
#pragma once

#include "args/reduce.h"
#include "ops/dispatch.h"

namespace seqfuse::ops {

struct ReduceOperators {
  using Tensor = const at::Tensor&;
  using OptionalTensor = const std::optional<at::Tensor>&;
  using Name = std::string_view;

  template <class Signature>
  using Operator = c10::TypedOperatorHandle<Signature>;

  // Becomes the handle of whichever signature it initialises.
  struct Find {
    const char* name;

    template <class Signature>
    operator Operator<Signature>() const {  // NOLINT(google-explicit-constructor)
      return find_operator<Signature>(name);
    }
  };

  Operator<at::Tensor(Tensor, Name, double, at::IntArrayRef, bool, args::OptionalDtype)> reduce =
      Find{"seqfuse::_reduce"};
  Operator<at::Tensor(Tensor, Tensor, OptionalTensor, Name, double, at::IntArrayRef, bool)>
      reduce_backward = Find{"seqfuse::_reduce_backward"};
  Operator<at::Tensor(at::TensorList, Name, double, args::OptionalDtype)> reduce_list =
      Find{"seqfuse::_reduce_list"};
  Operator<std::vector<at::Tensor>(Tensor, at::TensorList, OptionalTensor, Name, double, bool)>
      reduce_list_backward = Find{"seqfuse::_reduce_list_backward"};
  Operator<at::Tensor(Tensor, Tensor, Name)> mse_loss = Find{"seqfuse::mse_loss"};
  Operator<at::Tensor(Tensor, Tensor, Tensor, Name)> mse_loss_backward =
      Find{"seqfuse::_mse_loss_backward"};
  Operator<at::Tensor(at::TensorList, double, double, bool)> clip_grad_norm =
      Find{"seqfuse::clip_grad_norm_"};
  Operator<std::tuple<at::Tensor, at::Tensor>(at::TensorList, double)> total_norm =
      Find{"seqfuse::_total_norm"};
  Operator<void(at::TensorList, Tensor, double, bool)> clip = Find{"seqfuse::_clip_"};
};

const ReduceOperators& reductions();

// The input that autocast, if it is on, gives to mse_loss.
at::Tensor autocast_mse_input(const at::Tensor& input, std::string_view reduction);

}  // namespace seqfuse::ops

// Estimates of a pass's time in microseconds, which only have to rank the plans.
#pragma once

#include "cuda/recurrent/plan.h"
#include "cuda/recurrent/throughput/geometry.h"

namespace seqfuse::cuda::recurrent {

struct TurnCosts {
  double fixed;
  double cells;     // for 16 units
  double weights;   // for 16 units of 256 inputs
  double packets;   // for 256 units received
  double overflow;  // for 32 blocks of weights in shared memory
  double exchange;  // what a step adds if no other tile hides it
  double idle;      // the part of a turn that another block on the multiprocessor can use
};

struct LoadingCosts {
  double fixed;
  double weights;  // for 16 units of 256 inputs
  double tiles;
};

struct SoloCosts {
  double loading;   // once
  double weights;   // once, for 32 units of 32 inputs
  double fixed;     // for a step
  double warp;      // for each warp that shares a scheduler
  double products;  // for 32 inputs of such a warp
};

struct WaveCosts {
  double arranging;  // once, for a million weights
  double loading;    // for a wave
  double weights;    // for a wave and 32 fragments
  double memory;     // for a million cells
};

struct ThroughputCosts {
  WaveCosts around;
  double fixed;     // for a turn
  double cells;     // for 8 of a thread
  double products;  // for 32 fragments
  double packets;   // for 256 units of 32 sequences
  double exchange;  // what a step adds if no other tile hides it
};

// For 16 bands, 32 sequences and 32 fragments.
struct StreamedCosts {
  WaveCosts around;
  double fixed;  // for a step
  double cells, products;
  double reading, streaming;  // the weights, and what L2 adds
  double latency;             // of the latter, for a warp
};

struct WorkCosts {
  double fixed;    // for a step, a pass or a launch
  double weights;  // for a million that are read
  double terms;    // for a billion
  double cells;    // for a million
};

struct GroupedCosts {
  WorkCosts work;
  double depth;  // for a thousand terms of a launch's longest sum
};

// Of making the gradients' large products from scaled operands.
struct ScalingCosts {
  double fixed;
  double sums, features;              // for a million
  double input_gain, recurrent_gain;  // for a billion terms
};

// The arithmetics are 16 bits, TF32, exact float32, float64, and float32 from scaled operands.
struct FittedCosts {
  TurnCosts turns[2][2][2][3];  // [has up to two gates][exchange][pass][arithmetic]
  LoadingCosts loading[2];      // [is float32]
  SoloCosts solo[2][2][3];      // [has up to two gates][pass][arithmetic]
  WorkCosts steps[2][5];        // [pass][arithmetic]
  WorkCosts fused[2][2];        // [pass][is float64]
  WorkCosts single[2];          // [is float64]
  WorkCosts direct[2][4];       // [pass][arithmetic]
  WorkCosts staging[2][4];      // [pass][arithmetic] the copies and large products around the steps
  ScalingCosts scaling;
  GroupedCosts grouped[2][2];           // [pass][is float32]
  ThroughputCosts throughput[2][2][2];  // [has up to two gates][pass][is float32]
  StreamedCosts streamed[2][2];         // [has up to two gates][is float32]
};

const FittedCosts& fitted_costs();

// A whole pass. `counts_host` adds some of what the launches cost an eager caller.
struct CostModel {
  const FittedCosts& costs = fitted_costs();
  bool counts_host = true;

  double stepwise(const Problem& problem, bool is_scaled) const;
  double fused(const Problem& problem, const Device& device) const;
  double single(const Problem& problem, const Device& device) const;
  double direct(const Problem& problem) const;
  double grouped(const Problem& problem, const Device& device) const;

  // All but the waves of teams.
  double around_teams(const Problem& problem, Exchange exchange) const;

  // One wave of `teams` teams, of which `stacked` share a multiprocessor.
  double wave(const Problem& problem, const Plan& plan, int teams, int stacked) const;

  double throughput(const Problem& problem, const Plan& plan, const throughput::Geometry& geometry,
                    const throughput::Layout& layout) const;

  double streamed(const Problem& problem, const Plan& plan, const throughput::Geometry& geometry,
                  const throughput::Layout& layout, const throughput::StreamedLayout& at) const;

  // What scaling the gradients adds, which is negative if it pays.
  double scaling(const Problem& problem) const;

 private:
  double staging(const Problem& problem) const;
  // Of the throughput kernels, whose teams start as the device has room.
  double waves(const Problem& problem, const Plan& plan, const WaveCosts& own, double fragments,
               double step) const;
  double solo_wave(const Problem& problem, const PersistentKernel& kernel, int stacked) const;
  double on_host(double kernels, double products) const;
};

}  // namespace seqfuse::cuda::recurrent

// The kernel of seqfuse.scan, for either pass. NVRTC compiles it with a cell that
// python/seqfuse/_scan/cuda_source.py has written. A team takes its tiles one after the other.
//
// A cell's step is cut at one exchange, and that exchange's wait is spent on the steps beside it:
//   prepare   what needs only the step's inputs
//   advance   from the carried values up to the sends
//   finish    from the wait to the next carried values
//   store     the step's results
#pragma once

#include "cuda/recurrent/persistent/scan/arrays.cuh"
#include "cuda/recurrent/persistent/scan/products.cuh"
#include "cuda/recurrent/persistent/scan/reduction.cuh"

namespace seqfuse::cuda::recurrent::scan {

template <class Cell>
__device__ __forceinline__ void run_tile(Cell& cell, uint32_t steps, Round& round) {
  const auto fetch = [&](uint32_t step) {
    cell.fetch(step);
    commit_copies();
    await_copies<kRing - 1>();
  };
#pragma unroll
  for (uint32_t step = 0; step < kRing; ++step) fetch(step);
  cell.begin();
  typename Cell::Step before{}, now{}, after{};
  cell.prepare(now, 0);
#pragma unroll 1
  for (uint32_t step = 0; step < steps; ++step) {
    cell.advance(now, round);
    cell.store(before, step - 1);
    fetch(step + kRing);
    cell.prepare(after, step + 1);
    cell.finish(now, round);
    before = now;
    now = after;
    round = round.next();
  }
  cell.store(before, steps - 1);
  cell.end();
  await_copies<0>();
}

// The host reads the last two parameters from the kernel's name.
template <class Cell, int kSharedBytes = sizeof(typename Cell::Shared),
          int kMailBytes = Cell::kProductMailBytes + Cell::kReductionMailBytes>
__global__ void __launch_bounds__(Cell::Team::kThreads, 1)
    run_cell(const __grid_constant__ Arguments<Cell::kArrays> arguments) {
  using Team = typename Cell::Team;
  extern __shared__ uint4 memory[];
  const Recurrence pass{.hidden = Team::kHidden, .padded_hidden = Team::kHidden};
  const auto teams_with = [&](char* mail) {
    return Teams{.blocks = Team::kBlocks,
                 .groups = arguments.teams,
                 .tiles = 1,
                 .members = arguments.members,
                 .mail = mail};
  };
  const Teams of_products = teams_with(arguments.mail);
  const Teams of_reductions =
      teams_with(arguments.mail + arguments.teams * Cell::kProductMailBytes);
  const typename Team::Thread thread{pass, of_products};
  Cell cell(thread, of_reductions, arguments, *reinterpret_cast<typename Cell::Shared*>(memory));
  if constexpr (!Team::kIsPolled) sync_cluster();
  Round round = Round::of(0, 0);
#pragma unroll 1
  for (int64_t tile = thread.team; tile * arguments.members < arguments.batch;
       tile += arguments.teams) {
    cell.arrays.turn_to(tile);
    run_tile(cell, arguments.steps, round);
  }
  if constexpr (!Team::kIsPolled) sync_cluster();
}

}  // namespace seqfuse::cuda::recurrent::scan

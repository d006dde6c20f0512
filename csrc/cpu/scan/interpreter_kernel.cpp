// Each thread takes some sequences through all the steps. Between two of the recurrent engine's
// products, it runs the instructions for one sequence at a time, on registers that stay in L1.
#include <algorithm>
#include <cmath>

#include "cpu/common/denormals.h"
#include "cpu/common/parallel.h"
#include "cpu/recurrent/cell_math.h"
#include "cpu/recurrent/product.h"
#include "cpu/scan/program.h"

namespace seqfuse::cpu::scan {
namespace {

using recurrent::Factors;
using recurrent::Matrix;
using recurrent::Multiplier;
using recurrent::Panels;

// A product's right side: backward its weights, and forward their transpose.
template <class Real>
struct PackedWeights {
  int64_t depth, columns;
  Panels<Real> panels;

  PackedWeights(const Job& job, const Product& product, Arena& arena)
      : depth(job.header.is_forward ? product.columns : product.gates * product.rows),
        columns(job.header.is_forward ? product.gates * product.rows : product.columns),
        panels(Panels<Real>::take(arena, Multiplier::kFma, depth, columns)) {}

  void pack(const Job& job, const Array& weights) const {
    constexpr int64_t kWidth = Panels<Real>::kWidth;
    const int64_t by_depth = job.header.is_forward ? 1 : weights.sequence_stride;
    const int64_t by_column = job.header.is_forward ? weights.sequence_stride : 1;
    const auto* const from = static_cast<const Real*>(weights.data);
    const int64_t grain = ceil_div(1 << 15, depth * kWidth);
    parallel_for(0, ceil_div(columns, kWidth), grain, [&](int64_t first, int64_t last) {
      for (int64_t start = first * kWidth; start < last * kWidth; start += kWidth) {
        const int64_t count = std::min(kWidth, columns - start);
        for (int64_t row = 0; row < depth; ++row) {
          Real* const to = panels.at(row, start);
          for (int64_t i = 0; i < count; ++i)
            to[i] = from[row * by_depth + (start + i) * by_column];
          std::fill(to + count, to + kWidth, 0);
        }
      }
    });
  }
};

template <class Real>
class Worker {
  using V = Vec<Real>;
  using Math = recurrent::SaturatingMath<Real>;
  static constexpr int64_t kStep = kLanes<Real>;

 public:
  Worker(const Job& job, std::span<const PackedWeights<Real>> weights, int64_t first, int64_t count,
         Arena& arena)
      : job_(job), weights_(weights), first_(first), count_(count) {
    int64_t widest = 1;
    for (const auto& part : {job.before, job.step})
      for (const Instruction& instruction : part)
        widest = std::max<int64_t>(widest, instruction.width);
    shared_ = Matrix<Real>::take(arena, job.header.shared_registers, widest);
    own_ = Matrix<Real>::take(arena, count * job.header.own_registers, widest);
    for (const PackedWeights<Real>& packed : weights) {
      operands_.push_back({Matrix<Real>::take(arena, count, packed.depth), Multiplier::kFma,
                           packed.depth, /*sums_in_short_runs=*/false});
      results_.push_back(Matrix<Real>::take(arena, count, packed.columns));
    }
  }

  void run() {
    run_stage(job_.before);
    for (int64_t step = 0; step < job_.steps; ++step) {
      time_ = job_.reverse ? job_.steps - 1 - step : step;
      for (auto rest = job_.step; !rest.empty();) {
        const auto end = std::ranges::find(rest, Code::kMultiply, &Instruction::code);
        run_stage({rest.begin(), end});
        if (end == rest.end()) break;
        multiply(results_[end->a], {}, operands_[end->a], weights_[end->a].panels,
                 {count_, weights_[end->a].columns}, recurrent::Order(step % 2));
        rest = {end + 1, rest.end()};
      }
    }
    run_stage(job_.after);
  }

 private:
  // Steps through a register's vectors. A uniform one has only one.
  struct Source {
    const Real* data;
    int64_t mask;

    V operator[](int64_t unit) const { return load(data + (unit & mask)); }
  };

  Real* at(int number) const {
    const int index = number / 4;
    return number & kOwn ? own_[row_ * job_.header.own_registers + index] : shared_[index];
  }

  Source source(int number) const { return {at(number), number & kUniform ? 0 : -1}; }

  Real* in_array(const Instruction& instruction) const {
    const Array& array = job_.arrays[instruction.a];
    return static_cast<Real*>(array.data) + time_ * array.step_stride +
           (first_ + row_) * array.sequence_stride + instruction.b;
  }

  template <class Compute, class... Numbers>
  SEQFUSE_INLINE void map(const Instruction& instruction, const Compute& compute,
                          Numbers... numbers) const {
    Real* const to = at(instruction.target);
    [&, width = instruction.width ](auto... from) __attribute__((always_inline)) {
      for (int64_t unit = 0; unit < width; unit += kStep) store(to + unit, compute(from[unit]...));
    }
    (source(numbers)...);
  }

  // For the functions that have no vector form.
  void map_lanes(const Instruction& instruction, Real (*function)(Real)) const {
    const auto compute = [=](V x) {
      for (int lane = 0; lane < kStep; ++lane) x[lane] = function(x[lane]);
      return x;
    };
    map(instruction, compute, instruction.a);
  }

  template <class Term>
  SEQFUSE_INLINE void add_up(const Instruction& instruction, const Term& term) const {
    const Source from = source(instruction.a);
    V sum{};
    int64_t unit = 0;
    for (; unit + kStep <= instruction.width; unit += kStep) sum += term(from[unit]);
    if (const auto rest = IntegerLike<Real>(instruction.width - unit); rest > 0)
      sum += select(iota<IntegerLike<Real>>() < rest, term(from[unit]), V{});
    store(at(instruction.target), splat(sum_lanes(sum)));
  }

  void find_largest(const Instruction& instruction) const {
    const Real* const from = at(instruction.a);
    const Real* const end = from + (instruction.a & kUniform ? 1 : instruction.width);
    const auto is_less = [](Real a, Real b) { return a < b || std::isnan(b); };
    store(at(instruction.target), splat(*std::max_element(from, end, is_less)));
  }

  void read(const Instruction& instruction, const Real* from) const {
    Real* const to = at(instruction.target);
    if (instruction.target & kUniform) return store(to, splat(*from));
    for (int64_t unit = 0, width = instruction.width; unit < width; unit += kStep)
      store(to + unit, load(from + unit, width - unit, Real{1}));
  }

  void write(const Instruction& instruction, Real* to) const {
    const Source from = source(instruction.target);
    for (int64_t unit = 0, width = instruction.width; unit < width; unit += kStep)
      store(to + unit, from[unit], width - unit);
  }

  void run_stage(std::span<const Instruction> stage) {
    for (row_ = 0; row_ < count_; ++row_) {
      for (const Instruction& instruction : stage) execute(instruction);
    }
  }

  static V truth(IntVec<Real> holds) { return select(holds, splat(Real{1}), V{}); }

  static V power(V x, V y) {
    for (int lane = 0; lane < kStep; ++lane) x[lane] = std::pow(x[lane], y[lane]);
    return x;
  }

  void execute(const Instruction& i) const {
    const auto unary = [&](const auto& compute) { map(i, compute, i.a); };
    const auto binary = [&](const auto& compute) { map(i, compute, i.a, i.b); };
    // clang-format off
    switch (i.code) {
      using enum Code;
      case kNeg: return unary([](V x) { return -x; });
      case kAbs: return unary([](V x) { return abs(x); });
      case kExp: return unary([](V x) { return exp(x); });
      case kLog: return map_lanes(i, [](Real x) { return std::log(x); });
      case kLog1p: return map_lanes(i, [](Real x) { return std::log1p(x); });
      case kExpm1: return map_lanes(i, [](Real x) { return std::expm1(x); });
      case kSqrt: return unary([](V x) { return math_detail::square_root(x); });
      case kRsqrt: return unary([](V x) { return 1 / math_detail::square_root(x); });
      case kTanh: return unary([](V x) { return Math::tanh(x); });
      case kSigmoid: return unary([](V x) { return Math::sigmoid(x); });
      case kSin: return map_lanes(i, [](Real x) { return std::sin(x); });
      case kCos: return map_lanes(i, [](Real x) { return std::cos(x); });
      case kErf: return map_lanes(i, [](Real x) { return std::erf(x); });
      case kAtan: return map_lanes(i, [](Real x) { return std::atan(x); });
      case kFloor: return map_lanes(i, [](Real x) { return std::floor(x); });
      case kRound: return map_lanes(i, [](Real x) { return std::nearbyint(x); });
      case kAdd: return binary([](V x, V y) { return x + y; });
      case kSub: return binary([](V x, V y) { return x - y; });
      case kMul: return binary([](V x, V y) { return x * y; });
      case kDiv: return binary([](V x, V y) { return x / y; });
      case kPow: return binary(power);
      case kMinimum: return binary([](V x, V y) { return select(is_nan(x), x, min(x, y)); });
      case kMaximum: return binary([](V x, V y) { return select(is_nan(x), x, max(x, y)); });
      case kLt: return binary([](V x, V y) { return truth(x < y); });
      case kLe: return binary([](V x, V y) { return truth(x <= y); });
      case kEq: return binary([](V x, V y) { return truth(x == y); });
      case kNe: return binary([](V x, V y) { return truth(x != y); });
      case kWhere: return map(i, [](V holds, V x, V y) { return select(holds != 0, x, y); }, i.a, i.b, i.c);
      case kSum: return add_up(i, [](V x) { return x; });
      case kSpread:
        return add_up(i, [mean = *at(i.b) / i.width](V x) { return (x - mean) * (x - mean); });
      case kMax: return find_largest(i);
      case kCopy: return unary([](V x) { return x; });
      case kConstant: return map(i, [number = splat(Real(job_.numbers[i.a]))] { return number; });
      case kLoad: return read(i, in_array(i));
      case kStore: return write(i, in_array(i));
      case kOperand: return write(i, operands_[i.a].words[row_] + int64_t{i.b} * i.width);
      case kPart: return read(i, results_[i.a][row_] + int64_t{i.b} * i.width);
      case kMultiply: return;
    }
    // clang-format on
  }

  const Job& job_;
  std::span<const PackedWeights<Real>> weights_;
  int64_t first_, count_, time_ = 0, row_ = 0;
  Matrix<Real> shared_, own_;
  std::vector<Factors<Real>> operands_;
  std::vector<Matrix<Real>> results_;
};

// Calls `make(arena)` once to count its bytes, and hands `use` what a second call gives.
template <class Make, class Use>
void with_memory(const Make& make, const Use& use) {
  Arena counter;
  make(counter);
  const Scratch memory(counter.bytes());
  Arena arena(memory.data());
  use(make(arena));
}

template <class Real>
void run_as(const Job& job) {
  constexpr int64_t kMostRows = 64;  // so that their registers and sums stay in L2
  const auto lay_out = [&](Arena& arena) {
    std::vector<PackedWeights<Real>> weights;
    weights.reserve(job.products.size());
    for (const Product& product : job.products) weights.emplace_back(job, product, arena);
    return weights;
  };
  with_memory(lay_out, [&](const std::vector<PackedWeights<Real>>& weights) {
    for (size_t i = 0; i < weights.size(); ++i)
      weights[i].pack(job, job.arrays[job.products[i].array]);
    parallel_for(0, job.batch, 1, [&](int64_t first, int64_t last) {
      const FlushDenormals flush;
      const int64_t rows = ceil_div(last - first, ceil_div(last - first, kMostRows));
      for (; first < last; first += rows) {
        with_memory(
            [&](Arena& arena) {
              return Worker<Real>(job, weights, first, std::min(rows, last - first), arena);
            },
            [](Worker<Real> worker) { worker.run(); });
      }
    });
  });
}

}  // namespace

template <>
void run<kIsa>(const Job& job) {
  job.dtype == Dtype::kFloat64 ? run_as<double>(job) : run_as<float>(job);
}

}  // namespace seqfuse::cpu::scan

// A pass of a user's cell, as python/seqfuse/_scan/cpu.py writes it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/dtype.h"
#include "cpu/common/isa.h"

namespace seqfuse::cpu::scan {

// clang-format off
enum class Code : int32_t {  // NOLINT(performance-enum-size)
  kNeg, kAbs, kExp, kLog, kLog1p, kExpm1, kSqrt, kRsqrt, kTanh, kSigmoid, kSin, kCos, kErf, kAtan,
  kFloor, kRound, kAdd, kSub, kMul, kDiv, kPow, kMinimum, kMaximum, kLt, kLe, kEq, kNe, kWhere,
  kSum,       // of a's units
  kSpread,    // the sum of the squared distances of a's units from their mean. b is their sum
  kMax,       // of a's units
  kCopy,
  kConstant,  // number a
  kLoad,      // from array a, column b
  kStore,     // `target` to there
  kOperand,   // `target` to gate b of product a's left side
  kMultiply,  // product a, for all the thread's sequences
  kPart       // gate b of product a's result
};
// clang-format on

// `target` is a register, and so are the operands unless the code says otherwise.
struct Instruction {
  Code code;
  int32_t width, target, a, b, c;
};

// A register's number is 4 times its index, plus these. Without kOwn, sequences share it.
constexpr int kUniform = 1, kOwn = 2;

// Its weights are `gates` blocks of `rows` by `columns`, one above the other.
struct Product {
  int32_t array, gates, rows, columns;
};

// [step][sequence][column], with dense columns. Strides count elements.
struct Array {
  void* data;
  int64_t step_stride, sequence_stride;
};

struct Header {
  int32_t is_forward, shared_registers, own_registers, products, before, step;
};

struct Job {
  Header header;
  std::span<const Product> products;
  std::span<const Instruction> before, step, after;
  const double* numbers;
  std::vector<Array> arrays;
  Dtype dtype;
  int64_t steps, batch;
  bool reverse;
};

template <Isa isa>
void run(const Job& job);

}  // namespace seqfuse::cpu::scan

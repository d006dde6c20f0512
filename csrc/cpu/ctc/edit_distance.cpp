#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "cpu/common/parallel.h"
#include "cpu/ctc/kernels.h"

namespace seqfuse::cpu::ctc {
namespace {

constexpr int kRows = 64;

// The rows of one strip in which each token stands, hashed with linear probing.
class MatchTable {
 public:
  void add(int64_t token, int row) {
    const size_t slot = find(token);
    tokens_[slot] = token;
    rows_[slot] |= uint64_t{1} << row;
  }

  uint64_t rows_of(int64_t token) const { return rows_[find(token)]; }

 private:
  static constexpr size_t kSlots = 4 * size_t{kRows};

  size_t find(int64_t token) const {
    size_t slot = size_t(token) % kSlots;
    while (rows_[slot] != 0 && tokens_[slot] != token) slot = (slot + 1) % kSlots;
    return slot;
  }

  std::array<int64_t, kSlots> tokens_;  // set where rows_ is not 0
  std::array<uint64_t, kSlots> rows_{};
};

int64_t distance(const EditDistanceProblem& problem, int64_t sample, std::vector<int8_t>& carries) {
  const int rows = problem.a.length(sample), columns = problem.b.length(sample);
  carries.assign(columns, 1);
  for (int first = 0; first < rows; first += kRows) {
    const int count = std::min(kRows, rows - first);
    MatchTable table;
    for (int row = 0; row < count; ++row) table.add(problem.a.tokens.at(sample, first + row), row);
    EditColumn<uint64_t> column;
    for (int at = 0; at < columns; ++at) {
      const uint64_t matches = table.rows_of(problem.b.tokens.at(sample, at));
      carries[at] = int8_t(column.advance(matches, carries[at], count - 1));
    }
  }
  return std::accumulate(carries.begin(), carries.end(), int64_t{rows});
}

}  // namespace

void measure_edit_distance(const EditDistanceProblem& problem) {
  constexpr int64_t kWorthAThread = 1 << 13;  // columns of one strip
  const int64_t cost = (problem.a.capacity / kRows + 1) * (int64_t{problem.b.capacity} + kRows);
  parallel_for(0, problem.batch, kWorthAThread / cost + 1, [&](int64_t first, int64_t last) {
    std::vector<int8_t> carries;
    for (int64_t n = first; n < last; ++n) problem.distances[n] = distance(problem, n, carries);
  });
}

}  // namespace seqfuse::cpu::ctc

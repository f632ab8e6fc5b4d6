// Foresees the reads of runs and tensors, and combines tasks.
#include "core/computation.h"
#include "engine/read/batches.h"
#include "engine/read/fetch.h"

namespace reshard {
namespace {

/// An operand of up to this size is taken to be needed whole, as a LoRA factor is.
constexpr int64_t kLargestWholeOperand = int64_t{1} << 20;
/// Rows that lie further apart than this are listed one by one, unless there are too many.
constexpr int64_t kSparseGap = int64_t{256} << 10;
constexpr int64_t kMostSparseRows = 4096;

/// Guesses that a formula reads the same share of each operand as it computes of its result.
void add_operands(const Run& run, const Computation& computation, Reads& reads) {
  for (const Tensor& operand : computation.operands) {
    const auto place = [&](int64_t offset) {
      return static_cast<int64_t>(static_cast<long double>(offset) * operand.numel() /
                                  run.source->size_bytes());
    };
    if (operand.size_bytes() <= kLargestWholeOperand && !computation.is_elementwise) {
      reads.add(operand, 0, operand.numel());
    } else {
      reads.add(operand, place(run.source_offset),
                std::min(place(run.source_end()) + 1, operand.numel()));
    }
  }
}

}  // namespace

void Reads::add(const Run& run) {
  if (const Computation* computation = run.source->computation())
    return add_operands(run, *computation, *this);
  if (!extent_of(run).is_remote()) return;
  Run row = run;
  row.simplify(&Run::Axis::source_stride);
  const Run::Axis outer = std::exchange(row.axes[0], {1, 0, 0});
  if (outer.count > kMostSparseRows ||
      outer.source_stride - extent_of(row).size_bytes() <= kSparseGap)
    return extents.push_back(extent_of(run));
  for (int64_t i = 0; i < outer.count; ++i, row.source_offset += outer.source_stride)
    extents.push_back(extent_of(row));
}

void Reads::add(const Tensor& tensor, int64_t begin, int64_t end) {
  tensor.visit_range(begin, end, 0, [&](const Run& run) { add(run); }, &items);
}

ReadTask one_after_another(std::vector<ReadTask> tasks) {
  struct Chain {
    std::vector<ReadTask> tasks;
    Dims ends;

    /// The task that has a step of the chain, and its own number for that step.
    std::pair<const ReadTask&, int64_t> find(int64_t step) const {
      const size_t i = std::ranges::upper_bound(ends, step) - ends.begin();
      return {tasks[i], step - (ends[i] - tasks[i].task.steps)};
    }
  };
  const auto chain = std::make_shared<Chain>(Chain{std::move(tasks)});
  int64_t steps = 0;
  for (const ReadTask& one : chain->tasks) chain->ends.push_back(steps += one.task.steps);
  return {{steps,
           [chain](int64_t step, int worker) {
             const auto [one, own_step] = chain->find(step);
             one.task.run(own_step, worker);
           }},
          [chain](int64_t step, Reads& reads) {
            const auto [one, own_step] = chain->find(step);
            one.foresee(own_step, reads);
          }};
}

ReadTask side_by_side(std::vector<ReadTask> tasks) {
  int64_t rounds = 0;
  for (const ReadTask& one : tasks) rounds = std::max(rounds, one.task.steps);
  const auto all = std::make_shared<std::vector<ReadTask>>(std::move(tasks));
  // Each task has a turn in each round. One with fewer steps lets some of its turns pass.
  const auto in_turn = [all, rounds](int64_t turn, const auto& act) {
    const ReadTask& one = (*all)[turn % std::ssize(*all)];
    const int64_t round = turn / std::ssize(*all);
    const int64_t step = round * one.task.steps / rounds;
    if (step < (round + 1) * one.task.steps / rounds) act(one, step);
  };
  return {{rounds * std::ssize(*all),
           [in_turn](int64_t turn, int worker) {
             in_turn(turn, [&](const ReadTask& one, int64_t step) { one.task.run(step, worker); });
           }},
          [in_turn](int64_t turn, Reads& reads) {
            in_turn(turn, [&](const ReadTask& one, int64_t step) { one.foresee(step, reads); });
          }};
}

}  // namespace reshard

// The first pass of a factored rule on the CPU. It reads the gradient and the weight once, updates
// the row and column moments, and computes the factors and the trust ratio.
#ifndef KERAS_OPT_CPU_STEP_FACTOR_PASS_H_
#define KERAS_OPT_CPU_STEP_FACTOR_PASS_H_

#include <memory>
#include <vector>

#include "core/step/step.h"
#include "core/sum_of_squares.h"

namespace keras_opt::cpu {

// The pass over one entry. Its division into tasks depends only on the entry's shape, so the
// results do not depend on the number of threads.
class FactorPass {
 public:
  // `index` is the index of `entry` in the call.
  FactorPass(const Step& step, const Entry& entry, int64_t index);

  int64_t task_count() const { return results_.size(); }

  // Different tasks may run concurrently.
  void RunTask(int64_t task);

  // Completes the factors after all tasks, writes the entry's element of `step.norms`, and returns
  // the trust ratio.
  double Finish();

  // Returns the entry with the factors in place of its slots.
  const Entry& GetUpdateEntry() const { return update_entry_; }

  struct Operands {
    const Step& step;
    Entry entry;  // Has a flat traversal.
    int64_t index;
    void* factors[2];  // Indexed by FactoredSlot.
    // A task has either whole matrices, or rows of one matrix.
    int64_t rows_per_task, tasks_per_matrix;
  };

  // The sums of one task.
  struct Result {
    SumOfSquares gradient, direction;
    double weight_squares = 0;
    // The remaining members are for one matrix.
    double row_moments = 0;
    // The column sums of g^2, followed by d. Each has the compute type, and is padded.
    std::vector<char> columns;
  };

 private:
  Operands operands_;
  Entry update_entry_;
  std::unique_ptr<char[]> factors_;
  std::vector<Result> results_;
};

}  // namespace keras_opt::cpu

#endif  // KERAS_OPT_CPU_STEP_FACTOR_PASS_H_

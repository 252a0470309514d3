#ifndef KVTIDE_KERNELS_CPU_QUERY_BLOCK_H_
#define KVTIDE_KERNELS_CPU_QUERY_BLOCK_H_

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/isa.h"
#include "kernels/recaller.h"
#include "kernels/workspace.h"

namespace kvtide::kernels {

// A few consecutive queries of a job, with the windows that they see cut into
// spans that can run apart. Both cuts follow from the job alone, and the spans
// merge in order, so the result does not depend on who ran what.
//
// Its windows are numbered from 0: the job's own, and then the recaller's.
class QueryBlock {
 public:
  // The block that begins at `first_token` of `job`, which must outlive it.
  QueryBlock(const HeadJob& job, int64_t first_token);

  // The job's first windows, which its report leaves out.
  static int Tallied(const HeadJob& job) {
    return job.queries.tokens == 1 ? job.windows->tallied() : 0;
  }

  int tokens() const { return tokens_; }
  // Whether it is its job's only block.
  bool whole() const { return tokens_ == job_->queries.tokens; }
  int spans() const { return spans_; }
  int64_t operations() const;
  int64_t scratch_floats() const;

  // The steps, in order. Only the spans may run at the same time.
  void Bind(float* scratch);
  void AttendSpan(int span, const Isa& isa, Workspace& workspace,
                  std::span<const RecalledWindow> recalled = {}) const;
  // Recalls what the spans turned out to want, and writes the block's part of
  // the job's output.
  void Merge(const Isa& isa, Workspace& workspace);
  void AddToReport() const;

 private:
  static constexpr int kMostRows = 128;

  struct Placement {
    int32_t position;
    int16_t tokens;
    bool coarse;
  };

  // A row's softmax over all the spans.
  struct RowState {
    // Converts sums to this maximum. Neighbouring windows mostly share theirs,
    // which saves the exponential.
    float Factor(float from);

    float max;
    float last;
    float factor;
    float total;
  };

  static int TokensAt(const HeadJob& job, int64_t first_token);
  int rows() const { return tokens_ * job_->queries.heads; }
  int value_width() const { return PaddedDim(job_->spec->value_dim); }
  int64_t position() const { return job_->position + first_token_; }
  void View(int first, std::span<WindowView> views) const;
  SpanTask TaskFor(std::span<const WindowView> views) const;
  void MeasureQueries(const Isa& isa);
  void Weigh(RowState* state, Workspace& workspace);
  void WriteOutput(const Isa& isa, RowState* state) const;
  void AddToTotals() const;

  // In query_block_recall.cc. Each tells whether it has changed the sums.
  bool Recall(const Isa& isa, RowState* state, Workspace& workspace);
  bool Patch(std::span<const RecalledWindow> recalled, const Isa& isa,
             RowState* state, Workspace& workspace);

  const HeadJob* job_;
  int64_t first_token_;
  int tokens_;
  WindowRun own_;
  int windows_;
  int spans_;
  double query_energy_ = 0;
  double latent_energy_ = 0;
  double lookup_fourth_ = 0;

  // In the scratch.
  float* outputs_ = nullptr;         // [spans, rows, value_width]
  float* maxima_ = nullptr;          // [spans, rows]
  WindowSums* sums_ = nullptr;       // [windows, rows]
  WindowMass* masses_ = nullptr;     // [windows], with squares near and far.
  Placement* placements_ = nullptr;  // [windows]
};

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_CPU_QUERY_BLOCK_H_

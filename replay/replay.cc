#include "replay/replay.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "base/status_macros.h"
#include "cachemgr/cache.h"
#include "cachemgr/setup.h"
#include "kernels/cpu/thread_pool.h"
#include "replay/exact.h"

namespace kvtide::replay {
namespace {

CacheOptions OptionsFor(const Trace& trace, const ReplayOptions& options,
                        const std::string& policy, const std::string& budget) {
  CacheOptions cache = {
      .budget = budget,
      .max_tokens = trace.tokens,
      .policy = policy,
      .hot_dtype = options.hot_dtype.value_or(trace.hot_dtype),
      .sink_tokens = options.sink_tokens,
      .recent_tokens = options.recent_tokens,
      .model_id = trace.model_id};
  // With no policy to take an option, the cache says that it is misplaced.
  const auto gets = [&](bool PolicyTraits::*takes) {
    const auto is_taker = [&](const std::string& name) {
      return TraitsOf(name).*takes;
    };
    return is_taker(policy) || std::ranges::none_of(options.policies, is_taker);
  };
  if (gets(&PolicyTraits::takes_kv_types)) {
    cache.kv_types = options.kv_types;
    cache.nvm_noise = options.nvm_noise;
  }
  if (gets(&PolicyTraits::takes_backing_and_profile)) {
    cache.backing = options.backing;
    cache.backing_limit = options.backing_limit;
    std::vector<int> numbers;
    for (const TraceLayer& layer : trace.layers) {
      if (!layer.options.shares_layer.has_value())
        numbers.push_back(layer.number);
    }
    if (options.profile) cache.profile = options.profile->For(numbers);
  }
  for (const TraceLayer& layer : trace.layers) {
    cache.layers.push_back(layer.options);
  }
  return cache;
}

std::vector<std::string> PoliciesOf(const ReplayOptions& options) {
  std::vector<std::string> policies;
  const auto add = [&](const std::string& policy) {
    if (std::ranges::count(policies, policy) == 0) policies.push_back(policy);
  };
  std::ranges::for_each(options.policies, add);
  add(kOrdinary);
  return policies;
}

absl::StatusOr<BudgetRun> Prepare(const Trace& trace,
                                  const ReplayOptions& options,
                                  const std::string& budget, const Pool& pool,
                                  size_t heads) {
  BudgetRun run = {.budget = budget};
  for (const std::string& policy : PoliciesOf(options)) {
    auto cache =
        Cache::Create(OptionsFor(trace, options, policy, budget), pool);
    if (cache.ok()) {
      if (std::string warning = WarningAbout(cache->options());
          !warning.empty())
        run.warning = std::move(warning);
      run.policies.push_back({CacheRunner(*std::move(cache), trace),
                              std::vector<HeadRecord>(heads)});
    } else if (absl::IsOutOfRange(cache.status()) &&
               absl::StrContains(budget, '%')) {
      run.left_out.push_back(policy);
    } else {
      return cache.status();
    }
  }
  if (run.Find(kOrdinary) == nullptr) {
    return BudgetRun{.budget = budget, .left_out = PoliciesOf(options)};
  }
  return run;
}

void AddTo(std::vector<float>& sums, std::span<const float> terms) {
  for (size_t i = 0; i < terms.size(); ++i) sums[i] += terms[i];
}

// Takes all the caches through the trace together, so that exact attention is
// computed once, and nothing is kept of a block but its sums.
class Player {
 public:
  Player(const Trace& trace, int threads, Replayed& replayed)
      : trace_(trace), exact_(replayed.exact), threads_(threads) {
    for (BudgetRun& budget : replayed.budgets) {
      for (PolicyRun& run : budget.policies) {
        pairs_.push_back({&run, budget.Find(kOrdinary)});
      }
    }
  }

  absl::Status Play(const ReplayOptions& options) {
    if (pairs_.empty()) return absl::OkStatus();
    for (ExactHead& head : exact_) head.mass_so_far.resize(trace_.tokens);
    const auto done = [&](int64_t tokens) {
      if (options.progress) options.progress(tokens);
    };
    const int64_t prompt = trace_.prompt_tokens;
    for (int64_t first = 0; first < prompt; first += options.chunk) {
      const int64_t end = std::min(first + options.chunk, prompt);
      KVTIDE_RETURN_IF_ERROR(ReadChunk(first, end));
      done(end);
    }
    KVTIDE_RETURN_IF_ERROR(Checkpoint());
    for (int64_t first = prompt; first < trace_.tokens; first += kBlockSteps) {
      const int64_t end = std::min(first + kBlockSteps, trace_.tokens);
      KVTIDE_RETURN_IF_ERROR(DecodeBlock(first, end));
      if (end - first == kBlockSteps) {
        KVTIDE_RETURN_IF_ERROR(Checkpoint());
      }
      done(end);
    }
    for (const Pair& pair : pairs_) Summarize(*pair.run);
    return absl::OkStatus();
  }

 private:
  // A run, and ordinary eviction under the same budget.
  struct Pair {
    PolicyRun* run;
    const PolicyRun* ordinary;
  };

  template <typename Body>
  void ForEachHead(int64_t first, int64_t end, Body body) {
    const int64_t heads = std::ssize(exact_);
    threads_.ParallelFor(heads, heads * (end - first) * end * 64,
                         [&](int64_t head, int /*thread*/) { body(head); });
  }

  absl::Status ReadChunk(int64_t first, int64_t end) {
    for (const Pair& pair : pairs_) {
      KVTIDE_RETURN_IF_ERROR(pair.run->runner.Read(end - first));
    }
    ForEachHead(first, end, [&](int64_t h) {
      ExactHead& head = exact_[h];
      AttendExactly(
          trace_.layers[head.layer], head.kv_head, first, end, Wanted::kWeights,
          [&](const ExactRow& row) { AddTo(head.mass_so_far, row.weights); });
    });
    return absl::OkStatus();
  }

  absl::Status DecodeBlock(int64_t first, int64_t end) {
    const auto steps = static_cast<int>(end - first);
    for (int step = 0; step < steps; ++step) {
      for (const Pair& pair : pairs_) {
        KVTIDE_RETURN_IF_ERROR(pair.run->runner.Decode(step));
      }
    }
    ForEachHead(first, end, [&](int64_t h) { JudgeHead(h, first, end); });
    for (const Pair& pair : pairs_) SumBlock(*pair.run, first, steps);
    return absl::OkStatus();
  }

  // Compares one head of every run with exact attention, over one block.
  void JudgeHead(int64_t h, int64_t first, int64_t end) {
    ExactHead& exact = exact_[h];
    exact.energy = {};
    std::vector<WarmOnlyTokens> warm_only;
    for (const auto& [run, ordinary] : pairs_) {
      run->heads[h].squared_error = {};
      run->heads[h].missed_mass.reset();
      warm_only.emplace_back(run->heads[h].after, ordinary->heads[h].after);
    }
    std::vector<float> mass(end);
    const auto judge_row = [&](const ExactRow& row) {
      const auto step = static_cast<int>(row.position - first);
      AddTo(mass, row.weights);
      double energy = 0;
      for (const double x : row.output) energy += x * x;
      exact.energy[step] += energy;
      const bool is_lookup = IsLookup(row.weights, row.position);
      for (size_t p = 0; p < pairs_.size(); ++p) {
        HeadRecord& record = pairs_[p].run->heads[h];
        const std::span<const float> ours =
            pairs_[p].run->runner.Output(exact.layer, step, row.query_head);
        double squared_error = 0;
        for (size_t c = 0; c < ours.size(); ++c) {
          const double difference = ours[c] - row.output[c];
          squared_error += difference * difference;
        }
        record.squared_error[step] += squared_error;
        if (is_lookup) {
          ++record.lookups;
          record.lookup_error.Merge({squared_error, energy});
        }
        for (const int64_t window : warm_only[p].Hits(row.weights)) {
          if (record.hits.insert_or_assign(window, row.position).second) {
            record.hit_bytes += record.after.windows[window].bytes;
          }
        }
      }
    };
    AttendExactly(trace_.layers[exact.layer], exact.kv_head, first, end,
                  Wanted::kWeightsAndOutput, judge_row);
    AddTo(exact.mass_so_far, mass);
    if (end - first < kBlockSteps) return;
    for (const Pair& pair : pairs_) {
      HeadRecord& record = pair.run->heads[h];
      record.missed_mass = MissedMass(record.after, mass);
      record.least_missed_mass.Add(LeastMissedMass(record.after, mass));
    }
    exact.block_mass = std::move(mass);
  }

  void SumBlock(PolicyRun& run, int64_t first, int steps) const {
    Mean missed;
    for (const HeadRecord& head : run.heads) missed.Add(head.missed_mass);
    RelativeError error;
    for (int step = 0; step < steps; ++step) {
      size_t h = 0;
      for (const TraceLayer& layer : trace_.layers) {
        RelativeError own;
        for (int i = 0; i < layer.options.kv_heads; ++i, ++h) {
          own.Merge({run.heads[h].squared_error[step], exact_[h].energy[step]});
        }
        run.layer_errors.push_back(own.value());
        error.Merge(own);
      }
    }
    v1::PolicyMetrics::Block& block = *run.metrics.add_blocks();
    block.set_position(first);
    block.set_output_error(error.value());
    if (const auto mean = missed.value()) block.set_future_missed_mass(*mean);
    run.missed_mass.Merge(missed);
    run.output_error.Merge(error);
  }

  absl::Status Checkpoint() {
    for (const Pair& pair : pairs_) {
      for (size_t h = 0; h < exact_.size(); ++h) {
        HeadRecord& record = pair.run->heads[h];
        record.before = std::move(record.after);
        KVTIDE_ASSIGN_OR_RETURN(
            record.after,
            pair.run->runner.Map(exact_[h].layer, exact_[h].kv_head));
        if (!pair.run->metrics.blocks().empty()) {
          record.churn.Add(Churn(record.before, record.after));
        }
        record.score_agreement.Add(
            ScoreAgreement(record.after, exact_[h].mass_so_far));
        record.episodes.Observe(record.after);
      }
    }
    return absl::OkStatus();
  }

  static void Summarize(PolicyRun& run) {
    v1::PolicyMetrics& metrics = run.metrics;
    run.runner.Report(metrics);
    Mean least;
    Mean churn;
    Mean agreement;
    RelativeError lookup_error;
    double eligible = 0;
    double rescued = 0;
    for (const HeadRecord& head : run.heads) {
      least.Merge(head.least_missed_mass);
      churn.Merge(head.churn);
      agreement.Merge(head.score_agreement);
      lookup_error.Merge(head.lookup_error);
      metrics.set_lookups(metrics.lookups() + head.lookups);
      eligible += static_cast<double>(head.episodes.eligible());
      rescued += static_cast<double>(head.episodes.rescued());
      metrics.set_warm_hits(metrics.warm_hits() + head.hits.size());
      metrics.set_recovery_bytes(metrics.recovery_bytes() + head.hit_bytes);
    }
    metrics.set_recovery_events(metrics.promotions() + metrics.warm_hits() +
                                metrics.recalls());
    if (auto x = run.missed_mass.value()) metrics.set_future_missed_mass(*x);
    if (auto x = least.value()) metrics.set_least_missed_mass(*x);
    if (auto x = churn.value()) metrics.set_churn(*x);
    if (auto x = agreement.value()) metrics.set_score_agreement(*x);
    if (eligible > 0) metrics.set_global_lir(rescued / eligible);
    if (metrics.lookups() > 0) metrics.set_lookup_error(lookup_error.value());
    if (run.layer_errors.empty()) return;
    metrics.set_output_error(run.output_error.value());
    metrics.set_median_output_error(Quantile(run.layer_errors, 0.5));
  }

  const Trace& trace_;
  std::vector<ExactHead>& exact_;
  std::vector<Pair> pairs_;
  kernels::ThreadPool threads_;
};

}  // namespace

const PolicyRun* BudgetRun::Find(const std::string& policy) const {
  const auto found = std::ranges::find_if(policies, [&](const PolicyRun& run) {
    return run.runner.policy() == policy;
  });
  return found == policies.end() ? nullptr : &*found;
}

absl::Status CheckOptions(const ReplayOptions& options) {
  KVTIDE_ASSIGN_OR_RETURN(const Pool pool, Pool::Create({}));
  for (const std::string& budget : options.budgets) {
    for (const std::string& policy : PoliciesOf(options)) {
      KVTIDE_RETURN_IF_ERROR(
          CheckWithoutModel(OptionsFor({}, options, policy, budget), pool));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Replayed> Replay(const Trace& trace,
                                const ReplayOptions& options,
                                const Pool& pool) {
  Replayed replayed = {.kernels = pool.kernels(), .device = pool.device()};
  for (int l = 0; l < std::ssize(trace.layers); ++l) {
    for (int h = 0; h < trace.layers[l].options.kv_heads; ++h) {
      replayed.exact.push_back({l, h});
    }
  }
  for (const std::string& budget : options.budgets) {
    KVTIDE_ASSIGN_OR_RETURN(BudgetRun run, Prepare(trace, options, budget, pool,
                                                   replayed.exact.size()));
    replayed.budgets.push_back(std::move(run));
  }
  const int threads =
      options.threads > 0 ? options.threads : kernels::DefaultThreads();
  KVTIDE_RETURN_IF_ERROR(Player(trace, threads, replayed).Play(options));
  return replayed;
}

}  // namespace kvtide::replay

#ifndef KVTIDE_SIDECAR_METRICS_H_
#define KVTIDE_SIDECAR_METRICS_H_

#include <prometheus/counter.h>
#include <prometheus/family.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include "absl/status/status.h"

namespace kvtide::server {

// No label holds a tenant or a name. Thread-safe.
struct Metrics {
  // Every counter is there from the start, so that a rate sees its first rise.
  Metrics() {
    for (int code = 1;
         code <= static_cast<int>(absl::StatusCode::kUnauthenticated); ++code) {
      Refusals(static_cast<absl::StatusCode>(code));
    }
  }

  void CountRefusal(const absl::Status& status) {
    if (!status.ok()) Refusals(status.code()).Increment();
  }

  prometheus::Counter& Refusals(absl::StatusCode code) {
    return refusals.Add({{"code", absl::StatusCodeToString(code)}});
  }
  prometheus::Family<prometheus::Gauge>& Gauges(const char* name,
                                                const char* help) {
    return prometheus::BuildGauge().Name(name).Help(help).Register(registry);
  }
  prometheus::Family<prometheus::Counter>& Counters(const char* name,
                                                    const char* help) {
    return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
  }

  prometheus::Registry registry;

  prometheus::Family<prometheus::Gauge>& bytes =
      Gauges("kvtide_bytes", "Bytes that live sequences hold, by tier");
  prometheus::Gauge& backing_bytes =
      Gauges("kvtide_backing_bytes", "Exact pages in backing stores").Add({});
  prometheus::Counter& backing_faults =
      Counters("kvtide_backing_faults_total", "Exact pages that were lost")
          .Add({});
  prometheus::Gauge& memory_bytes =
      Gauges("kvtide_memory_bytes", "The limit on reserved bytes").Add({});
  prometheus::Gauge& reserved_bytes =
      Gauges("kvtide_reserved_bytes", "The budgets of live sequences").Add({});
  prometheus::Gauge& sessions =
      Gauges("kvtide_sessions", "Open sessions").Add({});
  prometheus::Gauge& sequences =
      Gauges("kvtide_sequences", "Live sequences").Add({});
  prometheus::Family<prometheus::Counter>& moves =
      Counters("kvtide_moves_total", "Windows demoted, promoted or recalled");
  prometheus::Counter& demotions = moves.Add({{"kind", "demotion"}});
  prometheus::Counter& promotions = moves.Add({{"kind", "promotion"}});
  prometheus::Counter& recalls = moves.Add({{"kind", "recall"}});
  prometheus::Family<prometheus::Counter>& refusals =
      Counters("kvtide_refusals_total", "Calls and steps that failed, by code");
  prometheus::Family<prometheus::Counter>& rescues =
      Counters("kvtide_rescues_total", "Sequences that outlived their session");
  prometheus::Counter& parked = rescues.Add({{"outcome", "parked"}});
  prometheus::Counter& dropped = rescues.Add({{"outcome", "dropped"}});
  prometheus::Gauge& store_up =
      Gauges("kvtide_store_up", "Whether the store answers").Add({});
  prometheus::Gauge& store_bytes =
      Gauges("kvtide_store_bytes", "Bytes of snapshots in the store").Add({});
  prometheus::Gauge& snapshots =
      Gauges("kvtide_snapshots", "Snapshots in the store").Add({});
  prometheus::Counter& evictions =
      Counters("kvtide_evictions_total", "Expendable snapshots that gave way")
          .Add({});
  prometheus::Histogram& step_seconds =
      prometheus::BuildHistogram()
          .Name("kvtide_step_seconds")
          .Help("The time to serve one step request")
          .Register(registry)
          .Add({}, prometheus::Histogram::BucketBoundaries{
                       1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10});
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_METRICS_H_

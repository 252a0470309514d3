// kvtide._core: the C++ API as it is, with statuses turned into exceptions.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cachemgr/cache.h"
#include "cachemgr/pool.h"
#include "cachemgr/setup.h"
#include "cachemgr/size.h"
#include "python/bindings/arrays.h"

namespace kvtide::python {
namespace {

namespace nb = nanobind;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

class BudgetError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class SnapshotError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

void Check(const absl::Status& status) {
  if (status.ok()) return;
  const std::string message(status.message());
  if (absl::IsResourceExhausted(status)) throw BudgetError(message);
  if (absl::IsUnavailable(status) || absl::IsInternal(status)) {
    throw DeviceError(message);
  }
  if (absl::IsDataLoss(status)) throw SnapshotError(message);
  throw std::invalid_argument(message);
}

template <typename T>
T Unwrap(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

template <typename T>
nb::object ToNumPy(std::vector<T>& values) {
  return nb::ndarray<nb::numpy, T>(values.data(), {values.size()}).cast();
}

// Raises the first failure; the other requests have run.
void Run(const Pool& pool, int layer,
         const std::vector<AttendRequest>& requests, uintptr_t stream) {
  const nb::gil_scoped_release unlocked;
  for (const absl::Status& status :
       pool.Attend(layer, requests, {std::bit_cast<void*>(stream)})) {
    Check(status);
  }
}

// Each request is (cache, queries, keys, values, output).
void Attend(const Pool& pool, int layer, const std::vector<nb::tuple>& batch,
            uintptr_t stream) {
  BorrowedArrays arrays(pool.device());
  std::vector<AttendRequest> requests;
  requests.reserve(batch.size());
  for (const nb::tuple& item : batch) {
    requests.push_back(
        {nb::cast<Cache*>(item[0]),
         arrays.Read("queries", item[1]),
         {arrays.Read("keys", item[2]), arrays.Read("values", item[3])},
         arrays.Write("output", item[4])});
  }
  Run(pool, layer, requests, stream);
}

// The same for arrays that hold the whole batch. A row is a cache, and the
// start and count of its tokens.
void AttendPacked(const Pool& pool, int layer,
                  const std::vector<std::tuple<Cache*, int64_t, int64_t>>& rows,
                  nb::handle q, nb::handle k, nb::handle v, nb::handle out,
                  uintptr_t stream) {
  BorrowedArrays arrays(pool.device());
  const Tokens queries = arrays.Read("queries", q);
  const KeyValues fresh = {arrays.Read("keys", k), arrays.Read("values", v)};
  const MutableTokens output = arrays.Write("output", out);
  const int64_t tokens = std::min(
      {queries.tokens, fresh.keys.tokens, fresh.values.tokens, output.tokens});
  std::vector<AttendRequest> requests;
  requests.reserve(rows.size());
  for (const auto& [cache, start, count] : rows) {
    if (start < 0 || count < 0 || count > tokens - start)
      throw std::invalid_argument("a row lies outside the arrays");
    requests.push_back({cache,
                        queries.SliceTokens(start, count),
                        {fresh.keys.SliceTokens(start, count),
                         fresh.values.SliceTokens(start, count)},
                        output.SliceTokens(start, count)});
  }
  Run(pool, layer, requests, stream);
}

void AddExtents(Cache& cache, const std::vector<uintptr_t>& addresses) {
  std::vector<std::byte*> extents(addresses.size());
  std::ranges::transform(addresses, extents.begin(), [](uintptr_t address) {
    return std::bit_cast<std::byte*>(address);
  });
  Check(cache.AddExtents(extents));
}

void BindOptions(nb::module_& m) {
  nb::class_<LayerOptions>(m, "LayerOptions")
      .def(nb::init())
      .def_rw("query_heads", &LayerOptions::query_heads)
      .def_rw("kv_heads", &LayerOptions::kv_heads)
      .def_rw("head_dim", &LayerOptions::head_dim)
      .def_rw("value_dim", &LayerOptions::value_dim)
      .def_rw("scale", &LayerOptions::scale)
      .def_rw("soft_cap", &LayerOptions::soft_cap)
      .def_rw("sliding_window", &LayerOptions::sliding_window)
      .def_rw("sink_logits", &LayerOptions::sink_logits)
      .def_rw("rope_frequencies", &LayerOptions::rope_frequencies);
  nb::class_<HeadWeights>(m, "HeadWeights")
      .def(nb::init<float, float, float>(), nb::arg("keys"), nb::arg("values"),
           nb::arg("deletion"));
  nb::class_<LayerProfile>(m, "LayerProfile")
      .def(nb::init<int, std::vector<HeadWeights>>());
  nb::class_<Profile>(m, "Profile")
      .def(nb::init<std::string, std::vector<LayerProfile>, std::string,
                    std::vector<float>>());
  nb::class_<CacheOptions>(m, "CacheOptions")
      .def(nb::init())
      .def_rw("layers", &CacheOptions::layers)
      .def_rw("budget", &CacheOptions::budget)
      .def_rw("max_tokens", &CacheOptions::max_tokens)
      .def_rw("policy", &CacheOptions::policy)
      .def_prop_rw(
          "hot_dtype",
          [](const CacheOptions& o) { return DTypeName(o.hot_dtype); },
          [](CacheOptions& o, const std::string& name) {
            o.hot_dtype = Unwrap(DTypeNamed("hot_dtype", name));
          })
      .def_rw("sink_tokens", &CacheOptions::sink_tokens)
      .def_rw("recent_tokens", &CacheOptions::recent_tokens)
      .def_rw("kv_types", &CacheOptions::kv_types)
      .def_rw("model_id", &CacheOptions::model_id)
      .def_rw("backing", &CacheOptions::backing)
      .def_rw("backing_limit", &CacheOptions::backing_limit)
      .def_rw("profile", &CacheOptions::profile)
      .def_rw("nvm_noise", &CacheOptions::nvm_noise)
      .def("warning", WarningAbout);
  nb::class_<PoolOptions>(m, "PoolOptions")
      .def(nb::init())
      .def_rw("device", &PoolOptions::device)
      .def_rw("threads", &PoolOptions::threads)
      .def_rw("kernels", &PoolOptions::kernels)
      .def("lend", [](PoolOptions& o, int64_t extent_bytes) {
        o.memory = PoolOptions::Memory::kCaller;
        o.extent_bytes = extent_bytes;
      });
}

void BindReports(nb::module_& m) {
  nb::enum_<Tier>(m, "Tier")
      .value("hot", Tier::kHot)
      .value("warm", Tier::kWarm)
      .value("cold", Tier::kCold);
  nb::class_<TierSpan>(m, "TierSpan")
      .def_ro("start", &TierSpan::start)
      .def_ro("end", &TierSpan::end)
      .def_ro("tier", &TierSpan::tier)
      .def_ro("key_type", &TierSpan::key_type)
      .def_ro("value_type", &TierSpan::value_type)
      .def_ro("score", &TierSpan::score)
      .def_ro("bytes", &TierSpan::bytes)
      .def_ro("backed", &TierSpan::backed)
      .def_ro("recalls", &TierSpan::recalls);
  nb::class_<CacheStats>(m, "CacheStats")
      .def_ro("tokens_seen", &CacheStats::tokens_seen)
      .def_ro("sealed_tokens", &CacheStats::sealed_tokens)
      .def_ro("budget_bytes", &CacheStats::budget_bytes)
      .def_ro("used_bytes", &CacheStats::used_bytes)
      .def_ro("peak_bytes", &CacheStats::peak_bytes)
      .def_ro("hot_bytes", &CacheStats::hot_bytes)
      .def_ro("warm_bytes", &CacheStats::warm_bytes)
      .def_ro("overhead_bytes", &CacheStats::overhead_bytes)
      .def_ro("scratch_bytes", &CacheStats::scratch_bytes)
      .def_ro("hot_windows", &CacheStats::hot_windows)
      .def_ro("warm_windows", &CacheStats::warm_windows)
      .def_ro("cold_windows", &CacheStats::cold_windows)
      .def_ro("demotions", &CacheStats::demotions)
      .def_ro("promotions", &CacheStats::promotions)
      .def_ro("promoted_bytes", &CacheStats::promoted_bytes)
      .def_ro("backing_bytes", &CacheStats::backing_bytes)
      .def_ro("backing_limit_bytes", &CacheStats::backing_limit_bytes)
      .def_ro("recalls", &CacheStats::recalls)
      .def_ro("backing_read_bytes", &CacheStats::backing_read_bytes)
      .def_ro("backing_faults", &CacheStats::backing_faults);
}

void BindCache(nb::module_& m) {
  nb::class_<Pool>(m, "Pool")
      .def_static("create",
                  [](const PoolOptions& o) { return Unwrap(Pool::Create(o)); })
      .def("attend", Attend)
      .def("attend_packed", AttendPacked)
      .def("kernels", &Pool::kernels)
      .def("device", &Pool::device);
  nb::class_<Cache>(m, "Cache")
      .def_static("create",
                  [](const CacheOptions& options, const Pool& pool) {
                    return Unwrap(Cache::Create(options, pool));
                  })
      .def(
          "truncate",
          [](Cache& c, int64_t tokens) { Check(c.Truncate(tokens)); },
          WithoutGil())
      .def(
          "pin",
          [](Cache& c, int64_t start, int64_t end) {
            Check(c.Pin(start, end));
          },
          WithoutGil())
      .def(
          "fork", [](const Cache& c) { return Unwrap(c.Fork()); }, WithoutGil())
      .def("add_extents", AddExtents)
      .def("extents_for",
           [](const Cache& c, int64_t tokens) {
             return Unwrap(c.ExtentsFor(tokens));
           })
      .def("reset", &Cache::Reset, WithoutGil())
      .def("read",
           [](const Cache& c, int layer, int head) {
             KeptRows rows = Unwrap(c.Read(layer, head));
             return nb::make_tuple(ToNumPy(rows.positions), ToNumPy(rows.keys),
                                   ToNumPy(rows.values));
           })
      .def("tiers", [](const Cache& c, int layer,
                       int head) { return Unwrap(c.Tiers(layer, head)); })
      .def("stats", &Cache::stats, WithoutGil())
      .def("tokens_seen", &Cache::tokens_seen)
      .def("options", &Cache::options, nb::rv_policy::copy);
}

absl::string_view View(const nb::bytes& bytes) {
  return {bytes.c_str(), bytes.size()};
}

nb::bytes ToBytes(const std::string& text) {
  return nb::bytes(text.data(), text.size());
}

template <typename Work>
auto Unlocked(Work work) {
  const nb::gil_scoped_release unlocked;
  return work();
}

void CheckFile(const absl::Status& status) {
  if (status.ok()) return;
  PyErr_SetString(
      absl::IsNotFound(status) ? PyExc_FileNotFoundError : PyExc_OSError,
      std::string(status.message()).c_str());
  throw nb::python_error();
}

// Paths are bytes, as the system has them.
void BindSnapshots(nb::module_& m) {
  m.def("save", [](const Cache& cache, const nb::bytes& note) {
    const absl::string_view text = View(note);
    return ToBytes(Unwrap(Unlocked([&] { return cache.Save(text); })));
  });
  m.def(
      "load",
      [](const nb::bytes& snapshot, const Pool& pool,
         const std::optional<std::string>& model,
         const std::vector<LayerOptions>& layers, const std::string& backing) {
        const absl::string_view bytes = View(snapshot);
        std::string note;
        Cache cache = Unwrap(Unlocked([&] {
          return Cache::Load(bytes, pool, {model, layers}, backing, &note);
        }));
        return nb::make_tuple(std::move(cache), ToBytes(note));
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
  m.def("restore", [](Cache& cache, const nb::bytes& snapshot) {
    const absl::string_view bytes = View(snapshot);
    Check(Unlocked([&] { return cache.Restore(bytes); }));
  });
  m.def("read_note", [](const nb::bytes& snapshot) {
    const absl::string_view bytes = View(snapshot);
    return ToBytes(
        Unwrap(Unlocked([&] { return ReadSnapshotHeader(bytes); })).note);
  });
  m.def("write_snapshot", [](const nb::bytes& path, const nb::bytes& snapshot) {
    const std::string name(View(path));
    const absl::string_view bytes = View(snapshot);
    CheckFile(Unlocked([&] { return WriteSnapshotFile(name, bytes); }));
  });
  m.def("read_snapshot", [](const nb::bytes& path) {
    const std::string name(View(path));
    const auto bytes = Unlocked([&] { return ReadSnapshotFile(name); });
    CheckFile(bytes.status());
    return ToBytes(*bytes);
  });
}

void BindSetup(nb::module_& m) {
  nb::class_<PolicyTraits>(m, "PolicyTraits")
      .def_ro("hard_budget", &PolicyTraits::hard_budget)
      .def_ro("takes_kv_types", &PolicyTraits::takes_kv_types)
      .def_ro("takes_backing_and_profile",
              &PolicyTraits::takes_backing_and_profile);
  m.def("policy_names", PolicyNames);
  m.def("traits_of",
        [](const std::string& policy) { return TraitsOf(policy); });
  m.def("check_without_model",
        [](const CacheOptions& options, const Pool& pool) {
          Check(CheckWithoutModel(options, pool));
        });
  m.def("format_bytes", FormatBytes);
  m.def("parse_bytes", [](const std::string& field, const std::string& text) {
    return Unwrap(ParseBytes(field, text));
  });
  m.def("fit_nvm4_levels", [](const std::vector<float>& values, int dim) {
    return Unwrap(FitNvm4Levels(values, dim));
  });
}

}  // namespace
}  // namespace kvtide::python

NB_MODULE(_core, m) {  // NOLINT(performance-unnecessary-value-param)
  namespace python = kvtide::python;
  const nanobind::exception<python::BudgetError> budget_error(
      m, "BudgetError", PyExc_MemoryError);
  const nanobind::exception<python::DeviceError> device_error(
      m, "DeviceError", PyExc_RuntimeError);
  const nanobind::exception<python::SnapshotError> snapshot_error(
      m, "SnapshotError", PyExc_ValueError);
  python::BindOptions(m);
  python::BindReports(m);
  python::BindCache(m);
  python::BindSnapshots(m);
  python::BindSetup(m);
}

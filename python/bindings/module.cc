// kvtide._core: the C++ API as it is, with statuses turned into exceptions.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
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
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/system.h"
#include "cachemgr/cache.h"
#include "cachemgr/fields.h"
#include "cachemgr/pool.h"
#include "cachemgr/setup.h"
#include "cachemgr/size.h"
#include "cachemgr/whole_file.h"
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
  if (IsFileError(status)) {
    const nb::gil_scoped_acquire locked;
    PyErr_SetString(
        absl::IsNotFound(status) ? PyExc_FileNotFoundError : PyExc_OSError,
        message.c_str());
    throw nb::python_error();
  }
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

// The requests that failed, by their place in the batch.
using Failures = std::vector<std::pair<size_t, absl::Status>>;

Failures Run(const Pool& pool, int layer,
             const std::vector<AttendRequest>& requests, uintptr_t stream) {
  const nb::gil_scoped_release unlocked;
  const std::vector<absl::Status> statuses =
      pool.Attend(layer, requests, {std::bit_cast<void*>(stream)});
  Failures failures;
  for (size_t i = 0; i < statuses.size(); ++i) {
    if (!statuses[i].ok()) failures.emplace_back(i, statuses[i]);
  }
  return failures;
}

// Each request is (cache, queries, keys, values, output).
Failures Attend(const Pool& pool, int layer,
                const std::vector<nb::tuple>& batch, uintptr_t stream) {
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
  return Run(pool, layer, requests, stream);
}

// The same for arrays that hold the whole batch. A row is a cache, and the
// start and count of its tokens.
Failures AttendPacked(
    const Pool& pool, int layer,
    const std::vector<std::tuple<Cache*, int64_t, int64_t>>& rows, nb::handle q,
    nb::handle k, nb::handle v, nb::handle out, uintptr_t stream) {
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
  return Run(pool, layer, requests, stream);
}

void AddExtents(const Pool& pool, const std::vector<uintptr_t>& addresses) {
  std::vector<std::byte*> extents(addresses.size());
  std::ranges::transform(addresses, extents.begin(), [](uintptr_t address) {
    return std::bit_cast<std::byte*>(address);
  });
  Check(pool.AddExtents(extents));
}

template <typename Options>
nb::class_<Options> BindFields(nb::module_& m, const char* name) {
  nb::class_<Options> bound(m, name);
  ForEachField<Options>([&]<typename T>(const char* field, T Options::*member) {
    if constexpr (std::is_same_v<T, DType>) {
      bound.def_prop_rw(
          field, [member](const Options& o) { return DTypeName(o.*member); },
          [field, member](Options& o, const std::string& text) {
            o.*member = Unwrap(DTypeNamed(field, text));
          });
    } else {
      bound.def_rw(field, member);
    }
  });
  return bound.def(nb::init());
}

void BindOptions(nb::module_& m) {
  BindFields<LayerOptions>(m, "LayerOptions");
  nb::class_<HeadWeights>(m, "HeadWeights")
      .def(nb::init<float, float, float, float>(), nb::arg("keys"),
           nb::arg("values"), nb::arg("deletion"), nb::arg("lookup"));
  nb::class_<LayerProfile>(m, "LayerProfile")
      .def(nb::init<int, std::vector<HeadWeights>>());
  nb::class_<Profile>(m, "Profile")
      .def(nb::init<std::string, std::vector<LayerProfile>, std::string,
                    std::vector<float>>());
  BindFields<CacheOptions>(m, "CacheOptions").def("warning", WarningAbout);
  nb::class_<PoolOptions>(m, "PoolOptions")
      .def(nb::init())
      .def_rw("device", &PoolOptions::device)
      .def_rw("threads", &PoolOptions::threads)
      .def_rw("kernels", &PoolOptions::kernels)
      .def_rw("max_bytes", &PoolOptions::max_bytes)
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
  nb::class_<CacheStats> stats(m, "CacheStats");
  ForEachField<CacheStats>(
      [&](const char* name, auto member) { stats.def_ro(name, member); });
}

// Binds a method that gives a status.
template <typename... Arguments>
auto Checked(absl::Status (Cache::*method)(Arguments...)) {
  return [method](Cache& cache, Arguments... arguments) {
    Check((cache.*method)(arguments...));
  };
}

// And one that gives none, though a child process may have to refuse it.
template <typename Method>
auto IfUsable(Method method) {
  return [method](Cache& cache) {
    Check(CheckUsable(cache));
    return (cache.*method)();
  };
}

void BindCache(nb::module_& m) {
  nb::class_<absl::Status>(m, "Failure").def("raise_error", Check);
  nb::class_<Pool>(m, "Pool")
      .def_static("create",
                  [](const PoolOptions& o) { return Unwrap(Pool::Create(o)); })
      .def("attend", Attend)
      .def("attend_packed", AttendPacked)
      .def("mark", &Pool::Mark, WithoutGil())
      .def("reached", &Pool::Reached, WithoutGil())
      .def("add_extents", AddExtents)
      .def("held_bytes", &Pool::held_bytes)
      .def("limit_backing", &Pool::LimitBacking)
      .def("backing_bytes", &Pool::backing_bytes)
      .def("kernels", &Pool::kernels)
      .def("device", &Pool::device);
  nb::class_<Cache>(m, "Cache")
      .def_static("create",
                  [](const CacheOptions& options, const Pool& pool) {
                    return Unwrap(Cache::Create(options, pool));
                  })
      .def("truncate", Checked(&Cache::Truncate), WithoutGil())
      .def("pin", Checked(&Cache::Pin), WithoutGil())
      .def("unpin", Checked(&Cache::Unpin), WithoutGil())
      .def("set_budget", Checked(&Cache::SetBudget), WithoutGil())
      .def(
          "fork", [](const Cache& c) { return Unwrap(c.Fork()); }, WithoutGil())
      .def("extents_for",
           [](const Cache& c, int64_t tokens) {
             return Unwrap(c.ExtentsFor(tokens));
           })
      .def("reset", IfUsable(&Cache::Reset), WithoutGil())
      .def("read",
           [](const Cache& c, int layer, int head) {
             KeptRows rows = Unwrap(c.Read(layer, head));
             return nb::make_tuple(ToNumPy(rows.positions), ToNumPy(rows.keys),
                                   ToNumPy(rows.values));
           })
      .def("tiers", [](const Cache& c, int layer,
                       int head) { return Unwrap(c.Tiers(layer, head)); })
      .def("stats", IfUsable(&Cache::stats), WithoutGil())
      .def("tokens_seen", IfUsable(&Cache::tokens_seen))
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

// `load` is Cache::Load or Cache::LoadFile. Gives the cache and its note.
template <typename Source, auto load>
nb::tuple Load(const nb::bytes& source, const Pool& pool,
               const std::optional<std::string>& model,
               const std::vector<LayerOptions>& layers,
               const std::string& backing) {
  const Source from(View(source));
  std::string note;
  Cache cache = Unwrap(Unlocked([&] {
    return load(from, pool, {model, layers}, backing, &note);
  }));
  return nb::make_tuple(std::move(cache), ToBytes(note));
}

// Paths are bytes, as the system has them.
void BindSnapshots(nb::module_& m) {
  m.def("save", [](const Cache& cache, const nb::bytes& note) {
    const absl::string_view text = View(note);
    return ToBytes(Unwrap(Unlocked([&] { return cache.Save(text); })));
  });
  m.def("save_file",
        [](const Cache& cache, const nb::bytes& path, const nb::bytes& note) {
          const std::string name(View(path));
          const absl::string_view text = View(note);
          Check(Unlocked([&] { return cache.SaveFile(name, text); }));
        });
  m.def("load", Load<absl::string_view, Cache::Load>, nb::arg(), nb::arg(),
        nb::arg().none(), nb::arg(), nb::arg());
  m.def("load_file", Load<std::string, Cache::LoadFile>, nb::arg(), nb::arg(),
        nb::arg().none(), nb::arg(), nb::arg());
  m.def("restore", [](Cache& cache, const nb::bytes& snapshot) {
    const absl::string_view bytes = View(snapshot);
    Check(Unlocked([&] { return cache.Restore(bytes); }));
  });
  m.def("read_note", [](const nb::bytes& snapshot) {
    const absl::string_view bytes = View(snapshot);
    return ToBytes(
        Unwrap(Unlocked([&] { return ReadSnapshotHeader(bytes); })).note);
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
  // Not every Python has os.memfd_create.
  m.def("new_sealed_memory", [](int64_t bytes) {
    Descriptor file = system::NewSealedMemory(bytes);
    if (file.valid()) return file.release();
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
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

#include "tests/cuda/comparisons.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/formats/tide_layout.h"
#include "tests/support/calls.h"

namespace kvtide::test {
namespace {

using kernels::PageShape;
using kernels::ReferenceIsa;
using kernels::Role;

template <typename... Parts>
absl::Status Expect(bool holds, const Parts&... otherwise) {
  return holds ? absl::OkStatus()
               : absl::InternalError(absl::StrCat(otherwise...));
}

absl::Status Near(absl::string_view what, std::span<const float> actual,
                  std::span<const float> expected, double tolerance) {
  const double error = RelativeError(actual, expected);
  return Expect(error <= tolerance, what, " is off by ", error);
}

// Sums are taken in another order, so a few numbers fall on the other side of a
// rounding edge.
absl::Status CompareCodes(const std::string& what, int bits,
                          const OwnedPage& actual, const OwnedPage& expected) {
  int differing = 0;
  for (size_t i = 0; i < expected.codes().size(); ++i) {
    for (int shift = 0; shift < 8; shift += bits) {
      const auto code = [&](const OwnedPage& page) {
        return static_cast<int>(page.codes()[i]) >> shift & ((1 << bits) - 1);
      };
      const int steps = std::abs(code(actual) - code(expected));
      KVTIDE_RETURN_IF_ERROR(
          Expect(steps <= 1, what, ": a code is off by ", steps));
      differing += steps;
    }
  }
  const int64_t codes = std::ssize(expected.codes()) * 8 / bits;
  return Expect(differing <= codes / 100, what, ": ", differing,
                " codes differ");
}

absl::Status ComparePages(const std::string& what, OwnedPage& actual,
                          OwnedPage expected) {
  const Format format = expected.page().format;
  if (!IsHot(format)) {
    KVTIDE_RETURN_IF_ERROR(CompareCodes(
        what, IsTide(format) ? TideBits(format) : 2, actual, expected));
    // That leaves the scales to compare.
    std::ranges::copy(expected.codes(), actual.page().codes);
  }
  // One step of the coarsest type in the page.
  double tolerance = 0x1p-10;
  if (IsTide(format) || format == Format::kBF16) tolerance = 0x1p-7;
  if (format == Format::kF32) tolerance = kFloatTolerance;
  return Near(what, actual.Decode(ReferenceIsa()),
              expected.Decode(ReferenceIsa()), tolerance);
}

// With an offset 30 times their spread, and a row of zeros.
Rows AwkwardRows(const PageShape& shape, Random& random) {
  Rows rows = Rows::Gaussian(shape.tokens, 1, shape.dim, random);
  for (int t = 0; t < shape.tokens; ++t) rows.Row(t, 0)[3] += 30;
  if (shape.tokens > 1) std::ranges::fill(rows.Row(1, 0), 0);
  return rows;
}

// Tensor cores take weights in the type of the values, which is bf16 for coded
// ones. Coded keys and their queries are rounded to f16; hot ones are exact.
Tolerances TolerancesOf(const Scene& scene) {
  if (std::ranges::any_of(scene.formats, kernels::IsTide))
    return {0x1p-8, 0x1p-9};
  if (scene.hot == Format::kBF16) return {0x1p-8, kFloatTolerance};
  return {scene.hot == Format::kF16 ? 0x1p-11 : kFloatTolerance,
          kFloatTolerance};
}

}  // namespace

absl::Status CompareMoves(const Rig& rig, int dim) {
  Random random(dim);
  std::vector<float> frequencies(dim / 2 - 5);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    frequencies[i] = std::pow(0.8F, static_cast<float>(i));
  }
  const kernels::Rope rope(frequencies);
  std::deque<OwnedPage> sources;
  std::deque<OwnedPage> targets;
  std::vector<kernels::Transcoding> moves;
  const auto add = [&](Format from, Format to, const PageShape& shape,
                       const Rows& rows) {
    sources.push_back(
        OwnedPage::Encode(ReferenceIsa(), from, shape, rows.data));
    moves.push_back(
        {sources.back().page(), targets.emplace_back(to, shape).page(), shape});
  };
  for (const Role role : {Role::kKeys, Role::kValues}) {
    for (const Format to : kAllFormats) {
      for (const Format from : kAllFormats) {
        // No policy recodes to the same codes, which lie on rounding edges.
        if (from == to && !IsHot(to)) continue;
        for (const int tokens : {32, 8, 1}) {
          if (tokens < 32 && (IsTide(from) || IsTide(to))) continue;
          if (tokens < 8 && !(IsHot(from) && IsHot(to))) continue;
          const PageShape shape = {role, tokens, dim, 1'000'003, &rope};
          add(from, to, shape, AwkwardRows(shape, random));
        }
      }
      const PageShape shape = {role, 32, dim};
      Rows rows(32, 1, dim);
      add(Format::kBF16, to, shape, rows);
      rows = AwkwardRows(shape, random);
      rows.Row(5, 0)[7] = -131072;
      add(Format::kBF16, to, shape, rows);
    }
  }
  KVTIDE_RETURN_IF_ERROR(rig.Transcode(moves));
  for (size_t i = 0; i < moves.size(); ++i) {
    const auto& [from, to, shape] = moves[i];
    KVTIDE_RETURN_IF_ERROR(ComparePages(
        absl::StrCat(FormatName(from.format), " to ", FormatName(to.format),
                     shape.role == Role::kKeys ? " keys" : " values", " of ",
                     shape.tokens, " by ", dim),
        targets[i], sources[i].As(ReferenceIsa(), to.format)));
  }
  return absl::OkStatus();
}

absl::Status CompareMoments(const Rig& rig, int dim) {
  Random random(dim);
  const kernels::AttentionSpec spec = {dim, dim};
  for (const int tokens : {8, 32}) {
    const PageShape shape = {Role::kKeys, tokens, dim};
    OwnedPage page = OwnedPage::Encode(ReferenceIsa(), Format::kF16, shape,
                                       AwkwardRows(shape, random).data);
    const kernels::WindowView window = {page.page(), page.page(), 0, tokens};
    kernels::WindowMoments ours;
    kernels::WindowMoments theirs;
    KVTIDE_RETURN_IF_ERROR(rig.Measure(spec, window, ours));
    kernels::CpuBackend(ReferenceIsa(), 1)
        .Measure(spec, {&window, 1}, {&theirs, 1});
    KVTIDE_RETURN_IF_ERROR(Near("key_variance", {&ours.key_variance, 1},
                                {&theirs.key_variance, 1}, kFloatTolerance));
    KVTIDE_RETURN_IF_ERROR(Near("value_energy", {&ours.value_energy, 1},
                                {&theirs.value_energy, 1}, kFloatTolerance));
  }
  return absl::OkStatus();
}

absl::Status CompareAttention(const Rig& rig, const Scene& scene,
                              int misalignment) {
  const Head head(scene);
  Head::Result result = head.Blank();
  const kernels::HeadJob job = head.Job(result);
  KVTIDE_RETURN_IF_ERROR(rig.Attend({&job, 1}, misalignment));
  return head.CheckDevice(result, TolerancesOf(scene));
}

absl::Status CompareBatch(const Rig& rig) {
  const Head heads[] = {
      Head({.group = 6, .windows = 50, .formats = kAllFormats}),
      Head({.group = 3, .queries = 22, .windows = 2}),
      Head({.key_dim = 128, .value_dim = 128, .formats = {Format::kTide4}}),
      Head({.group = 1, .windows = 0}),
      Head({.queries = 70, .formats = {Format::kTide2}, .hot = Format::kF16})};
  std::deque<Head::Result> results;
  std::vector<kernels::HeadJob> jobs;
  for (const Head& head : heads) {
    jobs.push_back(head.Job(results.emplace_back(head.Blank())));
  }
  KVTIDE_RETURN_IF_ERROR(rig.Attend(jobs));
  for (size_t i = 0; i < jobs.size(); ++i) {
    Head::Result alone = heads[i].Blank();
    const kernels::HeadJob job = heads[i].Job(alone);
    KVTIDE_RETURN_IF_ERROR(rig.Attend({&job, 1}));
    KVTIDE_RETURN_IF_ERROR(
        Expect(alone == results[i], "job ", i, " differs in a batch"));
  }
  return absl::OkStatus();
}

absl::Status CompareCaches(const Rig& rig, const CacheOptions& options,
                           DType dtype) {
  // Beside rounding, a few codes differ; see CompareCodes.
  constexpr double kTolerance = 0.02;
  KVTIDE_ASSIGN_OR_RETURN(const Pool cpu,
                          Pool::Create({.kernels = "reference"}));
  KVTIDE_ASSIGN_OR_RETURN(Cache ours, Cache::Create(options, rig.pool()));
  KVTIDE_ASSIGN_OR_RETURN(Cache theirs, Cache::Create(options, cpu));
  const std::vector<LayerOptions>& layers = ours.options().layers;
  Random random(1);
  std::vector<int> steps(75, 1);
  steps[2] = 250;
  steps[50] = 3;
  for (const int tokens : steps) {
    for (int l = 0; l < std::ssize(layers); ++l) {
      Call here = Call::Gaussian(layers[l], tokens, random);
      here.dtype = dtype;
      Call there = here;
      KVTIDE_RETURN_IF_ERROR(here.On(ours, l));
      KVTIDE_RETURN_IF_ERROR(there.On(theirs, l));
      KVTIDE_RETURN_IF_ERROR(Near(options.policy + "'s output",
                                  here.output.data, there.output.data,
                                  kTolerance));
    }
  }
  const auto describe = [&](const Cache& cache, std::vector<float>& scores) {
    std::string text = absl::StrCat(cache.stats().peak_bytes);
    for (int l = 0; l < std::ssize(layers); ++l) {
      const std::vector<TierSpan> spans = cache.Tiers(l, 0).value();
      for (const TierSpan& span : spans) {
        absl::StrAppend(&text, " ", span.end, span.key_type, span.value_type);
        scores.push_back(span.score);
      }
    }
    return text;
  };
  std::vector<float> our_scores;
  std::vector<float> their_scores;
  KVTIDE_RETURN_IF_ERROR(
      Expect(describe(ours, our_scores) == describe(theirs, their_scores),
             options.policy, " keeps other windows than on the CPU"));
  return Near(options.policy + "'s scores", our_scores, their_scores, 1e-3);
}

absl::Status CompareRecall(const Rig& rig, const std::string& backing) {
  constexpr int kWindows = 20;
  const CacheOptions options = {.layers = {{4, 1, 64, 64}},
                                .budget = "1MiB",
                                .policy = "fixed",
                                .kv_types = "tide2",
                                .backing = backing};
  KVTIDE_ASSIGN_OR_RETURN(const Pool cpu,
                          Pool::Create({.kernels = "reference"}));
  KVTIDE_ASSIGN_OR_RETURN(Cache ours, Cache::Create(options, rig.pool()));
  KVTIDE_ASSIGN_OR_RETURN(Cache theirs, Cache::Create(options, cpu));
  Random random(1);
  for (const int tokens : {4 + 32 * kWindows, 1, 1, 16}) {
    Call here = Call::Gaussian(options.layers[0], tokens, random);
    // Each query head looks at one window, by the channel that marks its keys.
    for (int t = 0; t < tokens; ++t) {
      if (tokens > 32 && t >= 4) here.keys.Row(t, 0)[(t - 4) / 32] += 16;
      for (int h = 0; h < 4; ++h) here.queries.Row(t, h)[3 * h + 1] = 8;
    }
    here.dtype = DType::kF16;
    Call there = here;
    KVTIDE_RETURN_IF_ERROR(here.On(ours, 0));
    KVTIDE_RETURN_IF_ERROR(there.On(theirs, 0));
    KVTIDE_RETURN_IF_ERROR(Near("the output with recall", here.output.data,
                                there.output.data, 0x1p-10));
  }
  const int64_t recalls = ours.stats().recalls;
  return Expect(recalls == 12 && recalls == theirs.stats().recalls, recalls,
                " windows were recalled");
}

absl::Status CompareTableEdits(const Rig& rig, int entries) {
  using kernels::TableEntry;
  const int segments = kernels::CeilDiv(entries, kernels::kSegmentEntries);
  KVTIDE_ASSIGN_OR_RETURN(
      const Buffer memory,
      Buffer::Create(rig.pool(), (1 + segments) * kernels::kSegmentBytes));
  std::vector<TableEntry*> places;
  for (int s = segments; s > 0; --s) {
    places.push_back(reinterpret_cast<TableEntry*>(memory.data() +
                                                   s * kernels::kSegmentBytes));
  }
  kernels::TableRef table = {
      reinterpret_cast<kernels::TableRoot*>(memory.data())};
  kernels::DeviceAttention& device = *rig.backend().on_device();
  Random random(1);
  std::vector<int32_t> listed;
  for (int32_t round = 0, position = 0; round < 3; ++round) {
    std::vector<TableEntry> changed;
    std::erase_if(listed, [&](int32_t at) {
      const auto tokens = static_cast<uint8_t>(random() % 3);
      if (tokens < 2) changed.push_back({at, tokens});
      return tokens == 0;
    });
    std::vector<TableEntry> added;
    for (; std::ssize(listed) < entries; ++position) {
      added.push_back({position, 1});
      added.back().drawn.mass =
          static_cast<float>(listed.emplace_back(position));
    }
    const kernels::TableEdit edit = {table,  round == 0, 0,
                                     places, changed,    added};
    device.Edit({&edit, 1});
    table.entries = entries;
  }
  bool same = false;
  device.Collect({&table, 1}, [&](int, const auto&, const auto&, auto drawn) {
    same = std::ranges::equal(drawn, listed, {}, &kernels::Drawn::mass);
  });
  return Expect(same, "a table of ", entries, " entries is not as edited");
}

}  // namespace kvtide::test

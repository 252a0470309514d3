#include "tests/support/scene.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "kernels/half.h"

namespace kvtide::test {
namespace {

using kernels::HeadReport;
using kernels::ReferenceIsa;
using kernels::Role;
using kernels::WindowMass;

std::vector<float> Column(const HeadReport& report, size_t windows,
                          float WindowMass::*field) {
  std::vector<float> values(windows);
  for (size_t w = 0; w < windows; ++w) values[w] = report.windows.at(w).*field;
  return values;
}

std::vector<float> Floats(std::span<const double> values) {
  return {values.begin(), values.end()};
}

}  // namespace

bool Head::Result::operator==(const Result& other) const {
  const auto parts = [](const Result& result) {
    const auto& [windows, positions, totals] = result.report;
    return std::tuple(
        result.output.data,
        Column(result.report, windows.size(), &WindowMass::mass),
        Column(result.report, windows.size(), &WindowMass::far_square),
        totals.square_by_age, totals.query_energy, totals.lookup_fourth);
  };
  return parts(*this) == parts(other);
}

Head::Head(const Scene& scene)
    : scene_(scene),
      layer_{.query_heads = scene.group,
             .kv_heads = 1,
             .head_dim = scene.key_dim,
             .value_dim = scene.value_dim,
             .scale = 1.5F / std::sqrt(static_cast<float>(
                                 scene.key_dim +
                                 (scene.latent ? scene.value_dim : 0))),
             .soft_cap = scene.soft_cap,
             .sliding_window = scene.sliding_window,
             .sink_logits = scene.sink_logits,
             .attention_chunk = scene.attention_chunk,
             .latent = scene.latent},
      spec_{.key_dim = scene.key_dim,
            .value_dim = scene.value_dim,
            .scale = layer_.scale,
            .soft_cap = scene.soft_cap,
            .sliding_window = scene.sliding_window,
            .attention_chunk = scene.attention_chunk,
            .latent = scene.latent,
            .sink_tokens = 4,
            .rope = &rope_},
      queries_(Rows::Gaussian(scene.queries, scene.group, layer_.query_dim(),
                              random_)) {
  const auto add_hot = [&](int64_t position, int tokens, Format otherwise) {
    const Format format = scene.hot.value_or(otherwise);
    Add(position, tokens, format, format);
  };
  for (size_t i = 0; i < queries_.data.size(); ++i) {
    float& q = queries_.data[i];
    q /= MeetsLatent(i % queries_.dim) ? scene.value_size : scene.key_size;
    if (scene.hot == Format::kF16) q = kernels::FromF16(kernels::ToF16(q));
    if (scene.hot == Format::kBF16) q = kernels::FromBF16(kernels::ToBF16(q));
  }
  add_hot(0, 4, Format::kF16);
  for (int w = 0; w < scene.windows; ++w) {
    if (w % 5 == 3) continue;
    const size_t count = scene.formats.size();
    Add(4 + 32 * w, 32, scene.formats[w % count],
        scene.formats[(w + w / count) % count]);
  }
  add_hot(4 + 32 * scene.windows, 11, Format::kBF16);
  position_ = 4 + 32 * scene.windows + 11;
  for (int64_t at = position_, end = position_ + scene.queries; at < end;) {
    const auto tokens =
        static_cast<int>(std::min(end - at, 32 - (at - 4) % 32));
    add_hot(at, tokens, Format::kF32);
    at += tokens;
  }
}

void Head::Add(int64_t position, int tokens, Format keys, Format values) {
  const auto page = [&](Role role, Format format, std::vector<float>& decoded) {
    const kernels::PageShape shape = spec_.Shape(role, position, tokens);
    Rows rows = Rows::Gaussian(tokens, 1, shape.dim, random_);
    for (int t = 0; t < tokens; ++t) rows.Row(t, 0)[0] += 2;  // A mean to find.
    for (float& x : rows.data) {
      x *= role == Role::kKeys ? scene_.key_size : scene_.value_size;
    }
    pages_.push_back(
        OwnedPage::Encode(ReferenceIsa(), format, shape, rows.data));
    const std::vector<float> floats = pages_.back().Decode(ReferenceIsa());
    decoded.insert(decoded.end(), floats.begin(), floats.end());
    return pages_.back().page();
  };
  list_.views.push_back({page(Role::kKeys, keys, rows_.keys),
                         page(Role::kValues, values, rows_.values), position,
                         tokens});
  for (int t = 0; t < tokens; ++t) rows_.positions.push_back(position + t);
}

Head::Result Head::Blank() const {
  return {Rows(queries_.tokens, queries_.heads, layer_.value_dim), {}};
}

kernels::HeadJob Head::Job(Result& result) const {
  return {&spec_,
          queries_.view(),
          result.output.mutable_view(),
          layer_.sink_logits,
          position_,
          &list_,
          &result.report};
}

Head::Result Head::Expected() const {
  Result result = Blank();
  result.report.windows.resize(list_.views.size());
  for (int t = 0; t < queries_.tokens; ++t) {
    double lookup = 0;
    for (int h = 0; h < queries_.heads; ++h) {
      const auto [output, weights] =
          DenseAttention(layer_, h, queries_.Row(t, h), position_ + t, rows_);
      std::ranges::copy(output, result.output.Row(t, h).begin());
      AddWeights(weights, position_ + t, result.report);
      for (size_t row = 4 + 32; row < weights.size(); ++row) {
        const int64_t age =
            (position_ + t - 4) / 32 - (rows_.positions[row] - 4) / 32;
        if (age >= 8) lookup += weights[row] * weights[row];
      }
      for (int c = 0; c < queries_.dim; ++c) {
        kernels::HeadTotals& totals = result.report.totals;
        (MeetsLatent(c) ? totals.latent_energy : totals.query_energy) +=
            std::pow(queries_.Row(t, h)[c] * layer_.scale, 2) / queries_.heads;
      }
    }
    result.report.totals.lookup_fourth += std::pow(lookup, 4);
  }
  return result;
}

void Head::AddWeights(const std::vector<double>& weights, int64_t position,
                      HeadReport& report) const {
  size_t row = 4;
  for (size_t w = 1; w < list_.views.size(); ++w) {
    const int64_t age =
        (position - 4) / 32 - (list_.views[w].position - 4) / 32;
    const auto first = weights.begin() + row;
    report.windows[w].peak = std::max<float>(
        report.windows[w].peak,
        std::accumulate(first, first + list_.views[w].tokens, 0.0));
    for (int t = 0; t < list_.views[w].tokens; ++t) {
      const double p = weights[row++];
      report.windows[w].mass += static_cast<float>(p);
      if (age < 2) continue;
      const auto bucket = static_cast<int>(std::log2(age));
      report.windows[w].far_square += static_cast<float>(p * p);
      report.totals.square_by_age[bucket] += p * p;
      report.totals.pairs_by_age[bucket] += 1.0 / 32 / queries_.heads;
    }
  }
}

double Head::RoundedTolerance() const {
  const auto narrow = [](Format format) {
    return format == Format::kTide4 || format == Format::kTide2;
  };
  return std::ranges::any_of(scene_.formats, narrow) ? 0.02 : kFloatTolerance;
}

absl::Status Head::Check(const Result& result, double tolerance) const {
  return Compare(result, Expected(), {tolerance, tolerance});
}

absl::Status Head::CheckDevice(const Result& result,
                               Tolerances tolerances) const {
  Result expected = Expected();
  std::vector<WindowMass>& windows = expected.report.windows;
  for (size_t w = 0; w < windows.size(); ++w) {
    windows[w].peak = 0;
    if (list_.views[w].position != position_) continue;
    windows[w - 1].mass += windows[w].mass;
    windows[w - 1].far_square += windows[w].far_square;
    windows[w] = {};
  }
  return Compare(result, expected, tolerances);
}

absl::Status Head::Compare(const Result& result, const Result& expected,
                           Tolerances tolerances) const {
  const double tolerance = tolerances.statistics;
  absl::Status status;
  const auto compare = [&](const char* what, auto part, double most) {
    const double error = RelativeError(part(result), part(expected));
    if (error < most) return;
    status.Update(absl::InternalError(
        absl::StrCat(what, " is off by ", error, " with group ", scene_.group,
                     ", sizes ", scene_.key_dim, "/", scene_.value_dim, ", ",
                     scene_.queries, " queries, ", scene_.windows,
                     " windows from ", FormatName(scene_.formats[0]))));
  };
  const auto column = [&](float WindowMass::*field) {
    return [field, this](const Result& r) {
      return Column(r.report, list_.views.size(), field);
    };
  };
  const auto output = [](const Result& r) { return r.output.data; };
  const auto squares = [](const Result& r) {
    return Floats(r.report.totals.square_by_age);
  };
  const auto pairs = [](const Result& r) {
    return Floats(r.report.totals.pairs_by_age);
  };
  const auto energy = [](const Result& r) {
    return Floats({&r.report.totals.query_energy, 1});
  };
  const auto latent_energy = [](const Result& r) {
    return Floats({&r.report.totals.latent_energy, 1});
  };
  const auto lookup = [](const Result& r) {
    return std::vector{
        static_cast<float>(std::pow(r.report.totals.lookup_fourth, 0.25))};
  };
  compare("the output", output, tolerances.output);
  compare("mass", column(&WindowMass::mass), tolerance);
  compare("peak", column(&WindowMass::peak), 2 * tolerance);
  compare("far_square", column(&WindowMass::far_square), 2 * tolerance);
  compare("square_by_age", squares, 2 * tolerance);
  if (spec_.reach() == 0) compare("pairs_by_age", pairs, 1e-6);
  compare("the look-up", lookup, 4 * tolerance);
  compare("query_energy", energy, 1e-5);
  compare("latent_energy", latent_energy, 1e-5);
  return status;
}

}  // namespace kvtide::test

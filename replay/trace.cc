#include "replay/trace.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <map>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "cachemgr/cache.h"
#include "kernels/half.h"
#include "replay/io/json.h"

namespace kvtide::replay {
namespace {

constexpr int64_t kDefaultDecodeTokens = 256;
constexpr uint64_t kMaxAxis = 1 << 30;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// The metadata as one layer sees it: "layers.N.key" comes before "key".
class Settings {
 public:
  explicit Settings(const Safetensors& file, std::string prefix = "")
      : metadata_(file.metadata), prefix_(std::move(prefix)) {}

  // Each leaves `value` as it is if the key is absent.
  absl::Status Read(const std::string& key, int64_t& value) const {
    return Parse(key, "a whole number, 0 or more", [&](const auto& text) {
      return absl::SimpleAtoi(text, &value) && value >= 0;
    });
  }
  absl::Status Read(const std::string& key, bool& value) const {
    return Parse(key, "true or false", [&](const auto& text) {
      return absl::SimpleAtob(text, &value);
    });
  }
  absl::Status Read(const std::string& key, float& value) const {
    return Parse(key, "a number, 0 or more", [&](const auto& text) {
      return absl::SimpleAtof(text, &value) && std::isfinite(value) &&
             value >= 0;
    });
  }
  absl::Status Read(const std::string& key, std::vector<float>& values) const {
    return Parse(key, "a list like [1, 0.5]", [&](const auto& text) {
      const absl::StatusOr<Json> list = ParseJson(text);
      if (!list.ok() || !list->is_array() || list->size() > 1024) return false;
      values.clear();
      for (const Json& item : *list) {
        if (!item.is_number()) return false;
        values.push_back(std::clamp(item.get<double>(), -1e38, 1e38));
      }
      return true;
    });
  }

 private:
  template <typename Parser>
  absl::Status Parse(const std::string& key, absl::string_view expected,
                     Parser parser) const {
    auto found = metadata_.find(prefix_ + key);
    if (found == metadata_.end()) found = metadata_.find(key);
    if (found == metadata_.end() ||
        (found->second.size() <= kMaxValueBytes && parser(found->second))) {
      return absl::OkStatus();
    }
    return Invalid("metadata ", found->first, " is ", Excerpt(found->second),
                   ", but must be ", expected);
  }

  static constexpr size_t kMaxValueBytes = 32 << 10;

  const std::map<std::string, std::string>& metadata_;
  std::string prefix_;
};

// The N of every "layers.N.q", "layers.N.k" and "layers.N.v".
std::set<int> LayerNumbers(const Safetensors& file) {
  std::set<int> numbers;
  for (const auto& [name, tensor] : file.tensors) {
    const std::vector<absl::string_view> parts =
        absl::StrSplit(name, absl::MaxSplits('.', 2));
    int number = 0;
    if (parts.size() == 3 && parts[0] == "layers" &&
        absl::SimpleAtoi(parts[1], &number) && number >= 0 &&
        (parts[2] == "q" || parts[2] == "k" || parts[2] == "v")) {
      numbers.insert(number);
    }
  }
  return numbers;
}

absl::StatusOr<Tokens> ViewOf(const Safetensors& file,
                              const std::string& name) {
  const auto found = file.tensors.find(name);
  if (found == file.tensors.end()) {
    return Invalid(name, " is missing; a layer needs q, k and v");
  }
  const auto& [type, shape, data] = found->second;
  if (type != "F16" && type != "BF16" && type != "F32") {
    return Invalid(name, " has dtype ", Excerpt(type),
                   ", but must be F16, BF16 or F32");
  }
  if (shape.size() != 3 || data.empty() ||
      *std::max_element(shape.begin(), shape.end()) > kMaxAxis) {
    return Invalid(name, " has shape [", absl::StrJoin(shape, ", "),
                   "], but must be [tokens, heads, head_dim], each from 1 to ",
                   kMaxAxis);
  }
  const DType half = type == "F16" ? DType::kF16 : DType::kBF16;
  return Tokens::Dense(data.data(), type == "F32" ? DType::kF32 : half,
                       static_cast<int64_t>(shape[0]),
                       static_cast<int>(shape[1]), static_cast<int>(shape[2]));
}

absl::Status CheckEqual(const std::string& name, int64_t value,
                        absl::string_view unit, const std::string& other_name,
                        int64_t other_value) {
  if (value == other_value) return absl::OkStatus();
  return Invalid(name, " has ", value, " ", unit, ", but ", other_name, " has ",
                 other_value, "; shapes are [tokens, heads, head_dim]");
}

// Has a cache check the options, and fill in their defaults. `shared` is the
// layer that this one shares, or null.
absl::StatusOr<LayerOptions> Completed(const LayerOptions& options,
                                       const TraceLayer* shared,
                                       const std::string& name) {
  const auto cache = Cache::Create({.layers = {options}, .budget = "1TiB"});
  if (!cache.ok()) {
    return Invalid(name,
                   absl::StripPrefix(cache.status().message(), "layer 0"));
  }
  const LayerOptions& completed = cache->options().layers.front();
  if (shared == nullptr) return completed;
  LayerOptions theirs = shared->options;
  theirs.sink_logits = completed.sink_logits;
  if (theirs == completed) return completed;
  return Invalid(name, " shares layers.", shared->number,
                 ", and so may differ from it only in sink_logits");
}

// The one of the earlier layers whose keys and values a layer has; or null.
absl::StatusOr<const TraceLayer*> SharedBy(
    const Safetensors& file, const std::string& name,
    std::span<const TraceLayer> earlier) {
  int64_t number = -1;
  KVTIDE_RETURN_IF_ERROR(
      Settings(file, name + ".").Read("shares_layer", number));
  if (number < 0) return nullptr;
  const auto shared = std::ranges::find(earlier, number, &TraceLayer::number);
  if (shared == earlier.end() || shared->options.shares_layer.has_value()) {
    return Invalid(name, " shares layers.", number,
                   ", but that must be an earlier layer with k and v");
  }
  if (file.tensors.contains(name + ".k") || file.tensors.contains(name + ".v"))
    return Invalid(name, " shares layers.", number,
                   ", and so must have only q");
  return &*shared;
}

absl::Status ReadSettings(const Settings& settings, LayerOptions& options) {
  float theta = 0;
  KVTIDE_RETURN_IF_ERROR(settings.Read("rope_theta", theta));
  const int dim = options.head_dim;
  for (int i = 0; theta > 0 && i < std::min(dim / 2, 1024); ++i) {
    options.rope_frequencies.push_back(
        std::pow(theta, -2.0F * static_cast<float>(i) / dim));
  }
  KVTIDE_RETURN_IF_ERROR(
      settings.Read("rope_frequencies", options.rope_frequencies));
  KVTIDE_RETURN_IF_ERROR(settings.Read("scale", options.scale));
  KVTIDE_RETURN_IF_ERROR(settings.Read("soft_cap", options.soft_cap));
  KVTIDE_RETURN_IF_ERROR(
      settings.Read("sliding_window", options.sliding_window));
  KVTIDE_RETURN_IF_ERROR(
      settings.Read("attention_chunk", options.attention_chunk));
  KVTIDE_RETURN_IF_ERROR(settings.Read("latent", options.latent));
  return settings.Read("sink_logits", options.sink_logits);
}

absl::StatusOr<TraceLayer> ReadLayer(const Safetensors& file, int number,
                                     std::span<const TraceLayer> earlier) {
  const std::string name = absl::StrCat("layers.", number);
  KVTIDE_ASSIGN_OR_RETURN(const TraceLayer* shared,
                          SharedBy(file, name, earlier));
  const std::string owner =
      shared == nullptr ? name : absl::StrCat("layers.", shared->number);
  KVTIDE_ASSIGN_OR_RETURN(const Tokens q, ViewOf(file, name + ".q"));
  KVTIDE_ASSIGN_OR_RETURN(const Tokens k, ViewOf(file, owner + ".k"));
  KVTIDE_ASSIGN_OR_RETURN(const Tokens v, ViewOf(file, owner + ".v"));
  LayerOptions options = {q.heads, k.heads, k.dim, v.dim};
  KVTIDE_RETURN_IF_ERROR(ReadSettings(Settings(file, name + "."), options));
  KVTIDE_RETURN_IF_ERROR(
      CheckEqual(owner + ".k", k.tokens, "tokens", name + ".q", q.tokens));
  KVTIDE_RETURN_IF_ERROR(
      CheckEqual(owner + ".v", v.tokens, "tokens", name + ".q", q.tokens));
  KVTIDE_RETURN_IF_ERROR(
      CheckEqual(owner + (options.latent ? ".k with its latent" : ".k"),
                 int64_t{k.dim} + (options.latent ? v.dim : 0), "channels",
                 name + ".q", q.dim));
  KVTIDE_RETURN_IF_ERROR(
      CheckEqual(owner + ".v", v.heads, "heads", owner + ".k", k.heads));
  KVTIDE_ASSIGN_OR_RETURN(options, Completed(options, shared, name));
  if (shared != nullptr) options.shares_layer = shared - earlier.data();
  return TraceLayer{number, std::move(options), q, k, v};
}

// Without their signs, floats order as their bits do, with NaN last.
template <typename Bits>
Bits LargestBits(const Tokens& rows, int64_t token) {
  const void* row = rows.Row(token, 0);
  Bits largest = 0;
  for (int64_t i = 0; i < rows.token_stride; ++i) {
    largest = std::max<Bits>(largest, kernels::LoadAt<Bits>(row, i) &
                                          std::numeric_limits<Bits>::max());
  }
  return largest;
}

float Magnitude(const Tokens& rows, int64_t token) {
  if (rows.dtype == DType::kF32) {
    return std::bit_cast<float>(LargestBits<int32_t>(rows, token));
  }
  const auto bits = LargestBits<int16_t>(rows, token);
  return rows.dtype == DType::kF16 ? kernels::FromF16(bits)
                                   : kernels::FromBF16(bits);
}

// Gives the largest magnitude.
absl::StatusOr<float> CheckNumbers(const Tokens& rows, int layer,
                                   absl::string_view part) {
  float largest = 0;
  for (int64_t token = 0; token < rows.tokens; ++token) {
    const float magnitude = Magnitude(rows, token);
    if (std::isnan(magnitude) || magnitude > kMaxMagnitude) {
      return Invalid("layers.", layer, ".", part, " holds ",
                     std::isnan(magnitude) ? "NaN" : absl::StrCat(magnitude),
                     " at token ", token,
                     ", but every number must be finite and within ",
                     kMaxMagnitude);
    }
    largest = std::max(largest, magnitude);
  }
  return largest;
}

}  // namespace

absl::StatusOr<Trace> ReadTrace(const Safetensors& file) {
  const auto text = [&](const std::string& key, const std::string& fallback) {
    return file.metadata.contains(key) ? file.metadata.at(key) : fallback;
  };
  if (const std::string version = text("format_version", "1");
      version != "1" && version != "2") {
    return absl::UnimplementedError(absl::StrCat(
        "metadata format_version is ", Excerpt(version), ", but this kvtide ",
        "reads 1 and 2; use a newer kvtide"));
  }
  const std::set<int> numbers = LayerNumbers(file);
  if (numbers.empty() || numbers.size() > kMaxLayers) {
    return Invalid("it has ", numbers.size(), " layers, but needs from 1 to ",
                   kMaxLayers, ", each as tensors named layers.N.q, ",
                   "layers.N.k and layers.N.v");
  }
  Trace trace = {.model = text("model", ""), .model_id = text("model_id", "")};
  for (const int number : numbers) {
    KVTIDE_ASSIGN_OR_RETURN(TraceLayer layer,
                            ReadLayer(file, number, trace.layers));
    if (trace.layers.empty()) trace.tokens = layer.keys.tokens;
    KVTIDE_RETURN_IF_ERROR(CheckEqual(
        absl::StrCat("layers.", number, ".k"), layer.keys.tokens, "tokens",
        absl::StrCat("layers.", *numbers.begin(), ".k"), trace.tokens));
    trace.layers.push_back(std::move(layer));
  }
  trace.prompt_tokens =
      std::max<int64_t>(0, trace.tokens - kDefaultDecodeTokens);
  KVTIDE_RETURN_IF_ERROR(
      Settings(file).Read("prompt_tokens", trace.prompt_tokens));
  if (trace.prompt_tokens > trace.tokens) {
    return Invalid("metadata prompt_tokens is ", trace.prompt_tokens,
                   ", but the trace has only ", trace.tokens, " tokens");
  }
  for (const auto& [number, options, q, k, v] : trace.layers) {
    KVTIDE_RETURN_IF_ERROR(CheckNumbers(q, number, "q").status());
    if (options.shares_layer.has_value()) continue;
    KVTIDE_ASSIGN_OR_RETURN(const float key, CheckNumbers(k, number, "k"));
    KVTIDE_ASSIGN_OR_RETURN(const float value, CheckNumbers(v, number, "v"));
    if (k.dtype == DType::kBF16 || std::max(key, value) > kernels::kMaxF16) {
      trace.hot_dtype = DType::kBF16;
    }
  }
  return trace;
}

}  // namespace kvtide::replay

#include "tests/support/rig.h"

#include <cstdlib>
#include <deque>
#include <iostream>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "cachemgr/internal/backends.h"
#include "cachemgr/internal/pool_state.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/format.h"
#include "tests/cuda/emulation.h"
#include "tests/support/rows.h"

namespace kvtide::test {
namespace {

using kernels::Format;
using kernels::Page;
using kernels::PageShape;
using kernels::Role;
using kernels::WindowView;

std::string DeviceName() {
  const char* name = std::getenv("KVTIDE_TEST_DEVICE");
  return name == nullptr ? "cpu" : name;
}

// Device copies of the host's memory.
class Copies {
 public:
  explicit Copies(const Pool& pool) : pool_(pool) {}

  std::byte* In(const void* host, int64_t bytes, int offset = 0) {
    if (bytes == 0) return nullptr;
    const Buffer& buffer =
        buffers_.emplace_back(Buffer::Create(pool_, offset + bytes).value());
    buffer.Write(std::span(static_cast<const std::byte*>(host), bytes), offset);
    return buffer.data() + offset;
  }

  // Memory that CopyBack reads. It starts with whatever was there before.
  std::byte* Out(void* host, int64_t bytes) {
    if (bytes == 0) return nullptr;
    outputs_.emplace_back(Buffer::Create(pool_, bytes).value(),
                          std::span(static_cast<std::byte*>(host), bytes));
    return outputs_.back().first.data();
  }

  std::byte* Blank(int64_t bytes) {
    return buffers_.emplace_back(Buffer::Create(pool_, bytes).value()).data();
  }

  Page In(Page page, const PageShape& shape) {
    const auto [codes, scales] = kernels::BytesOf(page.format, shape);
    page.codes = In(page.codes, codes);
    page.scales = In(page.scales, scales);
    return page;
  }

  WindowView In(const kernels::AttentionSpec& spec, WindowView window) {
    window.keys = In(window.keys, spec.Shape(Role::kKeys, window));
    window.values = In(window.values, spec.Shape(Role::kValues, window));
    return window;
  }

  absl::Status CopyBack() const {
    for (const auto& [buffer, host] : outputs_) buffer.Read(host).IgnoreError();
    return pool_.Synchronize();
  }

 private:
  const Pool& pool_;
  std::vector<Buffer> buffers_;
  std::vector<std::pair<Buffer, std::span<std::byte>>> outputs_;
};

// A HeadJob of dense f32 queries, as a device takes it.
class DeviceJob {
 public:
  DeviceJob(const kernels::HeadJob& job, Copies& copies, int misalignment)
      : host_(job), copies_(copies) {
    std::vector<std::byte> keys;
    std::vector<std::byte> values;
    std::set<Format> plain;
    for (int w = 0; w < job.windows->size(); ++w) {
      const WindowView view = (*job.windows)[w];
      const int kind = KindOf(view.keys.format, view.values.format);
      ++job_.kinds[kind];
      if (kind == kernels::kPlainKind)
        plain.insert({view.keys.format, view.values.format});
      if (view.position != job.position) AddEntry(w, view);
      if (view.position < job.position) continue;
      dtype_ = HotDType(view.keys.format);
      const auto append = [&](const Page& page, std::vector<std::byte>& rows) {
        rows.insert(rows.end(), page.codes,
                    page.codes + view.tokens * page.row_bytes);
      };
      append(view.keys, keys);
      append(view.values, values);
    }
    const auto [data, dtype, tokens, heads, dim, across, down] = job.queries;
    const auto fresh = [&](const std::vector<std::byte>& rows, Role role) {
      return Tokens::Dense(
          copies.In(rows.data(), std::ssize(rows), misalignment), dtype_,
          job.queries.tokens, 1, job.spec->dim(role));
    };
    job_.spec = job.spec;
    job_.queries = Tokens::Dense(Queries(), dtype_, tokens, heads, dim);
    job_.fresh = {fresh(keys, Role::kKeys), fresh(values, Role::kValues)};
    job_.output = job.output;
    job_.output.data =
        copies.Out(job.output.data, tokens * job.output.token_stride * 4);
    job_.sink_logits = job.sink_logits;
    job_.position = job.position;
    job_.tables = {&table_, 1};
    if (plain.size() == 1) job_.plain_format = *plain.begin();
    table_ = {Segment<kernels::TableRoot>(), static_cast<int>(entries_.size())};
    while (segments_.size() * kernels::kSegmentEntries < entries_.size()) {
      segments_.push_back(Segment<kernels::TableEntry>());
    }
  }

  const kernels::LayerJob& job() const { return job_; }
  kernels::TableEdit edit() const {
    return {{table_.root}, true, 0, segments_, {}, entries_};
  }

  void Report(kernels::DeviceAttention& device) const {
    kernels::HeadReport& report = *host_.report;
    report.windows.resize(host_.windows->size());
    device.Collect(job_.tables, [&](int, const auto& totals, const auto&,
                                    std::span<const kernels::Drawn> drawn) {
      report.totals = totals;
      for (size_t slot = 0; slot < drawn.size(); ++slot) {
        report.windows[windows_[slot]] = {drawn[slot].mass,
                                          drawn[slot].far_square};
      }
    });
  }

 private:
  template <typename T>
  T* Segment() {
    return reinterpret_cast<T*>(copies_.Blank(kernels::kSegmentBytes));
  }

  const std::byte* Queries() {
    const Tokens& queries = host_.queries;
    const std::span numbers(static_cast<const float*>(queries.data),
                            queries.tokens * queries.token_stride);
    const std::vector<std::byte> bytes = Narrowed(numbers, dtype_);
    return copies_.In(bytes.data(), std::ssize(bytes));
  }

  void AddEntry(int index, WindowView view) {
    windows_.push_back(index);
    kernels::TableEntry& entry = entries_.emplace_back();
    entry.position = static_cast<int32_t>(view.position);
    entry.tokens = view.position == 0 ? view.tokens : kernels::kPageTokens;
    if (view.position > host_.position) return;
    if (view.tokens == entry.tokens) {
      view = copies_.In(*host_.spec, view);
    } else {
      for (Page* page : {&view.keys, &view.values}) {
        std::vector rows(page->codes,
                         page->codes + view.tokens * page->row_bytes);
        rows.resize(entry.tokens * page->row_bytes, std::byte{0xff});
        page->codes = copies_.In(rows.data(), std::ssize(rows));
      }
    }
    entry.key_format = view.keys.format;
    entry.value_format = view.values.format;
    entry.key_codes = view.keys.codes;
    entry.key_scales = view.keys.scales;
    entry.value_codes = view.values.codes;
    entry.value_scales = view.values.scales;
  }

  const kernels::HeadJob& host_;
  Copies& copies_;
  DType dtype_ = DType::kF32;
  std::vector<int> windows_;  // The job's, by slot.
  std::vector<kernels::TableEntry> entries_;
  std::vector<kernels::TableEntry*> segments_;
  kernels::TableRef table_;
  kernels::LayerJob job_;
};

}  // namespace

bool OnCpu() { return DeviceName() == "cpu"; }

std::unique_ptr<kernels::Backend> NewBackend(const PoolOptions& options) {
#ifdef KVTIDE_EMULATOR
  static auto& emulations =
      *new std::map<std::string, Emulation>{{"forward", {LaneOrder::kForward}},
                                            {"reverse", {LaneOrder::kReverse}},
                                            {"random", {LaneOrder::kRandom}}};
  if (emulations.contains(DeviceName())) {
    return kernels::cuda::MakeBackend(
               NewEmulatedDevice(emulations[DeviceName()]))
        .value();
  }
#endif
  PoolOptions on_device = options;
  on_device.device = DeviceName();
  auto backend = internal::MakeBackend(on_device);
  if (absl::IsUnavailable(backend.status())) {
    std::cout << "Skipped: " << backend.status().message() << std::endl;
    std::_Exit(77);
  }
  return std::move(backend).value();
}

Pool NewPool(const PoolOptions& options) {
  return Rig(NewBackend(options), options).pool();
}

Rig::Rig(std::unique_ptr<kernels::Backend> backend, const PoolOptions& options)
    : backend_(backend.get()),
      pool_(
          std::make_shared<internal::PoolState>(options, std::move(backend))) {}

absl::Status Rig::Transcode(std::span<const kernels::Transcoding> moves) const {
  Copies copies(pool_);
  std::vector<kernels::Transcoding> copied(moves.begin(), moves.end());
  for (auto& [from, to, shape] : copied) {
    const auto [codes, scales] = kernels::BytesOf(to.format, shape);
    from = copies.In(from, shape);
    to.codes = copies.Out(to.codes, codes);
    to.scales = copies.Out(to.scales, scales);
  }
  backend_->Transcode(copied);
  return copies.CopyBack();
}

absl::Status Rig::Measure(const kernels::AttentionSpec& spec,
                          const WindowView& window,
                          kernels::WindowMoments& result) const {
  Copies copies(pool_);
  const WindowView copied = copies.In(spec, window);
  backend_->Measure(spec, {&copied, 1}, {&result, 1});
  return pool_.Synchronize();
}

absl::Status Rig::Attend(std::span<const kernels::HeadJob> jobs,
                         int misalignment) const {
  Copies copies(pool_);
  std::deque<DeviceJob> copied;
  std::vector<kernels::TableEdit> edits;
  std::vector<kernels::LayerJob> batch;
  for (const kernels::HeadJob& job : jobs) {
    batch.push_back(copied.emplace_back(job, copies, misalignment).job());
    edits.push_back(copied.back().edit());
  }
  kernels::DeviceAttention& device = *backend_->on_device();
  device.Edit(edits);
  device.Attend(batch);
  for (const DeviceJob& job : copied) job.Report(device);
  return copies.CopyBack();
}

void Transcode(const Rig& rig, const kernels::Transcoding& move) {
  if (!rig.Transcode({&move, 1}).ok()) std::abort();
}

}  // namespace kvtide::test

#include "tests/support/rig.h"

#include <cstdlib>
#include <deque>
#include <iostream>
#include <map>
#include <string>
#include <utility>

#include "cachemgr/internal/backends.h"
#include "cachemgr/internal/pool_state.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/format.h"
#include "tests/cuda/emulation.h"

namespace kvtide::test {
namespace {

using kernels::Page;
using kernels::PageShape;
using kernels::Role;
using kernels::WindowView;

std::string DeviceName() {
  const char* name = std::getenv("KVTIDE_TEST_DEVICE");
  return name == nullptr ? "cpu" : name;
}

// Device copies of the host's memory.
class Mirror {
 public:
  explicit Mirror(const Pool& pool) : pool_(pool) {}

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

  Page In(Page page, const PageShape& shape, int misalignment = 0) {
    const auto [codes, scales] = kernels::BytesOf(page.format, shape);
    page.codes = In(page.codes, codes, IsHot(page.format) ? misalignment : 0);
    page.scales = In(page.scales, scales);
    return page;
  }

  WindowView In(const kernels::AttentionSpec& spec, WindowView window,
                int misalignment = 0) {
    window.keys =
        In(window.keys, spec.Shape(Role::kKeys, window), misalignment);
    window.values =
        In(window.values, spec.Shape(Role::kValues, window), misalignment);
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
  Mirror mirror(pool_);
  std::vector<kernels::Transcoding> mirrored(moves.begin(), moves.end());
  for (auto& [from, to, shape] : mirrored) {
    const auto [codes, scales] = kernels::BytesOf(to.format, shape);
    from = mirror.In(from, shape);
    to.codes = mirror.Out(to.codes, codes);
    to.scales = mirror.Out(to.scales, scales);
  }
  backend_->Transcode(mirrored);
  return mirror.CopyBack();
}

absl::Status Rig::Measure(const kernels::AttentionSpec& spec,
                          const WindowView& window,
                          kernels::WindowMoments& result) const {
  Mirror mirror(pool_);
  const WindowView mirrored = mirror.In(spec, window);
  backend_->Measure(spec, {&mirrored, 1}, {&result, 1});
  return pool_.Synchronize();
}

absl::Status Rig::Attend(std::span<const kernels::HeadJob> jobs,
                         int misalignment) const {
  Mirror mirror(pool_);
  const auto bytes = [](const auto& rows) {
    return rows.tokens * rows.token_stride * ElementBytes(rows.dtype);
  };
  std::vector<kernels::HeadJob> mirrored(jobs.begin(), jobs.end());
  std::deque<ViewList> lists;
  std::vector<std::unique_ptr<kernels::ReportQueue>> queues;
  for (kernels::HeadJob& job : mirrored) {
    ViewList& list = lists.emplace_back();
    for (int w = 0; w < job.windows->size(); ++w) {
      list.views.push_back(
          mirror.In(*job.spec, (*job.windows)[w], misalignment));
    }
    job.windows = &list;
    job.queries.data = mirror.In(job.queries.data, bytes(job.queries));
    job.output.data = mirror.Out(job.output.data, bytes(job.output));
    // Only their magnitudes are taken.
    job.fresh.keys = job.fresh.values = job.queries.SliceHeads(0, 1);
    queues.push_back(backend_->NewReportQueue());
    queues.back()->Expect(0, 0, {&job, 1});
  }
  backend_->Attend(mirrored);
  for (size_t i = 0; i < jobs.size(); ++i) {
    queues[i]->Await();
    const auto report = queues[i]->Take();
    if (!report.has_value()) std::abort();
    *jobs[i].report = report->heads.front();
  }
  return mirror.CopyBack();
}

void Transcode(const Rig& rig, const kernels::Transcoding& move) {
  if (!rig.Transcode({&move, 1}).ok()) std::abort();
}

}  // namespace kvtide::test

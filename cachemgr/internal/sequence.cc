#include "cachemgr/internal/sequence.h"

#include <utility>

#include "base/status_macros.h"
#include "cachemgr/internal/device/state.h"

namespace kvtide::internal {

Sequence::Sequence(std::shared_ptr<const Layout> shape, const Limits& limits,
                   PoolState& pool, std::shared_ptr<BackingStore> backing)
    : layout(std::move(shape)),
      pool(pool),
      limits(limits),
      table(*layout),
      memory(std::make_unique<PageMemory>(layout->slabs, pool)),
      exact(*layout, pool.backend(), std::move(backing), limits),
      policy(layout->new_policy->Clone()),
      device(pool.backend().on_device() == nullptr
                 ? nullptr
                 : std::make_unique<DeviceState>(*this)) {
  policy->SetBudget(limits.budget_bytes);
}

Sequence::~Sequence() { exact.AwaitFetches(); }

std::unique_ptr<Sequence> Sequence::Successor() const {
  auto blank = std::make_unique<Sequence>(layout, limits, pool, exact.store());
  // They fitted before.
  blank->memory->Borrow(memory->borrowed()).IgnoreError();
  return blank;
}

absl::Status Sequence::status() const {
  KVTIDE_RETURN_IF_ERROR(backend().status());
  return fault;
}

}  // namespace kvtide::internal

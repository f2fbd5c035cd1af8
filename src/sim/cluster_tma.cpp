// Hopper's TMA loads and stores.
#include <bit>
#include <cstring>

#include "sim/cluster.hpp"
#include "sim/fault.hpp"

namespace kachel::detail::sim {

void Cluster::load_box(SharedAddress to, const TensorMap& map, BoxOrigin origin, SharedAddress barrier) {
  enter("load_box");
  require_sm90("load_box");
  const Box box(map, origin, global_, reading("load_box"));
  count_box(box);
  start_box_load(own_block(), box, to, barrier, "load_box");
}

void Cluster::multicast_box(SharedAddress to, const TensorMap& map, BoxOrigin origin, SharedAddress barrier,
                            u32 ranks) {
  enter("multicast_box");
  require_sm90("multicast_box");
  const Box box(map, origin, global_, reading("multicast_box"));
  count_box(box);
  for (u32 rest = ranks; rest != 0; rest &= rest - 1) {
    Block& block = live_block(static_cast<std::size_t>(std::countr_zero(rest)), to.value, "multicast_box");
    start_box_load(block, box, to, barrier, "multicast_box");
  }
}

void Cluster::start_box_load(Block& block, const Box& box, SharedAddress to, SharedAddress barrier,
                             std::string_view instruction) {
  const Ticket ticket = start_operation();
  const BoxCopy load{box,
                     to,
                     box.place(block.shared, to, instruction),
                     &mbarrier_at(block, barrier.value, instruction, ticket),
                     ticket,
                     own_thread().site};
  if (checker_) {
    checker_->shared.access(own_thread(), {block.rank, to.value, box.bytes()},
                            {.writes = true, .ticket = load.ticket, .other_proxy = true});
    check_box_load(box, ticket);
  }
  if (late_) {
    // Otherwise a late load would hide that a late wgmma or store still needs the old contents.
    std::memset(load.tile, kPoison, box.bytes());
    block.box_loads.push_back(load);
  } else {
    finish_box_load(load);
  }
}

void Cluster::finish_box_load(const BoxCopy& load) {
  load.box.load(load.tile);
  if (checker_) checker_->order.finish(load.ticket, load.barrier->signal());
  load.barrier->deliver_bytes(static_cast<int>(load.box.bytes()));
}

void Cluster::store_box(const TensorMap& map, BoxOrigin origin, SharedAddress from) {
  enter("store_box");
  require_sm90("store_box");
  const Box box(map, origin, global_, writing("store_box"));
  u8* tile = box.place(own_block().shared, from, "store_box");
  const BoxCopy store{box, from, tile, nullptr, start_operation(), own_thread().site};
  count_box(box);
  if (checker_) {
    checker_->shared.access(own_thread(), {own_warp().rank, from.value, box.bytes()},
                            {.ticket = store.ticket, .other_proxy = true});
    store_and_check(store);
  } else if (!late_) {
    box.store(tile);
  }
  own_state().box_stores.add(store);
}

void Cluster::commit_box_stores() {
  enter("commit_box_stores");
  require_sm90("commit_box_stores");
  own_state().box_stores.commit();
}

void Cluster::wait_box_stores(int in_flight) {
  enter("wait_box_stores");
  require_sm90("wait_box_stores");
  GroupQueue<BoxCopy>& stores = own_state().box_stores;
  if (late_ && stores.has_due(in_flight)) scheduler_.let_others_run(scheduler_.current().bit);
  stores.finish_due(in_flight, [this](const BoxCopy& store) {
    if (checker_) {
      checker_->order.finish(store.ticket, own_thread());
    } else if (late_) {
      store.box.store(store.tile);
    }
  });
}

}  // namespace kachel::detail::sim

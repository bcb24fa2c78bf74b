// Only the GPU knows how many rows a call has, so the scratch is sized for the likely number.
// A call with more blocks takes them in rounds, each of which reuses the last one's scratch.
#pragma once
#include "persistent/scheduler.cuh"

// A round's items wait only for earlier tickets, so there is still no deadlock.
class RoundScheduler {
  const Scratch& scratch;
  const int* shifts;
  const int all_blocks, round_blocks;
  int first_block = 0, first_ticket = 0;
  PersistentScheduler round = current_round();

  DEVICE PersistentScheduler current_round() const {
    return {scratch.blocks + first_block, min(round_blocks, all_blocks - first_block)};
  }
  DEVICE bool is_last_round() const { return first_block + round_blocks >= all_blocks; }

 public:
  DEVICE RoundScheduler(const Scratch& scratch, const int* shifts, int round_blocks)
      : scratch(scratch),
        shifts(shifts),
        all_blocks(scratch.queue->blocks),
        round_blocks(round_blocks) {}

  // Tickets must come in rising order.
  DEVICE WorkItem operator[](int ticket) {
    while (!is_last_round() && ticket - first_ticket >= round.tickets()) {
      first_ticket += round.tickets(), first_block += round_blocks;
      round = current_round();
    }
    WorkItem item = round[ticket - first_ticket];
    item.block += first_block;
    item.is_awaited = item.kind == DOWN && !is_last_round();
    if (item.kind != STOP) item.call_row = item.first_row + shifts[item.block];
    return item;
  }

  // For the last item drawn. The later kinds of item wait for stage 1.
  DEVICE bool may_start(const WorkItem& item) const {
    const int reads = first_block * DOWN_ITEMS * (GATHERERS / WARP);
    return !reads || item.kind != GATE_UP || ld_acquire(&scratch.queue->reads_done) >= reads;
  }
};

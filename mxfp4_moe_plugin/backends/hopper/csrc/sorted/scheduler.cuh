// Hands out the work: every stage-1 item, then every stage-2 item, from one ticket counter.
// An item waits only for earlier tickets, and only running thread blocks hold tickets. So there
// is no deadlock, however few thread blocks fit beside other kernels.
#pragma once
#include "sorted/pipeline.cuh"

class Tickets {
  static constexpr int GATE_UP_ITEMS = ceil_div(GateUp::BANDS, PASS_BANDS);  // per block
  static constexpr int DOWN_ITEMS = ceil_div(Down::BANDS, DOWN_BANDS);
  // With FP8, a block is quantised about two waves of tickets before its stage 2.
  static constexpr int QUANTIZE_LEAD = FP8 ? ceil_div(256, DOWN_ITEMS) : 0;
  int blocks, whole, halved;

 public:
  // Stage 2 can fill the gaps of a short last wave of stage 1 only if that wave ends early.
  // So where waves are few, its items are halved and twice as many thread blocks share it.
  DEVICE explicit Tickets(int blocks) : blocks(blocks) {
    const int items = blocks * GATE_UP_ITEMS, wave = gridDim.x;
    const int last_wave = items < wave ? items : items - wave;
    halved = GateUp::BANDS % PASS_BANDS == 0 && 2 * last_wave <= wave ? last_wave : 0;
    whole = items - halved;
  }

  // Leaves the block's expert and rows unset.
  DEVICE Item operator[](int ticket) const {
    if (ticket < whole) return gate_up(ticket, 0, PASS_BANDS);
    ticket -= whole;
    if (ticket < 2 * halved) return gate_up(whole + ticket / 2, ticket % 2, 1);
    ticket -= 2 * halved;

    const int lead = min(QUANTIZE_LEAD, blocks), mixed = FP8 ? (blocks - lead) * (DOWN_ITEMS + 1) : 0;
    if (ticket < lead) return {QUANTIZE, ticket};
    ticket -= lead;
    if (ticket < mixed) {
      const int block = ticket / (DOWN_ITEMS + 1), index = ticket % (DOWN_ITEMS + 1);
      return index < DOWN_ITEMS ? down(ticket - block) : Item{QUANTIZE, block + lead};
    }
    ticket -= mixed / (DOWN_ITEMS + 1);
    return ticket < blocks * DOWN_ITEMS ? down(ticket) : Item{STOP};
  }

 private:
  DEVICE static Item gate_up(int index, int skipped_bands, int bands) {
    const int band = index % GATE_UP_ITEMS * PASS_BANDS + skipped_bands;
    return {GATE_UP, index / GATE_UP_ITEMS, band, min(band + bands, GateUp::BANDS)};
  }

  DEVICE static Item down(int index) {
    const int band = index % DOWN_ITEMS * DOWN_BANDS;
    return {DOWN, index / DOWN_ITEMS, band, min(band + DOWN_BANDS, Down::BANDS)};
  }
};

// Runs in one thread.
DEVICE void schedule(const Scratch& scratch, Pipeline& pipeline) {
  int ticket = atomicAdd(&scratch.queue->next_ticket, 1);
  const Tickets tickets(scratch.queue->blocks);
  int parity = 0;
  for (Cursor<ITEM_DEPTH> at;; at.advance()) {
    Item item = tickets[ticket];
    if (item.stage != STOP) {
      const Block& block = scratch.blocks[item.block];
      item.expert = block.expert, item.first_row = block.first_row, item.rows = block.rows;
    }
    pipeline.item_ring.wait_empty(at);
    pipeline.items[at.slot] = item;
    pipeline.item_ring.full[at.slot].arrive();
    if (item.stage == STOP) return;

    pipeline.item_wanted.wait(parity);
    parity ^= 1;
    ticket = atomicAdd(&scratch.queue->next_ticket, 1);
  }
}

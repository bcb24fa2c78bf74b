// Hands out the work: every stage-1 item, then every stage-2 item, from one ticket counter.
// An item waits only for earlier tickets, and only running thread blocks hold tickets. So there
// is no deadlock, however few thread blocks fit beside other kernels.
#pragma once
#include "persistent/pipeline.cuh"
#include "persistent/quantize.cuh"

constexpr int DOWN_ITEMS = ceil_div(Down::BANDS, DOWN_BANDS);  // per block

class PersistentScheduler {
  static constexpr int GATE_UP_ITEMS = ceil_div(GateUp::BANDS, PASS_BANDS);  // per block
  // With FP8, a block is quantised about two waves of tickets before its stage 2.
  static constexpr int QUANTIZE_LEAD = FP8 ? ceil_div(256, DOWN_ITEMS) : 0;
  static constexpr int QUANTIZE_ROWS = CONSUMER_WARPS * WARP / LANES_PER_INTERMEDIATE_ROW;
  static constexpr int QUANTIZE_ITEMS = ceil_div(BLOCK_ROWS, QUANTIZE_ROWS);
  const Block* blocks;
  int block_count, whole_items, part_tickets, parts;

 public:
  // Stage 2 can fill the gaps beside a short last wave of stage 1 only if that wave ends early.
  // So where waves are few, its items are cut into parts for more thread blocks to share.
  DEVICE PersistentScheduler(const Block* blocks, int block_count)
      : blocks(blocks), block_count(block_count) {
    const int items = block_count * GATE_UP_ITEMS, wave = gridDim.x;
    const int last_wave = items < wave ? items : items - wave;
    // Halving a block's rows decodes its weights twice, which pays only if nothing else can run.
    const bool quarters_pay = BAND_WARPGROUPS == 2 || items < wave;
    parts = quarters_pay && 4 * last_wave <= wave ? 4 : 2;
    const int cut_items = 2 * last_wave <= wave ? last_wave : 0;
    whole_items = items - cut_items, part_tickets = cut_items * parts;
  }

  DEVICE int tickets() const {
    return whole_items + part_tickets + block_count * (DOWN_ITEMS + FP8 * QUANTIZE_ITEMS);
  }

  // The item may have no rows.
  DEVICE WorkItem operator[](int ticket) const {
    if (ticket < whole_items) return gate_up(ticket);
    ticket -= whole_items;
    if (ticket < part_tickets)
      return part_of(gate_up(whole_items + ticket / parts), ticket % parts);
    ticket -= part_tickets;

    if constexpr (FP8) {
      // The first wave's blocks are ready together, so none of them should wait behind stage 2.
      const int head = min(max(QUANTIZE_LEAD, first_wave()), block_count);
      if (ticket < head * QUANTIZE_ITEMS)
        return quantize(ticket / QUANTIZE_ITEMS, ticket % QUANTIZE_ITEMS);
      ticket -= head * QUANTIZE_ITEMS;
      const int later = max(0, ticket - max(0, head - QUANTIZE_LEAD) * DOWN_ITEMS);
      const int round = min(later / (DOWN_ITEMS + QUANTIZE_ITEMS), block_count - head);
      const int part = later % (DOWN_ITEMS + QUANTIZE_ITEMS) - DOWN_ITEMS;
      if (head + round < block_count && part >= 0) return quantize(head + round, part);
      ticket -= round * QUANTIZE_ITEMS;
    }
    return ticket < block_count * DOWN_ITEMS ? down(ticket) : WorkItem{STOP};
  }

  DEVICE bool may_start(const WorkItem&) const { return true; }

 private:
  DEVICE WorkItem item_of(WorkKind kind, int index, int first_band, int end_band) const {
    const Block& block = blocks[index];
    return {kind,         index,           first_band, end_band,
            block.expert, block.first_row, block.rows, block.has_siblings};
  }

  DEVICE WorkItem gate_up(int index) const {
    const int band = index % GATE_UP_ITEMS * PASS_BANDS;
    return item_of(GATE_UP, index / GATE_UP_ITEMS, band, min(band + PASS_BANDS, GateUp::BANDS));
  }

  DEVICE int first_wave() const { return min(block_count, gridDim.x / GATE_UP_ITEMS); }

  // The first wave's blocks start together, and the largest, which come first, end last.
  DEVICE int nth_to_finish(int n) const { return n < first_wave() ? first_wave() - 1 - n : n; }

  DEVICE WorkItem quantize(int n, int part) const {
    WorkItem item = item_of(QUANTIZE, nth_to_finish(n), 0, 0);
    item.first_row += part * QUANTIZE_ROWS;
    item.rows = min(QUANTIZE_ROWS, item.rows - part * QUANTIZE_ROWS);
    return item;
  }

  DEVICE WorkItem down(int index) const {
    const int band = index % DOWN_ITEMS * DOWN_BANDS;
    return item_of(DOWN, nth_to_finish(index / DOWN_ITEMS), band,
                   min(band + DOWN_BANDS, Down::BANDS));
  }

  // A half is one band. A quarter is one warpgroup's part of it, or else half of its rows.
  // K is never cut, so a row's bits do not depend on which items were.
  DEVICE WorkItem part_of(WorkItem item, int part) const {
    item.first_band += part % 2;
    item.end_band = min(item.end_band, item.first_band + 1);
    if (item.first_band == item.end_band) item.rows = 0;
    if (parts == 2) return item;
    if (BAND_WARPGROUPS == 2) {
      item.idle_warpgroup = part / 2;
    } else {
      const int half = min(item.rows, ceil_div(item.rows, 16) * 8);
      item.first_row += part / 2 * half;
      item.rows = part / 2 ? item.rows - half : half;
    }
    return item;
  }
};

// The thread that feeds work items to the other warps, and reports stage 1's progress.
#pragma once
#include "persistent/pipeline.cuh"

// A report's fence takes about 1 µs, for which a consumer would stall its warpgroup. Other thread
// blocks may be waiting for a report, so this thread makes them whenever it must wait itself.
class ItemFeed {
  static constexpr int POLL_NANOSECONDS = 200;
  Pipeline& pipeline;
  Block* blocks;
  PipelineState<ITEM_STAGES> next, oldest;
  int open_items = 0, owed_reports = 0, wanted_phase = 0;

 public:
  DEVICE ItemFeed(Pipeline& pipeline, Block* blocks) : pipeline(pipeline), blocks(blocks) {}

  DEVICE void hand_over(const WorkItem& item) {
    while (open_items == ITEM_STAGES) retire_oldest();
    pipeline.items[next.stage] = item;
    pipeline.item_ring.full[next.stage].arrive();
    next.advance();
    open_items++, owed_reports += item.kind == GATE_UP;
  }

  // The newest item cannot end before its successor is wanted.
  DEVICE void wait_until_wanted() {
    while (owed_reports && open_items > 1 && !pipeline.item_wanted.has_ended(wanted_phase))
      retire_oldest();
    pipeline.item_wanted.wait(wanted_phase);
    wanted_phase ^= 1;
  }

  DEVICE void make_all_reports() {
    while (owed_reports) retire_oldest();
  }

 private:
  // Does nothing unless every warp has finished it, or soon does.
  DEVICE void retire_oldest() {
    if (!pipeline.item_ring.empty[oldest.stage].ends_within(oldest.phase, POLL_NANOSECONDS)) return;
    if (const WorkItem& item = pipeline.items[oldest.stage]; item.kind == GATE_UP) {
      red_add_release(&blocks[item.block].progress, item.rows * item.parts());
      owed_reports--;
    }
    oldest.advance(), open_items--;
  }
};

template <class Call>
DEVICE void feed_items(const Call& call, Pipeline& pipeline) {
  const Scratch& scratch = call.workspace.scratch;
  int ticket = atomicAdd(&scratch.queue->next_ticket, 1);
  typename Call::Scheduler scheduler = call.scheduler();
  ItemFeed feed(pipeline, scratch.blocks);
  for (;; ticket = atomicAdd(&scratch.queue->next_ticket, 1)) {
    const WorkItem item = scheduler[ticket];
    if (item.kind != STOP && item.rows <= 0) continue;
    for (; !scheduler.may_start(item); __nanosleep(64)) feed.make_all_reports();
    feed.hand_over(item);
    if (item.kind == STOP) return feed.make_all_reports();
    feed.wait_until_wanted();
  }
}

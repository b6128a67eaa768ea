// The time axis, with idle stretches folded as in axis.py. A position is seconds along that axis.

const FOLD_SECONDS = 1;

class FoldedAxis {
  // Each is {start, end} in time, and the position of its start.
  folds = [];

  constructor({ devices, bands, now }) {
    const active = bands.map((band) => [band.start, band.end ?? now]);
    for (const { buckets } of devices) {
      let run = null;
      for (const bucket of buckets) {
        if (run && bucket[START] - run[1] <= FOLD_SECONDS) run[1] = bucket[END];
        else active.push((run = [bucket[START], bucket[END]]));
      }
    }
    let reached = 0;
    for (const [start, end] of active.sort((a, b) => a[0] - b[0])) {
      if (start - reached > FOLD_SECONDS) this.folds.push({ start: reached, end: start, position: this.position(reached) });
      reached = Math.max(reached, end);
    }
    this.length = this.position(reached);
  }

  position(time) {
    const fold = this.folds[lastIndex(this.folds, ({ start }) => start <= time)];
    if (!fold) return time;
    if (time >= fold.end) return fold.position + FOLD_SECONDS + time - fold.end;
    return fold.position + (FOLD_SECONDS * (time - fold.start)) / (fold.end - fold.start);
  }

  time(position) {
    const fold = this.folds[lastIndex(this.folds, (each) => each.position <= position)];
    if (!fold) return position;
    const past = position - fold.position;
    if (past >= FOLD_SECONDS) return fold.end + past - FOLD_SECONDS;
    return fold.start + ((fold.end - fold.start) * past) / FOLD_SECONDS;
  }
}

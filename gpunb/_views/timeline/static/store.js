// The timeline as far as the browser knows it, shared by all the views of one widget.

const MAX_BUCKETS = 12000;
const MAX_BANDS = 2000;
const MAX_FAILURES = 1000;
// A bucket is [start, end, high, used, cached, used, cached, ...], with one pair for each pool.
const [START, END, HIGH, LEVELS] = [0, 1, 2, 3];
// A sample of what is in none of this process's pools is [time, outside pools, other processes, is parked].
const [OUTSIDE, OTHERS, PARKED] = [1, 2, 3];
const MAX_SAMPLES = 20000;

const usedOf = (bucket, pool) => bucket?.[LEVELS + 2 * pool] ?? 0;
const cachedOf = (bucket, pool) => bucket?.[LEVELS + 2 * pool + 1] ?? 0;

function sumOf(bucket, levelOf) {
  let sum = 0;
  for (let pool = 0; bucket && LEVELS + 2 * pool < bucket.length; pool++) sum += levelOf(bucket, pool);
  return sum;
}

// Halves the resolution of the older half, keeping its peaks.
function thin(buckets) {
  const older = (buckets.length >> 2) * 2;
  const merged = [];
  for (let index = 0; index < older; index += 2) {
    const [first, second] = [buckets[index], buckets[index + 1]];
    if (second[START] - first[END] > FOLD_SECONDS && index > older / 2) merged.push(first, second);
    else merged.push([first[START], second[END], Math.max(first[HIGH], second[HIGH]), ...second.slice(LEVELS)]);
  }
  return merged.concat(buckets.slice(older));
}

// The newer rows replace everything from their first on.
function spliced(old, newer) {
  const from = newer[0]?.[START] ?? Infinity;
  return old.slice(0, lastIndex(old, (row) => row[START] < from) + 1).concat(newer);
}

function extended(device, update) {
  const buckets = spliced(device?.buckets ?? [], update.buckets);
  const outside = spliced(device?.outside ?? [], update.outside).slice(-MAX_SAMPLES);
  return { ...update, outside, buckets: buckets.length > MAX_BUCKETS ? thin(buckets) : buckets };
}

class Store {
  devices = [];
  bands = [];
  failures = [];
  // Column titles, and then a row for each prefix of a cluster's tasks.
  tasks = [];
  title = "";
  origin = 0;
  // How far the history is known to have no gap.
  completeUntil = 0;
  // "live", "ended" when recording has stopped, "gone" with the kernel, or "saved" in a file.
  state = "live";
  lines = new LineStore();
  // HTML, by the time of a cell's start or of a failure. It is "" if there is no report, and null until it comes.
  reports = new Map();
  // Asks the kernel for the report of that time.
  askForReport = null;
  listeners = new Set();
  #now = 0;
  #nowArrived = 0;

  get isBusy() {
    return this.state === "live" && this.bands.at(-1)?.end === null;
  }

  get hasGap() {
    return this.completeUntil < this.#now;
  }

  // While a cell runs the clock is the browser's, so that a quiet cell costs no messages.
  get now() {
    return this.#now + (this.isBusy ? (performance.now() - this.#nowArrived) / 1000 : 0);
  }

  // Never in mid-cell, where some kernels would take the question for the end of their work.
  want(time) {
    if (this.reports.has(time) || this.isBusy || this.state !== "live") return;
    this.reports.set(time, null);
    this.askForReport(time);
  }

  apply(message) {
    message.reports?.forEach(([time, html]) => this.reports.set(time, html));
    if (!message.devices || message.now < this.#now) return this.#changed();
    this.lines.apply(message);
    this.origin = message.origin;
    if (message.since <= this.completeUntil) this.completeUntil = message.now;
    [this.#now, this.#nowArrived] = [message.now, performance.now()];
    const devices = new Map(this.devices.map((each) => [each.device, each]));
    for (const update of message.devices) devices.set(update.device, extended(devices.get(update.device), update));
    this.devices = message.panels.map((name) => devices.get(name)).filter(Boolean);
    const starts = new Set(message.bands.map((band) => band.start));
    const kept = this.bands.filter((band) => band.end !== null && !starts.has(band.start));
    this.bands = [...kept, ...message.bands].sort((a, b) => a.start - b.start).slice(-MAX_BANDS);
    const failures = new Map([...this.failures, ...message.failures].map((failure) => [String(failure), failure]));
    this.failures = [...failures.values()].slice(-MAX_FAILURES);
    this.tasks = message.tasks ?? this.tasks;
    this.title = message.title ?? "";
    if (message.saved) this.state = "saved";
    else if (message.ended) this.state = "ended";
    this.#changed();
  }

  loseKernel() {
    if (this.state !== "live") return;
    const now = this.now;
    this.bands = this.bands.map((band) => ({ ...band, end: band.end ?? now }));
    this.state = "gone";
    this.#changed();
  }

  #changed() {
    this.listeners.forEach((listener) => listener());
  }
}

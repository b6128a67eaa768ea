// One device: its figures as text, its chart and its legend.

function hasGrownOutside({ outside }) {
  return outside.some((sample) => sample[OUTSIDE] - outside[0][OUTSIDE] >= 4 * NOTABLE_BYTES);
}

// As in plot.py: beside a card, the host's odd few bytes would make an empty chart.
function worthCharts(devices, failures) {
  const used = devices.filter((each) => each.peak || hasGrownOutside(each));
  const isOnHost = ({ device }) => device === "host" || device === "pinned";
  const isEmpty = (each) => isOnHost(each) && each.peak < 2 ** 20 && !failures.some(([, device]) => device === each.device);
  return used.every(isOnHost) ? used : used.filter((each) => !isEmpty(each));
}

class Panel {
  title = element("div", "gpunb-title");
  figures = element("div", "gpunb-figures");
  canvas = element("canvas", "gpunb-chart");
  legend = element("div", "gpunb-legend");
  lines = element("div", "gpunb-lines");
  root = element("section", "gpunb-panel", element("header", "", this.title, this.figures), this.canvas, this.lines, this.legend);
  chart = null;
  #described = null;
  #wasByLine = false;
  #lineColors = new Map();

  constructor(name) {
    this.root.dataset.device = name;
    this.canvas.setAttribute("role", "img");
  }

  // The text is always the current state; the chart shows `drawn`, which stands still during a pause.
  update(device, drawn, scene, pointerX, hasChart) {
    this.root.classList.toggle("gpunb-unused", !hasChart);
    this.chart = hasChart && this.canvas.clientWidth ? new Chart(this.canvas, drawn ?? device, scene, this.#lineColors) : null;
    const stack = this.chart?.stack;
    if (device !== this.#described || Boolean(stack) !== this.#wasByLine) this.#describe(device, Boolean(stack));
    [this.#described, this.#wasByLine] = [device, Boolean(stack)];
    // Left alone while it says the same, so that its text can be selected.
    const lines = element("div", "", ...describeLines(stack ?? [], -1, true));
    if (lines.innerHTML !== this.lines.innerHTML) this.lines.replaceChildren(...lines.children);
    const point = this.chart && pointerX !== null ? inspect(this.chart, pointerX) : null;
    this.chart?.draw(point);
    return point;
  }

  #describe(device, byLine) {
    const last = device.buckets.at(-1);
    const figure = (label, text) => element("span", "", element("span", "gpunb-faint", `${label} `), element("b", "", text));
    const room = device.capacity && device.inUse !== null ? `${formatSize(device.capacity - device.inUse)} free of ` : "";
    const detail = [device.outside.at(-1)?.[PARKED] && "parked in RAM", device.name, device.capacity && room + formatSize(device.capacity)].filter(Boolean).join(" · ");
    this.title.replaceChildren(element("b", "", device.device), " ", element("span", "gpunb-faint", detail));
    const figures = [
      figure("used", formatSize(sumOf(last, usedOf))),
      figure("cached", formatSize(sumOf(last, cachedOf))),
      figure("peak", formatSize(device.peak, device.bound)),
    ];
    const sample = device.outside.at(-1);
    if (sample?.[OUTSIDE]) figures.push(figure("outside pools", formatSize(sample[OUTSIDE])));
    this.figures.replaceChildren(...(device.peak || hasGrownOutside(device) ? figures : [element("span", "gpunb-faint", "nothing allocated yet")]));
    this.canvas.setAttribute("aria-label", `${device.device}: ${figures.map((node) => node.textContent).join(", ")}`);

    const entry = (color, kind, text) => element("span", "", swatch(color, kind), text);
    const entries = (byLine ? [] : device.pools).map(([label, color], pool) =>
      entry(color, "used", device.pools.length > 1 ? `${label} ${formatSize(usedOf(last, pool))}` : label),
    );
    const hasCached = device.buckets.some((bucket) => sumOf(bucket, cachedOf));
    if (hasCached) entries.push(entry(byLine ? GREY : device.pools[0]?.[1], "cached", "cached"));
    entries.push(entry("currentColor", "peak", "peak"));
    if (sample?.[OUTSIDE]) entries.push(entry(GREY, "used", "outside pools"));
    if (sample?.[OTHERS]) entries.push(entry(LIGHT_GREY, "used", `other processes ${formatSize(sample[OTHERS])}`));
    if (device.limit) entries.push(entry(ALERT, "limit", `limit ${formatSize(device.limit)}`));
    this.legend.replaceChildren(...entries);
  }
}

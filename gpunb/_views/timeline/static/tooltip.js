// What is under the pointer, and the box that says so.

// A spike or a short cell is one pixel wide, so the pointer snaps to those within this many.
const SNAP_PIXELS = 4;

function inspect(chart, pointerX) {
  let index = clamp(Math.round(pointerX - chart.left), 0, chart.columns.length - 1);
  const [first, last] = [Math.max(index - SNAP_PIXELS, 0), Math.min(index + SNAP_PIXELS, chart.columns.length - 1)];
  for (let other = first; other <= last; other++) {
    const { high, used } = chart.columns[other];
    if (high > used && high > chart.columns[index].high) index = other;
  }
  const x = chart.left + index;
  const distance = (band) => Math.abs(clamp(x + 0.5, ...chart.extent(band)) - x - 0.5);
  const rise = (band) => band.usage[chart.device.device]?.rise ?? 0;
  const near = chart.data.bands.filter((band) => distance(band) <= SNAP_PIXELS);
  const [band] = near.sort((a, b) => Math.floor(distance(a) / 2) - Math.floor(distance(b) / 2) || rise(b) - rise(a));
  const failure = chart.data.failures.find(
    ([time, device]) => device === chart.device.device && Math.abs(chart.x(time) - x) <= 2 * SNAP_PIXELS,
  );
  return { x, column: chart.columns[index], band, failure };
}

function tooltipRow(label, ...figures) {
  return element("div", "gpunb-tip-row", element("span", "", ...label), ...figures.map((text) => element("b", "", text)));
}

function describeFailure([, , requested]) {
  return requested === null ? "Out of memory" : `Out of memory: asked for ${formatSize(requested)}`;
}

function describePoint(chart, { x, column, band, failure }) {
  const time = Math.min(chart.axis.time(chart.positionAt(x)), chart.data.now);
  const rows = [element("div", "gpunb-faint", new Date((chart.data.origin + time) * 1000).toLocaleTimeString())];
  if (failure) rows.push(element("div", "gpunb-tip-alert", describeFailure(failure)));
  if (column.isParked) rows.push(element("div", "", "Parked: these pools were in RAM"));
  rows.push(tooltipRow([swatch("currentColor", "peak"), "peak here"], formatSize(column.high)));
  if (chart.stack) rows.push(...describeLines(chart.stack, x - chart.left));
  chart.device.pools.forEach(([label, color], pool) => {
    if (!chart.stack) rows.push(tooltipRow([swatch(color, "used"), `${label} used`], formatSize(usedOf(column.bucket, pool))));
    const cached = cachedOf(column.bucket, pool);
    if (cached) rows.push(tooltipRow([swatch(chart.stack ? GREY : color, "cached"), `${label} cached`], formatSize(cached)));
  });
  if (column.outside) rows.push(tooltipRow([swatch(GREY, "used"), "outside pools"], formatSize(column.outside)));
  if (column.others) rows.push(tooltipRow([swatch(LIGHT_GREY, "used"), "other processes"], formatSize(column.others)));
  return band ? [...rows, ...describeBand(band, band.usage[chart.device.device])] : rows;
}

function describeBand(band, usage) {
  const duration = band.end === null ? "running" : formatDuration(band.end - band.start);
  const name = [element("b", "", `In[${band.count}]`), element("span", "gpunb-faint", ` ${duration} `)];
  const rows = [element("div", "gpunb-tip-cell", ...name, element("code", "", band.title))];
  if (!usage) return rows;
  const [peak, rise] = [usage.peak, usage.rise].map((bytes) => formatSize(bytes, usage.bound));
  rows.push(element("div", "", `peak ${peak}, rise ${rise}, net ${usage.net > 0 ? "+" : ""}${formatSize(usage.net)}`));
  if (usage.outside) rows.push(element("div", "", `outside pools ${usage.outside > 0 ? "+" : ""}${formatSize(usage.outside)}`));
  if (usage.lines.length) rows.push(element("div", "gpunb-faint", "alive at that peak"));
  for (const [where, source, bytes] of usage.lines) {
    rows.push(tooltipRow([element("span", "gpunb-faint", `${where} `), element("code", "", source)], formatSize(bytes)));
  }
  return rows;
}

// Draws one device on a canvas. Greys are the text colour made transparent, so any theme works.

const MARGIN = { left: 58, right: 6, top: 20, bottom: 18 };
const ALERT = "#d55e00";
const [GREY, LIGHT_GREY] = ["#8a8f98", "#b9bdc4"];
// In "fit" mode, a limit or capacity is drawn once the pools have reached this share of it.
const CEILING_SHARE = 0.4;
const NOTABLE_BYTES = 16 * 2 ** 20;

class Chart {
  // `scene` is {data, axis, from, to, showCeiling, byLine, chosen, ink, font}; `from` and `to` are positions.
  constructor(canvas, device, scene, lineColors) {
    Object.assign(this, scene, { device, canvas });
    this.scale = window.devicePixelRatio || 1;
    [this.left, this.right] = [MARGIN.left, Math.max(canvas.clientWidth - MARGIN.right, MARGIN.left + 1)];
    [this.top, this.bottom] = [MARGIN.top, canvas.clientHeight - MARGIN.bottom];
    this.columns = this.#sampleColumns();
    const rows = scene.byLine && scene.data.lines[device.device];
    this.stack = rows ? stackByLine(this.columns, rows, scene.data.places, lineColors) : null;
    this.ceiling = device.limit ?? device.capacity;
    const highest = this.columns.reduce((most, column) => Math.max(most, column.high, column.held), 1 << 20);
    const near = this.ceiling && (scene.showCeiling || highest >= this.ceiling * CEILING_SHARE);
    const top = Math.max(highest, near ? this.ceiling : 0);
    const whole = this.columns.reduce((most, column) => Math.max(most, column.held + column.outside), 0);
    // Memory outside pools is left out where it only stands still, and would flatten the pools.
    const levels = this.columns.map(({ outside }) => outside).filter(Boolean);
    const swing = Math.max(...levels) - Math.min(...levels);
    this.showsOutside = scene.showCeiling || whole <= 2 * top || swing > Math.max(top / 2, NOTABLE_BYTES);
    this.range = 1.08 * Math.max(top, this.showsOutside ? whole : 0);
  }

  x(time) {
    return this.#xOfPosition(this.axis.position(time));
  }

  y(bytes) {
    return this.bottom - (bytes / this.range) * (this.bottom - this.top);
  }

  positionAt(x) {
    return this.from + ((x - this.left) / (this.right - this.left)) * (this.to - this.from);
  }

  #xOfPosition(position) {
    return this.left + ((position - this.from) / (this.to - this.from)) * (this.right - this.left);
  }

  // A band's edges in pixels. The shortest cell is still wide enough to see.
  extent(band) {
    const start = this.x(band.start);
    return [start, Math.max(this.x(band.end ?? this.data.now), start + 1.5)];
  }

  // For each pixel: the last bucket begun by then, and the highest use within that pixel.
  #sampleColumns() {
    const { buckets, outside: samples } = this.device;
    const columns = [];
    let next = Math.max(lastIndex(buckets, (bucket) => this.x(bucket[START]) < this.left), 0);
    for (let x = this.left; x < this.right; x++) {
      let bucket = buckets[next - 1];
      const lasting = bucket && this.x(bucket[END]) > x;
      let high = lasting ? bucket[HIGH] : 0;
      for (; next < buckets.length && this.x(buckets[next][START]) < x + 1; next++) {
        bucket = buckets[next];
        if (this.x(bucket[END]) >= x) high = Math.max(high, bucket[HIGH]);
      }
      const used = sumOf(bucket, usedOf);
      const sample = samples[lastIndex(samples, ([time]) => this.x(time) < x + 1)];
      const beside = { outside: sample?.[OUTSIDE] ?? 0, others: sample?.[OTHERS] ?? 0, isParked: sample?.[PARKED] };
      columns.push({ bucket, used, held: used + sumOf(bucket, cachedOf), high: Math.max(high, used), ...beside });
    }
    return columns;
  }

  draw(pointer) {
    const { canvas, scale } = this;
    [canvas.width, canvas.height] = [canvas.clientWidth * scale, canvas.clientHeight * scale];
    this.pen = canvas.getContext("2d");
    this.pen.scale(scale, scale);
    this.pen.font = `10.5px ${this.font}`;
    this.#drawBands(pointer?.band);
    this.#drawSizeAxis();
    this.#drawOutside();
    this.#drawUse();
    this.#drawParked();
    this.#drawTimeAxis();
    this.#drawCeiling();
    this.#drawFailures();
    if (pointer) this.#fill(this.ink, 0.55).fillRect(pointer.x, this.top, 1, this.bottom - this.top);
  }

  #fill(style, alpha) {
    return Object.assign(this.pen, { fillStyle: style, strokeStyle: style, globalAlpha: alpha });
  }

  #label(text, x, y, align, alpha = 0.68, color = this.ink) {
    Object.assign(this.#fill(color, alpha), { textAlign: align, textBaseline: "middle" }).fillText(text, x, y);
  }

  #drawBands(hovered) {
    const visible = [];
    for (const band of this.data.bands) {
      const [start, end] = this.extent(band).map((x) => clamp(x, this.left, this.right));
      if (end <= start) continue;
      visible.push({ band, start, end });
      const width = Math.max(end - start - 1, 1.5);
      const isMarked = band === hovered || band.start === this.chosen;
      this.#fill(this.ink, isMarked ? 0.11 : 0.045).fillRect(start, this.top, width, this.bottom - this.top);
      this.#fill(this.ink, isMarked ? 0.8 : 0.35).fillRect(start, this.top - 2, width, 2);
    }
    // Where labels would collide, the running cell wins, and then the one that needed most.
    const need = ({ band }) => (band.end === null ? Number.MAX_VALUE : (band.usage[this.device.device]?.rise ?? 0));
    const taken = [];
    for (const { band, start, end } of visible.sort((a, b) => need(b) - need(a) || b.end - b.start - (a.end - a.start))) {
      const name = `In[${band.count}]`;
      const width = this.pen.measureText(name).width;
      const left = Math.min(start, this.right - width);
      if (taken.some(([from, to]) => left < to + 5 && from < left + width + 5)) continue;
      const title = this.#fit(band.title, end - left - width - 14);
      taken.push([left, left + width + (title ? 6 + this.pen.measureText(title).width : 0)]);
      this.#label(name, left, this.top - 10, "left", 0.85);
      this.#label(title, left + width + 6, this.top - 10, "left", 0.55);
    }
  }

  #fit(text, room) {
    const width = this.pen.measureText(text).width;
    if (width <= room) return text;
    return room < 40 ? "" : `${text.slice(0, Math.floor((text.length * room) / width) - 2)}…`;
  }

  #drawSizeAxis() {
    const unit = unitOf(this.range / 1.5);
    const step = roundStep(this.range / 1024 ** unit / 4.5);
    for (let index = 0; index * step * 1024 ** unit <= this.range; index++) {
      const y = Math.round(this.y(index * step * 1024 ** unit));
      this.#fill(this.ink, index ? 0.09 : 0.4).fillRect(this.left, y, this.right - this.left, 1);
      this.#label(index ? `${+(index * step).toPrecision(6)} ${UNITS[unit]}` : "0", this.left - 7, y, "right");
    }
  }

  #drawTimeAxis() {
    const least = ((this.to - this.from) * 85) / (this.right - this.left);
    const [unit, name] = least > 1800 ? [3600, "h"] : least > 30 ? [60, "min"] : [1, "s"];
    const step = roundStep(least / unit);
    for (let index = Math.ceil(this.from / unit / step); index * step * unit <= this.to; index++) {
      const x = Math.round(this.#xOfPosition(index * step * unit));
      this.#fill(this.ink, 0.4).fillRect(x, this.bottom, 1, 4);
      if (x < this.right - 16) this.#label(`${+(index * step).toPrecision(10)} ${name}`, x, this.bottom + 12, "center");
    }
    const pen = this.#fill(this.ink, 0.7);
    pen.beginPath();
    for (const fold of this.axis.folds) {
      const x = this.#xOfPosition(fold.position + FOLD_SECONDS / 2);
      if (x < this.left || x > this.right) continue;
      for (const shift of [-1.5, 1.5]) {
        pen.moveTo(x + shift - 1.5, this.bottom + 4);
        pen.lineTo(x + shift + 1.5, this.bottom - 3);
      }
    }
    pen.stroke();
  }

  // Adds a stepped line through `levels`, one for each pixel, to the current path.
  #trace(levels, backwards = false) {
    for (let step = 0; step < levels.length; step++) {
      const index = backwards ? levels.length - 1 - step : step;
      const y = this.y(levels[index]);
      this.pen.lineTo(this.left + index + Number(backwards), y);
      this.pen.lineTo(this.left + index + Number(!backwards), y);
    }
  }

  #area(floor, level) {
    this.pen.beginPath();
    this.#trace(level);
    this.#trace(floor, true);
  }

  // Cached memory differs from used by texture as well as by shade.
  #hatching(color) {
    const size = Math.round(6 * this.scale);
    const tile = Object.assign(document.createElement("canvas"), { width: size, height: size });
    const pen = Object.assign(tile.getContext("2d"), { strokeStyle: color, lineWidth: this.scale });
    for (const shift of [-size, 0, size]) {
      pen.moveTo(shift - 1, size + 1);
      pen.lineTo(shift + size + 1, -1);
    }
    pen.stroke();
    const pattern = this.pen.createPattern(tile, "repeat");
    pattern.setTransform(new DOMMatrix().scale(1 / this.scale));
    return pattern;
  }

  // Other processes hang from the capacity, so that the gap between the greys is the free room.
  #drawOutside() {
    const { columns, device } = this;
    if (this.showsOutside) {
      this.#area(columns.map(({ held }) => held), columns.map(({ held, outside }) => held + outside));
      this.#fill(GREY, 0.5).fill();
    }
    if (!device.capacity || device.capacity > this.range) return;
    this.#area(columns.map(({ others }) => device.capacity - others), columns.map(() => device.capacity));
    this.#fill(LIGHT_GREY, 0.6).fill();
  }

  #drawUse() {
    const { pools } = this.device;
    const ofPools = (levelOf) => pools.map(([, color], pool) => ({ color, levels: this.columns.map(({ bucket }) => levelOf(bucket, pool)) }));
    const used = this.stack ?? ofPools(usedOf);
    const cached = ofPools(cachedOf).map((layer) => (this.stack ? { ...layer, color: GREY } : layer));
    let floor = this.columns.map(() => 0);
    for (const layer of [...used, ...cached]) {
      const level = layer.levels.map((bytes, index) => floor[index] + bytes);
      const isUsed = used.includes(layer);
      this.#area(floor, level);
      this.#fill(layer.color, isUsed ? 0.88 : 0.1).fill();
      if (!isUsed) this.#fill(this.#hatching(layer.color), 0.4).fill();
      if (layer.source) this.#labelLayer(layer.source, floor, level);
      floor = level;
    }
    const highs = this.columns.map(({ high }) => high);
    this.#area(this.columns.map(({ used }) => used), highs);
    // The peak is of all the pools together, so it takes a pool's colour only if there is no other.
    (pools.length === 1 && !this.stack ? this.#fill(pools[0][1], 0.33) : this.#fill(this.ink, 0.16)).fill();
    this.pen.beginPath();
    this.#trace(highs);
    this.#fill(this.ink, 0.72).stroke();
  }

  // The pools are in RAM then, so they are washed out.
  #drawParked() {
    const { columns } = this;
    for (let first = 0, end = 0; first < columns.length; first = end + 1) {
      for (end = first; columns[end]?.isParked; end++);
      if (end === first) continue;
      const area = [this.left + first, this.top, end - first, this.bottom - this.top];
      Object.assign(this.#fill(this.ink, 0.8), { globalCompositeOperation: "destination-out" }).fillRect(...area);
      Object.assign(this.#fill(this.#hatching(GREY), 0.5), { globalCompositeOperation: "source-over" }).fillRect(...area);
      if (end - first > 38) this.#label("parked", area[0] + area[2] / 2, (this.top + this.bottom) / 2, "center", 0.9);
    }
  }

  // Writes the text inside the layer, as far to the right as it fits.
  #labelLayer(source, floor, level) {
    const text = this.#fit(source, Math.min(320, this.columns.length / 2));
    const width = Math.ceil(this.pen.measureText(text).width) + 12;
    for (let end = level.length; end >= width; end -= 12) {
      const top = this.y(Math.min(...level.slice(end - width, end)));
      const bottom = this.y(Math.max(...floor.slice(end - width, end)));
      if (bottom - top >= 13) return this.#label(text, this.left + end - 6, (top + bottom) / 2 + 0.5, "right", 1, "#000");
    }
  }

  #drawCeiling() {
    if (!this.ceiling || this.ceiling > this.range) return;
    const y = Math.round(this.y(this.ceiling));
    for (let x = this.left; x < this.right; x += 9) this.#fill(ALERT, 1).fillRect(x, y, Math.min(5, this.right - x), 1.25);
    const text = `${this.device.limit ? "limit" : "capacity"} ${formatSize(this.ceiling)}`;
    // The label sits in a gap of the line, on the bare page, as the pools may reach up to it.
    this.pen.clearRect(this.left + 14, y - 6, this.pen.measureText(text).width + 8, 13);
    this.#label(text, this.left + 18, y + 1, "left", 1, ALERT);
  }

  #drawFailures() {
    for (const [time, device] of this.data.failures) {
      const x = this.x(time);
      if (device !== this.device.device || x < this.left || x > this.right) continue;
      const pen = this.#fill(ALERT, 1);
      pen.fillRect(x - 0.75, this.top, 1.5, this.bottom - this.top);
      pen.beginPath();
      pen.arc(x, this.top + 7, 6.5, 0, 2 * Math.PI);
      pen.fill();
      this.#label("!", x, this.top + 7.5, "center", 1, "#fff");
    }
  }
}

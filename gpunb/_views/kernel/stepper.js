// Steps one block from barrier to barrier. The user's text only ever becomes text nodes and titles.

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className.split(" ").filter(Boolean).map((name) => `gpunb-${name}`).join(" ");
  node.append(...children);
  return node;
}

function dot(group) {
  const node = element("i", group ? (group.absent ? "absent" : "present") : "");
  if (group) node.style.setProperty("--color", group.color);
  return node;
}

function drawSource(walk, step) {
  const faulty = new Set(step.findings.flatMap((finding) => finding.lines));
  const rows = walk.source.map(([number, text]) => {
    const groups = step.groups.filter((group) => group.line === number);
    const row = element(
      "div",
      groups.length || faulty.has(number) ? "line marked" : "line",
      element("span", "dots", ...groups.slice(0, 4).map(dot)),
      element("span", "line-number", number),
      element("span", "", text),
    );
    if (groups.length) row.style.setProperty("--color", groups[0].color);
    return row;
  });
  return element("div", "source", ...rows);
}

function drawThreads(walk, step) {
  const groupOf = new Map(step.groups.flatMap((group) => group.threads.map((thread) => [thread, group])));
  const grid = element("div", "threads");
  grid.style.setProperty("--columns", walk.columns);
  for (let thread = 0; thread < walk.threads; thread++) {
    grid.appendChild(dot(groupOf.get(thread))).title = `thread ${thread}`;
  }
  const legend = step.groups.slice(0, 7).map((group) => element("div", "legend", dot(group), group.label));
  return element("div", "side", grid, ...legend);
}

function subscripts(index, shape) {
  let text = "";
  shape.toReversed().forEach((extent, level) => {
    text = `[${level === shape.length - 1 ? index : index % extent}]${text}`;
    index = Math.floor(index / extent);
  });
  return text;
}

function drawArray(array, step) {
  const length = array.shape.reduce((product, extent) => product * extent, 1);
  const rowLength = array.shape.length > 1 ? array.shape.at(-1) : 0;
  const grid = element("div", "values");
  grid.style.setProperty("--columns", rowLength >= 4 && rowLength <= 33 ? rowLength : Math.min(length, 16) || 1);
  const faulty = step.findings.map((finding) => finding.cell).filter((cell) => cell?.variable === array.name);
  array.values.forEach((value, index) => {
    const writer = array.writers[index];
    const isFaulty = faulty.some((cell) => cell.index === Math.floor((index * cell.length) / length));
    const state = value === null ? "unwritten" : writer === null ? "" : "fresh";
    const box = grid.appendChild(element("span", `${state} ${isFaulty ? "faulty" : ""}`, value ?? "·"));
    box.title = `${array.name}${subscripts(index, array.shape)} = ${value ?? "not written yet"}`;
    if (writer !== null) box.title += `, just written by thread ${writer}`;
  });
  const name = array.name + array.shape.map((extent) => `[${extent}]`).join("");
  const cut = array.values.length < length ? ` (the first ${array.values.length})` : "";
  return element("div", "", element("div", "caption", name + cut), element("div", "values-box", grid));
}

function render({ model, el }) {
  const walk = model.get("_walk");
  const slider = Object.assign(element("input", ""), { type: "range", max: walk.steps.length - 1 });
  slider.ariaLabel = "Step";
  const back = element("button", "", "◀ Back");
  const next = element("button", "", "Next ▶");
  const position = element("span", "position");
  position.ariaLive = "polite";
  const body = element("div", "");

  function show(index) {
    const step = walk.steps[index];
    slider.value = index;
    back.disabled = index === 0;
    next.disabled = index === walk.steps.length - 1;
    position.textContent = `${step.title} (step ${index + 1} of ${walk.steps.length})`;
    const source = drawSource(walk, step);
    const key = "Shared memory. Shaded: written since the step before. A dot: never written. Hover for the thread.";
    body.replaceChildren(
      element("div", "picture", source, drawThreads(walk, step)),
      ...step.findings.slice(0, 3).map((finding) => element("div", `found ${finding.severity}`, finding.text)),
      element("div", "caption", step.shared.length ? key : "This kernel has no shared memory."),
      ...step.shared.map((array) => drawArray(array, step)),
    );
    const marked = source.querySelector(".gpunb-marked");
    if (marked) source.scrollTop = marked.offsetTop - source.clientHeight / 2;
  }

  slider.oninput = () => show(slider.valueAsNumber);
  back.onclick = () => show(slider.valueAsNumber - 1);
  next.onclick = () => show(slider.valueAsNumber + 1);
  const controls = element("div", "controls", element("b", "", walk.title), back, slider, next, position);
  el.append(element("div", "kernel stepper", controls, body));
  show(0);
}

export default { render };

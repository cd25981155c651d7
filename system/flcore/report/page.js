"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const BOX = { left: 58, right: 748, top: 12, bottom: 356 };
const DASHES = [["", "solid"], ["7 4", "dashed"], ["1 4", "dotted"]];
const number = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function scale(values, from, to, logarithmic) {
  const warp = logarithmic ? Math.log10 : (value) => value;
  let low = values.reduce((a, b) => Math.min(a, warp(b)), Infinity);
  let high = values.reduce((a, b) => Math.max(a, warp(b)), -Infinity);
  if (low === high) [low, high] = [low - 0.5, high + 0.5];
  const power = 10 ** Math.floor(Math.log10((high - low) / 8));
  const fitting = [1, 2, 5, 10].map((each) => each * power).find((each) => (high - low) / each <= 8);
  const step = logarithmic ? Math.max(fitting, 1) : fitting;
  const [first, last] = [Math.floor(low / step), Math.ceil(high / step)];
  const ticks = Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
  return {
    ticks: logarithmic ? ticks.map((exponent) => 10 ** exponent) : ticks,
    at: (value) => from + ((to - from) * (warp(value) / step - first)) / (last - first),
  };
}

function drawAxes(svg, x, y, xLabel, yLabel) {
  const middle = { "text-anchor": "middle" };
  for (const tick of x.ticks) {
    add(svg, "line", { class: "grid", x1: x.at(tick), x2: x.at(tick), y1: BOX.top, y2: BOX.bottom });
    add(svg, "text", { x: x.at(tick), y: BOX.bottom + 17, ...middle }, number.format(tick));
  }
  for (const tick of y.ticks) {
    add(svg, "line", { class: "grid", x1: BOX.left, x2: BOX.right, y1: y.at(tick), y2: y.at(tick) });
    add(svg, "text", { x: BOX.left - 7, y: y.at(tick) + 4, "text-anchor": "end" }, number.format(tick));
  }
  add(svg, "text", { x: (BOX.left + BOX.right) / 2, y: 394, ...middle }, xLabel);
  add(svg, "text", { transform: `translate(14 ${(BOX.top + BOX.bottom) / 2}) rotate(-90)`, ...middle }, yLabel);
}

function pointsOf(line, view) {
  const [cost] = line.series[view.x] ?? [[]];
  const [mean, low, high] = line.series[view.y] ?? [[]];
  return cost
    .map((x, index) => ({ x, y: mean[index], low: low?.[index], high: high?.[index] }))
    .slice(view.zoom ? cost.length >> 1 : 0)
    .filter((point) => Number.isFinite(point.x) && Number.isFinite(point.y) && (!view.log || point.x > 0));
}

function drawChart(svg, legend, lines, view) {
  svg.replaceChildren();
  legend.replaceChildren();
  svg.onpointermove = svg.onpointerleave = null;
  const drawn = lines.map((line) => ({ line, points: pointsOf(line, view) })).filter((each) => each.points.length);
  const all = drawn.flatMap((each) => each.points);
  if (!all.length) return add(svg, "text", { x: 400, y: 190, "text-anchor": "middle" }, "No ticked row has this curve.");
  const x = scale(all.map((point) => point.x), BOX.left, BOX.right, view.log);
  const y = scale(all.flatMap((point) => (view.bands ? [point.low, point.high] : point.y)), BOX.bottom, BOX.top);
  drawAxes(svg, x, y, data.costs[view.x], data.scores[view.y]);
  for (const each of drawn) {
    const { line, points } = each;
    const trace = (part) => points.map((point) => `${x.at(point.x)},${y.at(point[part])}`);
    const colour = data.colours[line.style % data.colours.length];
    const [dashes, border] = DASHES[Math.floor(line.style / 6) % DASHES.length];
    const group = (line.group = add(svg, "g", { class: "line" }));
    if (view.bands) add(group, "polygon", { class: "band", fill: colour, points: [...trace("low"), ...trace("high").reverse()] });
    add(group, "polyline", { class: "curve", stroke: colour, "stroke-dasharray": dashes, points: trace("y") });
    each.dot = add(group, "circle", { r: 3, fill: colour });
    const item = add(legend, "li");
    add(item, "i", { style: `border-color: ${colour}; border-top-style: ${border}` });
    add(item, "span", {}, line.label);
    each.readout = add(item, "output");
    lightOnHover(item, line);
  }
  const cursor = add(svg, "line", { class: "cursor", y1: BOX.top, y2: BOX.bottom });
  const readAt = (position) => {
    cursor.setAttribute("transform", `translate(${position ?? -1})`);
    const distance = (point) => Math.abs(x.at(point.x) - (position ?? BOX.right));
    for (const { points, dot, readout } of drawn) {
      const nearest = points.reduce((best, point) => (distance(point) <= distance(best) ? point : best));
      dot.setAttribute("transform", `translate(${x.at(nearest.x)} ${y.at(nearest.y)})`);
      readout.textContent = nearest.y.toFixed(view.y === "loss" ? 4 : 2);
    }
  };
  svg.onpointermove = (event) => readAt(new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse()).x);
  svg.onpointerleave = () => readAt(null);
  readAt(null);
}

function lightOnHover(element, line) {
  element.onpointerenter = () => line.group?.classList.add("lit");
  element.onpointerleave = () => line.group?.classList.remove("lit");
}

function sortBy(heading, rows) {
  const flipped = { ascending: "descending", descending: "ascending" }[heading.getAttribute("aria-sort")];
  const order = flipped ?? heading.dataset.first ?? "descending";
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", order);
  const sign = order === "ascending" ? 1 : -1;
  const compare = (a, b) => {
    const [one, other] = [a.dataset.value, b.dataset.value];
    if (one === undefined) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    return (one === "") - (other === "") || sign * (one - other); // Empty cells stay last.
  };
  rows[0].parentNode.append(...[...rows].sort((a, b) => compare(a.cells[heading.cellIndex], b.cells[heading.cellIndex])));
}

function setUp(section, lines) {
  const control = (name) => section.querySelector(`[name=${name}]`);
  const rows = [...section.querySelectorAll("tbody tr")];
  const tick = (row) => row.querySelector("input");
  for (const [name, labels] of [["x", data.costs], ["y", data.scores]]) {
    for (const [key, label] of Object.entries(labels)) {
      if (lines.some((line) => line.series[key]?.[0].some(Boolean))) add(control(name), "option", { value: key }, label);
    }
  }
  const update = () => {
    for (const cell of section.querySelectorAll("[data-table]")) cell.hidden = cell.dataset.table !== control("table").value;
    // A line keeps its colour for as long as it is ticked.
    const ticked = lines.filter((_, index) => tick(rows[index]).checked);
    for (const line of lines) if (!ticked.includes(line)) delete line.style;
    for (const line of ticked) line.style ??= lines.findIndex((_, style) => !ticked.some((other) => other.style === style));
    const view = { x: control("x").value, y: control("y").value };
    for (const name of ["log", "bands", "zoom"]) view[name] = control(name).checked;
    drawChart(section.querySelector("svg"), section.querySelector(".legend"), ticked, view);
  };
  control("all").onchange = () => rows.filter((row) => !row.hidden).forEach((row) => (tick(row).checked = control("all").checked));
  control("filter").oninput = () => {
    const wanted = control("filter").value.toLowerCase();
    rows.forEach((row, index) => (row.hidden = !lines[index].label.toLowerCase().includes(wanted)));
  };
  for (const button of section.querySelectorAll("thead button")) button.onclick = () => sortBy(button.parentNode, rows);
  rows.forEach((row, index) => lightOnHover(row, lines[index]));
  section.onchange = update;
  update();
}

document.querySelectorAll("section").forEach((section, index) => setUp(section, data.comparisons[index]));

// A training job's charts, drawn by Chart.js.
import { card, h, render } from "./dom.js";
import * as format from "./format.js";

const DRAWN_POINTS = 160;
const TEST_COLORS = ["orange", "green", "violet", "red", "blue"];
const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const isLoss = (name) => /loss/i.test(name);

// Neighbours are averaged, each by the steps that it covers, so that a line is not all noise.
function thin(points, field, combine = "mean") {
  const known = points.filter((point) => point[field] != null);
  if (known.length === 0) return [];
  const width = 2 ** Math.max(Math.ceil(Math.log2((known.at(-1).iteration - known[0].iteration + 1) / DRAWN_POINTS)), 0);
  const cells = new Map();
  for (const point of known) {
    const key = Math.floor(point.iteration / width);
    cells.set(key, [...(cells.get(key) ?? []), point]);
  }
  return [...cells.values()].map((cell) => ({ x: cell.at(-1).iteration, y: summarise(cell, field, combine) }));
}

// A speed's mean over steps is the harmonic one.
export function summarise(points, field, combine = "mean") {
  const known = points.filter((point) => point[field] != null);
  if (known.length === 0) return null;
  if (combine === "max") return Math.max(...known.map((point) => point[field]));
  const turn = combine === "speed" ? (value) => 1 / value : (value) => value;
  const steps = known.reduce((sum, point) => sum + point.steps, 0);
  return turn(known.reduce((sum, point) => sum + point.steps * turn(point[field]), 0) / steps);
}

function line(label, colorName, data, { isFilled = false, hasDots = false } = {}) {
  return {
    label,
    data,
    borderColor: color(colorName),
    backgroundColor: isFilled ? `${color(colorName)}1f` : color(colorName),
    fill: isFilled,
    borderWidth: 1.75,
    pointRadius: data.length === 1 || (hasDots && data.length < 60) ? 2.5 : 0,
  };
}

function testLines(tests, wanted) {
  const names = [...new Set(tests.flatMap((test) => Object.keys(test.scores)))].filter(wanted);
  return names.map((name, index) => {
    const data = tests.map((test) => ({ x: test.iteration, y: test.scores[name] })).filter(({ y }) => y != null);
    const shade = TEST_COLORS[(index + !isLoss(name)) % TEST_COLORS.length];
    return line(`test ${name}`, shade, data, { hasDots: true });
  });
}

const PLOTS = [
  {
    title: "Loss",
    canBeLogarithmic: true,
    lines: ({ points, tests }) => [line("train", "blue", thin(points, "loss")), ...testLines(tests, isLoss)],
  },
  {
    title: "Accuracy",
    whenEmpty: "No test has given one.",
    lines: ({ tests }) => testLines(tests, (name) => !isLoss(name)),
  },
  {
    title: "Throughput",
    startsAtZero: true,
    lines: ({ points }) => [line("samples a second", "blue", thin(points, "samples_per_second", "speed"), { isFilled: true })],
  },
  {
    title: "Staleness",
    startsAtZero: true,
    lines: ({ points }) => [
      line("mean", "violet", thin(points, "staleness_mean"), { isFilled: true }),
      line("max", "gray", thin(points, "staleness_max", "max")),
    ],
  },
];

function options(plot, isLogarithmic, span) {
  const axis = (ticks) => ({
    grid: { color: color("line"), drawBorder: false, drawTicks: false },
    ticks: { color: color("muted"), padding: 8, maxRotation: 0, font: { size: 11 }, ...ticks },
  });
  const callbacks = {
    title: ([item]) => `Iteration ${format.count(item.parsed.x)}`,
    label: (item) => `${item.dataset.label}: ${format.number(item.parsed.y)}`,
  };
  return {
    animation: false,
    maintainAspectRatio: false,
    parsing: false,
    interaction: { mode: "nearest", axis: "x", intersect: false },
    plugins: { legend: { display: false }, tooltip: { displayColors: false, callbacks } },
    scales: {
      x: { type: "linear", ...span, ...axis({ maxTicksLimit: 6, precision: 0, includeBounds: false }) },
      y: {
        type: isLogarithmic ? "logarithmic" : "linear",
        beginAtZero: Boolean(plot.startsAtZero),
        ...axis({ maxTicksLimit: 5, callback: (value) => format.number(value) }),
      },
    },
  };
}

function plotCard(plot) {
  const canvas = h("canvas", { role: "img", "aria-label": `${plot.title} by iteration` });
  const legend = h("span.legend.aside");
  const note = h("p.empty");
  let chart = null;
  let latest = null;
  let isLogarithmic = false;

  function toggle() {
    isLogarithmic = !isLogarithmic;
    draw(...latest);
  }

  function draw(course, span) {
    latest = [course, span];
    const datasets = plot.lines(course).filter(({ data }) => data.length > 0);
    chart ??= new Chart(canvas, { type: "line" });
    chart.data.datasets = datasets;
    chart.options = options(plot, isLogarithmic, span);
    chart.update();
    canvas.classList.toggle("unseen", datasets.length === 0);
    render(note, datasets.length === 0 && (plot.whenEmpty ?? "Nothing yet."));
    render(
      legend,
      datasets.map((set) => h("span", h("i", { style: `background: ${set.borderColor}` }), set.label)),
      plot.canBeLogarithmic && h("button.quiet", { "aria-pressed": String(isLogarithmic), onclick: toggle }, "log"),
    );
  }
  return { element: card([plot.title, legend], h(".plot", canvas, note)), draw, close: () => chart?.destroy() };
}

export function chartGrid() {
  Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
  const cards = PLOTS.map(plotCard);
  const element = h(".plots", { hidden: true }, cards.map((one) => one.element));
  function draw(course) {
    const iterations = [...course.points, ...course.tests].map((point) => point.iteration);
    const min = iterations.length ? Math.min(...iterations) : 0;
    element.hidden = false;
    for (const one of cards) one.draw(course, { min, max: Math.max(min + 1, ...iterations) });
  }
  return { element, draw, close: () => cards.forEach((one) => one.close()) };
}

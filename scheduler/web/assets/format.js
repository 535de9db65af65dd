// Numbers and times, as people read them. What is unknown is a dash.

const known = (write) => (value, ...rest) => (value == null ? "–" : write(value, ...rest));

export const count = known((value) => Math.round(value).toLocaleString("en-US"));
export const percent = known((value) => `${Math.round(100 * value)}%`);
// Not 100% until it is all done.
export const progress = known((value) => percent(value < 1 ? Math.min(value, 0.99) : 1));
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const number = known((value, digits = 4) => {
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-4)) return value.toExponential(2);
  return size >= 1000 ? count(value) : String(Number(value.toPrecision(digits)));
});

export const stepTime = known((ms) => `${ms < 1 ? ms.toFixed(2) : number(ms, 3)} ms`);

export const bytes = known((value) => {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  const scaled = value / 1024 ** power;
  return `${scaled.toFixed(power > 0 && scaled < 100 ? 1 : 0)} ${units[power]}`;
});

export const duration = known((ms) => {
  const seconds = Math.floor(Math.max(ms, 0) / 1000);
  if (seconds < 10) return `${(Math.max(ms, 0) / 1000).toFixed(1)} s`;
  if (seconds < 60) return `${seconds} s`;
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (minutes < 60) return `${minutes} min ${seconds % 60} s`;
  return hours < 24 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} d ${hours % 24} h`;
});

const clockFormat = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const dayFormat = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });

export const clock = known((ms) => clockFormat.format(ms));

export const moment = known((ms) =>
  new Date(ms).toDateString() === new Date().toDateString() ? clock(ms) : dayFormat.format(ms),
);

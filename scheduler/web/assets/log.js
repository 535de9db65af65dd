// The end of a job's log, which it follows unless the reader has scrolled up.
import { get } from "./api.js";
import { card, h, render } from "./dom.js";
import * as format from "./format.js";

const TAIL_BYTES = 64 * 1024;
const KEPT_LINES = 2000;

export function logCard(id) {
  const lines = h(".log", { tabindex: 0 });
  const note = h("p.empty");
  const hint = h("span.aside.muted", "All of it: ", h("code", `monsoon logs ${id}`));
  let cursor = null;
  let isComplete = false;
  let isReading = false;

  const lineOf = (line) =>
    h(
      "",
      h("span.muted", format.clock(line.time_ms)),
      h("span.rank", line.rank == null ? "job" : `task ${line.rank}`),
      h("span", line.text),
    );

  async function read() {
    const part = await get(`jobs/${id}/log`, cursor == null ? { tail_bytes: TAIL_BYTES } : { cursor });
    const wasAtEnd = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 24;
    // A job that prints faster than we read is met again at its end.
    if (cursor == null) lines.replaceChildren();
    cursor = part.at_end || cursor == null ? part.cursor : null;
    isComplete = part.complete && part.at_end;
    lines.append(...part.lines.slice(-KEPT_LINES).map(lineOf));
    while (lines.childElementCount > KEPT_LINES) lines.firstChild.remove();
    if (wasAtEnd) lines.scrollTop = lines.scrollHeight;
    render(note, !lines.hasChildNodes() && (isComplete ? "The job printed nothing." : "Nothing yet."));
  }

  async function refresh(job) {
    if (!job.is_yours) render(note, `Only ${job.user} and the operator can read it.`);
    if (!job.is_yours || isComplete || isReading) return;
    isReading = true;
    await read().finally(() => (isReading = false));
  }
  return { element: card(["Log", hint], lines, note), refresh };
}

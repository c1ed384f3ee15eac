// Moves a step's lines by mouse, touch or keyboard, and shows what was measured for that order.
// The address holds the order, as in #loop-1:0213, so that a link opens it.
for (const section of document.querySelectorAll("[data-orderings]")) {
  const data = JSON.parse(section.querySelector("script").textContent);
  const all = (selector) => [...section.querySelectorAll(selector)];
  const list = section.querySelector(".lines");
  const slots = [...list.children];
  const lines = all("[data-statement]");
  const ruleTexts = all("tr[data-rule] th").map((cell) => cell.textContent);
  const written = lines.map((_, index) => index);
  let order = written;

  function runOf() {
    for (let length = 1; ; length++) {
      const run = data.runs[order.slice(0, length).join("")];
      if (run || length >= order.length) return run;
    }
  }

  function isBroken(rule) {
    const place = (i) => (i < order.length ? order.indexOf(i) : data.fixed[i - order.length] - 0.5);
    const [a, b, c] = rule.map(place);
    return c === undefined ? a > b : a < b !== a < c;
  }

  // The line in hand stays in the document, or it would lose the focus and the pointer.
  function arrange(held) {
    const waiting = order.map((index) => lines[index]);
    const rows = slots.map((row) => (lines.includes(row) ? waiting.shift() : row));
    const at = rows.indexOf(held);
    held.before(...rows.slice(0, at));
    held.after(...rows.slice(at + 1));
    for (const [index, line] of lines.entries()) {
      const [up, down] = line.querySelectorAll("[data-move]");
      up.ariaDisabled = index === order[0];
      down.ariaDisabled = index === order.at(-1);
    }
  }

  function say(name, text) {
    const element = section.querySelector(`[data-show="${name}"]`);
    element.textContent = text;
    element.hidden = !text;
    return element;
  }

  function showResult() {
    const run = runOf(), behaviour = data.classes[run.behaviour];
    const broken = data.rules.map(isBroken);
    const others = behaviour.orders - 1;
    say("order", `${order.map((index) => data.names[index]).join(", ")}:`);
    for (const name of ["label", "reminder"]) say(name, behaviour.label).dataset.tone = behaviour.tone;
    say("sentence", run.sentence);
    say("output", behaviour.output);
    say("cause", run.raisedIn ? `Raised in: ${run.raisedIn}` : run.change);
    say("breaks", broken.includes(true) ? `Breaks: ${ruleTexts.filter((_, i) => broken[i]).join("; ")}.` : "");
    say("source", [
      run.order.join() === order.join() ? "This order was run." : "Inferred: an order that begins with the same lines raised within them.",
      others ? `${others.toLocaleString("en")} ${others === 1 ? "other behaves" : "others behave"} the same.` : "",
      behaviour.mutants.length ? `It behaves like the mutant ${behaviour.mutants.join(", ")}.` : "",
    ].join(" ").trim());

    for (const part of all("[data-rule]")) part.toggleAttribute("data-broken", broken[part.dataset.rule]);
    for (const row of all("[data-behaviour]")) row.ariaCurrent = Number(row.dataset.behaviour) === run.behaviour || null;
    for (const row of slots) {
      const code = row.querySelector("code").textContent.split("\n");
      row.classList.toggle("raised", Boolean(run.raisedIn) && code.some((text) => text.trim() === run.raisedIn));
    }
    for (const [index, plot] of all(".plot").entries()) {
      const chart = data.charts[run.charts[index]];
      plot.parentElement.classList.toggle("empty", !chart);
      if (!chart) continue;
      plot.ariaLabel = chart[1];
      buglab.showChart(plot, chart[0]);
    }
  }

  function show(next, held = lines[0]) {
    order = next;
    arrange(held);
    showResult();
  }

  function move(line, to) {
    const index = lines.indexOf(line);
    if (to < 0 || to >= order.length || order[to] === index) return;
    const next = order.filter((other) => other !== index);
    next.splice(to, 0, index);
    show(next, line);
  }

  const placeOf = (line) => order.indexOf(lines.indexOf(line));
  const remember = () => history.replaceState(null, "", `#${section.id}:${order.join("")}`);
  const reveal = () => section.querySelector(".bench").scrollIntoView({ block: "nearest" });

  list.addEventListener("keydown", (event) => {
    const line = event.target.closest("[data-statement]");
    const at = placeOf(line);
    const to = { ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: order.length - 1 }[event.key];
    if (!line || to === undefined) return;
    event.preventDefault();
    move(line, to);
    remember();
  });

  section.addEventListener("click", (event) => {
    const button = event.target.closest("[data-move], [data-order]");
    if (!button) return;
    const line = button.closest("[data-statement]");
    if (line) {
      move(line, placeOf(line) + Number(button.dataset.move));
    } else {
      show([...button.dataset.order].map(Number));
      if (button.closest("table")) lines[order[0]].focus({ preventScroll: true });
      reveal();
    }
    remember();
  });

  list.addEventListener("pointerdown", (start) => {
    const line = start.target.closest("[data-statement]");
    // A finger drags by the grip, so that the page can still be scrolled.
    const scrolls = start.pointerType === "touch" && !start.target.closest(".grip");
    if (!line || start.button || scrolls || start.target.closest("button")) return;
    // Against the slots as they were, or lines of unlike height would swap back and forth.
    const boxes = order.map((index) => lines[index].getBoundingClientRect()), scrolled = scrollY;
    const dragging = new AbortController();
    const on = (type, listener) => line.addEventListener(type, listener, { signal: dragging.signal });
    line.setPointerCapture(start.pointerId);
    line.classList.add("dragged");
    on("pointermove", (event) => {
      const y = event.clientY + scrollY - scrolled;
      const gaps = boxes.map((box) => Math.max(box.top - y, y - box.bottom));
      move(line, gaps.indexOf(Math.min(...gaps)));
    });
    for (const type of ["pointerup", "pointercancel"]) {
      on(type, () => {
        dragging.abort();
        line.classList.remove("dragged");
        remember();
      });
    }
  });

  function followAddress() {
    const [id, digits = ""] = location.hash.slice(1).split(":");
    if (id !== section.id || [...digits].sort().join("") !== written.join("")) return;
    show([...digits].map(Number));
    reveal();
  }

  show(written);
  followAddress();
  addEventListener("hashchange", followAddress);
}

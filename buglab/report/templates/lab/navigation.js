// The filters, the switch between a mutant's trials, links, and the keyboard.
(() => {
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const form = document.querySelector(".filters");
  const rows = all(".matrix tr[data-section]");
  const frame = document.querySelector(".matrix-frame");
  const links = all("a[href^='#']");

  function showPanel(panel) {
    const section = panel.closest("article");
    for (const other of all(".panel", section)) other.classList.toggle("shown", other === panel);
    for (const tab of all("[role=tab]", section)) {
      const selected = tab.getAttribute("aria-controls") === panel.id;
      tab.setAttribute("aria-selected", selected);
      tab.tabIndex = selected ? 0 : -1;
    }
  }

  function follow(id) {
    const target = document.getElementById(id);
    const section = target?.closest("article");
    const folded = target?.closest("details");
    if (folded) folded.open = true;
    if (section) section.hidden = false; // the filter stays, with this one exception
    if (target?.matches(".panel")) showPanel(target);
    if (section) {
      section.tabIndex = -1;
      section.focus({ preventScroll: true });
      section.scrollIntoView();
    } else if (folded) target.scrollIntoView();
    return Boolean(section);
  }

  // `zero_grad` finds `zero-grad`. A term has to start a word, or "nan" would find "dominant".
  const spaced = (text) => ` ${text.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, " ").trim()}`;
  const filterValues = () => (form ? Object.fromEntries(new FormData(form)) : {});

  function filter() {
    const { text, verdict, harm, ...where } = filterValues();
    const terms = text.split(/\s+/).filter(Boolean).map(spaced);
    const active = terms.length > 0 || [verdict, harm, ...Object.values(where)].some(Boolean);
    const matches = (row, { dataset }) =>
      (!verdict || verdict === dataset.verdict || verdict === dataset.tone) &&
      (!harm || (harm === row.dataset.harm && dataset.verdict === "silent")) &&
      Object.entries(where).every(([name, value]) => !value || dataset[name] === value) &&
      terms.every((term) => spaced(`${row.dataset.words} ${dataset.words}`).includes(term));

    const matching = rows.flatMap((row) => {
      const cells = all("td > a", row), hits = cells.filter((cell) => matches(row, cell));
      row.hidden = document.getElementById(row.dataset.section).hidden = !hits.length;
      for (const cell of cells) cell.classList.toggle("passed-over", !hits.includes(cell));
      const panels = hits.map((cell) => document.getElementById(cell.hash.slice(1)));
      if (panels.length && !panels.some((panel) => panel.matches(".shown"))) showPanel(panels[0]);
      return hits.map((cell) => cell.parentElement);
    });
    for (const group of all(".matrix tbody")) group.hidden = !group.querySelector("[data-section]:not([hidden])");
    showColumnsOf(active ? matching : []);

    const shown = rows.filter((row) => !row.hidden);
    for (const status of all("[data-filter-status]")) {
      status.textContent = active ? `${shown.length} of ${rows.length} mutants match the filter.` : "";
    }
    for (const button of all("[data-filter-reset]")) button.hidden = !active;
    for (const button of all("button[data-harm]")) button.ariaPressed = button.dataset.harm === harm;
    if (shown.length) makeTabStop(shown[0].querySelector("a"));
  }

  // A narrow window leaves out the other columns, and any window scrolls to the first match.
  function showColumnsOf(cells) {
    const columns = new Set(cells.map((cell) => cell.cellIndex));
    for (const cell of all(".matrix tr > :not(:first-child, .about)")) {
      cell.classList.toggle("unmatched", columns.size > 0 && !columns.has(cell.cellIndex));
    }
    const overhang = cells.length ? cells[0].offsetLeft + cells[0].offsetWidth - frame.clientWidth : 0;
    frame.scrollLeft = Math.max(overhang, 0);
  }

  function setFilter(values) {
    for (const [name, value] of Object.entries(values)) form.elements[name].value = value;
    filter();
  }

  // Each entry of the history notes how it was left, so that Back can put the reader there again.
  function noteDeparture(link) {
    const departure = { link: links.indexOf(link), top: link.getBoundingClientRect().top, filter: filterValues() };
    history.replaceState(departure, "");
    if (link.matches(".matrix tbody a")) makeTabStop(link);
  }

  function arrive() {
    const departure = history.state, link = links[departure?.link];
    if (link && JSON.stringify(departure.filter) !== JSON.stringify(filterValues())) setFilter(departure.filter);
    follow(location.hash.slice(1));
    if (!link) return;
    if (link.matches(".matrix tbody a")) makeTabStop(link);
    link.focus();
    scrollBy(0, link.getBoundingClientRect().top - departure.top);
  }

  function showAll() {
    form.reset();
    filter();
  }

  // The matrix is one stop for the Tab key, and the arrows move inside it.
  function makeTabStop(link) {
    for (const other of all(".matrix tbody a")) other.tabIndex = other === link ? 0 : -1;
  }

  function neighbour(link, key) {
    const cell = link.closest("th, td"), row = cell.parentElement;
    const across = key === "ArrowLeft" || key === "ArrowRight";
    const cells = across ? [...row.cells] : rows.filter((r) => !r.hidden).map((r) => r.cells[cell.cellIndex]);
    const stops = cells.map((each) => each.querySelector("a")).filter((each) => each?.offsetParent);
    return stops[stops.indexOf(link) + (key === "ArrowLeft" || key === "ArrowUp" ? -1 : 1)];
  }

  function choose(tab) {
    showPanel(document.getElementById(tab.getAttribute("aria-controls")));
    history.replaceState(null, "", tab.hash);
    tab.focus();
  }

  document.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    const link = event.target.closest("a[href^='#']");
    if (link?.matches("[role=tab]")) {
      event.preventDefault();
      choose(link);
    } else if (link && link.hash === location.hash) {
      if (follow(link.hash.slice(1))) event.preventDefault(); // no hashchange will come
    } else if (link && !link.closest(".bar, .matrix-headings, .skip")) {
      noteDeparture(link);
    } else if (link) {
      history.replaceState(null, ""); // these links float, so the browser knows the place better
    }
    const harm = event.target.closest("button[data-harm]");
    if (harm) setFilter({ harm: harm.ariaPressed === "true" ? "" : harm.dataset.harm });
    if (event.target.closest("[data-filter-reset]")) showAll();
    if (event.target.closest("[data-print]")) print();
  });

  document.addEventListener("keydown", (event) => {
    const { target, key } = event;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (key === "/" && form && !target.matches("input[type=search], select")) {
      form.elements.text.focus();
    } else if (key.startsWith("Arrow") && target.matches(".matrix tbody a")) {
      const next = neighbour(target, key) ?? target;
      makeTabStop(next);
      next.focus();
    } else if (target.matches("[role=tab]")) {
      const tabs = [...target.parentElement.children], at = tabs.indexOf(target);
      const to = { ArrowLeft: at - 1, ArrowRight: (at + 1) % tabs.length, Home: 0, End: -1 }[key];
      if (to === undefined) return;
      choose(tabs.at(to));
    } else return;
    event.preventDefault();
  });

  form?.addEventListener("input", filter);
  form?.addEventListener("submit", (event) => event.preventDefault());
  frame?.addEventListener("scroll", () => (frame.previousElementSibling.scrollLeft = frame.scrollLeft));
  addEventListener("hashchange", arrive);
  // A browser may restore the form's values, and scrolls to the address's target as it loads.
  addEventListener("pageshow", (event) => {
    if (event.persisted) return;
    if (form) filter();
    follow(location.hash.slice(1));
  });
})();

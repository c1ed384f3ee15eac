// The filters, the switch between a mutant's trials, links, and the keyboard.
(() => {
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const form = document.querySelector(".filters");
  const rows = all(".matrix tr[data-section]");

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
    if (section?.hidden) showAll();
    if (target?.matches(".panel")) showPanel(target);
    if (section) {
      section.tabIndex = -1;
      section.focus({ preventScroll: true });
      section.scrollIntoView();
    } else if (folded) target.scrollIntoView();
    return Boolean(section);
  }

  function filter() {
    const { text, verdict, ...where } = Object.fromEntries(new FormData(form));
    const words = text.toLowerCase().split(/\s+/).filter(Boolean);
    const narrowed = [verdict, ...Object.values(where)].some(Boolean);
    const wanted = ({ dataset }) =>
      (!verdict || verdict === dataset.verdict || verdict === dataset.tone) &&
      Object.entries(where).every(([name, value]) => !value || dataset[name] === value);

    for (const row of rows) {
      const cells = all("td > a", row), hits = cells.filter(wanted);
      const section = document.getElementById(row.dataset.section);
      const haystack = row.dataset.text.toLowerCase();
      row.hidden = section.hidden = !hits.length || !words.every((word) => haystack.includes(word));
      for (const cell of cells) cell.classList.toggle("passed-over", !hits.includes(cell));
      const panels = hits.map((cell) => document.getElementById(cell.hash.slice(1)));
      if (panels.length && !panels.some((panel) => panel.matches(".shown"))) showPanel(panels[0]);
    }
    for (const group of all(".matrix tbody")) group.hidden = !group.querySelector("[data-section]:not([hidden])");

    const active = narrowed || words.length > 0;
    const shown = rows.filter((row) => !row.hidden);
    for (const status of all("[data-filter-status]")) {
      status.textContent = active ? `${shown.length} of ${rows.length} mutants match the filter.` : "";
    }
    for (const button of all("[data-filter-reset]")) button.hidden = !active;
    if (shown.length) makeTabStop(shown[0].querySelector("a"));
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
    const links = cells.map((each) => each.querySelector("a")).filter(Boolean);
    return links[links.indexOf(link) + (key === "ArrowLeft" || key === "ArrowUp" ? -1 : 1)];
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
    }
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
  addEventListener("hashchange", () => follow(location.hash.slice(1)));
  // A browser may restore the form's values, and scrolls to the address's target as it loads.
  addEventListener("pageshow", (event) => {
    if (event.persisted) return;
    if (form) filter();
    follow(location.hash.slice(1));
  });
})();

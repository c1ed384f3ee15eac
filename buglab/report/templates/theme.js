// Runs in the head, so that the page never shows in the wrong theme.
(() => {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const KEY = "buglab-theme";
  let chosen = null;
  try { chosen = localStorage.getItem(KEY); } catch { /* storage is off */ }

  function apply() {
    root.dataset.theme = chosen ?? (system.matches ? "dark" : "light");
    document.dispatchEvent(new Event("themechange"));
  }

  system.addEventListener("change", apply);
  document.addEventListener("click", (event) => {
    if (!event.target.closest("[data-theme-switch]")) return;
    chosen = root.dataset.theme === "dark" ? "light" : "dark";
    try { localStorage.setItem(KEY, chosen); } catch { /* it lasts for this visit */ }
    apply();
  });
  apply();
})();

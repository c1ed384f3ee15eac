// Decision boundaries: a grid of predicted classes for each stored update, under one slider.
(() => {
  const PIXELS = 560;
  const inView = new Set();

  function paint(canvas, { extent, side, grids, points }, frame) {
    const inks = [...Array(10).keys()].map((n) => buglab.colour(`--class-${n}`));
    const small = Object.assign(document.createElement("canvas"), { width: side, height: side });
    const cells = small.getContext("2d");
    [...(grids[frame] ?? "")].forEach((digit, i) => {
      if (digit === ".") return;
      cells.fillStyle = inks[digit];
      cells.fillRect(i % side, side - 1 - Math.floor(i / side), 1, 1);
    });

    canvas.width = canvas.height = PIXELS;
    const context = canvas.getContext("2d");
    context.globalAlpha = 0.3;
    context.drawImage(small, 0, 0, PIXELS, PIXELS);
    context.globalAlpha = 1;
    const [left, right, bottom, top] = extent;
    for (const [x, y, label] of points) {
      context.beginPath();
      context.arc(PIXELS * (x - left) / (right - left), PIXELS * (top - y) / (top - bottom), 4, 0, 2 * Math.PI);
      context.fillStyle = inks[label] ?? buglab.colour("--muted");
      context.fill();
    }
  }

  async function draw(block) {
    const { boundaries } = await buglab.data();
    const slider = block.querySelector("input");
    const canvases = [...block.querySelectorAll("canvas")];
    const step = boundaries[canvases[0].dataset.boundary].steps[slider.value];
    for (const canvas of canvases) {
      const boundary = boundaries[canvas.dataset.boundary];
      const frame = boundary.steps.findLastIndex((each) => each <= step);
      paint(canvas, boundary, frame);
      let note = frame < 0 ? ": nothing stored yet" : "";
      if (frame >= 0 && boundary.steps[frame] !== step) note = `, after update ${boundary.steps[frame]}`;
      if (boundary.grids[frame]?.includes(".")) note += ": blank where the output is NaN";
      canvas.nextElementSibling.firstElementChild.textContent = note;
    }
    block.querySelector("output").value = slider.ariaValueText = `after update ${step}`;
  }

  const watcher = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      inView[isIntersecting ? "add" : "delete"](target);
      if (isIntersecting) draw(target);
    }
  }, { rootMargin: "200px" });
  for (const block of document.querySelectorAll(".boundaries")) {
    watcher.observe(block);
    block.addEventListener("input", () => draw(block));
  }
  document.addEventListener("themechange", () => inView.forEach(draw));
})();

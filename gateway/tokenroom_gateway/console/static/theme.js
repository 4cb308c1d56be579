// Switches between the light and dark themes. It is no module, so it runs before the first paint.
{
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  root.classList.add("has-scripts");
  try {
    root.dataset.theme = localStorage.getItem("tokenroom.theme") ?? "";
  } catch {
    // Storage is blocked, so the system decides.
  }

  document.addEventListener("click", (event) => {
    if (!event.target.closest("#theme")) return;
    const usual = system.matches ? "dark" : "light";
    const wanted = (root.dataset.theme || usual) === "dark" ? "light" : "dark";
    // Switching back to the system's look follows the system again.
    root.dataset.theme = wanted === usual ? "" : wanted;
    localStorage.setItem("tokenroom.theme", root.dataset.theme);
  });
}

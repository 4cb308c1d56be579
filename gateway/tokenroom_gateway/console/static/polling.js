// Repeats a step while the page can be seen. A hidden tab asks nothing.

/** Returns a function that makes the next step come at once. */
export function poll(step, pauseMs) {
  let wake = () => {};
  let hurried = false;
  document.addEventListener("visibilitychange", () => wake());
  (async () => {
    for (;;) {
      hurried = false;
      if (!document.hidden) await step().catch(reportError);
      if (hurried) continue;
      await new Promise((resolve) => {
        wake = resolve;
        setTimeout(resolve, pauseMs);
      });
    }
  })();
  return () => {
    hurried = true;
    wake();
  };
}

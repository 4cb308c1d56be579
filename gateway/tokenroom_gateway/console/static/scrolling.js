// Keeps the end of a growing list in view, unless the reader has scrolled up.

const NEAR_THE_END_PX = 24;

/** Returns a function to call after each change. With `true`, it follows again in any case. */
export function followEnd(list) {
  let [follows, lastTop] = [true, 0];
  const noteScrolling = () => {
    if (list.scrollHeight - list.scrollTop - list.clientHeight < NEAR_THE_END_PX) follows = true;
    else if (list.scrollTop < lastTop) follows = false;
    lastTop = list.scrollTop;
  };
  const follow = (again = false) => {
    follows ||= again;
    if (follows) list.scrollTop = list.scrollHeight;
    lastTop = list.scrollTop;
  };
  list.addEventListener("scroll", noteScrolling);
  new ResizeObserver(() => follow()).observe(list); // the input grows at the list's cost
  return follow;
}

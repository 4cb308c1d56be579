// Keeps texts in the browser's storage, or only in this page where that is blocked or full.

export function kept(storage, name) {
  let fallback = null;
  return {
    get() {
      try {
        return window[storage].getItem(name) ?? fallback;
      } catch {
        return fallback;
      }
    },
    /** Returns whether the browser took it. */
    set(value) {
      try {
        if (value) window[storage].setItem(name, value);
        else window[storage].removeItem(name);
        fallback = null;
        return true;
      } catch {
        fallback = value;
        return false;
      }
    },
  };
}

// What outlives a reload. It is kept for this tab alone, so no prompt stays on the disk once that is closed.

const KEY = "gemma-serve playground 1";

export const load = () => attempt(() => JSON.parse(sessionStorage.getItem(KEY))) ?? {};

/** Whether it was kept. A few large images are more than a browser allows. */
export const save = (state) => attempt(() => (sessionStorage.setItem(KEY, JSON.stringify(state)), true)) ?? false;

function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}


// What a page shows is kept in the browser's history, so that Back, Forward and a reload bring it back.

const pageHash = document.body.dataset.hash;
let lastGesture = null;

// Steps of one `gesture` in a row, such as the letters of a search, are one entry.
function remember(shown, gesture = null) {
  const entry = { pageHash, shown };
  if (JSON.stringify(entry) === JSON.stringify(history.state)) return;
  if (gesture && gesture === lastGesture) history.replaceState(entry, "");
  else history.pushState(entry, "");
  lastGesture = gesture;
}

// Calls `show` now with what was kept, or else with `opening`, and again on each Back and Forward.
function keepState(opening, show) {
  const restore = () => {
    // The file may have been written anew since.
    if (history.state?.pageHash !== pageHash) history.replaceState({ pageHash, shown: opening }, "");
    lastGesture = null;
    search.clear();
    show(history.state.shown);
  };
  on(window, "popstate", restore);
  restore();
}


// Buttons, long names and long lists.

const CHUNK = 1000;

function button(label, action, className = "") {
  const made = element("button", className, label);
  on(made, "click", (event) => (event.stopPropagation(), action(made)));
  return made;
}

function press(chosen) {
  for (const other of chosen.parentElement.children) other.setAttribute("aria-pressed", other === chosen);
}

// Exporters' names share their starts, so a name that does not fit loses that.
function longName(text) {
  const made = element("span", "long", element("bdi", "", text));
  made.firstChild.dir = "ltr";
  made.title = text;
  return made;
}

// Fills `parent` with `count` children: the `first` few at once, and more whenever the last comes into view.
function fillLazily(parent, count, make, first = 0) {
  parent.watcher?.disconnect();
  parent.replaceChildren();
  const extend = (more) => {
    parent.watcher.disconnect();
    const end = Math.min(count, parent.childElementCount + more);
    for (let index = parent.childElementCount; index < end; index++) parent.append(make(index));
    if (end < count) parent.watcher.observe(parent.lastChild);
  };
  parent.watcher = new IntersectionObserver((entries) => entries.some((entry) => entry.isIntersecting) && extend(CHUNK));
  extend(first + CHUNK);
}

const unpacked = new Map();

function longText(index) {
  if (!unpacked.has(index)) {
    const bytes = Uint8Array.from(atob(data.texts[index]), (letter) => letter.charCodeAt(0));
    unpacked.set(index, new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).text());
  }
  return unpacked.get(index);
}


// The search box. Whole names come first, and Enter goes on to the next match.

const search = { input: byId("search"), status: byId("found"), matches: [], at: -1, absence: "" };
const [AS_TYPED, WHOLE, LAST_PART, WITHIN] = [0, 1, 2, 3];

// Case, the width of a letter, the kind of a space and invisible joiners make no difference.
const plainly = (text) => text.normalize("NFKC").replace(/\p{Cf}/gu, "").replace(/\s+/g, " ").trim().toLowerCase();

function rankOf(item, typed, query) {
  item.plainNames ??= [...item.names, ...item.shortNames ?? []].map(plainly);
  if (item.names.includes(typed)) return AS_TYPED;
  if (item.plainNames.includes(query) || item.alias === query) return WHOLE;
  if (!item.isRow && item.plainNames.some((name) => name.endsWith(`/${query}`))) return LAST_PART;
  return item.plainNames.some((name) => name.includes(query)) ? WITHIN : null;
}

// A row goes by its ids, alone or after their columns' names, or else by its position. "row 5" finds any row.
function searchableRow(position, columns, ids) {
  const [names, shortNames] = [ids, ids.map(shortId)].map((texts) => {
    const named = texts.map((id, at) => `${columns[at]} ${id}`);
    return [...texts, ...named, ...(ids.length > 1 ? [texts.join(" "), texts.join(", "), named.join(", ")] : [])];
  });
  return { isRow: true, names: ids.length ? names : [`${position}`], shortNames, alias: `row ${position}` };
}

// Dates are often stored as times, and whole numbers as floats.
const shortId = (id) => id.replace(/[ T]00:00:00(\.0+)?(Z|[+-]\d\d:?\d\d)?$/, "").replace(/(?<=^-?\d+|:\d\d)\.0+$/, "");

function reportMatches() {
  const { matches, at, absence } = search;
  const count = matches.length.toLocaleString("en");
  const place = at >= 0 ? `${(at + 1).toLocaleString("en")} of ${count}` : "";
  const offer = matches.length && at < 0 ? `Enter goes through the ${count} that contain it.` : "";
  search.status.textContent = [absence, offer, place].filter(Boolean).join(" ");
}

search.clear = () => {
  Object.assign(search, { matches: [], at: -1, absence: "" });
  search.input.value = "";
  reportMatches();
};

// `items` gives things with `names`. `show` gets one, or null. `absent` words why nothing has the name that was typed.
// Row 377 is no answer to 77, so a row that only contains the text waits for Enter.
function searchAmong(items, show, absent) {
  const go = (at) => {
    search.at = at;
    reportMatches();
    show(search.matches[at] ?? null);
  };
  on(search.input, "input", () => {
    const typed = search.input.value.trim(), query = plainly(typed);
    const ranked = query ? items().map((item) => ({ item, rank: rankOf(item, typed, query) })) : [];
    const found = ranked.filter(({ rank }) => rank !== null);
    const waits = ({ item, rank }) => Number(rank === WITHIN && Boolean(item.isRow));
    found.sort((a, b) => a.rank - b.rank || waits(a) - waits(b));
    const isAnswered = found.length > 0 && !waits(found[0]);
    search.matches = found.map(({ item }) => item);
    search.absence = query && !isAnswered ? absent(typed) : "";
    go(isAnswered ? 0 : -1);
  });
  on(search.input, "keydown", (event) => {
    const count = search.matches.length;
    if (event.key !== "Enter" || event.isComposing || !count) return;
    go(event.shiftKey ? (Math.max(search.at, 0) + count - 1) % count : (search.at + 1) % count);
  });
  on(document, "keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input") || hasModifier(event)) return;
    event.preventDefault();
    search.input.focus();
    search.input.select();
  });
}

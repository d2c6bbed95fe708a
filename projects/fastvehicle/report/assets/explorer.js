
// Each item of `data.explorers` is the result of ErrorAnalysis.to_dict, or null.
const data = JSON.parse(document.getElementById("data").textContent);
const dialog = document.querySelector("dialog");
const PAGE_SIZE = 8;
const FILTER_NAMES = ["camera", "color", "type"];
const ROLE_SYMBOLS = { positive: "✓ ", negative: "✗ ", query: "" };

// Strings are inserted with append(), so names are never parsed as HTML.
function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function parseImageRecord([identity, camera, color, type, path, thumbnailIndex]) {
  let name = /^\d+$/.test(identity) ? `id ${identity}` : identity || "no identity";
  if (camera) name += /^c/i.test(camera) ? `, ${camera}` : `, cam ${camera}`;
  const fileName = path.split(/[\\/]/).pop();
  return { name, camera, color, type, path, fileName, thumbnail: data.thumbnails[thumbnailIndex] };
}

// `role` is a key of ROLE_SYMBOLS. `detailField` is the field of `image` to show below its name.
function createTile(image, role, title, detailField) {
  const thumbnail = Object.assign(new Image(), { alt: image.name });
  if (image.thumbnail) thumbnail.src = `data:image/jpeg;base64,${image.thumbnail}`;
  const button = createElement("button", "", image.thumbnail ? thumbnail : "no picture");
  const heading = createElement("b", "", ROLE_SYMBOLS[role] + title);
  const detail = createElement("small", "", image[detailField] ?? "");
  const caption = createElement("figcaption", "", heading, " ", image.name, detail);
  return createElement("figure", `tile ${role}`, button, caption);
}

// Create a tile that, when clicked, opens beside `queryImage` in a modal dialog.
function createZoomableTile(queryImage, image, role, title, detailField) {
  const tile = createTile(image, role, title, detailField);
  tile.firstChild.addEventListener("click", () => {
    const tiles = [createTile(queryImage, "query", "Query", "path")];
    if (role !== "query") tiles.push(createTile(image, role, detailField ? title : `Rank ${title}`, "path"));
    dialog.firstChild.replaceChildren(...tiles);
    dialog.showModal();
  });
  return tile;
}
dialog.addEventListener("click", (event) => {
  if (!event.target.closest("figcaption")) dialog.close();
});

// Create the large tiles of the query, one true match and the nearest negative.
function createKeyImages(query, queryImage, images) {
  const createLargeTile = (imageIndex, role, title) =>
    createZoomableTile(queryImage, parseImageRecord(images[imageIndex]), role, title, "fileName");
  const [matchIndex, matchRank, matchNumber, matchCount] = query.match;
  const matchCounter = matchCount > 1 ? ` ${matchNumber} of ${matchCount}` : "";
  const tiles = [
    createLargeTile(query.image[0], "query", "Query"),
    createLargeTile(matchIndex, "positive", `True match${matchCounter}, rank ${matchRank}`),
  ];
  const [negativeIndex, negativeRank] = query.negative;
  if (negativeIndex !== undefined) {
    const title = negativeRank ? `Other vehicle, rank ${negativeRank}` : "Other vehicle";
    tiles.push(createLargeTile(negativeIndex, "negative", title));
  }
  return createElement("div", "key-images", ...tiles);
}

function createTopResults(results, queryImage, images) {
  const tiles = results.map(([imageIndex, isMatch], index) => {
    const role = isMatch ? "positive" : "negative";
    return createZoomableTile(queryImage, parseImageRecord(images[imageIndex]), role, `${index + 1}`);
  });
  return createElement("div", "top-results", ...tiles);
}

function describeQuery(query, queryImage, baselineNames) {
  let text = `Average precision ${query.ap.toFixed(1)}.`;
  const labels = [queryImage.color, queryImage.type].filter(Boolean).join(" ");
  if (labels) text += ` Labelled ${labels}.`;
  const ranks = baselineNames.map((name, rowIndex) => `${query.firstRanks[rowIndex]} by ${name}`).join(", ");
  if (ranks) text += ` The first true match is ranked ${ranks}.`;
  return text;
}

function createQueryCard(query, { rows, baselineLabel, images }) {
  const queryImage = parseImageRecord(images[query.image[0]]);
  const baselineNames = rows.slice(0, -1);
  const topResults = query.topResults[rows.length - 1];
  const card = createElement("article", "query-card", createKeyImages(query, queryImage, images));
  if (topResults) {
    card.append(createTopResults(topResults, queryImage, images));
  } else {
    card.append(createElement("p", "note", "The page has no room for this query's first results."));
  }
  card.append(createElement("p", "query-details note", describeQuery(query, queryImage, baselineNames)));
  if (baselineNames.length && query.topResults[0]) {
    const summary = createElement("summary", "", `The first results of each ${baselineLabel}`);
    const details = createElement("details", "members", summary);
    const appendBaselines = () => baselineNames.forEach((name, rowIndex) => {
      details.append(createElement("h4", "", name), createTopResults(query.topResults[rowIndex], queryImage, images));
    });
    details.addEventListener("toggle", appendBaselines, { once: true });
    card.append(details);
  }
  return card;
}

function initializeExplorer(explorer) {
  const analysis = data.explorers[explorer.dataset.section];
  const stateKey = `explorer${explorer.dataset.section}`;
  const form = explorer.querySelector("form");
  const selectAll = (selector) => [...explorer.querySelectorAll(selector)];
  const getQueryImage = (queryIndex) => parseImageRecord(analysis.images[analysis.queries[queryIndex].image[0]]);
  const firstNonEmptySubset = Math.max(analysis.subsets.findIndex((subset) => subset.total), 0);
  // A filter's value is "" for any label, or else "=" and the label, which may itself be empty.
  let selection = { subset: firstNonEmptySubset, search: "", page: 0 };
  if (state[stateKey]?.subset < analysis.subsets.length) selection = state[stateKey];

  function isFilterMatch(queryIndex, ignoredFilter) {
    const image = getQueryImage(queryIndex);
    const searchText = selection.search.trim().toLowerCase();
    if (!`${image.name} ${image.path}`.toLowerCase().includes(searchText)) return false;
    return FILTER_NAMES.every(
      (name) => name === ignoredFilter || !selection[name] || selection[name] === `=${image[name]}`);
  }

  // The options are the labels of the queries that match the other filters, most frequent first.
  function updateFilterOptions(name, subset) {
    const counts = new Map();
    if (selection[name]) counts.set(selection[name].slice(1), 0);
    for (const queryIndex of subset.queries) {
      if (!isFilterMatch(queryIndex, name)) continue;
      const label = getQueryImage(queryIndex)[name];
      counts.set(label, (counts.get(label) ?? 0) + 1);
    }
    const options = [...counts]
      .sort(([, leftCount], [, rightCount]) => rightCount - leftCount)
      .map(([label, count]) => new Option(`${label || `no ${name}`} (${count})`, `=${label}`));
    form[name].replaceChildren(new Option("any", ""), ...options);
    const hasLabels = Object.keys(analysis.queries).some((queryIndex) => getQueryImage(queryIndex)[name]);
    form[name].parentElement.hidden = !hasLabels;
  }

  function describeSubset(subset) {
    let text = `${subset.name}: ${subset.total} of ${analysis.queryCount}. ${subset.description}`;
    if (subset.queries.length < subset.total) {
      text += ` The page lists ${subset.queries.length} of these ${subset.total}.`;
    }
    const activeFilters = FILTER_NAMES
      .filter((name) => selection[name])
      .map((name) => `${name} ${selection[name].slice(1) || "unknown"}`);
    if (activeFilters.length) text += ` Only ${activeFilters.join(", ")}.`;
    return text;
  }

  // The controls are always set from `selection`, so they stay consistent with the query list.
  function renderSelection() {
    const subset = analysis.subsets[selection.subset];
    const queryIndices = subset.queries.filter((queryIndex) => isFilterMatch(queryIndex));
    const matchCount = queryIndices.length;
    const offset = selection.page * PAGE_SIZE < matchCount ? selection.page * PAGE_SIZE : 0;
    const cards = queryIndices
      .slice(offset, offset + PAGE_SIZE)
      .map((queryIndex) => createQueryCard(analysis.queries[queryIndex], analysis));
    for (const name of FILTER_NAMES) updateFilterOptions(name, subset);
    for (const control of form.elements) control.value = selection[control.name] ?? "";
    explorer.querySelector(".description").textContent = describeSubset(subset);
    explorer.querySelector(".query-list").replaceChildren(...cards);
    const position = matchCount ? `${offset + 1} to ${offset + cards.length} of ${matchCount}` : "No such queries";
    for (const label of selectAll(".position")) label.textContent = position;
    for (const button of selectAll(".previous")) button.disabled = offset === 0;
    for (const button of selectAll(".next")) button.disabled = offset + PAGE_SIZE >= matchCount;
    explorer.querySelector(".pager.below").hidden = matchCount <= PAGE_SIZE;
  }

  function updateSelection(changes) {
    selection = { ...selection, ...changes };
    renderSelection();
    saveState(stateKey, selection);
  }

  form.subset.append(...analysis.subsets.map((subset, index) => new Option(`${subset.name} (${subset.total})`, index)));
  form.addEventListener("input", ({ target }) => updateSelection({ [target.name]: target.value, page: 0 }));
  form.addEventListener("submit", (event) => event.preventDefault());
  for (const button of selectAll(".pager button")) {
    button.addEventListener("click", () => {
      updateSelection({ page: selection.page + (button.matches(".next") ? 1 : -1) });
      if (button.closest(".below")) form.scrollIntoView();
    });
  }
  renderSelection();
}
document.querySelectorAll(".explorer").forEach(initializeExplorer);

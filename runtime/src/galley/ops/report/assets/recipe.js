// The view of recipes: the keys in which the runs differ, and then those that they share.
"use strict";

class RecipeView {
  constructor({ runs, settings }) {
    const described = runs.filter((run) => run.has_recipe);
    const [list, search] = [el("div"), el("input.grows", { type: "search", oninput: draw })];
    search.placeholder = search.ariaLabel = "Find a key";
    function draw() {
      const found = settings.filter(({ key }) => key.includes(search.value.trim()));
      const rows = (differs, shown) =>
        found
          .filter((setting) => setting.differs === differs)
          .map(({ key, values }) => [
            el("code", key),
            ...shown.map((run) => el(".text", values[run.number])),
          ]);
      const card = (title, headings, lines) =>
        lines.length > 0 &&
        el("article.card.listing", el("h2", title), table(["Key", ...headings], lines));
      fill(
        list,
        card(
          "Keys that differ",
          described.map((run) => [swatch(run.colour), run.name]),
          rows(true, described),
        ),
        card(
          described.length > 1 ? "Keys in common" : "Keys",
          ["Value"],
          rows(false, described.slice(0, 1)),
        ),
      );
    }
    draw();
    this.element = el("section", el(".controls", search), list);
  }
}
